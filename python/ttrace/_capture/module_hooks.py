"""Module hooks, which hand each call's tensors to the tracer."""

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.hooks import RemovableHandle

from ttrace._capture import tap, tree
from ttrace._capture.compiled import CompiledRegions, border_of
from ttrace._capture.hook import Guard, Hook, uncompiled
from ttrace._capture.model import Model, Submodule, Weight
from ttrace._capture.selection import Selection
from ttrace._errors import error
from ttrace._native import capture


@functools.cache
def _argument_names(module_type: Any) -> tuple[list[str], list[str]]:
    """The names of `forward`'s positional parameters, and of all of them."""
    try:
        parameters = list(inspect.signature(module_type.forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return [], []
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return positional, [p.name for p in parameters]


def _arguments(kind: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Named and ordered by the signature, so that the way of passing them makes no difference."""
    positional, names = _argument_names(kind)
    given = {positional[i] if i < len(positional) else str(i): arg for i, arg in enumerate(args)}
    if not kwargs:
        return given
    return given | {name: kwargs[name] for name in (*names, *sorted(kwargs)) if name in kwargs}


def _has_values(tensor: Any, flat_range: tuple[int, int] | None) -> bool:
    return tensor is not None and (flat_range is None or flat_range[0] < flat_range[1])


def _inert_hook() -> tuple[Any, ...]:
    """How to make a hook that does nothing, without ttrace."""
    return getattr, (contextlib.nullcontext(), "__exit__")


class _Bound(functools.partial[Any]):
    """A hook with bound arguments. A copy or a pickle of its module gets one that does nothing."""

    copies: dict[int, Any]  # The memo of each deep copy that was made in the block.

    def __deepcopy__(self, memo: Any) -> Any:
        self.copies[id(memo)] = memo
        make, arguments = _inert_hook()
        return make(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inert_hook()


def _remove(handles: list[RemovableHandle], copies: dict[int, Any]) -> None:
    """Removes the hooks from the modules, and from the deep copies of those."""
    while handles:
        handle = handles.pop()
        for memo in copies.values():
            for hooks in (handle.hooks_dict_ref, *handle.extra_dict_ref):
                memo.get(id(hooks()), {}).pop(handle.id, None)
        handle.remove()
    copies.clear()


class ModuleHooks:
    """Lives for one block."""

    def __init__(
        self, tracer: Any, model: Model, selection: Selection, compiled: CompiledRegions
    ) -> None:
        self._compiled = compiled
        self._stages: dict[str, str] = {}
        # The calls of modules with weights, by the dtype of autocast.
        self._autocast: collections.Counter[torch.dtype | None] = collections.Counter()
        self.taps: set[str] = set()
        self.inputs: set[str] = set()  # The last part of each path of the outermost calls' inputs.
        self._tracer = tracer
        self._model = model
        self._selection = selection
        self._frames: dict[int, list[Any]] = {}  # By thread. An ignored call's frame is None.
        self._modules = {submodule.name for submodule in model.submodules}
        self._unrecorded = {
            id(weight): (role, weight)
            for role, weights in (("weight", model.parameters), ("buffer", model.buffers))
            for weight in weights
            if selection.has(weight.name)
        }
        self._weights = [weight for _, weight in self._unrecorded.values()]

    def attach(self, guard: Guard, undo: contextlib.ExitStack) -> None:
        """Hooks every module, outside its other hooks: a call is seen as its caller sees it."""
        undo.enter_context(patch.object(tap, "receiver", uncompiled(self._tap)))
        held: dict[int, list[Weight]] = {}
        for _, weight in self._unrecorded.values():
            for module, _ in weight.holders:
                held.setdefault(id(module), []).append(weight)
        # Shared by all modules: many new objects would set off full garbage collections.
        enter, record, leave = (
            uncompiled(guard(hook)) for hook in (self._enter, self._record_weights, self._leave)
        )
        copies: dict[int, Any] = {}

        def bind(*arguments: Any) -> _Bound:
            hook = _Bound(*arguments)
            hook.copies = copies
            return hook

        leave = bind(leave)
        handles: list[RemovableHandle] = []
        undo.callback(_remove, handles, copies)
        undo.callback(self._frames.clear)  # An interrupted call's frame holds on to the graph.
        adapter = self._model.adapter
        with_weights = {id(module) for p in self._model.parameters for module, _ in p.holders}
        regions = {id(at): self._compiled.inside(at) for at in self._compiled.regions}
        hidden = {id(at) for inside in regions.values() for at in inside}
        for submodule in self._model.submodules:
            module = submodule.module
            if id(submodule) in hidden or adapter.is_placeholder(module):
                continue
            info = capture.ModuleInfo(
                submodule.name,
                type(module).__name__,
                submodule.chunk,
                self._selection.has_calls(submodule),
                id(module) in with_weights,
                *adapter.declared_placements(module),
            )
            hook = bind(enter, submodule, info, adapter.has_fused_norm(module))
            if id(submodule) in regions:
                modules = (at.module for at in (submodule, *regions[id(submodule)]))
                weights = [weight for inner in modules for weight in held.get(id(inner), ())]
                self._wrap_region(submodule, weights, (hook, leave), guard, undo)
                continue
            hooked = submodule.hooked
            handles.append(hooked.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
            handles.append(hooked.register_forward_hook(leave, always_call=True))
            if id(module) in held:
                # Last of all, after any hook that gathers the weights.
                handles.append(module.register_forward_pre_hook(bind(record, held[id(module)])))

    def _wrap_region(
        self,
        region: Submodule,
        weights: list[Weight],
        hooks: tuple[Hook, Hook],
        guard: Guard,
        undo: contextlib.ExitStack,
    ) -> None:
        """Takes the place of the border's call, because a module may have its hooks compiled too."""
        border: Any = border_of(region)
        call, (enter, leave) = border._compiled_call_impl or border._call_impl, hooks

        @guard
        def record(role: str) -> None:
            for weight in weights:
                if self._unrecorded.get(id(weight), ("",))[0] == role:
                    self._record_weight(weight, *weight.stored)

        def traced_call(*args: Any, **kwargs: Any) -> Any:
            enter(border, args, kwargs)
            record("buffer")
            output = None
            # The compiler runs ops of its own, on tensors without values.
            torch._C._autograd._enable_record_function(False)
            try:
                output = call(*args, **kwargs)
            finally:
                torch._C._autograd._enable_record_function(True)
                record("weight")  # By now, a framework has gathered it.
                leave(border, args, output)
            return output

        undo.callback(vars(border).__setitem__, "_compiled_call_impl", border._compiled_call_impl)
        vars(border)["_compiled_call_impl"] = traced_call

    @property
    def facts(self) -> dict[str, str]:
        """What only the running calls can tell."""
        extent = "partial" if 2 * self._autocast[None] > self._autocast.total() else "1"
        dtypes = (str(dtype).removeprefix("torch.") for dtype in self._autocast if dtype)
        arithmetic = {f"arithmetic:{dtype}": extent for dtype in dtypes}
        return self._stages | arithmetic | self._compiled.facts()

    def record_unused_weights(self) -> None:
        """Records the weights whose own modules have not been called, before they change."""
        for _, weight in list(self._unrecorded.values()):
            self._record_weight(weight, *weight.stored)

    def substitute_weights(self) -> None:
        """Starts an isolated step from the reference's weights and buffers."""
        for record, tensor in self._final_values():
            self._tracer.substitute(record, tensor)

    def record_final_values(self) -> None:
        """Records the weights and buffers as the block leaves them."""
        for record, tensor in self._final_values():
            self._tracer.add(record, tensor)

    def _final_values(self) -> Iterator[tuple[Any, torch.Tensor]]:
        for weight in self._weights:
            tensor, flat_range = weight.stored
            if _has_values(tensor, flat_range) and not torch.nn.parameter.is_lazy(tensor):
                yield weight.record("final_value", flat_range), tensor

    def _record_weight(
        self, weight: Weight, tensor: Any, flat_range: tuple[int, int] | None = None
    ) -> None:
        role, _ = self._unrecorded.pop(id(weight), (None, None))
        if role is not None and _has_values(tensor, flat_range):
            self._tracer.add(weight.record(role, flat_range), tensor)

    def _record_weights(self, weights: list[Weight], module: torch.nn.Module, _args: Any) -> None:
        frames = self._frames.get(threading.get_ident())
        if not frames or frames[-1] is None:
            return
        for weight in weights:
            for holder, key in weight.holders:
                if holder is module and id(weight) in self._unrecorded:
                    used = getattr(module, key, None)
                    # A parameter that is not gathered for this call is left for a later one.
                    if weight.stand_in is None or list(getattr(used, "shape", ())) == weight.shape:
                        self._record_weight(weight, used)

    def _enter(self, at: Submodule, info: Any, fused_norm: bool, _hooked: Any, *call: Any) -> None:
        frames = self._frames.setdefault(threading.get_ident(), [])
        ignored, outermost = self._is_ignored(frames), not frames
        if outermost and self._model.adapter.is_redirected(at.module):
            return
        frames.append(None)
        if ignored:
            return
        self._compiled.note_call(at)
        inputs = list(tree.tensors(_arguments(type(at.module), *call)))
        if inputs and fused_norm:
            inputs[0] = ("~before_norm", inputs[0][1])
        device = inputs[0][1].device.type if inputs else None
        if device:
            casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            dtype = torch.get_autocast_dtype(device) if casts else None
            self._autocast[dtype] += bool(at.module._parameters)
        if outermost:
            self.inputs.update(path.rpartition(".")[2] for path, _ in inputs)
            if (
                stage := self._model.adapter.pipeline_stage(self._model.chunks[at.chunk])
            ) is not None:
                self._stages[f"stage:{at.chunk}"] = str(stage)
        frames[-1] = self._tracer.enter(info, inputs)

    def _tap(self, name: str, tensor: torch.Tensor) -> None:
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise error(
                "ttrace.tap needs a name and a tensor",
                f"it got {type(name).__name__} and {type(tensor).__name__}",
                advice="call ttrace.tap(name, tensor) for each tensor",
            )
        frames = self._frames.get(threading.get_ident())
        if self._is_ignored(frames):
            return
        whole_name = f"{frames[-1].module}.{name}".lstrip(".") if frames else name
        if whole_name in self._modules:
            raise error(f"the tap {whole_name} has the name of a module", advice="choose another")
        if self._selection.has(whole_name):
            self._tracer.tap(name, tensor)
            self.taps.add(whole_name)

    def _is_ignored(self, frames: list[Any] | None) -> bool:
        return frames[-1] is None if frames else self._model.adapter.is_dry_run()

    def _leave(self, _module: torch.nn.Module, _args: Any, output: Any) -> Any:
        frames = self._frames.get(threading.get_ident())
        frame = frames.pop() if frames else None
        if frame is None:
            return None
        results = list(tree.tensors(output))
        if type(output) is not torch.Tensor:
            skips = self._model.adapter.is_by_product
            others = tree.OtherResults(output, skips, with_floats=not frames)
            results += others.tensors
            for path, why in others.opaque.items():
                self._tracer.add_opaque_output(frame, path, why)
        substitutes = self._tracer.leave(frame, results)
        return tree.replace(output, iter(substitutes).__next__) if substitutes else None
