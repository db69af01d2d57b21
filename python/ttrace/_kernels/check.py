"""Holds a kernel's results to the reference's, and says what is wrong with the first that fails."""

import ctypes
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from ttrace import _core
from ttrace._errors import error
from ttrace._kernels.runs import SEED, Kernel, Results, poisoned_memory

_STATISTICS = ("error", "scale error", "worst row's error")
_FILL = 900  # A mask of this size would drown the other elements in the norm.
_NOT_A_KERNEL = 0.25  # A reference that is so far from its float64 result vouches for nothing.


@torch.inference_mode(False)
def first_fault(
    reference: Callable[..., Any], candidate: Callable[..., Any], inputs: Any, *, backward: bool
) -> str | None:
    """None if the candidate passes."""
    ours = Kernel(reference, inputs)
    theirs, exact = Kernel(candidate, inputs, ours), Kernel(reference, inputs, ours, exact=True)
    given = ours.given
    floats = [name for name, tensor in given.items() if tensor.is_floating_point()]
    wanted = [name for name in floats if given[name].requires_grad] or floats
    chosen = wanted if backward else None

    expected = _expect(ours, exact, given, chosen)
    first = theirs.run(given, chosen)
    with poisoned_memory():
        poisoned = theirs.run(given, chosen)
    if fault := expected.unwritten(first, poisoned) or expected.fault_in(first):
        return fault
    other = {name: _changed(t) if name in floats else t for name, t in given.items()}
    try:
        expected = _expect(ours, exact, other, chosen)
    except Exception:  # They are no valid inputs, as a matrix that is no longer positive definite.
        return None
    second = theirs.run(other, chosen)
    fault = expected.fault_in(second)
    if fault and any(torch.equal(first[n], t) for n, t in second.items() if f"'s {n} " in fault):
        return f"the candidate returns a cached result: its inputs changed, and it did not\n{fault}"
    return fault and f"with other values in the same inputs, {fault}"


def _changed(tensor: torch.Tensor) -> torch.Tensor:
    """Other values of the same signs and about the same size, which no normalization takes back."""
    if 0 in tensor.stride():
        return tensor
    generator = torch.Generator().manual_seed(SEED - 1)
    factors = 1 - torch.rand(tensor.shape, generator=generator) / 4
    return (tensor.detach().double() * factors.to(tensor.device)).to(tensor.dtype)


