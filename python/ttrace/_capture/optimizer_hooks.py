"""Hooks around the optimizer's step, which record what it is handed and what it does."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from ttrace._capture.hook import Guard, Hook
from ttrace._capture.masters import pair_masters
from ttrace._capture.model import Model, Weight
from ttrace._capture.optimizer_settings import SettingsInForce, settings_facts
from ttrace._native import capture
from ttrace.adapters import OptimizerShard


@dataclasses.dataclass
class _Stepped:
    """A parameter as the optimizer holds it on this rank."""

    weight: Weight
    shard: OptimizerShard
    before: Any = None  # The tracer's snapshot of the master.

    def state(self) -> Iterator[tuple[str, torch.Tensor]]:
        """State of another shape, such as a step count or a factored moment, has no layout."""
        master = self.shard.master
        for key, value in self.shard.state().items():
            if isinstance(value, torch.Tensor) and value.shape == master.shape:
                yield str(key), _dense_like(master, value)

    def record(self, role: str, suffix: str = "") -> Any:
        return self.weight.record(role, self.shard.flat_range, suffix)

    def master(self) -> torch.Tensor:
        read = self.shard.master_values
        return self.shard.master if read is None else read()


def _dense_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The tracer would skip a huge sparse tensor, but this one is no larger than its parameter."""
    return tensor.cpu().to_dense() if tensor.is_sparse and not parameter.is_sparse else tensor


