"""Trains Hugging Face's Llama or Mixtral, or its port to Megatron-Core, from the same weights.

python port.py hf
torchrun --standalone --nproc-per-node 2 port.py megatron
"""

import argparse
from typing import Any

import cpu_shim  # noqa: F401  (must come before megatron)

# isort: split
import torch
import torch.distributed as dist
import transformers
import without_engine  # noqa: F401
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from torch.nn import functional

import ttrace

LAYERS, WIDTH, HEADS, GROUPS, INNER, VOCAB, LENGTH, EXPERTS = 3, 64, 4, 2, 96, 128, 16, 4
CONVERSION_BUGS = "gate-up ungrouped transposed norms not-loaded key-value experts"
MODEL_BUGS = "theta rope-order epsilon gelu softmax-scale residual unnormalized"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("implementation", choices=["hf", "megatron"])
parser.add_argument("--moe", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--bug", choices=f"{CONVERSION_BUGS} {MODEL_BUGS}".split())
a = parser.parse_args()
DTYPE = torch.bfloat16 if a.bf16 else torch.float32


def hugging_face() -> Any:
    """Stands for a pretrained model."""
    torch.manual_seed(0)
    kind = transformers.MixtralForCausalLM if a.moe else transformers.LlamaForCausalLM
    config = kind.config_class(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        rms_norm_eps=1e-6,
        initializer_range=0.1,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
        use_cache=False,
        **({"num_local_experts": EXPERTS} if a.moe else {}),
    )
    model = kind(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, 1, 0.1)
    return model.to(DTYPE)


def convert_layer(layer: Any, bug: str | None) -> dict[str, torch.Tensor]:
    """One layer's whole weights, under Megatron's names."""
    attention = layer.self_attn
    q, k, v = attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight
    groups = 1 if bug == "ungrouped" else GROUPS
    parts = (q, v, k) if a.bug == "key-value" else (q, k, v)
    out = attention.o_proj.weight
    norms = [layer.input_layernorm.weight, layer.post_attention_layernorm.weight]
    weights = {
        "self_attention.linear_qkv": torch.cat([p.view(groups, -1) for p in parts], 1).view(
            -1, WIDTH
        ),
        "self_attention.linear_proj": out.T if bug == "transposed" else out,
        "input_layernorm": norms[bug == "norms"],
        "pre_mlp_layernorm": norms[bug != "norms"],
    }
    if a.moe:
        weights["mlp.router"] = layer.mlp.gate.weight
        for expert, source in enumerate([1, 0, 2, 3] if bug == "experts" else range(EXPERTS)):
            name = f"mlp.experts.local_experts.{expert}"
            weights[f"{name}.linear_fc1"] = layer.mlp.experts.gate_up_proj[source]
            weights[f"{name}.linear_fc2"] = layer.mlp.experts.down_proj[source]
    else:
        halves = [layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight]
        weights["mlp.linear_fc1"] = torch.cat(halves[::-1] if bug == "gate-up" else halves)
        if bug != "not-loaded":
            weights["mlp.linear_fc2"] = layer.mlp.down_proj.weight
    return weights


@torch.no_grad()
def load(gpt: GPTModel, source: Any) -> None:
    """Gives each rank its part of the converted weights. Most bugs are in layer 1 alone."""
    weights = {
        "embedding.word_embeddings": source.model.embed_tokens.weight,
        "decoder.final_layernorm": source.model.norm.weight,
        "output_layer": source.lm_head.weight,
    }
    for number, layer in enumerate(source.model.layers):
        converted = convert_layer(layer, a.bug if number == 1 else None)
        weights |= {f"decoder.layers.{number}.{name}": value for name, value in converted.items()}
    for name, whole in weights.items():
        own = gpt.get_parameter(f"{name}.weight")
        if own.shape != whole.shape:
            ranks, halves = dist.get_world_size(), 2 if name.endswith("fc1") else 1
            pieces = whole.chunk(ranks * halves, own.partition_dim)
            own.copy_(torch.cat(pieces[dist.get_rank() :: ranks], own.partition_dim))
        else:
            own.copy_(whole)


def megatron() -> GPTModel:
    """Tensor-parallel over all ranks."""
    dist.init_process_group("gloo")
    mpu.initialize_model_parallel(dist.get_world_size())
    model_parallel_cuda_manual_seed(0)
    moe = {
        "num_moe_experts": EXPERTS,
        "moe_router_pre_softmax": a.bug == "unnormalized",
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
        "sequence_parallel": dist.get_world_size() > 1,
    }
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=WIDTH,
        ffn_hidden_size=INNER,
        num_attention_heads=HEADS,
        num_query_groups=GROUPS,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        gated_linear_unit=True,
        activation_func=functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        rotary_interleaved=a.bug == "rope-order",
        tensor_model_parallel_size=dist.get_world_size(),
        use_cpu_initialization=True,
        bf16=a.bf16,
        params_dtype=DTYPE,
        **(moe if a.moe else {}),
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(config.num_moe_experts, normalization="RMSNorm"),
        VOCAB,
        LENGTH,
        position_embedding_type="rope",
        rotary_base=500000 if a.bug == "theta" else 10000,
        parallel_output=False,
    ).to(DTYPE)
    load(gpt, hugging_face())
    layer = gpt.decoder.layers[1]
    if a.bug == "epsilon":
        layer.pre_mlp_layernorm.eps = 1e-3
    if a.bug == "gelu":
        layer.mlp.config = type(config)(**{**vars(config), "activation_func": functional.gelu})
    if a.bug == "softmax-scale":
        layer.self_attention.core_attention.softmax_scale *= 2
    if a.bug == "residual":
        layer.mlp_bda = lambda *_: lambda output, _residual, _rate: output[0]
    return gpt


model = hugging_face() if a.implementation == "hf" else megatron()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(2):
    tokens = torch.randint(VOCAB, (2, LENGTH + 1), generator=torch.Generator().manual_seed(step))
    ids, positions = tokens[:, :-1], torch.arange(LENGTH).expand(2, -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        logits = model(ids).logits if a.implementation == "hf" else model(ids, positions, future)
        functional.cross_entropy(logits.float().transpose(1, 2), tokens[:, 1:]).backward()
        for weight in model.parameters():
            if getattr(weight, "sequence_parallel", False):  # Each rank has seen half the tokens.
                dist.all_reduce(weight.grad)
        optimizer.step()
