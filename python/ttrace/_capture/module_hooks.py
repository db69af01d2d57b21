"""Module hooks, which hand each call's tensors to the tracer."""

import contextlib
import functools
import inspect
import threading
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.hooks import RemovableHandle

from ttrace._capture import tap, tree
from ttrace._capture.hook import Guard, uncompiled
from ttrace._capture.model import Model, Weight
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


def _arguments(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Named and ordered by the signature, so that the way of passing them makes no difference."""
    kind: Any = type(module)
    positional, names = _argument_names(kind)
    given = {positional[i] if i < len(positional) else str(i): arg for i, arg in enumerate(args)}
    if not kwargs:
        return given
    return given | {name: kwargs[name] for name in (*names, *sorted(kwargs)) if name in kwargs}


class _Bound(functools.partial[Any]):
    """A hook with bound arguments. A deep copy of its module shares it."""

    def __deepcopy__(self, _memo: Any) -> "_Bound":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled module gets a hook that does nothing, and that loads without ttrace."""
        return getattr, (contextlib.nullcontext(), "__exit__")


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


class ModuleHooks:
    """Lives for one block. `facts` gathers what only the running calls can tell."""

    def __init__(self, tracer: Any, model: Model, selection: Selection) -> None:
        self.facts: dict[str, str] = {}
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
        leave = _Bound(leave)
        handles: list[RemovableHandle] = []
        undo.callback(_remove, handles)
        undo.callback(self._frames.clear)  # An interrupted call's frame holds on to the graph.
        adapter = self._model.adapter
        for submodule in self._model.submodules:
            module = submodule.module
            if adapter.is_placeholder(module):
                continue
            info = capture.ModuleInfo(
                submodule.name,
                type(module).__name__,
                submodule.chunk,
                self._selection.has_calls(submodule),
                bool(module._parameters),
                *adapter.declared_placements(module),
            )
            hook = _Bound(enter, submodule.chunk, info, adapter.has_fused_norm(module))
            handles.append(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
            handles.append(module.register_forward_hook(leave, always_call=True))
            if id(module) in held:
                # Last of all, after any hook that gathers the weights.
                handles.append(module.register_forward_pre_hook(_Bound(record, held[id(module)])))

    def record_unused_weights(self) -> None:
        """Records the weights whose own modules have not been called, before they change."""
        for _, weight in list(self._unrecorded.values()):
            self._record_weight(weight, weight.tensor)

    def _record_weight(self, weight: Weight, tensor: torch.Tensor) -> None:
        role, _ = self._unrecorded.pop(id(weight), (None, None))
        if role is not None and tensor is not None:
            record = capture.Record(weight.owner, role, weight.path, weight.placement)
            self._tracer.add(record, tensor)

    def _record_weights(self, weights: list[Weight], module: torch.nn.Module, _args: Any) -> None:
        frames = self._frames.get(threading.get_ident())
        if not frames or frames[-1] is None:
            return
        for weight in weights:
            for holder, key in weight.holders:
                if holder is module and id(weight) in self._unrecorded:
                    self._record_weight(weight, getattr(module, key))

    def _enter(self, chunk: int, info: Any, fused_norm: bool, *call: Any) -> None:
        frames = self._frames.setdefault(threading.get_ident(), [])
        ignored, outermost = self._is_ignored(frames), not frames
        frames.append(None)
        if ignored:
            return
        inputs = list(tree.tensors(_arguments(*call)))
        if inputs and fused_norm:
            inputs[0] = ("~before_norm", inputs[0][1])
        device = inputs[0][1].device.type if inputs else None
        if device and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            dtype = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
            self.facts[f"arithmetic:{dtype}"] = "1"
        if outermost:
            self.inputs.update(path.rpartition(".")[2] for path, _ in inputs)
            if (stage := self._model.adapter.pipeline_stage(self._model.chunks[chunk])) is not None:
                self.facts[f"stage:{chunk}"] = str(stage)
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
        substitutes = self._tracer.leave(frame, list(tree.tensors(output)))
        return tree.replace(output, iter(substitutes).__next__) if substitutes else None
