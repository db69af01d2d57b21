"""Trains a Hugging Face language model under PyTorch's own parallelism."""

import codecs
import contextlib
import dataclasses
import io
from argparse import Namespace
from typing import Any

import job
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ttrace

SMALL = {"vocab_size": 97, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}
GATED = {"intermediate_size": 96, "num_key_value_heads": 2}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
LENGTHS = [16, 9, 12, 5]


def build(a: Namespace) -> Any:
    if "/" in a.model:
        config = transformers.AutoConfig.from_pretrained(a.model)
        config.num_hidden_layers = a.layers or config.num_hidden_layers
    else:
        sizes = SMALL | TOKENS | ({} if a.model == "gpt2" else GATED)
        sizes["num_hidden_layers"] = a.layers or 2
        config = transformers.AutoConfig.for_model(a.model, **sizes)
    for name in vars(config):
        if name.endswith(("pdrop", "attention_dropout")):
            setattr(config, name, a.dropout)
    config.use_cache = False
    options = {"dtype": a.dtype, "attn_implementation": a.attention}
    factory = transformers.AutoModelForCausalLM
    if "/" in a.model:
        return factory.from_pretrained(a.model, config=config, **options).train()
    return factory.from_config(config, **options).train()


def use_float8(a: Namespace, layers: Any) -> tuple[Any, Any]:
    """Converts the layers' linears, and returns the column- and row-parallel styles for them."""
    from torchao import float8
    from torchao.float8 import float8_tensor_parallel as styles

    config = float8.Float8LinearConfig.from_recipe_name(a.float8)
    float8.convert_to_float8_training(
        layers, config=dataclasses.replace(config, emulate=not a.cuda)
    )
    if a.float8 == "tensorwise":  # These send FP8 between the ranks.
        return styles.Float8ColwiseParallel, styles.Float8RowwiseParallel
    return ColwiseParallel, RowwiseParallel


def parallelize(a: Namespace, model: Any) -> tuple[Any, int, int]:
    """Returns the model, this rank's data-parallel index and their number."""
    layers = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    replicas = job.RANKS // a.tp
    column, row = use_float8(a, layers) if a.float8 else (ColwiseParallel, RowwiseParallel)
    if a.checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": a.checkpoint == "reentrant"})
    if job.RANKS > 1:
        shape = (a.hsdp, replicas // a.hsdp, a.tp)
        mesh = init_device_mesh(a.device, shape, mesh_dim_names=("replicate", "shard", "tp"))
    if a.tp > 1:
        columns = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj"
        for layer in layers:
            plan = {name: column() for name in columns.split()}
            plan |= {name: row() for name in ("self_attn.o_proj", "mlp.down_proj")}
            parallelize_module(layer, mesh["tp"], plan)
    if a.fsdp or a.hsdp > 1:
        for module in (*layers, model):
            fully_shard(module, mesh=mesh["replicate", "shard"] if a.hsdp > 1 else mesh["shard"])
    elif replicas > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    if a.compile:
        model = torch.compile(model, backend="aot_eager")
    return model, job.RANK // a.tp, replicas


def documents(a: Namespace, step: int) -> list[torch.Tensor]:
    if "/" in a.model:
        with contextlib.redirect_stdout(io.StringIO()):
            import this  # The Zen of Python, by Tim Peters, in the public domain.
        tokenizer = transformers.AutoTokenizer.from_pretrained(a.model)
        text = tokenizer(codecs.decode(this.s, "rot13"), return_tensors="pt").input_ids[0]
        rows = text.roll(-64 * step - a.seed)[:64].view(4, 16)
    else:
        rows = torch.randint(3, SMALL["vocab_size"], (4, 16), generator=job.generator(a, step))
    return [row[:n] for row, n in zip(rows, LENGTHS, strict=True)] if a.ragged else list(rows)


def collate(a: Namespace, rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    if a.pack:
        positions = torch.cat([torch.arange(len(row)) for row in rows])[None]
        ids = torch.cat(rows)[None]
        inputs = {"position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
        if a.bug == "documents-see-each-other":
            inputs["attention_mask"] = torch.ones_like(ids)
        return inputs | {"input_ids": ids}
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=a.pad)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100) if a.ragged else ids}
    if a.ragged:
        positions = ((ids != 0).cumsum(1) - 1).clamp(min=0)
        inputs["labels"] = inputs["labels"].masked_fill(positions == 0, -100)
        if a.bug != "no-mask":
            inputs |= {"attention_mask": (ids != 0).long(), "position_ids": positions}
    return inputs


a = job.start(
    "cuda fsdp compile shuffle ragged pack autocast",
    model="llama",
    layers=0,
    attention="sdpa",
    tp=1,
    hsdp=1,
    checkpoint="",
    micro=0,
    pad="right",
    dropout=0.0,
    lr=1e-4,
    clip=0.0,
    save="",
    float8="",
    size=0.0,
)
model, replica, replicas = parallelize(a, build(a).to(a.device))
optimizer = torch.optim.AdamW(
    model.parameters(), lr=a.lr, foreach=False, fused=a.cuda and a.tp == 1
)
losses = []
for step in range(a.steps):
    rows = documents(a, step)
    targets = sum(len(row) - 1 for row in rows)
    mine = (rows[::-1] if a.shuffle else rows)[0 if a.bug == "same-data" else replica :: replicas]
    size = a.micro or len(mine)
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        for first in range(0, len(mine), size):
            with torch.autocast(a.device, torch.bfloat16, enabled=a.autocast):
                batch = collate(a, mine[first : first + size])
                inputs = {name: tensor.to(a.device) for name, tensor in batch.items()}
                if a.bug == "mean-of-means":
                    loss = model(**inputs).loss * size / len(mine)
                else:
                    loss = model(**inputs, num_items_in_batch=targets).loss * replicas
            (loss * (1 + a.size) if a.size else loss).backward()
            losses.append(loss.detach())
        if a.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), a.clip)
        optimizer.step()
    job.report(step, sum(losses[-len(mine[::size]) :]))
if a.save:
    torch.save([losses, [(p.detach(), p.grad) for p in model.parameters()]], f"{a.save}.{job.RANK}")
job.finish()
