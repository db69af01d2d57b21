"""A sample of the sweep over architectures, on a seed that it does not hold out."""

import json

import pytest
from architectures import Case, cases, check, modules, report, run
from harness import Lab
from tiny_models import ARCHITECTURES

SAMPLE = [
    Case("whisper", padded=True, bf16=True, seed=0),
    Case("llava", padded=True, bf16=True, seed=0),
    Case("mixtral", padded=True, bf16=True, seed=0),
    Case("mamba", padded=True, bf16=False, seed=0),
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), modules(case.model for case in SAMPLE)) as lab:
        yield lab


def outcome(verdict):
    found = {"verdict": verdict, "summary": "", "a priori": {"verdict": verdict}}
    return {"layouts": {"ddp": found}}


@pytest.mark.parametrize("case", SAMPLE, ids=lambda case: case.model)
@pytest.mark.sample(2)
def test_correct_runs_match(lab, case):
    found = check(lab, case)
    verdicts = {name: layout["verdict"] for name, layout in found["layouts"].items()}
    assert verdicts == dict.fromkeys(case.layouts, "match"), found["text"]


def test_each_architecture_runs_in_both_formats_and_with_padding_if_it_has_any():
    assert len(ARCHITECTURES) >= 25
    for name, architecture in ARCHITECTURES.items():
        own = [case for case in cases(0) if case.model == name]
        assert {case.bf16 for case in own} == {False, True}
        assert {case.padded for case in own} == {False, bool(architecture.pad)}


@pytest.mark.parametrize(
    ("verdict", "matches", "met"),
    [("diverged", 99, False), ("incomparable", 49, False), ("incomparable", 50, True)],
)
def test_one_miss_against_the_targets(capsys, verdict, matches, met):
    outcomes = {Case("llama", False, False, seed): outcome("match") for seed in range(matches)}
    assert report(outcomes | {SAMPLE[0]: outcome(verdict)}) == met
    assert SAMPLE[0].command("ddp") in capsys.readouterr().out


def test_a_sweep_goes_on_after_a_line_that_was_cut_short(tmp_path):
    results = tmp_path / "results.jsonl"
    whole = json.dumps([SAMPLE[0].flags, outcome("match")]) + "\n"
    results.write_text(whole + '["--model')
    assert run(SAMPLE[:1], results, 1, None) == {SAMPLE[0]: outcome("match")}
    assert results.read_text() == whole
