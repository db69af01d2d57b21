"""Finds the parameters of which a script keeps master copies by hand."""

from collections.abc import Sequence

import torch

from ttrace._capture.model import Weight

_SAMPLE = 256


def _sample(weight: Weight, tensor: torch.Tensor) -> torch.Tensor:
    values = weight.adapter.local_tensor(tensor).values.detach()
    return values.flatten()[:_SAMPLE].to("cpu", torch.float64)


def pair_masters(
    masters: Sequence[torch.Tensor], weights: Sequence[Weight]
) -> list[tuple[Weight, torch.Tensor]]:
    """A master has its weight's shape, and its values but for rounding. Nothing is paired unless
    each master is. Weights that are alike, such as zero biases, are paired in order."""
    free = [(weight, _sample(weight, weight.tensor)) for weight in weights]
    pairs = []
    for master in masters:
        for index, (weight, values) in enumerate(free):
            if weight.tensor.shape != master.shape:
                continue
            if torch.allclose(_sample(weight, master), values, rtol=0.02, atol=1e-7):
                pairs.append((free.pop(index)[0], master))
                break
        else:
            return []
    return pairs
