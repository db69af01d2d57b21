"""What capture adds to a training step, beside what the peers add."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator

import tables
import timing
from workspace import HERE, Workspace

SMALL_REPEATS = 5  # Times as many as of the large step.


@dataclasses.dataclass
class Step:
    seconds: float
    cpu_seconds: float
    peak: int  # Of the process's resident memory.
    tensors: int
    distinct: int
    size: int
    sync_seconds: float  # What it then took to bring the files to the disk; only for a first step.


@contextlib.contextmanager
def trainer(
    workspace: Workspace, model: str, *, peer: bool = False
) -> Iterator[Callable[..., Step]]:
    """A process that keeps a model, and takes one step by the given method for each call."""
    log = workspace.folder / f"{'msprobe' if peer else 'trainer'}.log"
    variables = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        **(workspace.peer_variables() if peer else {}),
    }
    command = [sys.executable, HERE / "trainer.py", model, "quick" if workspace.quick else "full"]
    pipe, taken = subprocess.PIPE, []
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=variables
        ) as process,
    ):

        def step(method: str) -> Step:
            first = method not in taken
            taken.append(method)
            # ttrace counts the blocks of a folder, and msprobe keeps to its first folder.
            folder = workspace.folder / (method if peer else f"{method}-{len(taken)}")
            folder.mkdir()
            print(json.dumps([method, str(folder)]), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            if not answer:
                raise SystemExit(f"error: the {method} step failed\n{log.read_text()[-3000:]}")
            files = [file for file in folder.rglob("*") if file.is_file()]
            size = sum(file.stat().st_size for file in files)
            sync_seconds = timing.sync(folder) if first else 0
            # What was not synced is dropped, so that writing it back slows no later step.
            shutil.rmtree(folder)
            return Step(**json.loads(answer), size=size, sync_seconds=sync_seconds)

        step("untraced")  # The optimizer allocates its state.
        yield step


def _added(steps: dict[str, list[Step]], method: str, field: str = "seconds") -> float:
    return timing.median(steps[method], field) - timing.median(steps["untraced"], field)


def _print_steps(steps: dict[str, list[Step]]) -> None:
    tables.table(
        ["Method", "Step, s", "Adds, s", "Adds, CPU s", "Tensors", "MB written", "Left to sync, s"],
        (
            [
                method,
                timing.spread(results),
                f"{_added(steps, method):.3f}",
                f"{_added(steps, method, 'cpu_seconds'):.3f}",
                f"{results[-1].tensors:,}",
                f"{results[-1].size / 1e6:,.1f}",
                f"{results[0].sync_seconds:.2f}",
            ]
            for method, results in steps.items()
        ),
    )


def measure_step(workspace: Workspace) -> None:
    tables.section("Capture", "One step of GPT-2 with AdamW, in FP32 on one compute thread.")
    with contextlib.ExitStack() as stack:
        step = stack.enter_context(trainer(workspace, "gpt2"))
        jobs = {name: functools.partial(step, name) for name in ("untraced", "ttrace", "script")}
        if workspace.peers:  # It patches torch for good, so it gets a process of its own.
            peer = stack.enter_context(trainer(workspace, "gpt2", peer=True))
            jobs["msprobe"] = functools.partial(peer, "msprobe")
        steps = timing.alternate(jobs, workspace.repeats)
    _print_steps(steps)

    def share(method: str, *, synced: bool = False) -> float | None:
        if method not in steps:
            return None
        ours, theirs = (
            _added(steps, name) + (steps[name][0].sync_seconds if synced else 0)
            for name in ("ttrace", method)
        )
        return ours / theirs if theirs > 0 else None

    tables.targets(
        [
            tables.at_most("Time added, over the script's", share("script"), 0.5),
            tables.under("Time added, over msprobe's", share("msprobe"), 1),
            tables.figure(
                "Over the script's, if both are then synced", share("script", synced=True)
            ),
            tables.figure("Over msprobe's, if both are then synced", share("msprobe", synced=True)),
        ]
    )


def measure_sketches(workspace: Workspace) -> None:
    tables.section("Sketches", "One step of the pretrained GPT-2 with AdamW, on 1,024 tokens.")
    with trainer(workspace, "pretrained") as step:
        jobs = {name: functools.partial(step, name) for name in ("untraced", "sketch")}
        steps = timing.alternate(jobs, workspace.repeats)
        steps |= {name: [step(name)] for name in ("ttrace", "script")}
    for method in ("msprobe", "msprobe-statistics") if workspace.peers else ():
        with trainer(workspace, "pretrained", peer=True) as peer:
            steps[method] = [peer(method)]

    def over_untraced(method: str, field: str = "seconds") -> float:
        return timing.median(steps[method], field) / timing.median(steps["untraced"], field)

    tables.table(
        ["Method", "Step, s", "Over untraced", "Peak memory, GB", "MB written"],
        (
            [
                method,
                timing.spread(results),
                f"{over_untraced(method):.2f}",
                f"{timing.median(results, 'peak') / 1e9:.2f}",
                f"{results[-1].size / 1e6:,.1f}",
            ]
            for method, results in steps.items()
        ),
    )
    smaller = steps["ttrace"][-1].size / steps["sketch"][-1].size
    tables.targets(
        [
            tables.at_least("Bytes of a whole step over a sketched one's", smaller, 500),
            tables.at_most("Time over an untraced step's", over_untraced("sketch"), 1.1),
            tables.at_most("Peak memory, likewise", over_untraced("sketch", "peak"), 1.1),
        ]
    )


def measure_step_on_gpu(workspace: Workspace) -> None:
    tables.section("Capture from a GPU", "One step of GPT-2 with AdamW, in FP32 on 1,024 tokens.")
    with trainer(workspace, "gpt2-on-gpu") as step:
        methods = ("untraced", "ttrace", "sketch", "script")
        jobs = {name: functools.partial(step, name) for name in methods}
        steps = timing.alternate(jobs, workspace.repeats)
    _print_steps(steps)
    share = _added(steps, "ttrace") / _added(steps, "script")
    tables.targets([tables.at_most("Time added, over the script's", share, 0.5)])


def measure_small_tensors(workspace: Workspace) -> None:
    tables.section("Small tensors", "One step of a deep stack of 16-wide linear layers with AdamW.")
    with trainer(workspace, "stack") as step:
        jobs = {name: functools.partial(step, name) for name in ("untraced", "ttrace", "script")}
        steps = timing.alternate(jobs, SMALL_REPEATS * workspace.repeats)
    _print_steps(steps)
    last, added = steps["ttrace"][-1], 1e6 * _added(steps, "ttrace")
    tables.targets(
        [
            tables.at_most("Time added for each recorded tensor", added / last.tensors, 60, " µs"),
            tables.figure(
                f"For each of the {last.distinct:,} distinct ones", added / last.distinct, " µs"
            ),
        ]
    )
