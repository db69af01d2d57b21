"""DeepSpeed's engine, with ZeRO 0 to 3. This file does not import it.

Each of its optimizers hands a torch optimizer flat FP32 masters, whose gradients are reduced,
unscaled and clipped by then. So that inner step is the one to watch.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ttrace._errors import error
from ttrace._introspect import is_instance, live_instances, version_fact
from ttrace.adapters._base import (
    Adapter,
    OptimizerShard,
    StepObserver,
    StoredParameter,
    TracedModel,
)
from ttrace.adapters._flat import flat_shard, groups_by_id

_ENGINE = "deepspeed.runtime.engine"

# A parameter, the flat master that has a part of it, the offset there, and that part.
_Fragment = tuple[Tensor, Tensor, int, tuple[int, int]]


class DeepSpeedAdapter(Adapter):
    @classmethod
    def applies(cls) -> bool:
        return _ENGINE in sys.modules

    def check_supported(self, model: TracedModel, optimizer: Any) -> None:
        engine = _engine_of(model, optimizer)
        if engine is not None and engine.pipeline_parallelism:
            raise error(
                "cannot trace DeepSpeed's PipelineEngine", advice="check it without a pipeline"
            )
        if engine is not None and getattr(engine.optimizer, "swap_optimizer", False):
            raise error(
                "cannot trace an optimizer that DeepSpeed offloads to NVMe",
                advice="offload it to the CPU for the check, or not at all",
            )
        super().check_supported(model, optimizer)

    def find_optimizer(self, called: nn.Module) -> Any:
        if _is_engine(called) and _inner(called.optimizer) is not None:
            return called.optimizer
        return super().find_optimizer(called)

    def wrapped_module(self, module: nn.Module) -> nn.Module | None:
        return module._modules["module"] if _is_engine(module) else super().wrapped_module(module)

    def mesh_axes(self, model: TracedModel) -> dict[str, Any]:
        engine, axes = _engine_of(model), super().mesh_axes(model)
        return axes if engine is None or axes else {"zero": engine.data_parallel_group}

    def role(self, kind: str, name: str) -> str | None:
        return "data" if (kind, name) == ("axis", "zero") else super().role(kind, name)

    def stored_parameter(self, parameter: Any) -> StoredParameter | None:
        if not hasattr(parameter, "ds_tensor"):
            return super().stored_parameter(parameter)
        if parameter.ds_status.name == "AVAILABLE":  # It is small enough to stay whole.
            return StoredParameter(
                parameter.detach().view(-1), parameter.ds_shape, (0, parameter.ds_numel)
            )
        begin, end = _partition(parameter)
        return StoredParameter(parameter.ds_tensor[: end - begin], parameter.ds_shape, (begin, end))

    def stepping_optimizer(self, optimizer: Any) -> Any:
        optimizer = optimizer.optimizer if _is_engine(optimizer) else optimizer
        return _inner(optimizer) or super().stepping_optimizer(optimizer)

    @contextlib.contextmanager
    def watch_step(
        self, model: TracedModel, optimizer: Any, observer: StepObserver
    ) -> Iterator[None]:
        engine = _engine_of(model, optimizer)
        with super().watch_step(model, optimizer, observer), contextlib.ExitStack() as undo:
            if engine is not None:
                _watch_engine(engine, observer, undo)
            yield

    def optimizer_shards(
        self, optimizer: Any, parameters: Sequence[Tensor]
    ) -> dict[Tensor, OptimizerShard | None]:
        if not hasattr(optimizer, "_ttrace_fragments"):
            return super().optimizer_shards(optimizer, parameters)
        groups, wanted = groups_by_id(optimizer), set(parameters)
        return {
            parameter: flat_shard(optimizer, groups[id(flat)], flat, offset, flat_range)
            for parameter, flat, offset, flat_range in optimizer._ttrace_fragments
            if id(flat) in groups and parameter in wanted
        }

    def reload_master_weights(self, optimizer: Any) -> None:
        for engine in live_instances(_ENGINE, "DeepSpeedEngine"):
            for parameter in engine.module.parameters():
                if hasattr(parameter, "ds_tensor") and parameter.ds_status.name == "AVAILABLE":
                    parameter.partition(has_been_updated=True)
            if _inner(engine.optimizer) is not None:
                engine.optimizer.refresh_fp32_params()
        super().reload_master_weights(optimizer)

    def checkpoint_writers(self) -> list[tuple[object, str]]:
        kind = sys.modules[_ENGINE].DeepSpeedEngine
        return [
            (kind, "save_checkpoint"),
            (kind, "save_16bit_model"),
            *super().checkpoint_writers(),
        ]

    def data_settings(self) -> dict[str, object]:
        engines = live_instances(_ENGINE, "DeepSpeedEngine")
        own = {"train_batch_size": engines[0].train_batch_size()} if engines else {}
        return super().data_settings() | own

    def facts(self, model: TracedModel) -> dict[str, str]:
        facts = super().facts(model) | version_fact("deepspeed", "deepspeed")
        engine = _engine_of(model)
        if engine is not None and engine.communication_data_type in (torch.bfloat16, torch.float16):
            facts["coarse_reduction"] = "1"
        return facts


def _is_engine(value: object) -> bool:
    return is_instance(value, _ENGINE, "DeepSpeedEngine")


def _engine_of(model: TracedModel, optimizer: Any = None) -> Any:
    """A script may hold on to the model that it gave the engine."""
    if engine := next(filter(_is_engine, [optimizer, *model.wrappers]), None):
        return engine
    engines = live_instances(_ENGINE, "DeepSpeedEngine")
    return next(
        (e for e in engines if any(e.module is c for c in [*model.wrappers, *model.chunks])), None
    )


def _inner(optimizer: Any) -> Any:
    """The torch optimizer inside one of DeepSpeed's, and otherwise None."""
    is_ours = is_instance(optimizer, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")
    return optimizer.optimizer if is_ours else None


def _watch_engine(engine: Any, observer: StepObserver, undo: contextlib.ExitStack) -> None:
    outer, max_norm = engine.optimizer, engine.gradient_clipping()
    if max_norm > 0:
        observer.clipped(None, max_norm)
    if (inner := _inner(outer)) is None:
        return
    undo.enter_context(
        patch.object(inner, "_ttrace_fragments", list(_fragments(outer)), create=True)
    )
    if engine.fp16_enabled():
        scaler = getattr(outer, "loss_scaler", None) or getattr(outer, "loss_scale_config", outer)
        set_scale = functools.partial(setattr, scaler, "cur_scale")
        observer.scaled_loss(scaler.cur_scale, set_scale if engine.dynamic_loss_scale() else None)

    def report_norm(*_: Any) -> None:
        hook.remove()  # The inner optimizer steps once for each group.
        observer.clipped(None, max_norm, outer._global_grad_norm)

    if max_norm > 0:
        hook = undo.enter_context(inner.register_step_pre_hook(report_norm))


def _partition(parameter: Any) -> tuple[int, int]:
    """The elements that this rank keeps under ZeRO-3. The last ranks' partitions are padded."""
    size = parameter.ds_tensor.ds_numel
    begin = size * torch.distributed.get_rank(parameter.ds_process_group)
    return min(begin, parameter.ds_numel), min(begin + size, parameter.ds_numel)


def _fragments(outer: Any) -> Iterator[_Fragment]:
    if hasattr(outer, "fp32_partitioned_groups_flat"):  # ZeRO-3
        for parameter in itertools.chain(*outer.fp16_groups):
            group, offset, _ = outer.grad_position[outer.get_param_id(parameter)]
            yield (
                parameter,
                outer.fp32_partitioned_groups_flat[group],
                offset,
                _partition(parameter),
            )
    elif hasattr(outer, "bit16_groups"):  # ZeRO-1 and 2
        yield from _linked(outer.bit16_groups, outer.single_partition_of_fp32_groups)
    elif hasattr(outer, "bf16_groups"):  # ZeRO-1 with FP32 accumulation
        yield from _linked(outer.bf16_groups, outer.fp32_groups_flat_partition)
    elif hasattr(outer, "fp32_groups_flat"):
        for parameters, flat in zip(outer.fp16_groups, outer.fp32_groups_flat, strict=True):
            offsets = itertools.accumulate((p.numel() for p in parameters), initial=0)
            yield from (
                (p, flat, at, (0, p.numel())) for p, at in zip(parameters, offsets, strict=False)
            )
    else:
        pairs = zip(
            itertools.chain(*outer.fp16_groups), itertools.chain(*outer.fp32_groups), strict=True
        )
        yield from ((p, master, 0, (0, p.numel())) for p, master in pairs)


def _linked(groups: list[list[Any]], flats: list[Tensor]) -> Iterator[_Fragment]:
    for parameters, flat in zip(groups, flats, strict=True):
        for parameter in parameters:
            if (link := parameter._hp_mapping) is None:
                yield parameter, flat, 0, (0, 0)
            else:
                own = link.lp_fragment_address
                yield (
                    parameter,
                    flat,
                    link.hp_fragment_address.start,
                    (own.start, own.start + own.numel),
                )
