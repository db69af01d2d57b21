"""Faults that a comparison of whatever both runs happen to hold would let pass."""

from pathlib import Path

import pytest

JOB = Path(__file__).with_name("near_misses.py")
PADDING = "waive: [{cause: unmasked-padding, reason: on purpose}]"
SECOND = "waive: [{module: second, phase: setup, reason: on purpose}]"
HEAD = "waive: [{module: head, phase: gradients, reason: on purpose}]"

# The case, its rules, and a part of the report's text.
MATCHES = [
    ("shared-out", "", ""),
    ("broadcast", "", ""),
    ("filled", "", ""),
    ("tasks", "", ""),
    ("additive-mask", "", ""),
    ("inverted-mask", "", ""),
    ("clipped", "", ""),
    ("plain", "ignore: ['*:state']", ""),
    ("padded", PADDING, "on purpose"),
    ("other-bias", SECOND, "on purpose"),
    ("wrong-gradient", HEAD, "on purpose"),
    ("padded+forward", "", "taken for padding"),
    ("extra-output", "", "only the candidate has <model>:output(1)"),
    ("two-forgotten+one-step", "", "taken for a sharded optimizer"),
    ("fp8", "", "the candidate casts to FP8"),
    ("outside", "", "1 tensor(s) that are no parameters"),
]

# The case, its rules, and the finding's module, phase and ranks.
FINDINGS = [
    ("no-last-step", "", "embedding", "optimizer", [1]),
    ("forgotten", "", "second", "optimizer", [1]),
    ("no-gradient", "", "second", "gradients", [1]),
    ("no-gradient+no-optimizer", "", "second", "gradients", [1]),
    ("padded+fault", PADDING, "", "forward", [0, 1]),
    ("other-bias+fault", SECOND, "", "forward", [0, 1]),
    ("wrong-gradient+wrong-adam", HEAD, "embedding", "optimizer", [0, 1]),
    ("filled+shifted", "", "", "forward", [0, 1]),
    ("filled+mildly+shifted+forward", "", "", "forward", [0, 1]),
    ("wrong-adam", "ignore: ['*:state']", "embedding", "optimizer", [0, 1]),
    ("additive-mask+fault+forward", "", "", "forward", [0, 1]),
    ("inverted-mask+fault+forward", "", "", "forward", [0, 1]),
    ("tasks+fault+forward", "", "", "forward", [0]),
    ("clipped+summed", "", "", "gradients", [0, 1]),
]

REFUSALS = [
    ("narrow+forward", "", "lacks a part of it"),
    ("nan+forward", "", "not finite"),
    ("summed", "ignore: ['*:state', '*:gradient']", "follows a gradient that differs"),
]


@pytest.fixture(scope="module")
def compare(lab):
    folder = lab.new_path()
    cases = " ".join(dict.fromkeys(row[0] for row in MATCHES + FINDINGS + REFUSALS))
    for ranks in (1, 2):
        result = lab.run(JOB, ranks, f"{folder} {cases}")
        assert result.status == 0, result.text

    def run(case, rules):
        traces = (folder / case / name for name in ("reference", "candidate"))
        return lab.compare(*traces, *(lab.rules(rules) if rules else ()))

    return run


@pytest.mark.parametrize(("case", "rules", "words"), MATCHES)
def test_a_twin_matches_and_says_what_it_did_not_show(compare, case, rules, words):
    result = compare(case, rules)
    assert result.status == 0 and words in result.text, result.text


@pytest.mark.parametrize(("case", "rules", "module", "phase", "ranks"), FINDINGS)
def test_a_fault_is_found(compare, case, rules, module, phase, ranks):
    result = compare(case, rules)
    result.blames(module, phase)
    assert result.first["ranks"] == ranks, result.text


@pytest.mark.parametrize(("case", "rules", "words"), REFUSALS)
def test_what_could_not_be_judged_does_not_pass(compare, case, rules, words):
    result = compare(case, rules)
    assert result.status == 2 and words in result.text, result.text
