"""Each odd tensor is compared, so that a fault in it alone is found, or is skipped with a reason."""

import functools
import itertools
import math

import pytest
import torch
from torch import nn

import ttrace


class Apply(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(x)


class Probe(nn.Module):
    """Nothing uses the odd tensor, so only its own comparison can show a fault."""

    def __init__(self, function):
        super().__init__()
        self.first, self.odd, self.last = nn.Linear(8, 8), Apply(function), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x)
        self.odd(hidden)
        return self.last(hidden)


class Passing(nn.Module):
    """The odd tensor is a result of the model itself."""

    def __init__(self, function):
        super().__init__()
        self.first, self.function = nn.Linear(8, 8), function

    def forward(self, x, odd=None):
        hidden = self.first(x)
        return hidden, self.function(hidden)


@pytest.fixture
def versus(tmp_path):
    """Traces a step of each of two models, which the given functions build, and compares them."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def record(build, odd_input):
        torch.manual_seed(0)
        model, folder = build(), next(folders)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        with ttrace.trace(model, optimizer, path=folder):
            x = torch.randn(6, 8)
            result = model(x, odd_input(x)) if odd_input else model(x)
            (result[0] if isinstance(result, tuple) else result).square().mean().backward()
            optimizer.step()
        return folder

    def compare(right, other, odd_input=None):
        return ttrace.compare(record(right, odd_input), record(other, odd_input))

    return compare


def assert_blames(report, module, phase, tensor=""):
    assert report.verdict == "diverged", str(report)
    first = report.findings[0]
    assert (first.module, first.phase) == (module, phase) and tensor in first.tensor, str(report)


def with_last(tensor, value):
    tensor = tensor.detach().clone()
    tensor.view(-1)[-1] = value
    return tensor


def sparse(h, extent, value=1.0):
    return torch.sparse_coo_tensor([[0, 3], [1, 2]], [2.0, value], (extent, extent))


# A right function and a faulty one.
ODD = {
    "0-dim": (lambda h: h.square().sum(), lambda h: h.square().sum() * 1.01),
    "0-dim integer": (lambda h: torch.tensor(7), lambda h: torch.tensor(8)),
    "transposed": (lambda h: h.T, lambda h: h.view(8, 6)),
    "strided": (lambda h: h[:, ::2], lambda h: h[:, :4]),
    "offset": (lambda h: h[:, 4:], lambda h: h[:, :4]),
    "expanded": (lambda h: h[:, :1].expand(6, 8), lambda h: h[:, 1:2].expand(6, 8)),
    "overlapping": (lambda h: h.unfold(1, 4, 2), lambda h: h.unfold(1, 4, 1)[:, :3]),
    "aliased": (lambda h: (h, h, h.view(6, 2, 4)), lambda h: (h, h, 2 * h.view(6, 2, 4))),
    "integer": (lambda h: (1e6 * h).long(), lambda h: with_last((1e6 * h).long(), (1e6 * h[-1, -1]).long() + 1)),
    "integer beyond 2^53": (
        lambda h: torch.full((6, 8), 2**62),
        lambda h: with_last(torch.full((6, 8), 2**62), 2**62 + 1),
    ),
    "bool": (lambda h: with_last(h > 0, True), lambda h: with_last(h > 0, False)),
    "complex": (lambda h: torch.complex(h, h.cos()), lambda h: torch.complex(h, 1.01 * h.cos())),
    "conjugated": (lambda h: torch.complex(h, h.cos()).conj(), lambda h: torch.complex(h, h.cos())),
    "negated": (lambda h: torch.complex(h, h).conj().imag, lambda h: torch.complex(h, h).imag),
    "sparse": (lambda h: h.relu().to_sparse(), lambda h: (1.01 * h).relu().to_sparse()),
    "sparse rows": (lambda h: h.relu().to_sparse_csr(), lambda h: h.abs().to_sparse_csr()),
    "sparse constant": (lambda h: sparse(h, 50), lambda h: sparse(h, 50, 1.1)),
    "a NaN too many": (lambda h: h * 2, lambda h: with_last(h * 2, math.nan)),
    "a NaN too few": (lambda h: with_last(h, math.nan), lambda h: with_last(h, 0)),
    "beside a NaN": (lambda h: with_last(h, math.nan), lambda h: with_last(1.01 * h, math.nan)),
    "infinite": (lambda h: with_last(h, math.inf), lambda h: with_last(h, -math.inf)),
    "infinite or NaN": (lambda h: with_last(h, math.inf), lambda h: with_last(h, math.nan)),
    "beside an infinity": (lambda h: with_last(h, -math.inf), lambda h: with_last(1.01 * h, -math.inf)),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", ODD)
def test_it_matches_itself_and_a_fault_in_it_is_found(versus, kind):
    right, faulty = (lambda f=f: Probe(f) for f in ODD[kind])
    report = versus(right, right)
    assert report and not report.coverage.skipped, str(report)
    assert any(tensor.tensor.startswith("odd:output") for tensor in report.tensors)
    assert_blames(versus(right, faulty), "odd", "forward", "odd:output")


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", ODD)
def test_as_the_models_own_input_and_output_too(versus, kind):
    right, faulty = ODD[kind]
    reference = functools.partial(Passing, right)
    report = versus(reference, reference, odd_input=right)
    assert report and not report.coverage.skipped, str(report)
    assert_blames(versus(reference, lambda: Passing(faulty), odd_input=right), "", "forward")


@pytest.mark.parametrize(
    "cut", [lambda h, n: h[:n], lambda h, n: h[:, :n]], ids=["no rows", "no columns"]
)
def test_an_empty_one_matches_only_an_empty_one(versus, cut):
    def build(extent):
        odd = Apply(lambda h: cut(h, extent))
        return lambda: nn.Sequential(nn.Linear(8, 8), Apply(lambda h: h + odd(h).sum(), odd))

    report = versus(build(0), build(0))
    assert report and not report.coverage.skipped, str(report)
    for extents in ((0, 1), (1, 0)):
        report = versus(*map(build, extents))
        assert report.verdict == "diverged" and report.findings[0].module in ("1", "1.inner")


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*nested")
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda h: sparse(h, 10**9), "it is sparse, and would take over 1 GiB"),
        (lambda h: h[0, 0].expand(10**6, 10**6), "it is expanded, and would take over 16 GiB"),
        (lambda h: h.view(6, *[1] * 32, 8), "it has over 32 dims"),
        (lambda h: torch.nested.as_nested_tensor([h[:2], h[2:]]), "nested"),
        (lambda h: h.abs().to(torch.uint32), "UInt32, is not supported"),
        (lambda h: h.to("meta"), "meta device"),
    ],
    ids=["huge sparse", "huge expanded", "many dims", "nested", "uint32", "meta"],
)
def test_one_that_cannot_be_stored_is_skipped_with_the_reason(versus, function, reason):
    report = versus(lambda: Probe(function), lambda: Probe(function))
    [skip] = report.coverage.skipped
    assert skip.tensor == "odd:output" and reason in skip.reason

    # No boundary around the model's own result can vouch for it.
    report = versus(lambda: Passing(function), lambda: Passing(function))
    assert report.verdict == "incomparable", str(report)


def through_numpy(h, factor):
    h.detach().numpy()[:] *= factor
    return h


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.mul_, lambda h, factor: (h.data.mul_(factor), h)[1], through_numpy],
    ids=["seen by autograd", "through data", "through numpy"],
)
def test_a_change_in_place_is_blamed_on_the_module_that_made_it(versus, change):
    def build(factor):
        return lambda: nn.Sequential(nn.Linear(8, 8), Apply(lambda h: change(h, factor)), nn.Tanh())

    assert versus(build(2), build(2))
    assert_blames(versus(build(2), build(2.1)), "1", "forward", "1:output")


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.factor * gradient, None


class Zoo(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.fault = fault
        self.frozen = nn.Linear(8, 8).requires_grad_(fault == "thawed")
        self.shared = nn.Linear(8, 8)
        self.inner = nn.Sequential(self.shared)
        self.calls = 0
        self.twice = Apply(self.count)
        self.table = nn.Embedding(50, 8, sparse=True)
        self.turn = nn.Parameter(torch.randn(8, dtype=torch.complex64))
        self.gain, self.nothing = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(0, 3))
        self.twisted = nn.Parameter(torch.randn(8, 4).T)
        self.spare = nn.Linear(8, 8)
        self.unused = nn.Linear(8, 8)
        with torch.no_grad():
            self.frozen.weight[0] *= 1 + (fault == "frozen weight")
            self.unused.weight[0] *= 1 + (fault == "unused weight")
        self.shared.requires_grad_(fault != "frozen by mistake")
        if fault == "sparse gradient":
            self.table.weight.register_hook(lambda gradient: 2 * gradient)
        if fault in ("gain", "twisted"):
            getattr(self, fault).register_hook(lambda gradient: 1.1 * gradient)
        if fault == "complex gradient":
            self.turn.register_hook(torch.conj_physical)

    def count(self, h):
        self.calls += 1
        h = h * (1.1 if (self.fault, self.calls) == ("second call", 2) else 1)
        return Scaled.apply(h.tanh(), 2 if (self.fault, self.calls) == ("first backward", 1) else 1)

    def forward(self, x):
        h = self.twice(self.shared(self.frozen(x) + self.table((x[:, 0].abs() * 9).long())))
        h = self.twice(self.inner(h))
        h = h if self.fault == "never called" else self.spare(h)
        h = self.unused(h) if self.fault == "called after all" else h
        h = h if self.fault == "one call too few" else self.twice(h)
        h = h * self.gain + self.nothing.sum() + self.twisted.sum(0)
        return (h * self.turn).abs()


def test_shared_repeated_frozen_and_idle_modules_match(versus):
    report = versus(Zoo, Zoo)
    assert report, str(report)
    compared = {tensor.tensor for tensor in report.tensors}
    assert compared >= {
        "shared#1:output",
        "twice#1:input_grad(x)",
        "frozen.weight:weight",
        "unused.weight:weight",
        "table.weight:gradient",
        "turn:update",
        "gain:update",
        "twisted:update",
    }


@pytest.mark.parametrize(
    ("fault", "module", "phase"),
    [
        ("second call", "twice", "forward"),
        ("first backward", "twice", "backward"),
        ("one call too few", "", "forward"),
        ("never called", "spare", "forward"),
        ("called after all", "", "forward"),
        ("frozen weight", "frozen", "setup"),
        ("unused weight", "unused", "setup"),
        ("thawed", "frozen", "gradients"),
        ("frozen by mistake", "shared", "gradients"),
        ("sparse gradient", "table", "gradients"),
        ("complex gradient", "", "gradients"),
        ("gain", "", "gradients"),
        ("twisted", "", "gradients"),
    ],
)
def test_a_fault_in_such_a_module_is_found(versus, fault, module, phase):
    assert_blames(versus(Zoo, lambda: Zoo(fault)), module, phase)
