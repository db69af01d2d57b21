"""Masks the logits that only this run's vocabulary is padded with."""

import contextlib
import functools
from typing import Any

import torch

from ttrace._capture.model import Model


def mask(model: Model, size: int, kept: int, undo: contextlib.ExitStack) -> None:
    """Of `size` logits, those from `kept` on become minus infinity."""
    for chunk in model.chunks:
        if (found := model.adapter.output_layer(chunk, size)) is not None:
            layer, first = found
            undo.enter_context(
                layer.register_forward_hook(functools.partial(_masked, size, kept, first))
            )


def _masked(size: int, kept: int, first: int, _layer: Any, _inputs: Any, output: Any) -> Any:
    logits = output[0] if isinstance(output, tuple) else output
    if type(logits) is not torch.Tensor:
        return output
    ids = torch.arange(logits.shape[-1], device=logits.device)
    gathered = logits.shape[-1] == size
    logits = logits.masked_fill(ids + (0 if gathered else first) >= kept, float("-inf"))
    return (logits, *output[1:]) if isinstance(output, tuple) else logits
