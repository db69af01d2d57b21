"""Module hooks, which hand each call's tensors to the tracer."""

import contextlib
import functools
import inspect
import threading
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ttrace._capture import tap as _tap
from ttrace._capture import tree as _tree
from ttrace._capture.model import Model, Part, Weight
from ttrace._capture.patch import Shield, patched
from ttrace._capture.selection import Selection
from ttrace._errors import error
from ttrace._native import capture
from ttrace.adapters import _megatron, _pytorch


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
    """A hook with its first arguments. A copy of its module shares it."""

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
        self._tracer = tracer
        self._model = model
        self._selection = selection
        self._frames: dict[int, list[Any]] = {}
        self._modules = {part.name for part in model.parts}
        self._unseen = {
            id(weight): (role, weight)
            for role, weights in (("weight", model.parameters), ("buffer", model.buffers))
            for weight in weights
            if selection.has(weight.name)
        }

    def attach(self, shield: Shield, undo: contextlib.ExitStack) -> None:
        """Hooks every module, outside its other hooks: a call is seen as its caller sees it."""
        undo.enter_context(patched(_tap, "receiver", _pytorch.uncompiled(self._tap)))
        held: dict[int, list[Weight]] = {}
        for _, weight in self._unseen.values():
            for module, _ in weight.holders:
                held.setdefault(id(module), []).append(weight)
        # Few objects for each module: a large model's would set off full garbage collections.
        enter, use, leave = (
            _pytorch.uncompiled(shield(hook)) for hook in (self._enter, self._use, self._leave)
        )
        leave = _Bound(leave)
        handles: list[RemovableHandle] = []
        undo.callback(_remove, handles)
        undo.callback(self._frames.clear)  # An interrupted call's frame holds on to the graph.
        for part in self._model.parts:
            module = part.module
            if _megatron.is_placeholder(module):
                continue
            hook = _Bound(enter, part, self._site(part), _megatron.has_fused_norm(module))
            handles.append(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
            handles.append(module.register_forward_hook(leave, always_call=True))
            if id(module) in held:
                # Last of all, after any hook that gathers the weights.
                handles.append(module.register_forward_pre_hook(_Bound(use, held[id(module)])))

    def record_unused_weights(self) -> None:
        """Records the weights whose own modules have not been called, before they change."""
        for _, weight in list(self._unseen.values()):
            self._record_weight(weight, weight.tensor)

    def _record_weight(self, weight: Weight, tensor: torch.Tensor) -> None:
        role, _ = self._unseen.pop(id(weight), (None, None))
        if role is not None and tensor is not None:
            self._tracer.add(capture.Record(weight.owner, role, weight.path, weight.layout), tensor)

    def _use(self, weights: list[Weight], module: torch.nn.Module, _args: Any) -> None:
        frames = self._frames.get(threading.get_ident())
        if not frames or frames[-1] is None:
            return
        for weight in weights:
            for holder, key in weight.holders:
                if holder is module and id(weight) in self._unseen:
                    self._record_weight(weight, getattr(module, key))

    def _site(self, part: Part) -> Any:
        return capture.Site(
            part.name,
            type(part.module).__name__,
            part.chunk,
            self._selection.has_calls(part),
            bool(part.module._parameters),
            *_megatron.promises(part.module),
        )

    def _enter(
        self,
        part: Part,
        site: Any,
        fused_norm: bool,
        module: torch.nn.Module,
        args: Any,
        kwargs: dict[str, Any],
    ) -> None:
        frames = self._frames.setdefault(threading.get_ident(), [])
        ignored = frames[-1] is None if frames else self._is_rehearsal(part)
        frames.append(None)
        if ignored:
            return
        inputs = list(_tree.tensors(_arguments(module, args, kwargs)))
        if inputs and fused_norm:
            inputs[0] = ("~before_norm", inputs[0][1])
        if inputs and (dtype := _pytorch.autocast_dtype(inputs[0][1].device.type)):
            self.facts[f"arithmetic:{dtype}"] = "1"
        frames[-1] = self._tracer.enter(site, inputs)

    def _tap(self, name: str, tensor: torch.Tensor) -> None:
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise error(
                "ttrace.tap needs a name and a tensor",
                f"it got {type(name).__name__} and {type(tensor).__name__}",
                advice="call ttrace.tap(name, tensor) for each tensor",
            )
        frames = self._frames.get(threading.get_ident())
        if frames[-1] is None if frames else _pytorch.pipeline_stage()[1]:
            return
        whole_name = f"{frames[-1].module}.{name}".lstrip(".") if frames else name
        if whole_name in self._modules:
            raise error(f"the tap {whole_name} has the name of a module", advice="choose another")
        if self._selection.has(whole_name):
            self._tracer.tap(name, tensor)

    def _is_rehearsal(self, part: Part) -> bool:
        stage, rehearsing = _pytorch.pipeline_stage()
        if stage is not None:
            self.facts[f"stage:{part.chunk}"] = str(stage)
        return rehearsing

    def _leave(self, _module: torch.nn.Module, _args: Any, output: Any) -> Any:
        frames = self._frames.get(threading.get_ident())
        frame = frames.pop() if frames else None
        if frame is None:
            return None
        substitutes = self._tracer.leave(frame, list(_tree.tensors(output)))
        return _tree.replace(output, iter(substitutes).__next__) if substitutes else None
