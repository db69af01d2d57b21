"""Megatron's own loop and arguments, and --bug. It stands in for the script that no wheel has."""

import gc
import os
import sys
from unittest import mock

import megatron_on_cpu  # noqa: F401
import torch
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import ParamKey
from megatron.core.tensor_parallel import layers
from megatron.training import get_args, pretrain, training
from megatron.training.arguments import core_transformer_config_from_args


class RandomText(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        args, generator = get_args(), torch.Generator().manual_seed(index)
        return torch.randint(args.vocab_size, (args.seq_length + 1,), generator=generator)


def datasets(sizes, vp_stage=None):
    return [RandomText(size) if size else None for size in sizes]


datasets.is_distributed = True  # Each rank reads for itself.


def plant(bug, model):
    layer = model.decoder.layers[-1]
    if bug == "model":
        layer.mlp.linear_fc2.register_forward_hook(
            lambda _, __, result: (result[0] * 1.5, *result[1:]), prepend=True
        )
    if bug == "all-reduce":
        without = mock.patch.object(
            layers, "reduce_from_tensor_model_parallel_region", lambda x, **_: x
        )
        layer.mlp.linear_fc2.forward = without(layer.mlp.linear_fc2.forward)
    if bug == "optimizer":  # One weight lands in the group of those that do not decay.
        exempt = ParamKey(name="*layers.0.mlp.linear_fc1.weight")
        standard = training.get_standard_config_overrides
        training.get_standard_config_overrides = lambda **options: (
            standard(**options) | {exempt: {"wd_mult": 0.0}}
        )
    if bug == "reduction":
        model.embedding.register_forward_pre_hook(sum_over_data_parallel_ranks)


def sum_over_data_parallel_ranks(*_):
    for buffer in gc.get_objects():
        if type(buffer).__name__ in ("_ParamAndGradBucket", "DataParallelBuffer"):
            buffer.gradient_scaling_factor = 1.0


def build_model(pre_process=True, post_process=True, vp_stage=None, **_):
    args = get_args()
    config = core_transformer_config_from_args(args)
    uses_engine = args.transformer_impl == "transformer_engine"
    model = GPTModel(
        config,
        gpt_layer_specs.get_gpt_decoder_block_spec(
            config, uses_engine, args.normalization, vp_stage=vp_stage
        ),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        vp_stage=vp_stage,
    )
    plant(args.bug, model)
    if args.flag_experts:
        for name, parameter in model.named_parameters():
            if ".experts." in name:
                parameter.tensor_model_parallel = True
    return model


def summed_loss(losses):
    total, count = losses.float().sum(), torch.tensor(losses.numel(), dtype=torch.int)
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def forward(batches, model):
    text = next(batches)
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    future = positions[0][None, :] > positions[0][:, None]
    return model(tokens, positions, future[None, None], labels=labels), summed_loss


def add_flags(parser):
    parser.add_argument("--bug")
    parser.add_argument("--flag-experts", action="store_true", help="as sharded by TP")
    return parser


# Its argument parser insists.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if "--use-megatron-fsdp" in sys.argv else "1"
pretrain(
    datasets, build_model, ModelType.encoder_or_decoder, forward, extra_args_provider=add_flags
)
