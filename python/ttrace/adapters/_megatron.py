"""Megatron-Core, with TransformerEngine's layers. This file imports neither."""

import functools
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ttrace._errors import error
from ttrace._introspect import is_instance, live_instances, stack_frames, version_fact
from ttrace.adapters._base import Adapter, OptimizerShard, TracedModel

_AXES = {"pp": "pipeline", "dp": "data", "ep": "expert", "cp": "context", "tp": "tensor"}
_RANDOM = "megatron.core.tensor_parallel.random"

# TransformerEngine folds each norm into the linear that follows it.
_FUSED_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
}


class MegatronAdapter(Adapter):
    @classmethod
    def applies(cls) -> bool:
        return "megatron.core" in sys.modules

    def check_supported(self, model: TracedModel, optimizer: Any) -> None:
        if getattr(_config(model.chunks[0]), "cuda_graph_impl", "none") != "none":
            raise error(
                "cannot trace a model that replays CUDA graphs, because they skip hooks",
                advice="run the check with --cuda-graph-impl none",
            )
        configs = (getattr(wrapper, "ddp_config", None) for wrapper in model.wrappers)
        sharded = any(getattr(config, "use_distributed_optimizer", False) for config in configs)
        if sharded and not _is_optimizer(optimizer):
            raise error(
                "only the distributed optimizer knows which gradients are valid on this rank",
                advice="pass it: ttrace.trace(model, optimizer)",
            )
        super().check_supported(model, optimizer)

    def find_chunks(self, called: nn.Module) -> list[nn.Module]:
        """Only the interleaved schedule has several, and it has them in its argument `model`."""
        for module, frame in stack_frames():
            if module.startswith("megatron.core.pipeline_parallel"):
                model = frame.f_locals.get("model")
                if isinstance(model, list) and any(chunk is called for chunk in model):
                    return list(model)
        return super().find_chunks(called)

    def find_optimizer(self, called: nn.Module) -> Any:
        if not _is_data_parallel(called):
            return super().find_optimizer(called)
        found = live_instances("megatron.core.optimizer.optimizer", "MegatronOptimizer")
        inner = {id(member) for o in found for member in getattr(o, "chained_optimizers", ())}
        outermost = [optimizer for optimizer in found if id(optimizer) not in inner]
        if len(outermost) == 1:  # It may own nothing on this rank.
            return outermost[0]
        parameters = [p for c in self.find_chunks(called) or [called] for p in c.parameters()]
        return next((o for o in outermost if any(_shard(o, p) for p in parameters)), None)

    def wrapped_module(self, module: nn.Module) -> nn.Module | None:
        if _is_data_parallel(module) or _is_a(module, "transformer.module", "Float16Module"):
            return module._modules["module"]
        return super().wrapped_module(module)

    def module_name(self, name: str, module: Any, ancestors: Mapping[str, Any]) -> str:
        """The indices of layers and of experts restart on each rank."""
        parent, _, key = name.rpartition(".")
        if key.isdigit() and _is_a(module, "transformer.transformer_layer", "BaseTransformerLayer"):
            return f"{parent}.{module.layer_number - 1}"
        if key.isdigit() and parent.endswith(".experts.local_experts"):
            moe = ancestors[parent.removesuffix(".experts.local_experts")]
            return f"{parent}.{moe.local_expert_indices[int(key)]}"
        return super().module_name(name, module, ancestors)

    def is_placeholder(self, module: nn.Module) -> bool:
        identity = _is_a(module, "transformer.identity_op", "IdentityOp")
        return identity or super().is_placeholder(module)

    def has_fused_norm(self, module: nn.Module) -> bool:
        linears = (module, module._modules.get("linear_qkv"), module._modules.get("linear_fc1"))
        fused = ("extensions.transformer_engine", "TELayerNormColumnParallelLinear")
        return any(_is_a(linear, *fused) for linear in linears) or super().has_fused_norm(module)

    def declared_placements(self, module: Any) -> tuple[str, str]:
        at = _tp_coordinate(module)
        if at is None or getattr(module, "explicit_expert_comm", False):
            return super().declared_placements(module)
        reduced = {False: f"{at}=replicated", True: f"{at}=slice(0)"}  # By whether it scatters.
        if _is_a(module, "tensor_parallel.layers", "VocabParallelEmbedding"):
            return reduced[bool(module.reduce_scatter_embeddings)], ""
        mode = getattr(module, "parallel_mode", None)  # TransformerEngine's linears
        if mode == "row" or _is_a(module, "tensor_parallel.layers", "RowParallelLinear"):
            return reduced[bool(module.sequence_parallel)], ""
        column = mode == "column" or _is_a(module, "tensor_parallel.layers", "ColumnParallelLinear")
        if column and not getattr(module, "disable_grad_reduce", False):
            return "", reduced[bool(module.sequence_parallel)]
        return super().declared_placements(module)

    def mesh_axes(self, model: TracedModel) -> dict[str, Any]:
        if (state := _parallel_state()) is None:
            return super().mesh_axes(model)
        return {
            "pp": state.get_pipeline_model_parallel_group(),
            "dp": state.get_data_parallel_group(),
            "ep": state.get_expert_model_parallel_group(),
            "cp": state.get_context_parallel_group(),
            "tp": state.get_tensor_model_parallel_group(),
        }

    def pipeline_stage(self, chunk: nn.Module) -> int | None:
        stage, state = super().pipeline_stage(chunk), _parallel_state()
        if stage is not None or state is None or _config(chunk) is None:
            return stage
        group = state.get_pipeline_model_parallel_group()
        return (getattr(chunk, "vp_stage", None) or 0) * group.size() + group.rank()

    def parameter_name(self, module_name: str, name: str, chunk: nn.Module) -> tuple[str, str]:
        is_head = (module_name, name) == ("output_layer", "weight")
        if is_head and getattr(chunk, "share_embeddings_and_output_weights", False):
            return "embedding.word_embeddings", "weight"
        fused = re.fullmatch(rf"(.*\.\d+)\.({'|'.join(_FUSED_NORMS)})", module_name)
        if fused and name.startswith("layer_norm_"):
            return f"{fused[1]}.{_FUSED_NORMS[fused[2]]}", name.removeprefix("layer_norm_")
        return super().parameter_name(module_name, name, chunk)

    def parameter_placement(self, module: nn.Module, parameter: Any) -> str:
        at = _tp_coordinate(module)
        if at is None or not getattr(parameter, "tensor_model_parallel", False):
            return super().parameter_placement(module, parameter)
        stride = parameter.partition_stride
        sections = f",{':'.join('1' * stride)}" if stride > 1 else ""
        return f"{at}=slice({parameter.partition_dim}{sections})"

    def replica_axis(self, parameter: Any) -> str | None:
        """The gradient norm and checkpoints go by this flag. Experts have groups of their own."""
        state = _parallel_state()
        flagged = getattr(parameter, "tensor_model_parallel", False)
        if state is None or flagged or not getattr(parameter, "allreduce", True):
            return super().replica_axis(parameter)
        return "tp" if state.get_tensor_model_parallel_world_size() > 1 else None

    def optimizer_shards(
        self, optimizer: Any, parameters: Sequence[Tensor]
    ) -> dict[Tensor, OptimizerShard | None]:
        if _is_optimizer(optimizer):
            return {parameter: _shard(optimizer, parameter) for parameter in parameters}
        return super().optimizer_shards(optimizer, parameters)

    def loss_scale(self, optimizer: Any) -> float | None:
        ours = _is_optimizer(optimizer)
        return optimizer.get_loss_scale() if ours else super().loss_scale(optimizer)

    def grad_norm(self, optimizer: Any, step_result: Any) -> float | Tensor | None:
        ours = _is_optimizer(optimizer)
        return (step_result[1] or None) if ours else super().grad_norm(optimizer, step_result)

    def reload_master_weights(self, optimizer: Any) -> None:
        if _is_optimizer(optimizer):
            optimizer.reload_model_params()
        super().reload_master_weights(optimizer)

    def facts(self, model: TracedModel) -> dict[str, str]:
        facts = super().facts(model) | version_fact("megatron.core", "megatron-core")
        if _parallel_state() is None:
            return facts
        facts["batch_axis"] = "dp"
        if (config := _config(model.chunks[0])) is None:
            return facts
        facts["padding_flag"] = "--make-vocab-size-divisible-by"
        facts["dropout_flags"] = "--hidden-dropout 0 --attention-dropout 0"
        if config.cross_entropy_loss_fusion:  # It casts its gradient, even in an FP32 run.
            facts["backward_format"] = "bfloat16"
        for rate in ("hidden_dropout", "attention_dropout"):  # A fused kernel may hide either.
            if getattr(config, rate, 0) and model.chunks[0].training:
                facts["dropout"] = rate
        if getattr(config, "fp8", None):  # TransformerEngine casts inside its kernels.
            facts |= {"cast:float8_e4m3fn": "fp8", "fp8_calls": "inf"}
        if config.calculate_per_token_loss:
            facts["loss_reduction"] = "deferred"
        return facts

    def role(self, kind: str, name: str) -> str | None:
        return _AXES[name] if kind == "axis" and name in _AXES else super().role(kind, name)

    def is_stateful(self, value: object) -> bool:
        """Master weights, the loss scale and the random states are held by plain objects."""
        modules = (kind.__module__ for kind in type(value).__mro__)
        ours = any(module.startswith(("megatron.core.optimizer", _RANDOM)) for module in modules)
        return (ours and hasattr(value, "__dict__")) or super().is_stateful(value)

    def global_state(self) -> list[object]:
        tracker = getattr(sys.modules.get(_RANDOM), "_CUDA_RNG_STATE_TRACKER", None)
        return [tracker, *super().global_state()]


