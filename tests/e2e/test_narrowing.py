"""`check` goes from a divergence to the module, the line and the cause."""

import statistics

import pytest
from harness import MEGATRON
from zoo import ZOO

LLAMA = "--style llama --bf16 --steps 1"
FC2 = "decoder.layers.1.mlp.linear_fc2"


# A sample, with each script and each way of narrowing down. `make zoo` runs them all.
@pytest.mark.parametrize("number", [1, 2, 7, 8, 18, 20, 24, 27, 28, 29, 30, 31, 32, 33, 34])
@pytest.mark.sample(3)
def test_a_bug_of_the_zoo_is_one_finding_with_its_place_cause_and_line(lab, number):
    bug = ZOO[number]
    result = lab.check(
        lab.command(bug.script, 1, bug.model),
        lab.command(bug.script, bug.ranks, f"{bug.model} {bug.layout} {bug.bug}"),
        "--no-calibrate",
    )
    result.explains(bug)


def test_three_independent_bugs_are_three_findings(lab):
    bugs = "--bug embedding-mask --bug missing-forward-reduce --bug missing-backward-reduce"
    result = lab.check(
        lab.command(MEGATRON, 1, LLAMA), lab.command(MEGATRON, 2, f"{LLAMA} --tp 2 {bugs}")
    )
    assert [(f["module"], f["phase"], f["cause"]) for f in result.report["findings"]] == [
        ("embedding.word_embeddings", "forward", "localized"),
        (FC2, "forward", "missing-reduction"),
        ("decoder.layers.2.self_attention.linear_qkv", "backward", "missing-reduction"),
    ], result.text


@pytest.fixture(scope="module")
def isolate(lab):
    reference = lab.record(MEGATRON, 1, LLAMA, ["--calibrate", "--calibrate-isolation"])

    def compare(flags):
        candidate = lab.record(MEGATRON, 2, f"{LLAMA} --tp 2 {flags}", ["--isolate", reference])
        return lab.compare(reference, candidate)

    return compare


def test_a_correct_run_matches_in_isolation(isolate):
    result = isolate("--sp")
    result.matches()
    assert result.report["isolated"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("scaled-output --size 0.0025", "scale"), ("noisy-token --size 0.05", "localized")],
)
def test_isolation_places_a_fault_below_the_round_off_of_a_whole_run(isolate, fault, cause):
    result = isolate(f"--bug {fault}")
    result.blames(FC2, "forward", cause)
    assert len(result.report["findings"]) == 1, result.text


def test_an_isolated_late_window_starts_from_the_references_sharded_state(lab):
    model, steps = "--style gpt2 --bf16 --layers 2 --steps 5", ["--steps", "3:5"]
    reference = lab.record(MEGATRON, 1, model, steps)
    options = [*steps, "--isolate", reference]
    result = lab.compare(reference, lab.record(MEGATRON, 2, f"{model} --dist-opt", options))
    result.matches()
    errors = {role: [] for role in ("weight", "state")}
    for tensor in result.report["tensors"]:
        errors.get(tensor["tensor"].rpartition(":")[2], []).append(tensor["measured"]["error"])
    assert len(errors["weight"]) > 40 and max(errors["weight"]) == 0
    assert statistics.median(errors["state"]) < 0.002
