"""Builds a small Megatron-Core GPT, in the style of GPT-2 or of Llama."""

import argparse
import re
import zlib
from typing import Any

import context_parallel
import torch
import without_engine  # noqa: F401
from megatron.core import parallel_state as mpu
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module


def make_config(a: argparse.Namespace) -> TransformerConfig:
    """The model's shape and its parallelism."""
    dtype = torch.bfloat16 if a.bf16 else torch.float16 if a.fp16 else torch.float32
    extra: dict[str, Any] = {}
    if a.style == "llama":
        extra |= {
            "normalization": "RMSNorm",
            "num_query_groups": 2,
            "gated_linear_unit": True,
            "activation_func": torch.nn.functional.silu,
            "add_bias_linear": a.bias,
        }
    if a.vpp > 1 and not a.batch_p2p:  # Megatron-Core's default is silently wrong at two stages.
        extra |= {"batch_p2p_comm": False, "overlap_p2p_comm": True}
    if a.recompute == "full":
        extra |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    if a.experts:
        extra |= {
            "num_moe_experts": a.experts,
            "moe_router_topk": 2,
            "add_bias_linear": False,
            "moe_token_dispatcher_type": a.dispatcher,
        }
    return TransformerConfig(
        num_layers=a.layers,
        hidden_size=a.hidden,
        ffn_hidden_size=3 * a.hidden,
        num_attention_heads=4,
        hidden_dropout=a.dropout,
        attention_dropout=a.dropout,
        qk_layernorm=a.qk_norm,
        bf16=a.bf16,
        fp16=a.fp16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        tensor_model_parallel_size=a.tp,
        sequence_parallel=a.sp,
        pipeline_model_parallel_size=a.pp,
        virtual_pipeline_model_parallel_size=a.vpp if a.vpp > 1 else None,
        num_layers_in_first_pipeline_stage=a.first_stage_layers or None,
        context_parallel_size=a.cp,
        expert_model_parallel_size=a.ep,
        use_cpu_initialization=True,
        recompute_granularity=a.recompute,
        cross_entropy_loss_fusion=a.fused_ce,
        calculate_per_token_loss=a.per_token_loss,
        # Megatron-Core 0.16 frees an output while its overlapped send is still reading it.
        deallocate_pipeline_outputs=a.vpp == 1,
        finalize_model_grads_func=finalize_model_grads,
        **extra,
    )


def _unsharded_name(gpt: GPTModel, name: str) -> str:
    if name == "output_layer.weight" and gpt.share_embeddings_and_output_weights:
        return "embedding.word_embeddings.weight"
    found = re.match(r"decoder\.layers\.(\d+)", name)
    if not found:
        return name
    layer = gpt.decoder.layers[int(found[1])]
    return re.sub(
        r"(?<=local_experts\.)\d+",
        lambda index: str(layer.mlp.local_expert_indices[int(index[0])]),
        f"decoder.layers.{layer.layer_number - 1}{name[found.end() :]}",
    )


@torch.no_grad()
def _initialize_by_name(gpt: GPTModel, a: argparse.Namespace) -> None:
    """Gives every layout the same weights, as loading one checkpoint would."""
    for local_name, parameter in gpt.named_parameters():
        name = _unsharded_name(gpt, local_name)
        dim = (
            parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else None
        )
        shape = [n * a.tp if d == dim else n for d, n in enumerate(parameter.shape)]
        rng = torch.Generator().manual_seed(zlib.crc32(name.encode()) + a.seed)
        whole = 0.05 * torch.randn(shape, generator=rng) + name.endswith("norm.weight")
        if dim is not None:
            pieces = whole.chunk(a.tp * parameter.partition_stride, dim)
            whole = torch.cat(pieces[mpu.get_tensor_model_parallel_rank() :: a.tp], dim)
        parameter.copy_(whole)


def build_gpts(a: argparse.Namespace, config: TransformerConfig) -> list[GPTModel]:
    """This rank's pipeline chunks."""
    gpts = []
    for stage in range(a.vpp) if a.vpp > 1 else [None]:
        spec = get_gpt_layer_local_spec(
            num_experts=a.experts or None,
            qk_layernorm=a.qk_norm,
            normalization=config.normalization,
        )
        if a.cp > 1 or a.fused_attention:
            spec.submodules.self_attention.submodules.core_attention = context_parallel.Attention
        gpt = GPTModel(
            config,
            spec,
            a.padded_vocab or a.vocab,
            a.seq,
            vp_stage=stage,
            pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            position_embedding_type="rope" if a.style == "llama" else "learned_absolute",
            share_embeddings_and_output_weights=not a.untied,
        )
        if not a.megatron_init:
            _initialize_by_name(gpt, a)
        if a.mask_padding and gpt.post_process:
            _mask_padding(gpt.output_layer, a.vocab)
        gpts.append(gpt.cuda() if a.cuda else gpt)
    return gpts


def _mask_padding(output_layer: torch.nn.Module, vocab: int) -> None:
    def mask(_module: Any, _inputs: Any, output: tuple[torch.Tensor, Any]) -> Any:
        logits, bias = output
        width = logits.shape[-1]
        ids = (
            torch.arange(width, device=logits.device) + width * mpu.get_tensor_model_parallel_rank()
        )
        return logits.masked_fill(ids >= vocab, float("-inf")), bias

    output_layer.register_forward_hook(mask)


def wrap(a: argparse.Namespace, config: TransformerConfig, gpts: list[GPTModel]) -> tuple[Any, Any]:
    """The chunks as Megatron wraps them for training, and their optimizer."""
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=a.overlap,
        overlap_param_gather=a.overlap and a.dist_opt,
        use_distributed_optimizer=a.dist_opt,
    )
    half = a.bf16 or a.fp16
    chunks = [
        DistributedDataParallel(config, ddp, Float16Module(config, gpt) if half else gpt)
        for gpt in gpts
    ]
    if a.overlap:
        config.no_sync_func = [c.no_sync for c in chunks] if a.vpp > 1 else chunks[0].no_sync
    settings = OptimizerConfig(
        lr=a.lr,
        bf16=a.bf16,
        fp16=a.fp16,
        loss_scale=a.loss_scale if a.fp16 else None,
        params_dtype=config.params_dtype,
        clip_grad=1.0,
        use_distributed_optimizer=a.dist_opt,
        overlap_param_gather=ddp.overlap_param_gather,
    )
    optimizer = get_megatron_optimizer(settings, chunks)
    config.grad_scale_func = optimizer.scale_loss
    return chunks, optimizer
