"""Hooks around the optimizer's step, which record what it is handed and what it does."""

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from ttrace._capture.hook import Guard, Hook
from ttrace._capture.model import Model, Weight
from ttrace._introspect import is_instance
from ttrace._native import capture
from ttrace.adapters import OptimizerShard

_have_stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclasses.dataclass
class _Stepped:
    """A parameter as the optimizer holds it on this rank."""

    weight: Weight
    shard: OptimizerShard
    before: Any = None  # The tracer's snapshot of the master.

    def record(self, role: str, suffix: str = "") -> Any:
        weight, flat = self.weight, self.shard.flat_range
        shape = list(weight.tensor.shape) if flat else []
        path = weight.path + suffix
        return capture.Record(weight.owner, role, path, weight.placement, shape, flat)


def _dense_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The tracer would skip a huge sparse tensor, but this one is no larger than its parameter."""
    return tensor.cpu().to_dense() if tensor.is_sparse and not parameter.is_sparse else tensor


def _held_by(optimizer: Any) -> set[int]:
    groups = getattr(optimizer, "param_groups", [])
    return {id(tensor) for group in groups for tensor in group["params"]}


class OptimizerHooks:
    """Lives for one block. `facts` gathers the loss scales, and what is trained outside the model."""

    def __init__(
        self, tracer: Any, model: Model, weights: list[Weight], on_step: Callable[[], None]
    ) -> None:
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

    def attach(self, optimizer: Any, guard: Guard, undo: contextlib.ExitStack) -> None:
        """Watches every torch optimizer, and the given one whatever its kind."""
        undo.enter_context(optimizers.register_optimizer_step_pre_hook(guard(self._before)))
        undo.enter_context(optimizers.register_optimizer_step_post_hook(guard(self._after)))
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            undo.enter_context(patch.object(optimizer, "step", self._around(optimizer, guard)))
        else:
            # The script may update parameters by hand, as from a flat shard or by a broadcast. So
            # all are copied now, except those of an optimizer that stepped in an earlier block.
            trusted = optimizer is not None and _have_stepped.get(id(optimizer)) is optimizer
            held = _held_by(optimizer) if trusted else set()
            self._snapshots = {
                key: self._tracer.snapshot(weight.tensor)
                for key, weight in self._unstepped.items()
                if weight.tensor.requires_grad and id(weight.tensor) not in held
            }
        self._watch_clipping(guard(self._record_norm), undo)
        self._watch_scaling(guard(self._record_scale), undo)

    def _watch_clipping(self, record: Hook, undo: contextlib.ExitStack) -> None:
        clip = clip_grad._clip_grads_with_norm_

        def watched(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kw: Any) -> None:
            norm = local = total_norm
            if is_instance(norm, "torch.distributed.tensor", "DTensor"):
                # The clip would do this itself, so tracing adds no collective.
                replicate = sys.modules["torch.distributed.tensor"].Replicate()
                norm = norm.redistribute(placements=[replicate] * norm.device_mesh.ndim)
                local = norm.to_local()
            record(local)
            clip(parameters, max_norm, norm, *args, **kw)

        # clip_grad_norm_ looks the first name up when it runs, however the script imported it.
        undo.enter_context(patch.object(clip_grad, "_clip_grads_with_norm_", watched))
        undo.enter_context(patch.object(torch.nn.utils, "clip_grads_with_norm_", watched))

    def _watch_scaling(self, record: Hook, undo: contextlib.ExitStack) -> None:
        scale = torch.amp.GradScaler.scale

        def watched(scaler: Any, outputs: Any) -> Any:
            record(scaler)
            return scale(scaler, outputs)

        undo.enter_context(patch.object(torch.amp.GradScaler, "scale", watched))

    def record_unstepped(self) -> None:
        """Records the parameters that no optimizer has taken, as the block leaves them."""
        for key, weight in self._unstepped.items():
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
        if isinstance(optimizer, Optimizer) and (outside := _held_by(optimizer) - self._inside):
            self._outside |= outside
            self.facts["outside_parameters"] = str(len(self._outside))
        weights = {weight.tensor: weight for weight in self._unstepped.values()}
        for parameter, shard in self._adapter.optimizer_shards(optimizer, list(weights)).items():
            del self._unstepped[id(weights[parameter])]
            if shard is not None:
                yield _Stepped(weights[parameter], shard)

    def _before(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._running is not None:  # An optimizer inside the one that is stepping.
            return
        self._stepped = list(self._owned_by(optimizer))
        self._running = optimizer
        if not self._stepped:
            return
        self._on_step()
        if isinstance(optimizer, Optimizer):
            _have_stepped[id(optimizer)] = optimizer
        if (scale := self._adapter.loss_scale(optimizer)) is not None:
            self.facts["loss_scale"] = repr(float(scale))
        self._has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        for stepped in self._stepped:
            if not self._has_closure:
                self._record_gradient(stepped)
            if (start := self._snapshots.pop(id(stepped.weight), None)) is not None:
                self._tracer.forget(start)
            if stepped.weight.tensor.requires_grad:
                stepped.before = self._tracer.snapshot(stepped.shard.master)

    def _after(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if self._running is not optimizer:
            return
        self._running = None
        while self._stepped:
            stepped = self._stepped.pop(0)
            if self._has_closure:
                self._record_gradient(stepped)
            if stepped.before is not None:
                self._record_step(stepped)

    def _record_step(self, stepped: _Stepped) -> None:
        master = stepped.shard.master
        for key, value in stepped.shard.state().items():
            # State of another shape, such as a step count or a factored moment, has no layout.
            if isinstance(value, torch.Tensor) and value.shape == master.shape:
                self.state_keys.add(str(key))
                self._tracer.add(stepped.record("state", f".{key}"), _dense_like(master, value))
        self._tracer.add_update(stepped.record("update"), stepped.before, master)
        self._tracer.add(stepped.record("master"), master)

    def _record_gradient(self, stepped: _Stepped) -> None:
        parameter, flat = stepped.weight.tensor, stepped.shard.flat_range
        if (gradient := self._adapter.gradient(parameter)) is not None:
            gradient = _dense_like(parameter, gradient)
            values = gradient.view(-1)[slice(*flat)] if flat else gradient
            self._tracer.add(stepped.record("gradient"), values)

    def _record_scale(self, scaler: Any) -> None:
        if scaler.is_enabled():
            self.facts["backward_scale"] = repr(float(scaler.get_scale()))

    def _record_step_norm(self, optimizer: Any, result: Any) -> None:
        if (norm := self._adapter.grad_norm(optimizer, result)) is not None:
            self._record_norm(torch.as_tensor(norm, dtype=torch.float32))

    def _record_norm(self, norm: torch.Tensor) -> None:
        self._tracer.add(capture.Record("", "grad_norm", "", call=self._norms), norm.reshape(()))
        self._norms += 1
