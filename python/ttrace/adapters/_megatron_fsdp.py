"""Megatron-FSDP. Its modules hold raw parameters while they run, and sharded masters otherwise."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ttrace._introspect import is_instance, live_instances
from ttrace.adapters._base import Adapter, OptimizerShard, StoredParameter
from ttrace.adapters._megatron_optimizer import is_optimizer, members, settings_of

_FSDP = ("megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp", "MegatronFSDP")


class MegatronFSDPAdapter(Adapter):
    @classmethod
    def applies(cls) -> bool:
        return _FSDP[0] in sys.modules

    def wrapped_module(self, module: nn.Module) -> nn.Module | None:
        return (
            module._modules["module"]
            if is_instance(module, *_FSDP)
            else super().wrapped_module(module)
        )

    def skips_hooks(self, wrapper: nn.Module) -> bool:
        return is_instance(wrapper, *_FSDP) or super().skips_hooks(wrapper)

    def own_parameters(
        self, module: nn.Module, wrappers: Sequence[Any]
    ) -> Mapping[str, Tensor | None]:
        own = super().own_parameters(module, wrappers)
        for fsdp in (
            w for w in wrappers if is_instance(w, *_FSDP) and not hasattr(w, "_ttrace_linked")
        ):
            fsdp._ttrace_linked = True
            for _, master in fsdp.param_and_grad_buffer.optimizer_named_parameters:
                master.orig_param._ttrace_master = master
        return {key: getattr(parameter, "orig_param", parameter) for key, parameter in own.items()}

    def stored_parameter(self, parameter: Any) -> StoredParameter | None:
        if (master := getattr(parameter, "_ttrace_master", None)) is None:
            return super().stored_parameter(parameter)
        return StoredParameter(_flat(master), parameter.shape, _flat_range(master))

    def optimizer_shards(
        self, optimizer: Any, parameters: Sequence[Any]
    ) -> dict[Tensor, OptimizerShard | None]:
        if not is_optimizer(optimizer) or not any(hasattr(p, "_ttrace_master") for p in parameters):
            return super().optimizer_shards(optimizer, parameters)
        shards: dict[Tensor, OptimizerShard | None] = dict.fromkeys(parameters)
        for member in members(optimizer):
            for group in member.optimizer.param_groups:
                for master in group["params"]:
                    if master.orig_param in shards and _flat(master).numel() > 0:
                        shards[master.orig_param] = _shard(member, group, master)
        return shards

    def reload_master_weights(self, optimizer: Any) -> None:
        """Here it is the masters that were loaded."""
        for fsdp in live_instances(*_FSDP):
            fsdp.install_optimized_model_weights()
        super().reload_master_weights(optimizer)


def _flat(value: Any) -> Any:
    return value._local_tensor.detach().view(-1) if hasattr(value, "_local_tensor") else value


def _flat_range(master: Any) -> tuple[int, int]:
    part = master.megatron_fsdp_slice if _flat(master).numel() < master.orig_param.numel() else None
    begin = part.start if part is not None and _flat(master).numel() > 0 else 0
    return begin, begin + _flat(master).numel()


def _shard(member: Any, group: Any, master: Any) -> OptimizerShard:
    state = member.optimizer.state
    return OptimizerShard(
        _flat(master),
        lambda: {key: _flat(value) for key, value in state.get(master, {}).items()},
        _flat_range(master),
        functools.partial(settings_of, member, group),
        gradient=lambda: _flat(getattr(master, "decoupled_grad", master.grad)),
    )
