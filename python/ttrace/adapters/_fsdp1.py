"""PyTorch's FullyShardedDataParallel (FSDP1), with and without `use_orig_params`."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ttrace._introspect import is_instance
from ttrace.adapters._base import (
    Adapter,
    OptimizerShard,
    StepObserver,
    StoredParameter,
    TracedModel,
)
from ttrace.adapters._flat import flat_shard, groups_by_id

_MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"


class FSDP1Adapter(Adapter):
    @classmethod
    def applies(cls) -> bool:
        return _MODULE in sys.modules

    def wrapped_module(self, module: nn.Module) -> nn.Module | None:
        return (
            module._modules["_fsdp_wrapped_module"]
            if _is_fsdp(module)
            else super().wrapped_module(module)
        )

    def own_parameters(
        self, module: nn.Module, wrappers: Sequence[nn.Module]
    ) -> Mapping[str, Tensor | None]:
        own = {
            k: v for k, v in super().own_parameters(module, wrappers).items() if k != "_flat_param"
        }
        for handle in _handles(wrappers):
            own |= _stand_ins(handle).get(id(module), {})
        return own

    def stored_parameter(self, parameter: Any) -> StoredParameter | None:
        if not hasattr(parameter, "_fsdp1_place"):
            return super().stored_parameter(parameter)
        flat, _, offset, (begin, end) = _place(parameter)
        shard = getattr(flat, "_local_shard", flat).detach()
        return StoredParameter(shard.narrow(0, offset, end - begin), parameter.shape, (begin, end))

    def optimizer_shards(
        self, optimizer: Any, parameters: Sequence[Tensor]
    ) -> dict[Tensor, OptimizerShard | None]:
        others = [p for p in parameters if not hasattr(p, "_fsdp1_place")]
        shards = super().optimizer_shards(optimizer, others)
        groups = groups_by_id(optimizer) if len(others) < len(parameters) else {}
        for parameter in (p for p in parameters if hasattr(p, "_fsdp1_place")):
            flat, original, offset, flat_range = _place(parameter)
            held, offset = (flat, offset) if original is None else (original, 0)
            if id(held) in groups:
                shards[parameter] = flat_shard(
                    optimizer, groups[id(held)], held, offset, flat_range
                )
        return shards

    @contextlib.contextmanager
    def watch_step(
        self, model: TracedModel, optimizer: Any, observer: StepObserver
    ) -> Iterator[None]:
        kind = sys.modules[_MODULE].FullyShardedDataParallel
        clip = kind.clip_grad_norm_

        def watched(fsdp: Any, max_norm: float, *args: Any, **kwargs: Any) -> Tensor:
            norm = clip(fsdp, max_norm, *args, **kwargs)
            # Where nothing is sharded, it has called torch's own function, which is watched too.
            is_sharded = any(handle.uses_sharded_strategy for handle in fsdp._all_handles)
            observer.clipped(None, max_norm, norm if is_sharded else None)
            return norm

        with (
            super().watch_step(model, optimizer, observer),
            patch.object(kind, "clip_grad_norm_", watched),
        ):
            yield

    def facts(self, model: TracedModel) -> dict[str, str]:
        facts = super().facts(model)
        if any(
            h._reduce_dtype in (torch.bfloat16, torch.float16) for h in _handles(model.wrappers)
        ):
            facts["coarse_reduction"] = "1"
        return facts


def _is_fsdp(module: nn.Module) -> bool:
    return is_instance(module, _MODULE, "FullyShardedDataParallel")


def _handles(wrappers: Sequence[Any]) -> list[Any]:
    return [wrapper._handle for wrapper in wrappers if _is_fsdp(wrapper) and wrapper._handle]


def _stand_ins(handle: Any) -> dict[int, dict[str, Tensor]]:
    """FSDP swaps or removes its modules' parameters, so an empty one stands for each, for good.
    They are by the module's id and their own names."""
    if hasattr(handle, "_ttrace_stand_ins"):
        return handle._ttrace_stand_ins
    flat = handle.flat_param
    found: dict[int, dict[str, Tensor]] = {}
    for index, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
        trained = (flat if flat._params is None else flat._params[index]).requires_grad
        stand_in: Any = nn.Parameter(torch.empty(shape, dtype=flat.dtype, device="meta"), trained)
        stand_in._fsdp1_place = flat, index
        found.setdefault(id(info.module), {})[info.param_name] = stand_in
    for tied in flat._shared_param_infos:
        first = found[id(tied.prim_module)][tied.prim_param_name]
        found.setdefault(id(tied.module), {})[tied.param_name] = first
    handle._ttrace_stand_ins = found
    return found


def _place(stand_in: Any) -> tuple[Any, Any, int, tuple[int, int]]:
    """The flat parameter, the original if it is in use, the offset in this rank's shard, and the
    elements that lie there."""
    flat, index = stand_in._fsdp1_place
    info = flat._shard_param_infos[index]
    original = None if flat._params is None else flat._params[index]
    if not info.in_shard:
        return flat, original, 0, (0, 0)
    begin = info.intra_param_start_idx
    return flat, original, info.offset_in_shard, (begin, begin + info.numel_in_shard)
