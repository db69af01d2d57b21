"""`ttrace.calibrate` gives what `record --calibrate` does, and leaves the job as it was."""

import json
import random

import numpy as np
import pytest
import torch
from harness import MEGATRON
from rewriting import rewritten, run_as
from torch import nn

import ttrace


class Job:
    """Has every kind of state: moments, running statistics, dropout, a schedule, a counter."""

    def __init__(self):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        layers = [nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(), nn.Linear(32, 4)]
        self.model = nn.Sequential(*layers)
        self.model.calls = 0
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-2)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 / (n + 1))
        self.data = torch.Generator().manual_seed(1)

    def step(self, _number=None):
        self.optimizer.zero_grad()
        self.model.calls += 1
        batch = torch.randn(8, 16, generator=self.data) + random.random() + np.random.rand()
        self.model(batch).square().mean().backward()
        self.optimizer.step()
        self.scheduler.step()

    def calibrate(self, path, step=None, **options):
        options = {"restore": [self.scheduler, self.data]} | options
        ttrace.calibrate(step or self.step, self.model, self.optimizer, path=path, **options)

    def state(self):
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        gradients = [p.grad for p in self.model.parameters()]
        tensors = [*self.model.state_dict().values(), *moments, *gradients, torch.get_rng_state()]
        return (
            [None if t is None else t.numpy().tobytes() for t in tensors],
            (self.model.calls, self.optimizer.param_groups[0]["lr"], self.scheduler.last_epoch),
            (random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]),
        )


def run(job, steps):
    for _ in range(steps):
        job.step()
    return job


@pytest.mark.parametrize("warm_up", [0, 2])
def test_the_job_goes_on_as_if_nothing_had_happened(tmp_path, warm_up):
    expected = run(Job(), warm_up + 2).state()
    job = run(Job(), warm_up)
    before, parameters = job.state(), [(id(p), p.data_ptr()) for p in job.model.parameters()]

    job.calibrate(tmp_path / "reference")
    assert job.state() == before
    assert [(id(p), p.data_ptr()) for p in job.model.parameters()] == parameters

    for _ in range(2):
        with ttrace.trace(job.model, job.optimizer, path=tmp_path / "candidate"):
            job.step()
    assert job.state() == expected
    assert ttrace.assert_match(tmp_path / "reference", tmp_path / "candidate").calibration_runs == 4


def test_an_optimizer_that_was_not_named_is_put_back_too(tmp_path):
    job = Job()
    before = job.state()
    ttrace.calibrate(job.step, job.model, path=tmp_path, restore=[job.data, job.scheduler.__dict__])
    assert job.state() == before


def test_a_step_that_raises_leaves_the_job_and_the_folder_as_they_were(tmp_path):
    job = Job()
    job.calibrate(tmp_path)
    before, files = job.state(), {path: path.read_bytes() for path in tmp_path.iterdir()}
    countdown = iter(range(6, -1, -1))

    def step(_number):
        job.step()
        return 1 / next(countdown)

    with pytest.raises(ZeroDivisionError):
        job.calibrate(tmp_path, step, overwrite=True)
    assert job.state() == before
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("forgotten", ["scheduler", "data"])
def test_state_that_is_not_put_back_does_not_pass_for_noise(tmp_path, forgotten):
    job = Job()
    restore = [job.data if forgotten == "scheduler" else job.scheduler]
    with pytest.raises(ttrace.TraceError, match=r"(?s)does not repeat itself.*restore="):
        job.calibrate(tmp_path, restore=restore)
    assert not list(tmp_path.iterdir())


def test_a_trace_is_replaced_only_when_asked(tmp_path):
    job = Job()
    job.calibrate(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ttrace.TraceError, match="already holds a trace"):
        job.calibrate(tmp_path)

    job.calibrate(tmp_path, overwrite=True, steps="1:2", candidate_dtype=torch.bfloat16)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["calibration.json", "notes.txt", "run.json", "step1-rank0.h5"]
    assert calibration(tmp_path)["jitter"] == "bfloat16"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"step": lambda: None}, "a function of the step's number"),
        ({"steps": 2}, "2 is not a range of steps"),
        ({"steps": "2:1"}, "not a range of steps"),
        ({"candidate_dtype": torch.int8}, "cannot calibrate for int8"),
        ({"restore": [iter([1])]}, "cannot remember the state of a list_iterator"),
        ({"step": lambda _: None}, "no module of the model ran"),
    ],
)
def test_a_bad_call_says_what_to_do(tmp_path, options, words):
    with pytest.raises(ttrace.TraceError, match=f"(?s){words}.*help:"):
        Job().calibrate(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_every_rank_gets_the_error_that_the_first_finds(lab, script, tmp_path):
    (tmp_path / "run.json").write_text('{"mine": 1}')
    path = script(f"""
        torch.distributed.init_process_group("gloo")
        try:
            ttrace.calibrate(lambda _: train_step(), model, optimizer, path="{tmp_path}")
        except ttrace.TraceError as error:
            print(error)
        torch.distributed.barrier()
    """)
    assert lab.run(path, ranks=2).text.count("run.json is in the way") == 2


def calibration(folder):
    return json.loads((folder / "calibration.json").read_text())["calibration"]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, "--bf16 --layers 1 --experts 2"), (2, "--bf16 --layers 1 --dist-opt --overlap")],
)
def test_megatron_gets_the_calibration_of_separate_runs(lab, tmp_path, ranks, flags):
    flags += " --style llama --global-batch 4"
    loop = "    for step in range(a.steps):\n"
    call = (
        "    one_step = lambda number: train_step(a, chunks, optimizer, number)\n"
        f"    ttrace.calibrate(one_step, chunks, optimizer, path='{tmp_path}/trace')\n"
    )
    script = rewritten(MEGATRON, tmp_path, lambda text: text.replace(loop, call + loop))
    done = run_as(lab, MEGATRON, script, ranks, f"{flags} --save {tmp_path}/calibrated")
    assert done.returncode == 0, done.stdout

    expected = calibration(lab.reference(MEGATRON, flags, ranks))
    assert calibration(tmp_path / "trace")["tensors"] == expected["tensors"]
    assert lab.run(MEGATRON, ranks, f"{flags} --save {tmp_path}/plain").status == 0
    for rank in range(ranks):
        ours, theirs = (torch.load(tmp_path / f"{name}.{rank}") for name in ("calibrated", "plain"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["calibration.json", "plan.h5", "run.json"])
def test_overwrite_leaves_a_file_that_is_the_users(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ttrace.TraceError, match=f"{name} is in the way"):
        Job().calibrate(tmp_path, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
