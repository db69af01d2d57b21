"""Moves a model's twins a little along a random direction, for a finite difference."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch

from ttrace._capture.model import Model
from ttrace._native import capture

_STEP = 2.0**-20  # Small enough for few kinks to be crossed, and far above float64's round-off.
_LEAST_SIZE = 0.01  # For a weight that starts at zero.


@torch.no_grad()
def nudge(model: Model, optimizer: Any, patterns: Iterable[str], scale: float) -> None:
    """The direction depends on a weight's name and on its own values, so replicas stay equal."""
    for weight in model.parameters:
        values = weight.local.values
        chosen = any(capture.covers(pattern, weight.name) for pattern in patterns)
        if not chosen or not weight.tensor.requires_grad or not values.is_floating_point():
            continue
        generator = torch.Generator().manual_seed(zlib.crc32(weight.name.encode()))
        direction = torch.randn(
            values.shape, generator=generator, dtype=torch.float64, device="cpu"
        )
        size = values.double().abs() + _LEAST_SIZE
        values.copy_(values.double() + scale * _STEP * size * direction.to(values.device))
    model.adapter.reload_master_weights(optimizer)
