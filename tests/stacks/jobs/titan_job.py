"""torchtitan's trainer on a Llama of two layers. It takes torchtitan's flags, and --bug."""

import argparse

import titan_on_cpu  # noqa: F401
import torch
from torchtitan import train
from torchtitan.config import ConfigManager
from torchtitan.models import llama3

flags = argparse.ArgumentParser(allow_abbrev=False)
flags.add_argument("--bug", choices=["model", "reduction", "optimizer"])
flags.add_argument("--divide-loss", action="store_true", help="as its pipeline fails to")
args, own_flags = flags.parse_known_args()
defaults = """--model.name llama3 --model.flavor debugmodel --training.seq_len 32 --training.steps 8
    --training.global_batch_size 8 --training.local_batch_size 4 --debug.seed 0
    --lr_scheduler.warmup_steps 2 --comm.trace_buf_size 0"""


def batches(dp_world_size, dp_rank, tokenizer, job_config, **_):
    """The wheel has no data set. Every layout gets the same global batches."""
    training, generator = job_config.training, torch.Generator().manual_seed(0)
    while True:
        text = torch.randint(2048, (8, training.seq_len + 1), generator=generator)
        for part in text.chunk(dp_world_size)[dp_rank].split(training.local_batch_size):
            yield {"input": part[:, :-1].contiguous()}, part[:, 1:].contiguous()


spec = llama3.get_train_spec()
spec.build_dataloader_fn, spec.build_tokenizer_fn = batches, None
llama3.get_train_spec = lambda: spec
llama3.llama3_args["debugmodel"].n_layers = 2
if args.bug == "reduction":  # The loss is already divided by the number of all ranks' tokens.
    llama3.infra.parallelize.disable_fsdp_gradient_division = lambda model: None
if args.bug == "optimizer":
    own_flags += ["--optimizer.beta1", "0.5"]

trainer = train.Trainer(ConfigManager().parse_args([*defaults.split(), *own_flags]))
if args.bug == "model":
    trainer.model_parts[-1].layers["1"].ffn_norm.eps = 0.5
if args.divide_loss:
    trainer.pp_schedule._loss_fn = lambda *operands: trainer.loss_fn(*operands) / (8 * 32)
trainer.train()
