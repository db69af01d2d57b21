"""A mutant at work on one rank: when it acts, and what it does to tensors and collectives."""

import math
from collections.abc import Callable
from typing import Any

import torch
from groups import Group
from mutant import Mutant
from torch import Tensor, nn

Change = Callable[[Tensor], Tensor]
TYPICAL_GRADIENT = 1e-3


class Through(torch.autograd.Function):
    """Applies one function to a tensor, and another to its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Change, backward: Change) -> Tensor:
        ctx.change = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.change(gradient), None, None


def rounded(x: Tensor, dtype: str) -> Tensor:
    """Loses digits but no range: a power of two first brings the values into that of `dtype`."""
    scale = 2.0 ** (7 - math.frexp(x.abs().max().item())[1])
    return (x * scale).float().to(getattr(torch, dtype)).to(x.dtype) / scale


class Fault:
    """Does nothing without a mutant. The training loop keeps `step` up to date."""

    def __init__(self, mutant: Mutant | None, group: Group) -> None:
        self.mutant, self.group = mutant, group
        self.step = 0
        self.target: object = None  # The module or tensor at the mutant's place.
        self._whole_model = False
        self._noise = torch.Generator().manual_seed(mutant.seed if mutant else 0)

    def attach(self, model: nn.Module) -> None:
        """Finds the mutant's place. A distortion there becomes the last op of that module."""
        if self.mutant is None:
            return
        places = dict([*model.named_modules(), *model.named_parameters(), *model.named_buffers()])
        self.target = places[self.mutant.place]
        self._whole_model = self.target is model
        if self.mutant.kind.startswith("output-"):
            self.target.register_forward_hook(self._distort_output)

    def acts(self, kind: str, place: object = None, any_rank: bool = False) -> bool:
        """Whether a fault of this kind is on now, and at this module or tensor if one is given."""
        m = self.mutant
        if m is None or m.kind != kind or self.step < m.first_step:
            return False
        here = place is None or place is self.target or self._whole_model
        return here and (any_rank or m.rank in (None, self.group.rank))

    def begins(self, kind: str, place: object = None) -> bool:
        """Like `acts`, but only in the fault's first step."""
        return self.acts(kind, place) and self.step == self.mutant.first_step

    def vary(self, kind: str, module: nn.Module, compute: Callable[[bool], Tensor]) -> Tensor:
        """Calls `compute(wrong)`. A backward fault has the right values and the wrong derivative."""
        if not self.acts(kind, module):
            return compute(False)
        if not self.mutant.backward:
            return compute(True)
        right = compute(False).detach()
        return Through.apply(compute(True), lambda _: right.clone(), torch.clone)

    def distort(self, x: Tensor, typical: float = 1.0) -> Tensor:
        """Applies the distortion that ends the kind's name. An offset is a share of `typical`."""
        m = self.mutant
        dim = max(x.dim() - 2, 0)  # Tokens, rows of pixels, or rows of a weight.
        token = m.seed % (x.shape[dim] - 1) if x.shape[dim] > 1 else 0
        match m.kind.partition("-")[2]:
            case "scale":
                return x * m.factor
            case "offset":
                return x + m.size * typical
            case "noise":
                noise = torch.randn(x.shape, generator=self._noise).to(x.dtype)
                return x + noise * (m.size * x.detach().square().mean().sqrt())
            case "lost-token":
                return x.index_fill(dim, torch.tensor([token]), 0)
            case "rolled":
                return x.roll(1, dim)
            case "swapped-tokens":
                order = list(range(x.shape[dim]))
                order[token : token + 2] = token + 1, token
                return x.index_select(dim, torch.tensor(order))
            case "coarse":
                return Through.apply(x, lambda x: rounded(x, m.variant), torch.clone)
        raise ValueError(f"{m.kind} is no distortion")

    def _distort_output(self, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        if not self.acts(self.mutant.kind):
            return output
        if self.mutant.backward:
            return Through.apply(output, torch.clone, lambda g: self.distort(g, TYPICAL_GRADIENT))
        return self.distort(output)

    def reduce(self, x: Tensor, kind: str, place: object, mean: bool = False) -> Tensor:
        """A sum or mean over two ranks. A rank that drops it alone takes part, so none hangs."""
        group, divisor = self.group, 2 if mean else 1
        if not self.acts(kind, place, any_rank=True):
            return group.reduce(x) / divisor
        match self.mutant.variant:
            case "dropped" if self.mutant.rank is None:
                return x.clone()
            case "dropped":
                total = group.reduce(x) / divisor
                return x.clone() if self.acts(kind) else total
            case "doubled":
                return group.reduce(group.reduce(x)) / divisor
            case "mean-for-sum":
                return group.reduce(x) / 2
            case "sum-for-mean":
                return group.reduce(x)
            case "max":
                return group.reduce(x, maximum=True)
        raise ValueError(f"{self.mutant.variant} is no fault of a collective")
