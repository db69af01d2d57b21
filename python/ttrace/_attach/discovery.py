"""Finds the model that a script trains, from its optimizers and the first module that it calls."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ttrace._introspect import live_instances
from ttrace.adapters._registry import current_adapter


@dataclasses.dataclass
class Training:
    """What the script would pass to `ttrace.trace`."""

    chunks: list[nn.Module]
    optimizer: Any
    from_adapter: bool = False  # The optimizer is a framework's, and its `step` ends the step.

    def __post_init__(self) -> None:
        self.module_ids = {id(module) for chunk in self.chunks for module in chunk.modules()}


class Unattached:
    """Follows one parameter of a module that is called with gradients, and that no optimizer holds."""

    _SAMPLE = 1024

    def __init__(self, module: nn.Module, parameter: torch.Tensor) -> None:
        self.name = type(module).__name__
        self._parameter = parameter
        self._values: torch.Tensor | None = None  # As they were when its first gradient came.
        parameter.register_hook(self._note_gradient)

    @classmethod
    def of(cls, module: nn.Module) -> "Unattached | None":
        """None if the module has nothing to train."""
        trained = [p for p in module.parameters() if type(p) is nn.Parameter and p.requires_grad]
        return cls(module, trained[-1]) if trained else None

    @property
    def has_gradient(self) -> bool:
        return self._values is not None

    def has_learned(self) -> bool:
        return self._values is not None and not torch.equal(self._values, self._sample())

    def _sample(self) -> torch.Tensor:
        return (
            self._parameter.detach().flatten()[: self._SAMPLE].to("cpu", torch.float64, copy=True)
        )

    def _note_gradient(self, _gradient: torch.Tensor) -> None:
        if self._values is None:
            self._values = self._sample()


def held_by(optimizers: Iterable[Any]) -> dict[int, None]:
    """The ids of the parameters that these torch optimizers train, in their order."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return {id(p): None for group in groups for p in group["params"] if p.requires_grad}


def find_training(called: nn.Module | None, optimizers: list[Any]) -> Training | None:
    """None unless an optimizer trains `called`. Without `called`, only the optimizers are used."""
    adapter = current_adapter()
    if called is not None and (optimizer := adapter.find_optimizer(called)) is not None:
        return Training(adapter.find_chunks(called) or [called], optimizer, from_adapter=True)
    held = held_by(optimizers)
    if not held or (called is not None and not _trained_in(called, held)):
        return None
    chunks = (called is not None and adapter.find_chunks(called)) or _outermost_modules(
        called, held, optimizers
    )
    if not chunks:
        return None
    inside = {key for chunk in chunks for key in _trained_in(chunk, held)}
    return Training(chunks, next(o for o in optimizers if not inside.isdisjoint(held_by([o]))))


def outermost_holder(called: nn.Module) -> nn.Module:
    """The largest module around it. A script may call `model.forward`, which is not seen."""
    modules = live_instances("torch.nn", "Module", collect=True)
    holders = (
        m for m in modules if "_modules" in vars(m) and any(c is called for c in m.modules())
    )
    return max(holders, key=lambda module: len(list(module.modules())), default=called)


def _trained_in(module: nn.Module, held: dict[int, None]) -> set[int]:
    return held.keys() & map(id, module.parameters())


def _outermost_modules(
    called: nn.Module | None, held: dict[int, None], optimizers: list[Any]
) -> list[nn.Module]:
    """`called` if it holds all that is trained, and otherwise the outermost modules that do."""
    if called is not None and len(_trained_in(called, held)) == len(held):
        return [called]
    modules = [
        module
        for module in live_instances("torch.nn", "Module", collect=True)
        if "_modules" in vars(module)
    ]
    children = {id(child) for module in modules for child in module.children()}
    shares = [(top, _trained_in(top, held)) for top in modules if id(top) not in children]
    places = {key: place for place, key in enumerate(held)}
    left = set(held)
    chosen: dict[int, nn.Module] = {}
    for top, share in sorted(shares, key=lambda pair: -len(pair[1])):
        if share & left:
            chosen[min(places[key] for key in share & left)] = top
            left -= share
    tops = [chosen[place] for place in sorted(chosen)]
    if chosen and left:  # Parameters in no module, such as a temperature, get a new one.
        tops.append(nn.Module())
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        loose = (p for group in groups for p in group["params"] if id(p) in left)
        tops[-1]._parameters.update((str(i), p) for i, p in enumerate(loose))
    # As chunks, separate models would be taken for the stages of a pipeline.
    return [nn.ModuleList(tops)] if len(tops) > 1 else tops
