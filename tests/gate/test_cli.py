"""`ttrace show`, and what a mistyped call is told."""

import re

import numpy as np
import pytest
from gating import TINY, refuses
from harness import ttrace

SHARDED = """
    import torch.distributed as dist
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    values = torch.arange(15.0).view(5, 3) - 2
    values[4, 1] = float("inf")
    for name, placement in (("cut", Shard(0)), ("copied", Replicate())):
        model.register_parameter(name, nn.Parameter(distribute_tensor(values, mesh, [placement])))
    with ttrace.trace(model):
        model(torch.randn(8, 16))
"""


def figures(text):
    """Elements, min, max, mean, std, norm, zeros and non-finite values, by the row's first word."""
    rows = [
        re.sub(r"same as.*", "", line).split()
        for line in text.split("non-finite\n")[1].splitlines()
    ]
    return {row[0]: [float(cell) for cell in row[-8:]] for row in rows}


def expected(values):
    finite = values[np.isfinite(values)]
    moments = [finite.min(), finite.max(), finite.mean(), finite.std(), np.linalg.norm(finite)]
    counts = [(values == 0).sum(), values.size - finite.size]
    return pytest.approx([values.size, *moments, *counts], rel=1e-4)


def test_one_tensors_statistics_are_numpys(lab, script):
    trace = lab.record(script(SHARDED), 2)
    values = np.arange(15.0).reshape(5, 3) - 2
    values[4, 1] = np.inf
    assert figures(ttrace("show", trace, "cut:weight").text) == {
        "0": expected(values[:3]),
        "1": expected(values[3:]),
        "whole": expected(values),
    }
    copied = ttrace("show", trace, "copied:weight").text
    assert figures(copied)["whole"] == expected(values)
    assert "same as rank 0" in copied


@pytest.fixture
def trace(lab):
    return lab.reference(TINY, "", 2, calibrate=False)


def test_show_filters_by_pattern_and_step(trace):
    listed = re.findall(
        r"^ +(\d) +(\S+)", ttrace("show", trace, "*.bias:gr*", "--steps", "1:2").text, re.M
    )
    assert listed == [("1", "first.bias:gradient"), ("1", "last.bias:gradient")]
    statistics = ttrace("show", trace, "*.bias:gradient", "--stats").text
    assert statistics.count("non-finite") == 4
    assert "\nwhole" not in statistics  # Nothing declares whether these are replicas or shards.
    refuses(ttrace("show", trace, "--steps", "7:8"), "it has step 0, 1")


@pytest.mark.parametrize(
    ("pattern", "meant"),
    [
        ("frist", "first"),
        ("last.wieght:gradient", "last.weight:gradient"),
        ("*:gradeint", "*:gradient"),
        ("bias", "*.bias"),
    ],
)
def test_a_mistyped_pattern_gets_one_that_works(trace, pattern, meant):
    refuses(ttrace("show", trace, pattern), f"did you mean '{meant}'?")
    assert ttrace("show", trace, meant).status == 0


def test_a_mistyped_module_for_ops(lab, tmp_path):
    result = ttrace("record", "--ops", "shrad", tmp_path, "--", *lab.command(TINY))
    refuses(result, "did you mean 'shard'?")


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("chekc", "did you mean 'check'?"),
        ("Compare a b", "did you mean 'compare'?"),
        ("diff a b", "use check, record, compare, audit, show or verify"),
        ("--verison", "did you mean '--version'?"),
        ("check --refrence a --candidate b", "did you mean '--reference'?"),
        ("check --max_jobs=3", "did you mean '--max-jobs'?"),
        ("compare a b --mark r.md", "did you mean '--markdown'?"),
        ("compare a --htm", "did you mean '--html'?"),
        ("compare a b c", "takes no argument 'c'"),
        ("compare a", "CANDIDATE is required"),
        ("record --steps 5 runs -- true", "0:5 for the first 5, or 5:6 for step 5 alone"),
        ("check --reference true --candidate true --steps 5", "0:5 for the first 5"),
        ("compare a b --steps 5", "0:5 for the first 5"),
        ("show a --steps 0", "write 0:1 for step 0 alone"),
        ("record runs torchrun --standalone train.py", "put -- before the job's command"),
    ],
)
def test_a_mistyped_call_gets_advice(tmp_path, call, advice):
    refuses(ttrace(*call.split(), cwd=tmp_path), advice)
    assert list(tmp_path.iterdir()) == []
