"""Names a model's modules and parameters as the unwrapped, unsharded model has them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ttrace._errors import error
from ttrace.adapters import _megatron, _pytorch


@dataclasses.dataclass
class Part:
    """A module of the model."""

    name: str
    module: nn.Module
    chunk: int
    inside_layer: bool


@dataclasses.dataclass
class Weight:
    """A parameter or a buffer."""

    owner: str
    path: str
    holders: list[tuple[nn.Module, str]]  # Tied weights have several.
    layout: str

    @property
    def name(self) -> str:
        """The name in the unsharded model."""
        return _join(self.owner, self.path)

    @property
    def tensor(self) -> Any:
        """Looked up each time, because FSDP swaps a parameter for its gathered copy and back."""
        module, key = self.holders[0]
        return getattr(module, key)


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


class Model:
    """This rank's chunks, walked once."""

    def __init__(self, model: nn.Module | Sequence[nn.Module]) -> None:
        chunks: list[Any] = list(model) if isinstance(model, (list, tuple)) else [model]
        if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
            raise error(
                "ttrace.trace needs a torch.nn.Module or a list of them",
                f"it got {', '.join(type(chunk).__name__ for chunk in chunks) or 'an empty list'}",
                advice="pass the model, or this rank's pipeline chunks, as the first argument",
            )
        self.parts: list[Part] = []
        self.wrappers: list[nn.Module] = []
        self.roots: list[nn.Module] = []
        self.aliases: dict[str, str] = {}
        self._parameters: dict[int, Weight] = {}
        self._buffers: dict[int, Weight] = {}
        for index, chunk in enumerate(chunks):
            self.roots.append(self._unwrap(chunk))
            self._walk(Part("", self.roots[-1], index, False), set(), is_layer=False)
        self.parameters = list(self._parameters.values())
        self.buffers = list(self._buffers.values())

    def _unwrap(self, module: nn.Module) -> nn.Module:
        while True:
            inner = _pytorch.wrapped(module)
            inner = _megatron.wrapped(module) if inner is None else inner
            if inner is None:
                return module
            self.wrappers.append(module)
            module = inner

    def _walk(self, part: Part, seen: set[int], *, is_layer: bool) -> None:
        module = part.module
        if id(module) in seen:
            for key, parameter in module.named_parameters():
                self._alias(_join(part.name, key), self._parameters.get(id(parameter)))
            return
        seen.add(id(module))
        self.parts.append(part)
        for found, tensors in (
            (self._parameters, module._parameters),
            (self._buffers, module._buffers),
        ):
            for key, tensor in tensors.items():
                if tensor is not None:
                    self._add_weight(found, part, key, tensor)
        holds_layers = isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
        for key, wrapper in module._modules.items():
            if wrapper is None:
                continue
            child = self._unwrap(wrapper)
            name = _megatron.child_name(self.parts, part, key, child) or _join(part.name, key)
            self._walk(
                Part(name, child, part.chunk, part.inside_layer or is_layer),
                seen,
                is_layer=holds_layers and key.isdigit(),
            )

    def _add_weight(
        self, found: dict[int, Weight], part: Part, key: str, tensor: torch.Tensor
    ) -> None:
        owner, path = _megatron.weight_name(self.roots[part.chunk], part.name, key)
        if id(tensor) in found:
            found[id(tensor)].holders.append((part.module, key))
            self._alias(_join(owner, path), found[id(tensor)])
        else:
            layout = _megatron.weight_layout(part.module, tensor)
            found[id(tensor)] = Weight(owner, path, [(part.module, key)], layout)

    def _alias(self, name: str, weight: Weight | None) -> None:
        if weight is not None and weight.name != name:
            self.aliases[name] = weight.name
