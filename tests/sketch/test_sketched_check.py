"""`ttrace check` with sketches: when it takes them, and how it looks past them."""

import pytest
from harness import MEGATRON
from zoo import ZOO

LLAMA = "--style llama --bf16 --layers 2"


def jobs(result):
    return result.text.count("(job ")


@pytest.mark.parametrize("number", [7, 8])
def test_a_bug_still_gets_its_place_cause_and_line(lab, number):
    bug = ZOO[number]
    lab.check(
        lab.command(bug.script, 1, bug.model),
        lab.command(bug.script, bug.ranks, f"{bug.model} {bug.layout} {bug.bug}"),
        "--sketch",
        "--no-calibrate",
    ).explains(bug)


def test_a_finding_is_printed_before_its_layer_is_recorded_whole(lab):
    candidate = lab.command(MEGATRON, 2, f"{LLAMA} --tp 2 --bug missing-forward-reduce")
    result = lab.check(lab.command(MEGATRON, 1, LLAMA), candidate, "--sketch")
    found = "found so far: step 0, forward: decoder.layers.1.mlp.linear_fc2 (missing-reduction)"
    assert result.text.partition(found)[0].count("(job ") == 2, result.text
    assert jobs(result) == 4 and result.first["op"] is not None, result.text


def test_weights_are_loaded_from_a_reference_that_keeps_them(lab):
    model = f"{LLAMA} --megatron-init --dropout 0.1"
    candidate = lab.command(MEGATRON, 2, f"{model} --tp 2")
    result = lab.check(lab.command(MEGATRON, 1, model), candidate, "--sketch")
    result.matches()
    assert jobs(result) == 4 and "masks are consistent" in result.text, result.text


def test_exact_sketches_find_a_fault_far_below_round_off(lab):
    reference, options = lab.command(MEGATRON, 1, LLAMA), ("--sketch", "--exact", "--no-narrow")
    lab.check(reference, lab.command(MEGATRON, 2, f"{LLAMA} --tp 2 --sp"), *options).matches()
    faulty = lab.command(MEGATRON, 2, f"{LLAMA} --tp 2 --bug scaled-output --size 1e-8")
    assert lab.check(reference, faulty, *options).first["phase"] == "forward"


def test_a_large_step_is_sketched_unasked(lab, script):
    job = script("""
        model = nn.Sequential(nn.Embedding(44_000, 1024), nn.Linear(1024, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with ttrace.trace(model, optimizer):
            model(torch.arange(16).view(2, 8)).square().mean().backward()
            optimizer.step()
    """)
    result = lab.check(lab.command(job), lab.command(job), "--steps", "0:1")
    result.matches()
    assert result.report["sketched"] and "--no-sketch" in result.text, result.text
    assert (lab.runs / "candidate/step0-rank0.h5").stat().st_size < 2e6
