"""Runs one scenario and prints each rank's status and output, as JSON.

faulty_job.py SCENARIO FOLDER SCRATCH '{"ranks": 2, "options": {...}}'

The last rank is the one that meets the fault.
"""

import atexit
import collections
import contextlib
import ctypes
import fcntl
import gc
import hashlib
import json
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks/faults"))

import torch
import torch.distributed as dist
from growth import measure
from tiny_training import Training, fork_ranks, wait_for
from torch.nn.utils import clip_grad
from torch.optim import optimizer as optimizers

import ttrace
from ttrace._distributed import store as job_store
from ttrace._native import capture
from ttrace._session import host_memory, live

SCENARIO, FOLDER, SCRATCH = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
REQUEST = json.loads(sys.argv[4])
RANKS, OPTIONS = REQUEST["ranks"], REQUEST["options"]
if "against" not in OPTIONS:
    OPTIONS["path"] = FOLDER


def obey_permissions():
    """Root writes to read-only folders, until this thread gives up its capabilities."""
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


class Rows(torch.utils.data.Dataset):
    """Its workers draw random numbers and call the model, as an augmentation might."""

    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 4

    def __getitem__(self, index):
        assert not self.model._forward_hooks
        return self.model(torch.dropout(torch.randn(4, 32), 0.5, True)).detach().topk(2).values


class Job:
    """A scenario is a subclass, which acts before, inside or after the block of a step."""

    steps = 3
    all_remain = True

    def __init__(self, rank):
        self.rank, self.last, self.training = rank, rank == RANKS - 1, Training()

    def before(self, step):
        pass

    inside = after = before

    def block(self):
        return ttrace.trace(self.training.model, self.training.optimizer, **OPTIONS)

    def run(self):
        try:
            for step in range(self.steps):
                self.before(step)
                with self.block() as check:
                    self.training.step(step)
                    self.inside(step)
                if check is not None:
                    print("verdict:", check.report.verdict)
                self.after(step)
        except ttrace.TraceError as problem:
            if RANKS > 1 and self.all_remain:
                dist.barrier()  # As a job's cleanup might. A rank that went on would never come.
            print(f"stopped in step {step}\nTraceError: {problem}")
            return
        weights = torch.cat([p.detach().flatten() for p in self.training.model.parameters()])
        print("weights:", hashlib.sha256(weights.numpy()).hexdigest())


class Sound(Job):
    pass


class OneStep(Job):
    steps = 1

    def run(self):
        atexit._clear()  # Those of the process that this one was forked from.
        super().run()
        atexit._run_exitfuncs()


class Untraced(Job):
    def block(self):
        return contextlib.nullcontext()


class FullDisk(Job):
    """Writes fail as on a full disk, and with no need to mount one."""

    def before(self, step):
        if self.last and step == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))


class NoRoom(Job):
    def before(self, step):
        if self.last and step == 1:
            usage = shutil.disk_usage(FOLDER)._replace(free=100)
            shutil.disk_usage = lambda _: usage


class ReadOnly(Job):
    """The folder is read-only just while the last rank enters its block."""

    failing = 0

    def before(self, step):
        if self.last and step == self.failing:
            begun = FOLDER / f"step{step}-rank0.h5.part"
            wait_until(begun.exists)
            obey_permissions()
            FOLDER.chmod(0o555)

    @contextlib.contextmanager
    def block(self):
        with super().block():
            if self.last:
                FOLDER.chmod(0o755)
            yield


class ReadOnlyLater(ReadOnly):
    failing = 1


class KilledBetweenSteps(Job):
    def after(self, step):
        os.kill(os.getpid(), signal.SIGKILL)


class Death(Job):
    all_remain = False

    def inside(self, step):
        if step == 1:
            dist.barrier()
            if self.last:
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGKILL)


class DeathWhileWritingToTheStore(Death):
    def inside(self, step):
        if step == 1:
            job_store.FILE_SECONDS = 0.5
            dist.barrier()
            if self.last:
                time.sleep(0.2)
                with (SCRATCH / "0/store").open("ab") as store:
                    fcntl.flock(store, fcntl.LOCK_EX)
                    store.write((5).to_bytes(4, "little"))  # A key's length, and no key.
                os.kill(os.getpid(), signal.SIGKILL)


class Raises(Job):
    all_remain = False

    def inside(self, step):
        if self.last and step == 1:
            time.sleep(0.2)
            print(1 / 0)


