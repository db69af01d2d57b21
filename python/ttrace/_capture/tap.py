"""Marks tensors that are no module's input or output."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch

_Tensor = TypeVar("_Tensor", bound="torch.Tensor")

# Set while a step is traced.
receiver: Callable[[str, torch.Tensor], None] | None = None


def tap(name: str, tensor: _Tensor) -> _Tensor:
    """Records a tensor and its gradient, and returns that same tensor.

    Inside the `forward` of `blocks.0`, the tap "scores" is checked like a child module
    `blocks.0.scores` that returns its input. Outside a traced step it does nothing. Both runs need
    the same taps. A name has letters, digits and underscores. A leaf's gradient is not recorded.

    Raises:
        TraceError: In a traced step, the name is malformed or a module's, or `tensor` is none.
    """
    if receiver is not None:
        receiver(name, tensor)
    return tensor
