"""The tracer's own guarantees: where a step goes, and what is left when it does not end well."""

import contextlib
import copy
import ctypes
import os
import resource
import time
from pathlib import Path

import h5py
import pytest
import torch
from torch import nn

import ttrace
from ttrace._capture.compiled import CompiledRegions
from ttrace._capture.model import Model
from ttrace._capture.module_hooks import ModuleHooks
from ttrace._capture.optimizer_hooks import OptimizerHooks
from ttrace._capture.selection import Selection
from ttrace._native import capture
from ttrace.adapters._registry import current_adapter

MB = 1 << 20


def new_tracer(folder, **options):
    return capture.Tracer(
        folder, capture.Run(), 0, 0, current_adapter().local_tensor, str, **options
    )


def commit(tracer):
    return tracer.commit(capture.Run(), 0, 0, 1, [], {})


@contextlib.contextmanager
def hooked(tracer, module):
    model = Model(module)
    with contextlib.ExitStack() as undo:
        compiled = CompiledRegions(model, capture.Run(), undo)
        hooks = ModuleHooks(tracer, model, Selection((), (), "modules"), compiled)
        hooks.attach(lambda hook: hook, undo)
        steps = OptimizerHooks(tracer, model, model.parameters, hooks.record_unused_weights)
        steps.attach(None, lambda hook: hook, undo)
        yield


def resources():
    return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_a_held_step_comes_in_a_capsule_and_touches_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = nn.Sequential(nn.Identity(), nn.Flatten(0), nn.Tanh()), torch.randn(8, 16)
    model(x)
    before = resources()
    tracer = new_tracer(None, max_held_bytes=2 * x.nbytes)  # Equal tensors are held once.
    with hooked(tracer, model):
        model(x)
        assert resources()[0] == before[0]
    step = commit(tracer)
    assert ctypes.pythonapi.PyCapsule_IsValid(ctypes.py_object(step), b"ttrace.HeldStep")
    assert not any(tmp_path.iterdir())


def test_a_held_step_past_its_cap_fails_only_at_its_end():
    model, tracer = nn.Tanh(), new_tracer(None, max_held_bytes=5 * MB)
    with hooked(tracer, model):
        model(torch.randn(MB))
    with pytest.raises(ttrace.TraceError, match=r"(?s)host memory.*8 MB.*may take 5 MB.*help:"):
        commit(tracer)


@pytest.mark.parametrize("held", [False, True])
def test_abandoning_frees_all_although_the_graph_and_the_tracer_live_on(tmp_path, held):
    model, x = nn.Linear(4096, 4096), torch.randn(4, 4096)
    model(x).sum().backward()
    before, memory = resources(), resident()
    tracer = new_tracer(None if held else tmp_path)
    with hooked(tracer, model):
        loss = model(x).sum()
    assert resident() > memory + 60 * MB
    tracer.abandon()
    assert resident() < memory + 16 * MB
    assert resources()[0] == before[0] and resources()[1] <= before[1]
    loss.backward()
    assert [(f.suffix, f.stat().st_size) for f in tmp_path.iterdir()] == [(".part", 0)][held:]
    with pytest.raises(ttrace.TraceError, match="abandoned"):
        commit(tracer)


@pytest.mark.parametrize("room", [4096, MB, 8 * MB + 4096])
def test_a_failed_write_lets_the_step_end_and_gives_the_space_back(tmp_path, room):
    model, x = nn.Tanh(), torch.randn(MB, requires_grad=True)
    model(x).sum().backward()
    before, expected, x.grad = resources(), x.grad, None
    tracer = new_tracer(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with hooked(tracer, model):
            model(x).sum().backward()
        with pytest.raises(ttrace.TraceError, match=r"(?s)cannot write.*File too large"):
            commit(tracer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.equal(x.grad, expected)
    assert resources()[0] == before[0]
    assert [(f.name, f.stat().st_size) for f in tmp_path.iterdir()] == [("step0-rank0.h5.part", 0)]


def test_equal_bytes_are_stored_once_and_a_hidden_change_anew(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.flat, self.last = nn.Identity(), nn.Flatten(0), nn.Identity()

        def forward(self, x):
            x = self.flat(self.first(x).T.contiguous().T)
            x.numpy()[-1] += 1  # No version counter sees this.
            return self.last(x)

    model, x = Model(), torch.randn(700, 500)
    with ttrace.trace(model, path=tmp_path):
        changed = model(x)
    with h5py.File(tmp_path / "step0-rank0.h5") as file:
        assert (len(file["index"]), len(file["tensors"])) == (8, 2)
    trace = ttrace.open(tmp_path)
    assert (trace.numpy("flat:output") == x.flatten().numpy()).all()
    assert (trace.numpy("last:output") == changed.numpy()).all()


def test_a_file_that_waited_between_tensors_is_no_longer_than_its_content(tmp_path):
    model, x = nn.Identity(), torch.arange(5 * MB, dtype=torch.int32)
    with ttrace.trace(model, path=tmp_path):
        model(x)
        time.sleep(0.2)  # The idle writer lengthens the file.
        model(x[:MB] + 1)
    assert 24 * MB < (tmp_path / "step0-rank0.h5").stat().st_size < 25 * MB
    with h5py.File(tmp_path / "step0-rank0.h5") as file:
        assert (file["tensors/0"][()] == x.numpy()).all()
        assert (file["tensors/1"][()] == x[:MB].numpy() + 1).all()


def test_a_model_can_be_copied_inside_the_block(tmp_path):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with ttrace.trace(model, path=tmp_path):
        expected, twin = model(x), copy.deepcopy(model)
    assert torch.equal(twin(x), expected)


def draw_on_another_thread(x: torch.Tensor) -> torch.Tensor:
    return torch.jit.wait(torch.jit.fork(torch.rand_like, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("other_thread", [False, True])
def test_an_op_is_inside_another_only_on_the_same_thread(tmp_path, other_thread):
    """Only an outermost draw is noted. torch's pool inherits the observer, as autograd's does."""
    draw = torch.jit.script(draw_on_another_thread) if other_thread else torch.rand_like
    library = torch.library.Library(f"threads{other_thread}", "DEF")
    library.define("outer(Tensor x) -> Tensor")
    library.impl("outer", lambda x: draw(x), "CompositeImplicitAutograd")
    model = nn.Linear(4, 4)
    with ttrace.trace(model, path=tmp_path):
        getattr(torch.ops, library.ns).outer(model(torch.ones(2, 4)))
    with h5py.File(tmp_path / "step0-rank0.h5") as file:
        assert (b"draws_outside_model" in file["facts"]["key"]) == other_thread
