"""The `ttrace_check` fixture, as an installed plugin."""

import functools
import importlib.util
import multiprocessing
import sys
import threading
import types

import pytest
import torch
import torch.distributed as dist
from manual import snippets
from torch import nn

import ttrace


def train(average=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rows = torch.randn(8, 16).chunk(dist.get_world_size())[dist.get_rank()]
    model(rows).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG if average else dist.ReduceOp.SUM)
    optimizer.step()


def fail(hang):
    if dist.get_rank() == 1 and not hang:
        raise ValueError("rank 1 is unwell")
    if dist.get_world_size() > 1 or hang:
        threading.Event().wait()
    train()


def test_exact_mode_needs_no_calibration(ttrace_check):
    report = ttrace_check(train, ranks=2, steps="0:1", exact=True)
    assert (report.exact, report.leaks, report.calibration_runs) == (True, (), 0)
    assert report.strength.error < 1e-10


def test_the_snippet_of_the_manual_passes(tmp_path, monkeypatch, ttrace_check):
    # Loaded as `--import-mode=importlib` does it: under a name that no import would find.
    (tmp_path / "snippet.py").write_text(snippets("guides/python.md", "python")[-1])
    spec = importlib.util.spec_from_file_location("nowhere.snippet", tmp_path / "snippet.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "nowhere", types.ModuleType("nowhere"))
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    module.test_data_parallel(ttrace_check)
    assert list(tmp_path.glob("*/*/candidate/step0-rank1.h5"))


def test_a_wrong_function_fails_with_the_cause(ttrace_check):
    with pytest.raises(ttrace.MatchError, match="DIVERGED") as caught:
        ttrace_check(functools.partial(train, average=False), 2, calibrate=False)
    finding = caught.value.report.findings[0]
    assert (finding.phase, finding.cause) == ("gradients", "scale")
    assert finding.factor == pytest.approx(2)


@pytest.mark.parametrize(
    ("hang", "timeout", "words"), [(False, 600, "rank 1 is unwell"), (True, 0.1, "did not end")]
)
def test_a_rank_that_fails_or_hangs_is_reported_and_none_is_left(
    ttrace_check, hang, timeout, words
):
    with pytest.raises(ttrace.MatchError, match=words) as caught:
        ttrace_check(functools.partial(fail, hang), 2, timeout=timeout)
    assert caught.value.report.verdict == "incomparable"
    assert not multiprocessing.active_children()


def test_bad_arguments_say_what_to_do(ttrace_check):
    with pytest.raises(ttrace.TraceError, match="at the top of a module"):
        ttrace_check(lambda: None, 2)
    with pytest.raises(ttrace.TraceError, match="cannot run on 0 ranks"):
        ttrace_check(train, 0)
    with pytest.raises(ttrace.TraceError, match="for step 5 alone"):
        ttrace_check(train, 2, steps="5")
    with pytest.raises(ttrace.MatchError, match="not a range of steps"):
        ttrace_check(train, 2, steps="x")