@dataclasses.dataclass
class _Expected:
    reference: Results
    exact: Results
    dtype: torch.dtype  # The coarsest of the inputs and the parameters.
    reduction: int

    def unwritten(self, plain: Results, poisoned: Results) -> str | None:
        for name, values in poisoned.items():
            if name not in self.reference or values.shape != self.reference[name].shape:
                continue
            count = int((_is_poison(values) & ~_is_poison(self.reference[name])).sum())
            if count and not torch.equal(_is_poison(values), _is_poison(plain[name])):
                return f"the candidate leaves {count} of the {values.numel()} elements of its {name} unwritten"
        return None

    def fault_in(self, results: Results) -> str | None:
        for name in results:
            if name.endswith("after the call") and name not in self.reference:
                return f"the candidate writes to its {name.removesuffix(' after the call')}, and the reference does not"
            if name.startswith("output") and name not in self.reference:
                return "the candidate returns another number of tensors than the reference"
        for name in (*self.reference, *(name for name in results if name not in self.reference)):
            if name not in results and name.startswith("buffer"):
                continue
            if name not in results and (name.startswith("output") or self.reference[name].any()):
                advice = "; pass backward=False if it has no backward pass" * name.startswith(
                    "grad"
                )
                return f"the candidate gives no {name}{advice}"
            if name in results and (fault := self._fault(name, results[name])):
                return f"the candidate's {name} {fault}"
        return None

    def _fault(self, name: str, theirs: torch.Tensor) -> str | None:
        ours = self.reference.get(name, torch.zeros_like(theirs))
        if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            return f"is {theirs.dtype} of {list(theirs.shape)}, and the reference's {ours.dtype} of {list(ours.shape)}"
        exact = self.exact.get(name, ours)
        if not (ours.is_floating_point() or ours.is_complex()):
            wrong = int(((theirs != ours) & (theirs != exact)).sum())
            return f"differs in {wrong} of its {ours.numel()} elements" if wrong else None
        own, found, limits = self.distances(exact, ours, theirs)
        for statistic, reference, value, limit in zip(_STATISTICS, own, found, limits, strict=True):
            if math.isinf(value):
                return "has NaN or infinite values where the reference has not"
            if not value <= limit:
                return (
                    f"is too far from the float64 result\n  its {statistic} is {value:.2g}, where "
                    f"the reference's is {reference:.2g} and round-off allows {limit:.2g}"
                )
        return None

    def distances(self, *three: torch.Tensor) -> list[list[float]]:
        """From the first of them: the second's, the third's, and the limits for that."""
        dtype = max(self.dtype, three[1].real.dtype, key=_epsilon)
        parts = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in three)
        wide = [t.to("cpu", torch.float64).contiguous() for t in parts]
        # Where the reference overflows its dtype, the candidate may too, or may not.
        wide[0] = wide[0].where(wide[1].isfinite() | wide[2].isfinite(), wide[1])
        if wide[1].numel() and (fill := wide[1].nan_to_num(0, 0, 0).abs().max()) >= _FILL:
            is_fill = (wide[1].abs() == fill) & (wide[1] == wide[2])
            wide = [values.masked_fill(is_fill, 0) for values in wide]
        buffers = [(ctypes.c_double * t.numel()).from_address(t.data_ptr()) for t in wide]
        length = max(wide[0].shape[-1] if wide[0].dim() else 1, 1)
        name = str(dtype).removeprefix("torch.")
        return _core.judge_kernel(buffers, length, name, self.reduction, 2 * len(self.reference))


def _epsilon(dtype: torch.dtype) -> float:
    """An input in FP8 is exact, and the kernel computes in more."""
    return torch.finfo(dtype).eps if dtype.is_floating_point and dtype.itemsize > 1 else 0


def _is_poison(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.isnan()
    return tensor == (True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)


def _expect(ours: Kernel, exact: Kernel, values: Results, wanted: list[str] | None) -> _Expected:
    reference = ours.run(values, wanted)
    try:
        wide = exact.run(values, wanted)
    except Exception as cause:
        raise error(
            "cannot run the reference in float64",
            f"{type(cause).__name__}: {cause}",
            advice="write the reference with PyTorch's own ops",
        ) from cause
    if not any(t.numel() for name, t in reference.items() if not name.startswith("gradient")):
        raise error("the reference returns no values", advice="return the results to compare")
    operands = [*values.values(), *ours.parameters.values()]
    # A mask of zeros and ones tells nothing of the dtype that a kernel computes in.
    telling = [t.dtype for t in operands if t.dtype.itemsize > 1 and ((t != 0) & (t != 1)).any()]
    dtype = max((torch.float64, *telling), key=_epsilon)
    lengths = [max(t.shape[-1], t.numel() // max(t.shape[-1], 1)) for t in operands if t.dim()]
    expected = _Expected(reference, wide, dtype, max(lengths, default=1))
    for name, result in reference.items():
        if not name.startswith("output") or not result.is_floating_point():
            continue
        same_shape = name in wide and wide[name].shape == result.shape
        far = expected.distances(wide[name], result, result)[0][0] if same_shape else math.inf
        if not far < _NOT_A_KERNEL or (result.numel() and result.isnan().all()):
            raise error(
                f"the reference's {name} is mostly round-off, random or NaN, so it can vouch for nothing",
                f"its error against its own float64 result is {far:.2g}",
                advice="turn dropout off, and give it inputs of the size that it gets in use",
            )
    return expected
