"""Hooks around the optimizer's step, which record what it is handed and what it does."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grad
from torch.optim import optimizer as optimizers

from ttrace._capture.model import Model, Weight
from ttrace._capture.patch import Shield, patched
from ttrace._native import capture
from ttrace.adapters import _megatron, _pytorch

_have_stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclasses.dataclass
class _Stepped:
    """A parameter as the optimizer holds it on this rank."""

    weight: Weight
    master: Any
    states: Any  # A torch optimizer's `state`.
    flat: tuple[int, int] | None = None
    before: Any = None  # The tracer's snapshot of the master.

    def record(self, role: str, suffix: str = "") -> Any:
        weight = self.weight
        shape = list(weight.tensor.shape) if self.flat else []
        return capture.Record(
            weight.owner, role, weight.path + suffix, weight.layout, shape, self.flat
        )


def _laid_out_as(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The tracer leaves out a huge sparse tensor, but this one is no larger than its parameter."""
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
        self._tracer = tracer
        self._waiting = {id(weight): weight for weight in weights}
        self._inside = {id(weight.tensor) for weight in model.parameters}
        self._outside: set[int] = set()
        self._on_step = on_step
        self._running: Any = None
        self._stepped: list[_Stepped] = []
        self._gradients_come_late = False
        self._norms = 0
        self._starts: dict[int, Any] = {}

    def attach(self, optimizer: Any, shield: Shield, undo: contextlib.ExitStack) -> None:
        """Watches every torch optimizer, and the given one whatever its kind."""
        undo.enter_context(optimizers.register_optimizer_step_pre_hook(shield(self._before)))
        undo.enter_context(optimizers.register_optimizer_step_post_hook(shield(self._after)))
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            undo.enter_context(patched(optimizer, "step", self._around(optimizer, shield)))
        else:
            # The script may update by hand what no optimizer steps, as from a flat shard or by a
            # broadcast. One that has stepped in an earlier block is trusted to do so again.
            trusted = optimizer is not None and _have_stepped.get(id(optimizer)) is optimizer
            held = _held_by(optimizer) if trusted else set()
            self._starts = {
                key: self._tracer.snapshot(weight.tensor)
                for key, weight in self._waiting.items()
                if weight.tensor.requires_grad and id(weight.tensor) not in held
            }
        self._watch_clipping(shield(self._record_norm), undo)
        self._watch_scaling(shield(self._record_scale), undo)

    def _watch_clipping(self, record: Callable[..., None], undo: contextlib.ExitStack) -> None:
        clip = clip_grad._clip_grads_with_norm_

        def watched(
            parameters: Any, max_norm: float, total_norm: Any, *more: Any, **named: Any
        ) -> None:
            # The clip would do this itself, so a traced rank makes the collectives of any other.
            norm = _pytorch.replicated(total_norm)
            record(norm.to_local() if _pytorch.is_dtensor(norm) else norm)
            clip(parameters, max_norm, norm, *more, **named)

        # clip_grad_norm_ looks the first name up when it runs, however the script imported it.
        undo.enter_context(patched(clip_grad, "_clip_grads_with_norm_", watched))
        undo.enter_context(patched(torch.nn.utils, "clip_grads_with_norm_", watched))

    def _watch_scaling(self, record: Callable[..., None], undo: contextlib.ExitStack) -> None:
        scale = torch.amp.GradScaler.scale

        def watched(scaler: Any, outputs: Any) -> Any:
            record(scaler)
            return scale(scaler, outputs)

        undo.enter_context(patched(torch.amp.GradScaler, "scale", watched))

    def record_unstepped(self) -> None:
        """Records the parameters that no optimizer has taken, as the block leaves them."""
        for key, weight in self._waiting.items():
            stepped = _Stepped(weight, weight.tensor, {}, before=self._starts.get(key))
            self._record_gradient(stepped)
            if stepped.before is not None and self._tracer.changed(stepped.before, stepped.master):
                self._record_step(stepped)

    def _around(self, optimizer: Any, shield: Shield) -> Callable[..., Any]:
        step = optimizer.step

        def watched_step(*args: Any, **kwargs: Any) -> Any:
            shield(self._before)(optimizer, (None, *args), kwargs)
            result = step(*args, **kwargs)
            if _megatron.is_optimizer(optimizer) and result[1]:
                shield(self._record_norm)(torch.as_tensor(result[1], dtype=torch.float32))
            shield(self._after)(optimizer, args, kwargs)
            return result

        return watched_step

    def _owned_by(self, optimizer: Any) -> Iterator[_Stepped]:
        """Takes the optimizer's parameters off the waiting list."""
        known = _held_by(optimizer)
        if isinstance(optimizer, torch.optim.Optimizer) and (outside := known - self._inside):
            self._outside |= outside
            self.facts["outside_parameters"] = str(len(self._outside))
        # ZeroRedundancyOptimizer keeps its state in an optimizer inside it.
        states = getattr(getattr(optimizer, "optim", optimizer), "state", {})
        is_megatrons = _megatron.is_optimizer(optimizer)
        for weight in list(self._waiting.values()):
            if is_megatrons:
                del self._waiting[id(weight)]
                if part := _megatron.owned(optimizer, weight.tensor):
                    yield _Stepped(weight, part[1], part[0].state, part[2])
            elif id(weight.tensor) in known or not isinstance(optimizer, torch.optim.Optimizer):
                del self._waiting[id(weight)]
                yield _Stepped(weight, weight.tensor, states)

    def _before(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._running is not None:  # An optimizer inside the one that is stepping.
            return
        self._stepped = list(self._owned_by(optimizer))
        self._running = optimizer
        if not self._stepped:
            return
        self._on_step()
        if isinstance(optimizer, torch.optim.Optimizer):
            _have_stepped[id(optimizer)] = optimizer
        if _megatron.is_optimizer(optimizer):
            self.facts["loss_scale"] = repr(float(optimizer.get_loss_scale()))
        elif (scale := getattr(optimizer, "grad_scale", None)) is not None:
            # A fused optimizer gets gradients that GradScaler has not yet unscaled.
            self.facts["loss_scale"] = repr(float(scale))
        self._gradients_come_late = any(map(callable, (*args[1:], *kwargs.values())))  # A closure.
        for stepped in self._stepped:
            if not self._gradients_come_late:
                self._record_gradient(stepped)
            if (start := self._starts.pop(id(stepped.weight), None)) is not None:
                self._tracer.forget(start)
            if stepped.weight.tensor.requires_grad:
                stepped.before = self._tracer.snapshot(stepped.master)

    def _after(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if self._running is not optimizer:
            return
        self._running = None
        while self._stepped:
            stepped = self._stepped.pop(0)
            if self._gradients_come_late:
                self._record_gradient(stepped)
            if stepped.before is not None:
                self._record_step(stepped)

    def _record_step(self, stepped: _Stepped) -> None:
        for key, value in stepped.states.get(stepped.master, {}).items():
            # State of another shape, such as a step count or a factored moment, has no layout.
            if isinstance(value, torch.Tensor) and value.shape == stepped.master.shape:
                self._tracer.add(
                    stepped.record("state", f".{key}"), _laid_out_as(stepped.master, value)
                )
        self._tracer.add_update(stepped.record("update"), stepped.before, stepped.master)
        self._tracer.add(stepped.record("master"), stepped.master)

    def _record_gradient(self, stepped: _Stepped) -> None:
        parameter = stepped.weight.tensor
        # With Megatron's fused accumulation, `grad` is an uninitialized dummy.
        gradient = getattr(parameter, "main_grad", None)
        gradient = parameter.grad if gradient is None else gradient
        if gradient is not None:
            gradient = _laid_out_as(parameter, gradient)
            values = gradient.view(-1)[slice(*stepped.flat)] if stepped.flat else gradient
            self._tracer.add(stepped.record("gradient"), values)

    def _record_scale(self, scaler: Any) -> None:
        if scaler.is_enabled():
            self.facts["backward_scale"] = repr(float(scaler.get_scale()))

    def _record_norm(self, norm: torch.Tensor) -> None:
        self._tracer.add(capture.Record("", "grad_norm", "", call=self._norms), norm.reshape(()))
        self._norms += 1
