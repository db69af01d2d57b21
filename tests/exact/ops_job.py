"""Runs ops in BF16 on twins, forward and backward, and prints those that differ from float64.

The oracle is the same op on real float64 tensors. The ops are all of torch's own catalogue, and a
few that it lacks.
"""

import itertools
import warnings

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from ttrace._session import exact

# Their draws depend on the dtype, they have no values, or their kernels are sparse.
UNLIKE = (
    *("rand", "cauchy", "exponential", "normal", "uniform", "bernoulli", "rrelu", "fractional"),
    *("empty", "sparse"),
)


def copied(tensor, dtype=None):
    if not isinstance(tensor, torch.Tensor):
        return dtype if dtype and tensor in (torch.bfloat16, torch.float32) else tensor
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)


def widened(values):
    return tree_map(lambda value: copied(value, torch.float64), values)


def results(op, arguments):
    torch.manual_seed(0)
    found = [t for t in tree_leaves(op(*arguments[0], **arguments[1])) if torch.is_tensor(t)]
    inputs = [t for t in tree_leaves(arguments) if torch.is_tensor(t) and t.requires_grad]
    if losses := [t.abs().square().sum() for t in found if t.requires_grad]:
        found += torch.autograd.grad(sum(losses), inputs, materialize_grads=True)
    return found


def differs(op, arguments, oracle=None):
    """None if the op does not run in both dtypes without twins."""
    try:
        plain = results(op, tree_map(copied, arguments))
        wanted = results(oracle or op, widened(arguments))
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None
    arguments = tree_map(copied, arguments)
    with exact.step():
        real = results(op, arguments)
        twins = widened(real)
    try:
        assert [t.dtype for t in real] == [t.dtype for t in plain]
        torch.testing.assert_close(
            twins, wanted, rtol=1e-11, atol=1e-11, equal_nan=True, check_dtype=False
        )
    except AssertionError:
        return True
    return False


def catalogue():
    for op in op_db:
        if torch.bfloat16 in op.supported_dtypes("cpu") and not any(n in op.name for n in UNLIKE):
            tracked = op.supports_autograd and torch.bfloat16 in op.supported_backward_dtypes("cpu")
            for sample in itertools.islice(op.sample_inputs("cpu", torch.bfloat16, tracked), 3):
                yield op.name, op, ((sample.input, *sample.args), sample.kwargs), None


def adam(weight, gradient, **options):
    weight = weight.clone()
    optimizer = torch.optim.AdamW([weight], **options)
    for _ in range(2):
        weight.grad = gradient
        optimizer.step()
    return weight


def rotated(x):
    pairs = torch.view_as_complex(x.to(torch.promote_types(x.dtype, torch.float32)).view(-1, 2))
    return torch.view_as_real(pairs * pairs.conj().roll(1))


def resized(x):
    return torch.mm(x, x.T, out=x.new_empty(0))


def others():
    x, y = (torch.randn(16, 16).bfloat16().requires_grad_() for _ in range(2))
    experts = torch.randn(2, 16, 16).bfloat16().requires_grad_()
    ends = torch.tensor([8, 16], dtype=torch.int32)
    lstm = nn.LSTM(16, 16).bfloat16().state_dict()

    def recurrent(x, weights):
        return torch.func.functional_call(nn.LSTM(16, 16).to(x.dtype), weights, x[:, None])

    def each_group(x, experts):
        return torch.cat([part @ expert for part, expert in zip(x.chunk(2), experts, strict=True)])

    def dropout(x):
        output, mask = torch.native_dropout(x, 0.3, True)
        return output - x * mask / 0.7 + x

    yield "grouped", lambda x, e: torch._grouped_mm(x, e, ends), ((x, experts), {}), each_group
    yield "lstm", recurrent, ((x, lstm), {}), None
    yield "native_dropout", dropout, ((x,), {}), torch.clone
    yield "complex", rotated, ((x,), {}), None
    yield "out", resized, ((x.detach(),), {}), None
    yield "integers", lambda n: n / 7, ((torch.arange(9),), {}), lambda n: n.double() / 7
    for kind in ("foreach", "fused"):
        yield kind, adam, ((x.detach(), y.detach()), {kind: True}), None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tried = set()
    for name, op, arguments, oracle in itertools.chain(catalogue(), others()):
        if (wrong := differs(op, arguments, oracle)) is not None:
            tried.add(name)
        if wrong:
            print("differs:", name)
    print("not run:", *(name for name, *_ in others() if name not in tried))
    print("ops:", len(tried))