def _memory_of(tensor: torch.Tensor) -> int:
    """Equal for a flat tensor and its parts."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


class OptimizerHooks:
    """Lives for one block. `facts` gathers the settings, the loss scales, and what is trained
    outside the model."""

    def __init__(
        self,
        tracer: Any,
        model: Model,
        weights: list[Weight],
        on_step: Callable[[], None],
        *,
        records_start_state: bool = False,
        max_loss_scale: float | None = None,
    ) -> None:
        self._model = model
        self._max_loss_scale = max_loss_scale
        self._max_norm: float | None = None  # For the parameters that `_max_norms` lacks.
        self.facts: dict[str, str] = {}
        self.state_keys: set[str] = set()
        self._adapter = model.adapter
        self._tracer = tracer
        self._unstepped = {id(weight): weight for weight in weights}
        self._inside = {id(weight.tensor) for weight in model.parameters}
        self._outside: set[int] = set()
        self._on_step = on_step
        self._running: Any = None
        self._stepped: list[_Stepped] = []
        self._has_closure = False
        self._norms = 0
        self._snapshots: dict[int, Any] = {}
        self._records_start_state = records_start_state
        self._max_norms: dict[int, float] = {}  # By the parameter's id.
        self._settings: dict[str, SettingsInForce] = {}
        self._in_step: list[SettingsInForce] = []  # Those of the running optimizer.
        self._awaits_step = False

    def attach(self, optimizer: Any, guard: Guard, undo: contextlib.ExitStack) -> None:
        """Watches every torch optimizer, and the given one whatever its kind."""
        observer = types.SimpleNamespace(
            clipped=guard(self._clipped), scaled_loss=guard(self._scaled_loss)
        )
        undo.enter_context(self._adapter.watch_step(self._model.traced, optimizer, observer))
        optimizer = self._adapter.stepping_optimizer(optimizer)
        undo.enter_context(optimizers.register_optimizer_step_pre_hook(guard(self._before)))
        undo.enter_context(optimizers.register_optimizer_step_post_hook(guard(self._after)))
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            undo.enter_context(patch.object(optimizer, "step", self._around(optimizer, guard)))
        else:
            # The script may update parameters by hand, as from a flat shard or by a broadcast.
            self._snapshots = {
                key: self._tracer.snapshot(weight.record("update"), weight.tensor)
                for key, weight in self._unstepped.items()
                if weight.tensor.requires_grad and weight.stand_in is None
            }
        self._awaits_step = optimizer is not None

    @property
    def learns(self) -> bool | None:
        """Whether any learning rate was above 0. None if this rank has stepped no parameter."""
        return (
            any(settings.learns for settings in self._settings.values()) if self._settings else None
        )

    def finish(self) -> None:
        """Records the settings, and the parameters that no optimizer has taken."""
        self.facts |= settings_facts(self._settings)
        if self._records_start_state:
            self.facts["start_state"] = "1"
        if self._awaits_step:
            self.facts["pending_sync"] = "unstepped"
        for key, weight in self._unstepped.items():
            if weight.stand_in is not None:
                continue
            stateless = OptimizerShard(weight.tensor, state=dict)
            stepped = _Stepped(weight, stateless, self._snapshots.get(key))
            self._record_gradient(stepped)
            if stepped.before is not None and self._tracer.changed(stepped.before, weight.tensor):
                self._record_step(stepped)

    def _around(self, optimizer: Any, guard: Guard) -> Hook:
        step = optimizer.step

        def watched_step(*args: Any, **kwargs: Any) -> Any:
            guard(self._before)(optimizer, (None, *args), kwargs)
            result = step(*args, **kwargs)
            guard(self._record_step_norm)(optimizer, result)
            guard(self._after)(optimizer, args, kwargs)
            return result

        return watched_step

    def _owned_by(self, optimizer: Any) -> Iterator[_Stepped]:
        """Takes the optimizer's parameters out of `_unstepped`."""
        weights = {weight.tensor: weight for weight in self._unstepped.values()}
        for parameter, shard in self._adapter.optimizer_shards(optimizer, list(weights)).items():
            weight = self._unstepped.pop(id(weights[parameter]))
            if (start := self._snapshots.pop(id(weight), None)) is not None:
                self._tracer.forget(start)
            if shard is not None:
                yield _Stepped(weight, shard)

    def _outside_tensors(self, optimizer: Any) -> list[torch.Tensor]:
        """What a torch optimizer steps that is neither a parameter nor a framework's master of one."""
        groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else []
        held = [
            p
            for group in groups
            for p in group["params"]
            if id(p) not in self._inside and p.numel() > 0
        ]
        if not held:
            return []
        shards = self._adapter.optimizer_shards(
            optimizer, [weight.tensor for weight in self._model.parameters]
        )
        masters = {_memory_of(shard.master) for shard in shards.values() if shard is not None}
        return [tensor for tensor in held if _memory_of(tensor) not in masters]

    def _before(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._running is not None:  # An optimizer inside the one that is stepping.
            return
        self._stepped = list(self._owned_by(optimizer))
        self._running = optimizer
        self._awaits_step = False
        self._follow_masters(optimizer)
        if not self._stepped:
            return
        self._on_step()
        if (scale := self._adapter.loss_scale(optimizer)) is not None:
            self.facts["loss_scale"] = repr(float(scale))
        self._has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        for stepped in self._stepped:
            if not self._has_closure:
                self._record_gradient(stepped)
            if stepped.weight.tensor.requires_grad:
                self._begin_update(stepped)

    def _follow_masters(self, optimizer: Any) -> None:
        """Takes the settings of the parameters whose hand-made masters the optimizer steps."""
        if not (masters := self._outside_tensors(optimizer)):
            return
        self._outside |= set(map(id, masters))
        self.facts["outside_parameters"] = str(len(self._outside))
        trained = [weight for weight in self._unstepped.values() if weight.tensor.requires_grad]
        shards = self._adapter.optimizer_shards(optimizer, masters)
        for weight, master in pair_masters(masters, trained):
            if (shard := shards.get(master)) is not None:
                limit = self._max_norms.get(id(master), self._max_norms.get(id(weight.tensor)))
                self._settings[weight.name] = SettingsInForce(shard, limit, by_hand=True)
                self._in_step.append(self._settings[weight.name])

    def _begin_update(self, stepped: _Stepped) -> None:
        weight, shard = stepped.weight, stepped.shard
        if shard.master is not weight.tensor and shard.master_values is None:
            self._tracer.substitute(stepped.record("master"), shard.master)
        for key, value in stepped.state() if self._records_start_state else ():
            self._tracer.substitute(stepped.record("state", f".{key}"), value)
            self._tracer.add(stepped.record("start_state", f".{key}"), value)
        stepped.before = self._tracer.snapshot(stepped.record("update"), stepped.master())
        self._settings[weight.name] = SettingsInForce(shard, self._max_norm_of(weight))
        self._in_step.append(self._settings[weight.name])

    def _max_norm_of(self, weight: Weight) -> float | None:
        return self._max_norms.get(id(weight.tensor), self._max_norm)

    def _after(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if self._running is not optimizer:
            return
        self._running = None
        while self._in_step:
            self._in_step.pop().after_step()
        while self._stepped:
            stepped = self._stepped.pop(0)
            if self._has_closure:
                self._record_gradient(stepped)
                if (settings := self._settings.get(stepped.weight.name)) is not None:
                    settings.note_clipping(self._max_norm_of(stepped.weight))
            if stepped.before is not None:
                self._record_step(stepped)

    def _record_step(self, stepped: _Stepped) -> None:
        master = stepped.master()
        for key, value in stepped.state():
            self.state_keys.add(key)
            self._tracer.add(stepped.record("state", f".{key}"), value)
        self._tracer.add_update(stepped.record("update"), stepped.before, master)
        self._tracer.add(stepped.record("master"), master)

    def _record_gradient(self, stepped: _Stepped) -> None:
        parameter, flat = stepped.weight.tensor, stepped.shard.flat_range
        if stepped.shard.gradient is not None:
            if (values := stepped.shard.gradient()) is not None:
                self._tracer.add(stepped.record("gradient"), values)
        elif (gradient := self._adapter.gradient(parameter)) is not None:
            gradient = _dense_like(parameter, gradient)
            values = gradient.view(-1)[slice(*flat)] if flat else gradient
            self._tracer.add(stepped.record("gradient"), values)

    def _scaled_loss(
        self, scale: float, set_scale: Callable[[float], object] | None = None
    ) -> None:
        if set_scale is not None:
            self.facts.setdefault("first_loss_scale", repr(float(scale)))
            if self._max_loss_scale is not None and scale > self._max_loss_scale:
                set_scale(scale := self._max_loss_scale)
        self.facts["backward_scale"] = repr(float(scale))

    def _record_step_norm(self, optimizer: Any, result: Any) -> None:
        if (norm := self._adapter.grad_norm(optimizer, result)) is not None:
            self._record_norm(torch.as_tensor(norm, dtype=torch.float32))

    def _clipped(self, parameters: Iterable[Any] | None, max_norm: Any, norm: Any = None) -> None:
        if parameters is None:
            self._max_norm = float(max_norm)
        else:
            self._max_norms |= dict.fromkeys(map(id, parameters), float(max_norm))
        if norm is not None:
            self._record_norm(
                norm if isinstance(norm, torch.Tensor) else torch.tensor(norm, dtype=torch.float32)
            )

    def _record_norm(self, norm: torch.Tensor) -> None:
        self._tracer.add(capture.Record("", "grad_norm", "", call=self._norms), norm.reshape(()))
        self._norms += 1
