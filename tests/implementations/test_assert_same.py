"""One kernel against another, in one process."""

import copy

import pytest
import torch
from kernel_pairs import DTYPES, correct_pairs, inputs_of, rejected, wrong_pairs
from torch import nn

import ttrace


@pytest.mark.parametrize("dtype", DTYPES)
def test_correct_kernels_pass_and_wrong_ones_fail(dtype):
    assert min(len(correct_pairs()), len(wrong_pairs())) >= 20
    assert list(rejected(ttrace.assert_same, correct_pairs(), dtype)) == []
    assert list(rejected(ttrace.assert_same, wrong_pairs(), dtype)) == list(wrong_pairs())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("writes to its input", "writes to its input"),
        ("leaves output unwritten", "unwritten"),
        ("returns a cached result", "cached result"),
        ("backward lacks a term", "gradient"),
    ],
)
def test_the_message_names_the_fault_and_the_inputs_stay(name, words):
    reference, candidate, *shapes = wrong_pairs()[name]
    inputs = inputs_of(shapes, torch.bfloat16)
    before = copy.deepcopy(inputs)
    with pytest.raises(AssertionError, match=words):
        ttrace.assert_same(reference, candidate, inputs)
    assert all(map(torch.equal, inputs, before))


def test_a_modules_parameters_are_checked_and_left_as_they_were():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU())
    candidate, state = copy.deepcopy(reference), copy.deepcopy(reference.state_dict())
    ttrace.assert_same(reference, candidate, torch.randn(32, 16))
    for module in (reference, candidate):
        assert all(map(torch.equal, module.state_dict().values(), state.values()))
        assert all(parameter.grad is None for parameter in module.parameters())

    candidate[1].weight.register_hook(lambda gradient: 1.001 * gradient)
    with pytest.raises(AssertionError, match=r"1\.weight"):
        ttrace.assert_same(reference, candidate, torch.randn(32, 16))


def test_a_random_reference_vouches_for_nothing():
    with pytest.raises((ttrace.TraceError, AssertionError)):
        ttrace.assert_same(torch.rand_like, torch.zeros_like, torch.ones(64), backward=False)


class ScalesItsGradientInPlace(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)
    backward = staticmethod(lambda _, gradient: gradient.mul_(2))


LINEAR, FUTURE = nn.Linear(16, 16), torch.ones(32, 16).triu(1).bool()
gelu = nn.functional.gelu


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (lambda x, _: LINEAR(x), lambda x, _: x @ LINEAR.weight.detach().T + LINEAR.bias),
        (lambda x, _: x.masked_fill(FUTURE, -1e9), lambda x, _: (x + 1).masked_fill(FUTURE, -1e9)),
        (lambda x, _: {"a": x.sin(), "b": x.cos()}, lambda x, _: {"b": x.sin(), "a": x.cos()}),
        (lambda x, _: (x + 1, x.sum().item()), lambda x, _: (x + 1, 0.0)),
        (lambda x, mask: gelu(x) * mask, lambda x, mask: gelu(x, approximate="tanh") * mask),
        (lambda x, _: 2 * x, lambda x, _: ScalesItsGradientInPlace.apply(x)),
    ],
    ids=["closure", "fill", "keys", "number", "bf16-mask", "incoming-gradient"],
)
def test_a_fault_that_is_easy_to_miss_fails_even_in_inference_mode(reference, candidate):
    with torch.inference_mode():
        inputs = (torch.randn(32, 16), FUTURE.bfloat16())
        ttrace.assert_same(reference, reference, inputs)
        with pytest.raises(AssertionError):
            ttrace.assert_same(reference, candidate, inputs)


def test_running_statistics_are_checked():
    with pytest.raises(AssertionError, match="buffer running_mean"):
        ttrace.assert_same(nn.BatchNorm1d(4), nn.BatchNorm1d(4, momentum=0.0), torch.randn(8, 4))
