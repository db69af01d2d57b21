"""Remembers all that a training step may change, and puts it back in place."""

import collections
import random
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ttrace._errors import error
from ttrace._introspect import is_instance
from ttrace.adapters._registry import current_adapter


class Snapshot:
    """Saves the random generators, and the given objects with the modules, optimizers, containers
    and tensors in them.

    A `state_dict` would not do: it leaves out gradients and plain attributes, and loading one
    replaces tensors and casts an optimizer's state. Here every object keeps its identity, and
    every storage gets its bytes back, so views stay views. Copies are kept in host memory.
    """

    def __init__(self, objects: Iterable[object]) -> None:
        self._adapter = current_adapter()
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}  # Holding an object keeps its id from being reused.
        self._keep(random.getstate, random.setstate)
        self._keep(torch.get_rng_state, torch.set_rng_state)
        if torch.cuda.is_initialized():
            self._keep(torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all)
        if numpy := sys.modules.get("numpy"):
            self._keep(lambda: numpy.random.get_state(legacy=False), numpy.random.set_state)
        self._add(tuple(self._adapter.global_state()))
        for value in objects:
            self._add(value, listed=True)

    def restore(self) -> None:
        """May be called any number of times."""
        for undo in self._undo:
            undo()

    def keeping_optimizers(self) -> AbstractContextManager[Any]:
        """Meanwhile, any other torch optimizer joins the snapshot just before its first step."""
        return register_optimizer_step_pre_hook(lambda optimizer, *_: self._add(optimizer))

    def _keep(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        state = get()
        self._undo.append(lambda: put(state))

    def _is_new(self, value: object) -> bool:
        new = id(value) not in self._seen
        self._seen[id(value)] = value
        return new

    def _add(self, value: Any, *, listed: bool = False) -> None:
        if isinstance(value, torch.Tensor):
            add: Callable[[Any], None] = self._add_tensor
        elif isinstance(value, (dict, list, set, collections.deque, tuple)):
            add = self._add_container
        elif isinstance(value, (torch.Generator, random.Random)) or _is_numpy_generator(value):
            add = self._add_generator
        elif is_instance(value, "numpy", "ndarray") and value.flags.writeable:
            add = self._add_array
        elif listed and not hasattr(value, "__dict__"):
            raise error(
                f"cannot remember the state of a {type(value).__name__}",
                advice="list modules, optimizers, tensors, generators, containers or objects with "
                "attributes under restore=",
            )
        else:
            return self._add(vars(value)) if listed or self._adapter.is_stateful(value) else None
        if self._is_new(value):
            add(value)

    def _add_container(self, container: Any) -> None:
        items: Any = dict(container) if isinstance(container, dict) else list(container)
        if not isinstance(container, tuple):
            self._undo.append(lambda: _restore_items(container, items))
        for item in items.values() if isinstance(items, dict) else items:
            self._add(item)

    def _add_generator(self, generator: Any) -> None:
        if isinstance(generator, random.Random):
            self._keep(generator.getstate, generator.setstate)
        elif hasattr(generator, "get_state"):
            self._keep(generator.get_state, generator.set_state)
        else:
            bits = generator.bit_generator
            self._keep(lambda: bits.state, lambda state: setattr(bits, "state", state))

    def _add_array(self, array: Any) -> None:
        self._keep(array.copy, lambda values: array.__setitem__(..., values))

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise error(
                "cannot calibrate a model whose lazy parameters do not exist yet",
                advice="run one forward pass first",
            )
        self._add(vars(tensor))  # Such as main_grad and main_param.
        if tensor.is_leaf:
            self._keep(lambda: tensor.grad, lambda grad: setattr(tensor, "grad", grad))
            self._add(tensor.grad)
        local = self._adapter.local_tensor(tensor).values
        if local.is_meta:
            return
        if local.layout != torch.strided or type(local) not in (torch.Tensor, torch.nn.Parameter):
            self._keep(local.detach().clone, torch.no_grad()(local.copy_))
            return
        # A step may assign to `data`, which points the tensor at other memory.
        self._keep(lambda: local.data, lambda data: _restore_data(local, data))
        storage = local.untyped_storage()
        if self._is_new(storage):
            copy = torch.UntypedStorage(storage.nbytes()).copy_(storage)
            self._undo.append(lambda: _restore_storage(storage, copy))


def _is_numpy_generator(value: object) -> bool:
    return any(is_instance(value, "numpy.random", name) for name in ("Generator", "RandomState"))


def _restore_items(container: Any, items: Any) -> None:
    """Leaves a container alone that is as it was, since some refuse any change."""

    def identities(some: Any) -> list[int]:
        return [id(item) for item in (*some, *(some.values() if isinstance(some, dict) else ()))]

    if identities(container) != identities(items):
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(items)


def _restore_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if not tensor.is_set_to(data):
        tensor.data = data


def _restore_storage(storage: torch.UntypedStorage, copy: torch.UntypedStorage) -> None:
    if storage.nbytes() != copy.nbytes():
        storage.resize_(copy.nbytes())
    storage.copy_(copy)
