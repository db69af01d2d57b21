"""Finds the tensors in a module's arguments and results.

`torch.utils._pytree` would give other paths: it opens no unregistered dataclass or subclass of a
container, opens whatever the job has registered, and has no bound on a container that holds itself.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_MAX_DEPTH = 8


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
