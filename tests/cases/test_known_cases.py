"""Reductions of public bug reports and of correct jobs that are easy to misjudge."""

import os
import sys
from pathlib import Path

import pytest
from harness import ttrace

HERE = Path(__file__).parent
LATE = "--steps 100:102 --no-calibrate"

# The job, its ranks and options; the finding's module, phase and cause; a part of its text.
# fmt: off
BUGS = [
    ("gpt/wd_on_norms", 1, "", "blocks.0.n1", "optimizer", "hyperparameter", "weight_decay is 0.01, and 0 in"),
    ("gpt/resume_cast", 1, "", "embed", "optimizer", "low-precision", "master is bfloat16, and float32 in"),
    ("gpt/init_same_shards", 2, "", "embed", "setup", "repeated-shard", "start with the same numbers"),
    ("small/bf16_gradient_ascent", 1, "", "0", "optimizer", "scale", "lr is -0.0001, and 0.0001 in"),
    ("small/opaque_output", 1, "", "", "forward", "scale", "'loc' is -100.0 times the reference"),
    ("small/shard_is_a_kink", 1, "", "0", "backward", "localized", "1 of its 128 rows"),
    ("small/partial_sum_output", 2, "", "0", "forward", "missing-reduction", "output is a partial sum"),
    ("small/one_cast", 1, "", "2.norm", "forward", None, "aten::layer_norm"),
    ("small/late_steps", 1, LATE, "1", "forward", "unexplained", "aten::silu"),
    ("small/ratchet", 1, "--no-calibrate", "5", "forward", "unexplained", "likewise"),
    ("gpt/untied_by_to_empty", 1, "", "head", "setup", "untied", "head.weight and embed.weight are one"),
    ("gpt/autocast_cache", 1, "", "blocks.0.qkv", "forward", "stale", "step 1 uses a cast"),
    ("gpt/muon_per_shard", 2, "", "blocks.0.qkv", "optimizer", "update-rule", "the gradients match, and the update does not"),
]
# fmt: on


def check(lab, name, ranks, flags, options=""):
    script = HERE / f"{name}.py"
    return lab.check(lab.command(script), lab.command(script, ranks, flags), *options.split())


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug[0])
def test_a_bug_gives_one_true_finding_and_its_twin_matches(lab, bug):
    name, ranks, options, module, phase, cause, words = bug
    result = check(lab, name, ranks, "--candidate --bug", options)
    result.blames(module, phase, cause)
    assert len(result.report["findings"]) == 1 and words in result.text, result.text
    twin = check(lab, name, ranks, "--candidate", options)
    assert twin.status == 0, twin.text


@pytest.mark.parametrize(
    ("name", "ranks"), [("per_sample_list", 1), ("moe_left_padding", 1), ("async_reduce", 2)]
)
def test_a_correct_job_matches(lab, name, ranks):
    result = check(lab, f"small/{name}", ranks, "--candidate")
    assert result.status == 0, result.text


def test_a_missing_wait_is_not_made_up_for(lab):
    result = check(lab, "small/async_reduce", 2, "--bug", "--no-narrow --no-calibrate")
    assert result.first["phase"] == "forward", result.text


def test_a_job_that_uses_mpi4py_is_finalized_when_it_is_ended(tmp_path):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    job = [*mpirun, sys.executable, HERE / "small/mpi4py_job.py", "--mpi"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = ttrace("record", "t", "--", *job, cwd=tmp_path, env=environment)
    assert result.status == 0 and "2 ranks" in result.text, result.text


def test_a_copy_of_the_model_keeps_no_hooks_and_is_not_traced(lab):
    shown = ttrace("show", lab.record(HERE / "small/copy_keeps_hooks.py"))
    assert "0:output" in shown.text and "#1" not in shown.text
