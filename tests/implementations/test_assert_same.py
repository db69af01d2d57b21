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