class Staggered(Job):
    """The last rank's block waits for something that the other does after its own."""

    def run(self):
        super().run()
        if "against" in OPTIONS and not self.last:
            dist.barrier()

    def inside(self, step):
        if self.last:
            dist.barrier()

    def after(self, step):
        if not self.last:
            dist.barrier()


class LoaderWorkers(Job):
    def inside(self, step):
        if step == 0:
            self.loader = torch.utils.data.DataLoader(
                Rows(self.training.model),
                num_workers=2,
                persistent_workers=True,
                multiprocessing_context="fork",
            )
        assert len(list(self.loader)) == 4


class ChildThatUnwinds(Job):
    def inside(self, step):
        if (child := os.fork()) == 0:
            self.training.model(torch.ones(1, 32))
            sys.exit()
        assert wait_for([child]) == [1]


class Leftovers(Job):
    def state(self):
        modules = list(self.training.model.modules())
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in modules]
        hooks += map(
            len, (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)
        )
        held = measure()
        patched = (clip_grad._clip_grads_with_norm_, ttrace._capture.tap.receiver)
        return held["heap"], (hooks, patched, held["files"], held["threads"])

    def run(self):
        gc.freeze()
        self.training = Training(width=1024)
        self.training.step(0)
        heap, rest = self.state()
        kept = []

        def fail(*_):
            raise ZeroDivisionError

        with self.block():
            self.training.step(0)
        # By then, the block holds a copy of each weight.
        failing = optimizers.register_optimizer_step_post_hook(fail)
        try:
            with self.block():
                self.training.step(1)
        except ZeroDivisionError as exception:
            kept.append(exception)
        failing.remove()
        assert kept
        assert self.state()[1] == rest, (self.state(), rest)
        assert self.state()[0] - heap < 1024 * 1024 * 4 / 2, self.state()[0] - heap


class TwoJobs(Job):
    """Job J's rank J is the first to claim its file."""

    def before(self, step):
        if self.rank != self.job:
            wait_until((FOLDER / f"step0-rank{self.rank}.h5.part").exists)


class OtherModules(Job):
    def before(self, step):
        if self.last and step == 0:
            first, _, last = self.training.model
            layers = {"0": first, "other": torch.nn.Sequential(torch.nn.ReLU()), "2": last}
            self.training.model = torch.nn.Sequential(collections.OrderedDict(layers))


class LacksReference(Job):
    def before(self, step):
        if self.last:
            OPTIONS["against"] = FOLDER


class OtherSteps(Job):
    def before(self, step):
        if self.last:
            OPTIONS["steps"] = "1:2"


class NoMemory(Job):
    free = 1000

    def before(self, step):
        if self.last and step == 1:
            host_memory.free_bytes = lambda: self.free


class LargeActivations(NoMemory):
    free = 16_000  # Enough for the weights and their gradients.


class DeathWhileComparing(Job):
    all_remain = False

    def before(self, step):
        if self.last and step == 1:
            capture.communicator_of = lambda *_: (
                time.sleep(0.2),
                os.kill(os.getpid(), signal.SIGKILL),
            )


class StuckDevice(Job):
    def before(self, step):
        if self.last:
            torch.cpu.synchronize = lambda _: time.sleep(600)


class FewerBlocks(Job):
    """The last rank makes its later steps outside any block, and so waits in a collective."""

    all_remain = False

    def before(self, step):
        if self.last and step == 1:
            self.block = contextlib.nullcontext
        elif step == 1:
            OPTIONS["timeout"] = 0.5

    def run(self):
        super().run()
        if not self.last:
            self.training.step(2)


class LiveLeftovers(Job):
    def run(self):
        def check():
            self.training = Training()
            super(LiveLeftovers, self).run()
            del self.training
            return measure(), len(dist.distributed_c10d._world.pg_map)

        gc.freeze()
        check()
        (before, groups_before), (after, groups) = check(), check()
        assert groups == groups_before == 1 and not live._checks
        assert (after["files"], after["threads"]) == (before["files"], before["threads"])
        assert after["heap"] - before["heap"] < 20_000, (before, after)  # A step takes 40 kB.


def main():
    kind = globals()[SCENARIO]
    SCRATCH.mkdir()
    processes, logs = [], []
    for Job.job in range(2 if kind is TwoJobs else 1):
        processes += fork_ranks(lambda rank: kind(rank).run(), RANKS, SCRATCH / str(Job.job))
        logs += [SCRATCH / f"{Job.job}/{rank}.log" for rank in range(RANKS)]
    statuses = wait_for(processes)
    print(json.dumps([(s, log.read_text()) for s, log in zip(statuses, logs, strict=True)]))


main()
