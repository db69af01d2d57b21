"""A seeded sample of the sweep that `make faults` runs whole."""

from harness import ROOT


def test_no_damage_is_passed_blamed_or_left_unnamed(lab, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/faults")
    from corruptions import FINE, Sweep

    sweep = Sweep(lab)
    trials = {seed: sweep.trial(seed) for seed in range(36)}
    assert {seed: trial for seed, trial in trials.items() if trial[1] not in FINE} == {}
    assert sum(outcome == "refused" for _, outcome in trials.values()) >= 27
