"""Megatron-Core's models and Megatron-LM's training loop. This file imports neither."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from ttrace._errors import error
from ttrace._introspect import attributes_of, is_instance, stack_frames, version_fact
from ttrace.adapters._base import Adapter, TracedModel

_AXES = {"pp": "pipeline", "dp": "data", "ep": "expert", "cp": "context", "tp": "tensor"}
_RANDOM = "megatron.core.tensor_parallel.random"

_DATA_ARGUMENTS = (
    "global_batch_size",
    "seed",
    "seq_length",
    "dataloader_type",
    "data_path",
    "split",
)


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
        if getattr(_config(model.chunks[0]), "fp4", None):
            raise error(
                "cannot judge a model in FP4, for whose round-off ttrace has no model",
                advice="check the layout in FP8 or BF16, without --fp4-format",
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
        return super().parameter_name(module_name, name, chunk)

    def parameter_placement(self, module: nn.Module, parameter: Any) -> str:
        at, cut = _tp_coordinate(module), _cut_of(module, parameter)
        if at is None or cut is None:
            return super().parameter_placement(module, parameter)
        dim, stride = cut
        sections = f",{':'.join('1' * stride)}" if stride > 1 else ""
        return f"{at}=slice({dim}{sections})"

    def replica_axis(self, parameter: Any) -> str | None:
        """The gradient norm and checkpoints go by this flag. Experts have groups of their own."""
        state = _parallel_state()
        flagged = getattr(parameter, "tensor_model_parallel", False)
        if state is None or flagged or not getattr(parameter, "allreduce", True):
            return super().replica_axis(parameter)
        return "tp" if state.get_tensor_model_parallel_world_size() > 1 else None

    def output_layer(self, chunk: Any, vocabulary: int) -> tuple[nn.Module, int] | None:
        if _config(chunk) is None:
            return super().output_layer(chunk, vocabulary)
        layer = getattr(chunk, "output_layer", None)
        if layer is None or layer.output_size != vocabulary:
            return None
        return layer, layer.tp_group.rank() * layer.output_size_per_partition

    def checkpoint_writers(self) -> list[tuple[object, str]]:
        return [
            *attributes_of("megatron.training.training", "", "save_checkpoint"),
            *attributes_of("megatron.training.checkpointing", "", "save_checkpoint"),
            *attributes_of("megatron.core.dist_checkpointing", "", "save"),
            *super().checkpoint_writers(),
        ]

    def data_settings(self) -> dict[str, object]:
        args = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
        names = (name for name in _DATA_ARGUMENTS if hasattr(args, name))
        return super().data_settings() | {
            f"--{n.replace('_', '-')}": getattr(args, n) for n in names
        }

    def facts(self, model: TracedModel) -> dict[str, str]:
        facts = super().facts(model) | version_fact("megatron.core", "megatron-core")
        if _parallel_state() is None:
            return facts
        facts["batch_axis"] = "dp"
        if any(map(_reduces_in_fp32, model.wrappers)):
            facts["fp32_reduction"] = "1"
        if (config := _config(model.chunks[0])) is None:
            return facts
        facts["padding_flag"] = "--padded-vocab-size or --make-vocab-size-divisible-by"
        facts["dropout_flags"] = "--hidden-dropout 0 --attention-dropout 0"
        if config.cross_entropy_loss_fusion:  # It casts its gradient, even in an FP32 run.
            facts["backward_format"] = "bfloat16"
        for rate in ("hidden_dropout", "attention_dropout"):  # A fused kernel may hide either.
            if getattr(config, rate, 0) and model.chunks[0].training:
                facts["dropout"] = rate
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


def _cut_of(module: Any, parameter: Any) -> tuple[int, int] | None:
    """The dim and the stride. A parameter lacks its attributes if Megatron did not initialize it,
    and TransformerEngine gives all of an expert's the same. So the module's kind decides first."""
    kinds = " ".join(kind.__name__ for kind in type(module).__mro__)
    names = [
        name
        for name, own in module._parameters.items()
        if getattr(own, "orig_param", own) is parameter
    ]
    if names and not names[0].startswith("layer_norm_"):
        if "ColumnParallel" in kinds or "VocabParallelEmbedding" in kinds:
            return 0, _stride_of(module, parameter)
        if "RowParallel" in kinds:
            return (1, 1) if parameter.dim() == 2 else None
    flagged = getattr(parameter, "tensor_model_parallel", False)
    return (parameter.partition_dim, parameter.partition_stride) if flagged else None


def _stride_of(module: Any, parameter: Any) -> int:
    """A gated MLP's first linear holds two matrices, each of them cut."""
    config = getattr(module, "config", None)
    is_expert = getattr(module, "is_expert", False) or not getattr(parameter, "allreduce", True)
    if is_expert and getattr(config, "gated_linear_unit", False):
        return 2
    return getattr(parameter, "partition_stride", None) or 1


def _reduces_in_fp32(wrapper: Any) -> bool:
    is_ddp = is_instance(wrapper, "megatron.core.distributed", "DistributedDataParallel")
    return is_ddp and bool(wrapper.ddp_config.grad_reduce_in_fp32)
