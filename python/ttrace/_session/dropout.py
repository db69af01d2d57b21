"""Turns dropout off, because its masks differ between layouts."""

import contextlib
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

from ttrace._capture.compiled import border_of
from ttrace._capture.dropout_rates import dropout_rates
from ttrace._capture.model import Model


class _TurnedOff(float):
    """A rate of 0 that was more."""


def _mark_dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Drops nothing. Where it would have, the tracer sees the op and records its input."""
    would_drop = training and (p > 0 or isinstance(p, _TurnedOff))
    return torch.dropout(input, 0.0, train=True) if would_drop else input


def turn_off(model: Model, undo: contextlib.ExitStack) -> None:
    """Zeroes the rates that modules and their configurations hold, which fused kernels read too,
    and those that are passed to `dropout` or to attention as arguments."""
    # A subclass of float would break a compiled graph.
    zero = 0.0 if any(border_of(at) is not None for at in model.submodules) else _TurnedOff()
    for module in model.traced.modules:
        for owner, name in dropout_rates(module):
            undo.enter_context(patch.object(owner, name, zero))

    attention: Any = functional.scaled_dot_product_attention

    def without_dropout(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("dropout_p", None)
        return attention(*(0.0 if i == 4 else arg for i, arg in enumerate(args)), **kwargs)

    undo.enter_context(patch.object(functional, "scaled_dot_product_attention", without_dropout))
    undo.enter_context(patch.object(functional, "dropout", _mark_dropout))
