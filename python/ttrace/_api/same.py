"""`ttrace.assert_same`. It imports torch only when it is called."""

from collections.abc import Callable
from typing import Any


def assert_same(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: Any,
    *,
    backward: bool = True,
) -> None:
    """Checks a kernel against a plain one, with no tolerance to choose.

    The reference is also run in float64. The candidate may be only a few times as far from that
    result as the reference is. It must also leave its inputs alone, write all of its output, and
    follow a change of its inputs.

    Args:
        reference: A function or a module of PyTorch's own ops.
        candidate: The function or module to check. A module must have the reference's weights.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments. They stay unchanged.
        backward: Whether to check the gradients of the parameters too, and of the inputs that
            require one. If none does, those of all floating-point inputs are checked.

    Raises:
        AssertionError: The candidate differs. The message names the result, and both errors.
        TraceError: The two cannot be compared.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    from ttrace._kernels.check import first_fault

    if (fault := first_fault(reference, candidate, inputs, backward=backward)) is not None:
        raise AssertionError(fault)
