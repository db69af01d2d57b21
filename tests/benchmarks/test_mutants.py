"""A sample of the mutation benchmark, on seeds that it does not hold out."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "benchmarks/mutants/run.py"
SEEDS = range(13, 17)  # One setup: a GPT in FP32 on two data-parallel ranks.


def run(results, *options):
    command = [RUN, results, "--first-seed", SEEDS.start, "--count", len(SEEDS), *options]
    return subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)


def rows(done):
    cells = (line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("| "))
    return {first: rest for first, *rest in cells}


def totals(done):
    table = rows(done)
    return dict(zip(table["Faults"], map(int, table["All"]), strict=True))


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    results = tmp_path_factory.mktemp("mutants") / "results.jsonl"
    done = run(results)
    assert "All" in rows(done), done.stdout + done.stderr
    return done, dict(map(json.loads, results.read_text().splitlines()))


def test_large_mutants_are_caught_and_the_correct_run_is_not(sample):
    done, results = sample
    total = totals(done)
    assert total["Mutants"] == total["Large"] == total["Caught"] == len(SEEDS), done.stdout
    assert results["correct 0"]["text"].startswith("MATCH")
    assert all(results[f"mutant {seed}"]["text"].startswith("DIVERGED") for seed in SEEDS)


@pytest.mark.sweep
def test_exact_mode_catches_them_too(tmp_path):
    done = run(tmp_path / "results.jsonl", "--exact")
    assert done.returncode == 0 and totals(done)["Caught"] == len(SEEDS), done.stdout + done.stderr
    assert "On float64 twins" in (tmp_path / "results.jsonl").read_text()


def test_a_resumed_run_scores_the_stored_answers_and_lists_each_miss(sample, tmp_path):
    _, results = sample
    findings = {
        13: [],
        14: [{"module": "head", "cause": "unexplained"}],
        15: [{"module": "layers.0.norm", "cause": "permuted"}] * 2,
        16: [{"module": "layers.2", "cause": "unexplained"}],
    }
    lines = [["correct 0", results["correct 0"]]]
    for seed, found in findings.items():
        answer = {
            "verdict": "diverged" if found else "match",
            "findings": [{"step": 0, "phase": "forward", **finding} for finding in found],
        }
        lines.append([f"mutant {seed}", results[f"mutant {seed}"] | answer])
    path, whole = tmp_path / "results.jsonl", "".join(json.dumps(line) + "\n" for line in lines)
    path.write_text(whole + '["mutant 17", {"cha')

    done = run(path)
    assert done.returncode == 1 and path.read_text() == whole
    assert list(totals(done).values()) == [4, 4, 1, 0, 3, 2, 1, 1]
    for miss in ("Large, matched:\n\n- 13 ", "Wrong module:\n\n- 14 ", "False cause:\n\n- 15 "):
        assert miss in done.stdout


def test_an_audit_finds_a_small_fault_of_a_later_step():
    command = [sys.executable, RUN.with_name("derivatives.py"), "--first-seed=200730", "--count=1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Found: 1 of 1. Alarms: 0 of 1" in done.stdout, done.stdout + done.stderr
