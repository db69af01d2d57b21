"""Finds the tensors in a module's arguments and results.

`torch.utils._pytree` would give other paths: it opens no unregistered dataclass or subclass of a
container, opens whatever the job has registered, and has no bound on a container that holds itself.
"""

import collections
import copy
import dataclasses
import enum
import numbers
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ttrace._introspect import is_instance

_MAX_DEPTH = 8
_MAX_OBJECTS = 10_000
# By NumPy's kind of number: a dtype that torch has too.
_WIDEST = {"b": "bool", "i": "int64", "u": "int64", "f": "float64", "c": "complex128"}
# These hold no result of a call.
_INERT = (
    *(type(None), type, str, bytes, numbers.Number, enum.Enum, range, slice, types.ModuleType),
    *(torch.nn.Module, torch.nn.Parameter, torch.dtype, torch.device, torch.Generator),
    *(torch.Stream, torch.Event),
)


def _children(value: Any) -> list[tuple[Any, Any]]:
    if value is None:
        return []
    if isinstance(value, (dict, Mapping)):  # The first spares most values the slow test.
        return list(value.items())
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return []


def _is_activation(value: Any) -> bool:
    # A parameter that is passed around, as a linear's deferred bias is, is recorded as a weight.
    return type(value) is torch.Tensor or (
        isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
    )


def tensors(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor with its dotted path, in a fixed order."""
    if _is_activation(value):
        yield path, value
    elif depth < _MAX_DEPTH:
        for key, child in _children(value):
            yield from tensors(child, f"{path}.{key}" if path else str(key), depth + 1)


def _attributes(value: Any) -> list[tuple[str, Any]] | None:
    """None if the object keeps its state out of sight, as a closure or a C extension does."""
    if isinstance(value, (collections.deque, set, frozenset)):
        return [(str(index), item) for index, item in enumerate(value)]
    slots = [
        name
        for kind in type(value).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(kind)
    ]
    if isinstance(value, types.FunctionType) or not (slots or hasattr(value, "__dict__")):
        return None
    named = [(name, getattr(value, name, None)) for name in slots]
    return [*getattr(value, "__dict__", {}).items(), *named]


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or is_instance(value, "numpy", "floating")


def _is_inert(value: Any) -> bool:
    if is_instance(value, "numpy", "ndarray"):
        return value.dtype.kind in "SU"
    return isinstance(value, _INERT) or any(
        is_instance(value, "torch.distributed", name) for name in ("Work", "ProcessGroup")
    )


class OtherResults:
    """What a call returns beside `tensors`: tensors inside other objects, NumPy arrays and, if
    `with_floats`, Python's floats. `opaque` says by path why the rest cannot be captured."""

    def __init__(self, value: Any, skips: Callable[[Any], bool], *, with_floats: bool) -> None:
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.opaque: dict[str, str] = {}
        self._skips = skips
        self._with_floats = with_floats
        self._opened: set[int] = set()
        self._search(value, (), inside_object=False)

    def _search(self, value: Any, keys: tuple[Any, ...], *, inside_object: bool) -> None:
        if value is None or (_is_activation(value) and not inside_object):
            return
        path = ".".join(map(str, keys))
        if (tensor := self._as_tensor(value)) is not None:
            self.tensors.append((path, tensor))
            return
        if _is_inert(value) or id(value) in self._opened or self._skips(value):
            return
        children: Any = _children(value)
        is_object = not children and not isinstance(value, (Mapping, list, tuple))
        if is_object:
            children = _attributes(value)
        kind = type(value).__name__
        if children is None:
            if not inside_object:  # An object's attributes may be locks, files and the like.
                self.opaque[path] = f"it is a {kind}, which ttrace cannot look into"
        elif children and (len(keys) >= _MAX_DEPTH or len(self._opened) >= _MAX_OBJECTS):
            self.opaque[path] = f"it is a {kind} that lies too deep in the result"
        else:
            self._opened.add(id(value))
            for key, child in children:
                self._search(child, (*keys, key), inside_object=inside_object or is_object)

    def _as_tensor(self, value: Any) -> torch.Tensor | None:
        if _is_activation(value):
            return value
        if is_instance(value, "numpy", "ndarray") and value.dtype.kind in _WIDEST:
            return torch.from_numpy(value.astype(_WIDEST[value.dtype.kind], order="C"))
        if not self._with_floats:
            return None
        items = value if isinstance(value, (list, tuple)) else [value]
        if items and all(map(_is_float, items)):
            return torch.tensor(value, dtype=torch.float64, device="cpu")
        return None


def replace(value: Any, substitute: Callable[[], torch.Tensor], depth: int = 0) -> Any:
    """The same structure with `substitute()` in place of each tensor, in the order of `tensors`."""
    if _is_activation(value):
        return substitute()
    children = _children(value) if depth < _MAX_DEPTH else []
    new = {key: replace(child, substitute, depth + 1) for key, child in children}
    changed = {key: new[key] for key, child in children if new[key] is not child}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list(new.values()))
    result = copy.copy(value)
    for key, child in changed.items():
        if isinstance(value, (Mapping, list)):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result
