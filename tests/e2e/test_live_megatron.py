"""The live check of real Megatron-Core layouts says what `compare` says of their traces."""

import pytest
from harness import MEGATRON
from zoo import LLAMA, ZOO


def both(lab, ranks, flags):
    reference = lab.reference(MEGATRON, LLAMA)
    job = (MEGATRON, ranks, f"{LLAMA} {flags}")
    return lab.live(reference, *job), lab.compare(reference, lab.record(*job))


def agree(live, stored):
    for key in ("verdict", "coverage", "calibration_runs", "notes"):
        assert live.report[key] == stored.report[key], live.text
    for ours, theirs in zip(live.report["tensors"], stored.report["tensors"], strict=True):
        assert (ours["tensor"], ours["layout"]) == (theirs["tensor"], theirs["layout"])
        assert ours["measured"] == pytest.approx(theirs["measured"], rel=1e-3, abs=1e-7), ours


@pytest.mark.parametrize("layout", ["--tp 2 --sp", "--pp 2", "--dist-opt"])
def test_a_correct_layout_matches(lab, layout):
    live = lab.live(lab.reference(MEGATRON, LLAMA), MEGATRON, 2, f"{LLAMA} {layout}")
    live.matches()
    assert live.report["calibration_runs"] == 4
    assert live.text.count("MATCH") == 1


@pytest.mark.parametrize("number", [12, 25])
def test_a_bug_is_blamed_as_by_compare(lab, number):
    bug = ZOO[number]
    live, stored = both(lab, bug.ranks, f"{bug.layout} {bug.bug}")
    live.blames(bug.module, bug.phase, stored.first["cause"])
    agree(live, stored)
    assert live.text.count("DIVERGED") == 1
