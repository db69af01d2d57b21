"""A sample of `make accuracy`, on seeds that it does not hold out."""

import pytest
from cases import EVERY_GRADIENT, FAMILIES, SUBJECT
from harness import MEGATRON
from sweep import Sweep


@pytest.fixture(scope="module")
def sweep(lab):
    return Sweep(lab, lab.new_path())


@pytest.mark.parametrize("group", ["FP16", "MoE", "FP8"])
def test_correct_runs_raise_no_alarm(sweep, group):
    family = [family for family in FAMILIES if family.group == group][-1]
    run = sweep.run(family.script, family.model, 1, family.layouts[2])
    assert not run["calibrated"] and not run["a priori"], run["text"]


@pytest.mark.parametrize(
    "fault", ["scaled-loss --size 0.005", "scaled-output --size 0.01", "noisy-token --size 0.25"]
)
def test_a_fault_is_caught_that_a_fixed_bound_misses(sweep, fault):
    run = sweep.run(MEGATRON, SUBJECT, 1, f"2 --tp 2 --bug {fault}")
    assert run["calibrated"] == 1 and not run["8.3% bound"], run["text"]


def test_every_gradient_shows_a_quarter_too_much_without_calibration(sweep):
    total, caught = sweep.run(MEGATRON, SUBJECT, 1, EVERY_GRADIENT)["gradients"]
    assert caught == total > 20


def test_a_sweep_goes_on_after_a_line_that_was_cut_short(sweep):
    first = sweep.run(MEGATRON, SUBJECT, 1, "2 --tp 2")
    with sweep.results.open("a") as file:
        file.write('["train.py')
    assert Sweep(None, sweep.results).run(MEGATRON, SUBJECT, 1, "2 --tp 2") == first
