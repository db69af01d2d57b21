"""What Megatron-Core declares. Nothing here imports it; other models get empty answers."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from ttrace.adapters._pytorch import is_a

if TYPE_CHECKING:
    from ttrace._capture.model import Model, Part

_LAYERS = "megatron.core.tensor_parallel.layers"
_ENGINE = "megatron.core.extensions.transformer_engine"

# TransformerEngine folds each norm into the linear that follows it.
_FUSED_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
}


def _state() -> Any:
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state and state.model_parallel_is_initialized() else None


def is_data_parallel(module: nn.Module) -> bool:
    """Whether the module is the wrapper that Megatron puts around a chunk in order to train it."""
    return is_a(module, "megatron.core.distributed.data_parallel_base", "_BaseDataParallel")


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module inside Megatron's data-parallel and half-precision wrappers."""
    halves = is_a(module, "megatron.core.transformer.module", "Float16Module")
    return module._modules["module"] if halves or is_data_parallel(module) else None


def child_name(parts: Sequence[Part], parent: Part, key: str, child: nn.Module) -> str | None:
    """The global name of a layer or an expert, whose own indices restart on each rank."""
    if not key.isdigit():
        return None
    if is_a(child, "megatron.core.transformer.transformer_layer", "BaseTransformerLayer"):
        layer: Any = child
        return f"{parent.name}.{layer.layer_number - 1}"
    if parent.name.endswith(".experts.local_experts"):
        name = parent.name.removesuffix(".experts.local_experts")
        moe: Any = next(part.module for part in reversed(parts) if part.name == name)
        return f"{parent.name}.{moe.local_expert_indices[int(key)]}"
    return None


def weight_name(root: nn.Module, owner: str, key: str) -> tuple[str, str]:
    """The owner and the name that a parameter has in the unsharded, unfused model."""
    if (owner, key) == ("output_layer", "weight") and getattr(
        root, "share_embeddings_and_output_weights", False
    ):
        return "embedding.word_embeddings", "weight"
    fused = re.fullmatch(rf"(.*\.\d+)\.({'|'.join(_FUSED_NORMS)})", owner)
    if fused and key.startswith("layer_norm_"):
        return f"{fused[1]}.{_FUSED_NORMS[fused[2]]}", key.removeprefix("layer_norm_")
    return owner, key


def _at(module: nn.Module) -> str | None:
    """The module's tensor-parallel coordinate. Experts have a group of their own."""
    if _state() is None:
        return None
    group = getattr(module, "tp_group", None) or getattr(module, "_tp_group", None)
    if group is None or group.size() == 1:
        return None
    return f"tp[{group.rank()}/{group.size()}]"


def weight_layout(module: nn.Module, weight: Any) -> str:
    """How a parameter is cut over its tensor-parallel group."""
    at = _at(module)
    if at is None or not getattr(weight, "tensor_model_parallel", False):
        return ""
    stride = weight.partition_stride
    sections = f",{':'.join('1' * stride)}" if stride > 1 else ""
    return f"{at}=slice({weight.partition_dim}{sections})"


def promises(module: Any) -> tuple[str, str]:
    """The layouts of the output and of the input's gradient, where the module is to reduce them."""
    at = _at(module)
    if at is None or getattr(module, "explicit_expert_comm", False):
        return "", ""

    def reduced(scatters: bool) -> str:
        return f"{at}={'slice(0)' if scatters else 'replicated'}"

    if is_a(module, _LAYERS, "VocabParallelEmbedding"):
        return reduced(module.reduce_scatter_embeddings), ""
    mode = getattr(module, "parallel_mode", None)  # TransformerEngine's linears
    if mode == "row" or is_a(module, _LAYERS, "RowParallelLinear"):
        return reduced(module.sequence_parallel), ""
    column = mode == "column" or is_a(module, _LAYERS, "ColumnParallelLinear")
    if column and not getattr(module, "disable_grad_reduce", False):
        return "", reduced(module.sequence_parallel)
    return "", ""


