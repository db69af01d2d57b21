"""Megatron-Core's optimizers: mixed precision, distributed, precision-aware and Muon."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ttrace._errors import error
from ttrace._introspect import is_instance, live_instances
from ttrace.adapters._base import Adapter, OptimizerShard, StepObserver, TracedModel

_OPTIMIZER = ("megatron.core.optimizer.optimizer", "MegatronOptimizer")


class MegatronOptimizerAdapter(Adapter):
    @classmethod
    def applies(cls) -> bool:
        return "megatron.core" in sys.modules

    def check_supported(self, model: TracedModel, optimizer: Any) -> None:
        configs = (getattr(wrapper, "ddp_config", None) for wrapper in model.wrappers)
        sharded = any(getattr(config, "use_distributed_optimizer", False) for config in configs)
        if sharded and not is_optimizer(optimizer):
            raise error(
                "only the distributed optimizer knows which gradients are valid on this rank",
                advice="pass it: ttrace.trace(model, optimizer)",
            )
        super().check_supported(model, optimizer)

    def find_optimizer(self, called: nn.Module) -> Any:
        if not is_instance(
            called, "megatron.core.distributed.data_parallel_base", "_BaseDataParallel"
        ):
            return super().find_optimizer(called)
        found = live_instances(*_OPTIMIZER, collect=True)
        inner = {id(member) for o in found for member in getattr(o, "chained_optimizers", ())}
        outermost = [optimizer for optimizer in found if id(optimizer) not in inner]
        if len(outermost) == 1:  # It may own nothing on this rank.
            return outermost[0]
        parameters = [p for c in self.find_chunks(called) or [called] for p in c.parameters()]
        owners = (o for o in outermost if any(self.optimizer_shards(o, parameters).values()))
        return next(owners, None)

    @contextlib.contextmanager
    def watch_step(
        self, model: TracedModel, optimizer: Any, observer: StepObserver
    ) -> Iterator[None]:
        scalers: list[Any] = [getattr(member, "grad_scaler", None) for member in members(optimizer)]
        if dynamic := [scaler for scaler in scalers if hasattr(scaler, "growth_interval")]:
            observer.scaled_loss(
                float(dynamic[0].scale), lambda scale: [s._scale.fill_(scale) for s in dynamic]
            )
        with super().watch_step(model, optimizer, observer):
            yield

    def optimizer_shards(
        self, optimizer: Any, parameters: Sequence[Tensor]
    ) -> dict[Tensor, OptimizerShard | None]:
        if not is_optimizer(optimizer):
            return super().optimizer_shards(optimizer, parameters)
        held = {
            id(tensor): (member, group)
            for member in members(optimizer)
            for group in member.optimizer.param_groups
            for tensor in group["params"]
        }
        return {parameter: _shard(optimizer, held, parameter) for parameter in parameters}

    def loss_scale(self, optimizer: Any) -> float | None:
        return (
            optimizer.get_loss_scale() if is_optimizer(optimizer) else super().loss_scale(optimizer)
        )

    def grad_norm(self, optimizer: Any, step_result: Any) -> float | Tensor | None:
        ours = is_optimizer(optimizer)
        return (step_result[1] or None) if ours else super().grad_norm(optimizer, step_result)

    def reload_master_weights(self, optimizer: Any) -> None:
        if is_optimizer(optimizer):
            optimizer.reload_model_params()
        super().reload_master_weights(optimizer)


def is_optimizer(optimizer: object) -> bool:
    return is_instance(optimizer, *_OPTIMIZER)


def members(optimizer: Any) -> list[Any]:
    """Those that wrap a torch optimizer. A chain may hold further chains."""
    if hasattr(optimizer, "chained_optimizers"):
        return [member for link in optimizer.chained_optimizers for member in members(link)]
    return [optimizer] if is_optimizer(optimizer) and optimizer.optimizer is not None else []


def settings_of(member: Any, group: Any) -> dict[str, Any]:
    return {**group, "max_grad_norm": member.config.clip_grad or math.inf}


def _shard(optimizer: Any, held: dict[int, Any], parameter: Any) -> OptimizerShard | None:
    main_param = getattr(parameter, "main_param", None)
    master, flat = parameter if main_param is None else main_param, None
    for member in members(optimizer):
        if parameter in getattr(member, "model_param_gbuf_map", ()):  # The distributed optimizer.
            index, order = member.model_param_group_index_map[parameter]
            owned = member._get_model_param_range_map(parameter)["param"]
            master, flat = (
                member.optimizer.param_groups[index]["params"][order],
                (owned.start, owned.end),
            )
    if id(master) not in held:
        return None
    member, group = held[id(master)]
    inner, settings = member.optimizer, functools.partial(settings_of, member, group)
    if not (member.config.use_precision_aware_optimizer and hasattr(inner, "get_unscaled_state")):
        return OptimizerShard(
            master, functools.partial(inner.state.get, master, {}), flat, settings
        )
    return OptimizerShard(
        master,
        functools.partial(_moments, inner, master),
        flat,
        settings,
        master_values=functools.partial(_whole_master, inner, master),
    )


def _moments(adam: Any, parameter: Tensor) -> dict[str, Tensor]:
    """The precision-aware optimizer may keep them scaled, in 16 or 8 bits."""
    state = adam.state.get(parameter, {})
    return {
        key: value if value.dtype == torch.bfloat16 else adam.get_unscaled_state(parameter, key)
        for key, value in state.items()
        if key != "master_param"
    }


def _whole_master(adam: Any, parameter: Tensor) -> Tensor:
    """Its master is a part of its state, and may be only the bits that a BF16 weight lacks."""
    if "master_param" not in adam.state.get(parameter, {}):
        return parameter.detach().float() if adam.master_weights else parameter
    master = adam.get_unscaled_state(parameter, "master_param")
    if master.dtype != torch.int16:
        return master
    # The weight is the nearest BF16, so the remainder has a sign. Its kernel breaks ties away from
    # zero. One last bit takes the master off the tie, so that it rounds to the weight by any rule.
    remainder = master.clamp(min=-(2**15 - 1))
    return ((parameter.detach().view(torch.int16).int() << 16) + remainder).view(torch.float32)
