"""`ttrace check --exact`: its jobs, its dtype checks, and the other ways to ask for it."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from harness import MEGATRON, TENSOR_PARALLEL, ttrace
from zoo import ZOO

CASES = Path(__file__).parents[1] / "cases"
GPT2 = "--style gpt2 --bf16 --layers 2"

PIPELINE = """
import os, torch
import torch.distributed as dist
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).bfloat16()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")
    model = nn.ModuleDict({"0": model[0], "1": model[1]} if rank == 0 else {"2": model[2]})
    model = nn.Sequential(__import__("collections").OrderedDict(model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    x = torch.randn(8, 16).bfloat16()
    if rank == 1:
        dist.recv(x, 0)
    y = model(x.requires_grad_(rank == 1))
    if rank == ranks - 1:
        y.square().mean().backward()
    if rank == 1:
        dist.send(x.grad, 0)
    elif ranks > 1:
        dist.send(y.detach(), 1)
        dist.recv(x := torch.empty_like(y), 1)
        y.backward(x)
    optimizer.step()
torch.save(model.state_dict(), "saved.pt")
"""


def jobs(lab):
    return sorted(log.stem for log in lab.runs.glob("*.log"))


def check(lab, script, model, ranks, flags, *options):
    candidate = lab.command(script, ranks, f"{model} {flags}")
    return lab.check(lab.command(script, 1, model), candidate, "--exact", *options)


def test_a_match_launches_each_job_once(lab):
    check(lab, MEGATRON, GPT2, 2, "--tp 2").matches()
    assert jobs(lab) == ["candidate", "reference"]


@pytest.mark.parametrize(
    ("model", "flags"), [(f"{GPT2} --megatron-init", "--pp 2"), ("--layers 2", "--tp 2 --bf16")]
)
def test_weights_that_are_unrelated_or_rounded_take_one_more_job(lab, model, flags):
    result = check(lab, MEGATRON, model, 2, flags)
    result.matches()
    assert jobs(lab) == ["candidate", "candidate-loaded", "reference"]
    assert result.report["strength"]["error"] < 1e-10


def test_compare_says_what_rounded_weights_cost(versus):
    result = versus(MEGATRON, "--layers 2", 2, "--tp 2 --bf16")
    assert result.status == 0 and result.report["strength"]["error"] > 1e-3
    assert "rounded differently" in result.text and "precision of bfloat16" in result.text


def test_a_fault_is_narrowed_down_to_its_line(lab):
    result = check(lab, MEGATRON, GPT2, 2, "--tp 2 --bug scaled-output --size 1e-8")
    result.blames("decoder.layers.1.mlp.linear_fc2", "forward", "scale")
    assert result.first["op"]["name"] == "aten::mul" and "faults.py" in result.first["op"]["line"]


@pytest.mark.parametrize(
    "bug", [b for b in ZOO.values() if "low-precision" in b.causes], ids=lambda bug: bug.title
)
def test_the_zoos_bugs_of_precision_show_in_the_dtypes(lab, bug):
    result = check(lab, bug.script, bug.model, bug.ranks, f"{bug.layout} {bug.bug}", "--no-narrow")
    result.blames(bug.module, bug.phase, "low-precision")


@pytest.mark.parametrize(
    ("name", "ranks", "module", "phase", "cause"),
    [
        ("gpt/resume_cast", 1, "embed", "optimizer", "low-precision"),
        ("small/one_cast", 1, "2.norm", "forward", "unexplained"),
        ("gpt/autocast_cache", 1, "blocks.0.qkv", "forward", "stale"),
        ("small/shard_is_a_kink", 1, "0", "backward", "localized"),
    ],
)
def test_a_known_bug_is_found_and_its_twin_matches(lab, name, ranks, module, phase, cause):
    script = CASES / f"{name}.py"
    check(lab, script, "", ranks, "--candidate --bug", "--no-narrow").blames(module, phase, cause)
    assert check(lab, script, "", ranks, "--candidate").status == 0


def test_an_asynchronous_collective_is_waited_for_only_where_the_job_waits(lab):
    script = CASES / "small/async_reduce.py"
    result = check(lab, script, "", 2, "--candidate")
    assert result.status == 0 and result.report["leaks"] == [], result.text
    assert check(lab, script, "", 2, "--bug", "--no-narrow").first["phase"] == "forward"


def test_it_attaches_to_a_pipeline_from_a_file_and_saves_nothing(tmp_path):
    (tmp_path / "train.py").write_text(PIPELINE)
    python = shlex.quote(sys.executable)
    (tmp_path / "ttrace.yaml").write_text(
        f"exact: true\nreference: {python} train.py\ncandidates:\n"
        f"  two: {python} -m torch.distributed.run --standalone --nproc-per-node 2 train.py\n"
    )
    result = ttrace("check", "--json", "report.json", cwd=tmp_path)
    [candidate] = json.loads((tmp_path / "report.json").read_text())["candidates"]
    assert result.status == 0 and candidate["report"]["strength"]["error"] < 1e-10, result.text
    assert not (tmp_path / "saved.pt").exists()


def test_a_kept_reference_serves_only_its_own_mode(lab, tmp_path):
    job = shlex.join(lab.command(TENSOR_PARALLEL))
    options = ["--reference", job, "--candidate", job, "--no-calibrate", "--versions", "echo 1"]
    options += ["--depends-on", TENSOR_PARALLEL, "--dir", tmp_path]
    assert ttrace("check", *options).status == 0
    result = ttrace("check", *options, "--exact")
    assert result.status == 0 and "exact mode changed" in result.text, result.text


def test_an_exact_trace_is_not_compared_with_an_ordinary_one(lab):
    exact = lab.record(TENSOR_PARALLEL, options=["--exact"])
    result = lab.compare(exact, lab.reference(TENSOR_PARALLEL, calibrate=False))
    assert result.status == 2 and "only the reference was recorded in exact mode" in result.text


def test_an_ordinary_check_suggests_it_for_a_small_difference_that_it_cannot_explain(lab):
    script = CASES / "small/ratchet.py"
    result = lab.check(
        lab.command(script), lab.command(script, 1, "--candidate --bug"), "--no-calibrate"
    )
    assert result.first["cause"] == "unexplained" and "check --exact" in result.text, result.text