def has_fused_norm(module: nn.Module) -> bool:
    """Whether the module takes its input before the norm that other builds apply outside it."""
    if _ENGINE not in sys.modules:
        return False
    linears = (module, module._modules.get("linear_qkv"), module._modules.get("linear_fc1"))
    return any(is_a(linear, _ENGINE, "TELayerNormColumnParallelLinear") for linear in linears)


def is_placeholder(module: nn.Module) -> bool:
    """Whether the module only holds the place of one that this build lacks or has fused."""
    return is_a(module, "megatron.core.transformer.identity_op", "IdentityOp")


def axes() -> list[tuple[str, int, int]]:
    """This rank's name, index and size for each axis of the mesh."""
    state = _state()
    if state is None:
        return []
    groups = {
        "pp": state.get_pipeline_model_parallel_group(),
        "dp": state.get_data_parallel_group(),
        "ep": state.get_expert_model_parallel_group(),
        "cp": state.get_context_parallel_group(),
        "tp": state.get_tensor_model_parallel_group(),
    }
    return [(name, group.rank(), group.size()) for name, group in groups.items()]


def _config(model: Model) -> Any:
    config = getattr(model.roots[0], "config", None)
    ours = is_a(config, "megatron.core.model_parallel_config", "ModelParallelConfig")
    return config if ours else None


def uses_cuda_graphs(model: Model) -> bool:
    """A replayed graph skips hooks."""
    return getattr(_config(model), "cuda_graph_impl", "none") != "none"


def facts(model: Model) -> dict[str, str]:
    """What the comparison must know of the configuration."""
    config, state = _config(model), _state()
    if config is None or state is None:
        return {}
    found = {
        "padding_flag": "--make-vocab-size-divisible-by",
        "dropout_flags": "--hidden-dropout 0 --attention-dropout 0",
    }
    if config.cross_entropy_loss_fusion:  # It casts its gradient, even in an FP32 run.
        found["backward_format"] = "bfloat16"
    for rate in ("hidden_dropout", "attention_dropout"):  # A fused kernel may hide either.
        if getattr(config, rate, 0) and model.roots[0].training:
            found["dropout"] = rate
    if getattr(config, "fp8", None):  # TransformerEngine casts inside its kernels.
        found["cast:float8_e4m3fn"] = "fp8"
    if config.calculate_per_token_loss:
        found["loss_reduction"] = "deferred"
    group = state.get_pipeline_model_parallel_group()
    for chunk, root in enumerate(model.roots):
        virtual = getattr(root, "vp_stage", None) or 0
        found[f"stage:{chunk}"] = str(virtual * group.size() + group.rank())
    return found


def is_optimizer(optimizer: object) -> bool:
    """Whether the optimizer is Megatron's."""
    return is_a(optimizer, "megatron.core.optimizer.optimizer", "MegatronOptimizer")


def shards_gradients(model: Model) -> bool:
    """Whether each rank's `main_grad` is valid only in a range that the optimizer knows."""
    configs = (getattr(wrapper, "ddp_config", None) for wrapper in model.wrappers)
    return any(getattr(config, "use_distributed_optimizer", False) for config in configs)


def owned(optimizer: Any, parameter: Any) -> tuple[Any, Any, tuple[int, int] | None] | None:
    """The torch optimizer that steps a parameter on this rank, its copy of the parameter, and the
    flat range that the copy holds. None if this rank has no part in it."""
    for member in getattr(optimizer, "chained_optimizers", [optimizer]):
        inner = member.optimizer
        if inner is None:
            continue
        if hasattr(member, "model_param_gbuf_map"):
            if parameter in member.model_param_gbuf_map:
                group, order = member.model_param_group_index_map[parameter]
                flat = member._get_model_param_range_map(parameter)["param"]
                return inner, inner.param_groups[group]["params"][order], (flat.start, flat.end)
            continue
        master = getattr(parameter, "main_param", None)
        master = parameter if master is None else master
        if any(master is other for group in inner.param_groups for other in group["params"]):
            return inner, master, None
    return None