def _is_a(value: object, module: str, name: str) -> bool:
    return is_instance(value, f"megatron.core.{module}", name)


def _is_data_parallel(module: nn.Module) -> bool:
    return _is_a(module, "distributed.data_parallel_base", "_BaseDataParallel")


def _is_optimizer(optimizer: object) -> bool:
    return _is_a(optimizer, "optimizer.optimizer", "MegatronOptimizer")


def _parallel_state() -> Any:
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state and state.model_parallel_is_initialized() else None


def _config(chunk: nn.Module) -> Any:
    config = getattr(chunk, "config", None)
    return config if _is_a(config, "model_parallel_config", "ModelParallelConfig") else None


def _tp_coordinate(module: nn.Module) -> str | None:
    """Taken from the module, because experts have a tensor-parallel group of their own."""
    group = getattr(module, "tp_group", None) or getattr(module, "_tp_group", None)
    if group is None or _parallel_state() is None or group.size() == 1:
        return None
    return f"tp[{group.rank()}/{group.size()}]"


def _shard(optimizer: Any, parameter: Any) -> OptimizerShard | None:
    for member in getattr(optimizer, "chained_optimizers", [optimizer]):
        inner, master, flat = member.optimizer, None, None
        if inner is None:
            continue
        if not hasattr(member, "model_param_gbuf_map"):
            main_param = getattr(parameter, "main_param", None)
            wanted = parameter if main_param is None else main_param
            groups = (g for g in inner.param_groups if any(p is wanted for p in g["params"]))
            if (group := next(groups, None)) is not None:
                master = wanted
        elif parameter in member.model_param_gbuf_map:  # The distributed optimizer.
            index, order = member.model_param_group_index_map[parameter]
            owned = member._get_model_param_range_map(parameter)["param"]
            group = inner.param_groups[index]
            master, flat = group["params"][order], (owned.start, owned.end)
        if master is not None:
            state = functools.partial(inner.state.get, master, {})
            return OptimizerShard(master, state, flat, functools.partial(_settings, member, group))
    return None


def _settings(optimizer: Any, group: Any) -> dict[str, Any]:
    return {**group, "max_grad_norm": optimizer.config.clip_grad or math.inf}
