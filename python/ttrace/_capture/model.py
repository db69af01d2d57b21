"""Names a model's modules and parameters as the unwrapped, unsharded model has them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import nn

from ttrace._errors import error
from ttrace._native import capture
from ttrace.adapters import Adapter, LocalTensor, TracedModel
from ttrace.adapters._registry import current_adapter


@dataclasses.dataclass
class Submodule:
    """A module of the model, or the root of one of its pipeline chunks."""

    name: str
    module: nn.Module
    chunk: int
    inside_layer: bool
    hooked: nn.Module  # The module, or the wrapper that calls its `forward`.
    wrappers: list[nn.Module]  # The outermost first.


@dataclasses.dataclass
class Weight:
    """A parameter or a buffer, which is `path` of the module `owner` in the unsharded model."""

    owner: str
    path: str
    holders: list[tuple[nn.Module, str]]  # Tied weights have several.
    placement: str
    adapter: Adapter
    stand_in: Any = None  # For a parameter that its module does not keep.

    @property
    def name(self) -> str:
        return _join(self.owner, self.path)

    @property
    def tensor(self) -> Any:
        """Looked up each time, because FSDP swaps a parameter for its gathered copy and back."""
        return getattr(*self.holders[0], None) if self.stand_in is None else self.stand_in

    @property
    def stored(self) -> tuple[Any, tuple[int, int] | None]:
        """What this rank has of it between steps, and its range if that is a flat part."""
        stored = None if self.stand_in is None else self.adapter.stored_parameter(self.stand_in)
        return (self.tensor, None) if stored is None else (stored.values, stored.flat_range)

    @property
    def shape(self) -> list[int]:
        stored = None if self.stand_in is None else self.adapter.stored_parameter(self.stand_in)
        return list((stored or self.tensor).shape)

    @property
    def local(self) -> LocalTensor:
        return self.adapter.local_tensor(self.stored[0])

    def record(self, role: str, flat_range: tuple[int, int] | None = None, suffix: str = "") -> Any:
        """The tracer's record for one of its tensors."""
        shape = self.shape if flat_range else []
        return capture.Record(
            self.owner, role, self.path + suffix, self.placement, shape, flat_range
        )


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def chunks_of(model: Any) -> list[nn.Module]:
    """The `model` argument of `trace` as a list of pipeline chunks. Refuses anything else."""
    chunks = list(model) if isinstance(model, (list, tuple)) else [model]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise error(
            "ttrace.trace needs a torch.nn.Module or a list of them",
            f"it got {', '.join(type(chunk).__name__ for chunk in chunks) or 'an empty list'}",
            advice="pass the model, or this rank's pipeline chunks, as the first argument",
        )
    return chunks


class Model:
    """This rank's chunks, walked once."""

    def __init__(self, model: nn.Module | Sequence[nn.Module]) -> None:
        self.adapter = current_adapter()
        self.submodules: list[Submodule] = []
        self.aliases: dict[str, str] = {}  # From a tied weight's other names to its first.
        self._wrappers: list[nn.Module] = []
        self._parameters: dict[int, Weight] = {}
        self._buffers: dict[int, Weight] = {}
        self.chunks: list[nn.Module] = []
        for index, chunk in enumerate(chunks_of(model)):
            root, hooked, wrappers = self._unwrap(chunk)
            self.chunks.append(root)
            self._walk(
                Submodule("", root, index, False, hooked, wrappers), {}, set(), is_layer=False
            )
        self.parameters = list(self._parameters.values())
        self.buffers = list(self._buffers.values())
        self.traced = TracedModel(self.chunks, [s.module for s in self.submodules], self._wrappers)

    def _unwrap(self, module: nn.Module) -> tuple[nn.Module, nn.Module, list[nn.Module]]:
        """The innermost module, the one to hook, and the wrappers."""
        hooked, first = module, len(self._wrappers)
        while (inner := self.adapter.wrapped_module(module)) is not None:
            self._wrappers.append(module)
            hooked = hooked if self.adapter.skips_hooks(module) else inner
            module = inner
        return module, hooked, self._wrappers[first:]

    def _walk(
        self, at: Submodule, ancestors: dict[str, nn.Module], seen: set[int], *, is_layer: bool
    ) -> None:
        module = at.module
        if id(module) in seen:
            for key, parameter in module.named_parameters():
                self._alias(_join(at.name, key), self._parameters.get(id(parameter)))
            return
        seen.add(id(module))
        self.submodules.append(at)
        self._add_weights(self._parameters, at, self.adapter.own_parameters(module, self._wrappers))
        self._add_weights(self._buffers, at, module._buffers)
        ancestors = {**ancestors, at.name: module}
        holds_layers = isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
        for key, wrapper in module._modules.items():
            if wrapper is not None:
                child, hooked, wrappers = self._unwrap(wrapper)
                name = self.adapter.module_name(_join(at.name, key), child, ancestors)
                below = Submodule(
                    name, child, at.chunk, at.inside_layer or is_layer, hooked, wrappers
                )
                self._walk(below, ancestors, seen, is_layer=holds_layers and key.isdigit())

    def _add_weights(self, found: dict[int, Weight], at: Submodule, tensors: Any) -> None:
        for key, tensor in tensors.items():
            if tensor is None:
                continue
            owner, path = self.adapter.parameter_name(at.name, key, self.chunks[at.chunk])
            if id(tensor) not in found:
                placement = self.adapter.parameter_placement(at.module, tensor)
                stand_in = None if self.adapter.stored_parameter(tensor) is None else tensor
                found[id(tensor)] = Weight(owner, path, [], placement, self.adapter, stand_in)
            found[id(tensor)].holders.append((at.module, key))
            self._alias(_join(owner, path), found[id(tensor)])

    def _alias(self, name: str, weight: Weight | None) -> None:
        if weight is not None and weight.name != name:
            self.aliases[name] = weight.name
