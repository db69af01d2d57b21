"""Kills traced jobs with SIGKILL at random moments, and judges what ttrace makes of their traces.

    kills.py [COUNT [SEED]]

The victim is a correct candidate, a buggy one or the reference, on one rank or two, traced in each
way that there is. The bug is in the last step, so a trace that was taken as whole would hide it.
"""

import collections
import dataclasses
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist
from tiny_training import BLAME, Training, fork_ranks, wait_for

import ttrace
from ttrace._build import installed

STEPS = 3
FAULTS = ("false pass", "false blame", "lost step", "crash", "hang")


@dataclasses.dataclass(frozen=True)
class Job:
    """`way` is "path", "continue" (with a path) or "record" (in a folder with a run.json)."""

    buggy: bool
    ranks: int
    way: str

    def start(self, folder: Path) -> tuple[list[int], int]:
        """Returns the processes as their first step begins, and a pipe that their end closes."""
        options = {"path": folder, "steps": f"0:{STEPS}"}
        if self.way == "continue":
            options["on_error"] = "continue"
        if self.way == "record":
            run_ttrace("record", "--steps", options.pop("steps"), folder, "--", "true")
        reading, writing = os.pipe()

        def train(rank: int) -> None:
            training = Training()
            if self.ranks > 1:
                dist.barrier()
            os.write(writing, b".")
            for step in range(STEPS):
                with ttrace.trace(training.model, training.optimizer, **options):
                    training.step(step, self.buggy and step == STEPS - 1)
                time.sleep(0.003)  # For a data loader: some kills must fall between two steps.

        processes = fork_ranks(train, self.ranks, folder.with_suffix(".job"))
        os.close(writing)
        for _ in processes:
            os.read(reading, 1)
        return processes, reading

    def run(self, folder: Path) -> float:
        """Runs it to its end, and returns how long its steps took."""
        processes, pipe = self.start(folder)
        start = time.monotonic()
        os.read(pipe, 1)
        took = time.monotonic() - start
        os.close(pipe)
        if any(status != 0 for status in wait_for(processes)):
            sys.exit((folder.with_suffix(".job") / "0.log").read_text())
        return took


def run_ttrace(*arguments: object) -> int:
    command = [installed("bin/ttrace"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=120, check=False).returncode


def judge(reference: Path, candidate: Path, right: set[int], *options: str) -> str | None:
    """Compares, and names the fault if the exit status is none of the right ones."""
    report = candidate.with_suffix(".json")
    status = run_ttrace("compare", reference, candidate, "--json", report, *options)
    if status == 1:
        found = json.loads(report.read_text())["findings"]
        if [(f["module"], f["phase"], f["step"]) for f in found] != [(*BLAME, STEPS - 1)]:
            return "false blame"
    wrong = {0: "false pass", 1: "false blame", 2: "lost step"}
    return None if status in right else wrong.get(status, "crash")


class Trials:
    """Holds the whole traces that the victims' are compared with."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._random = random.Random(seed)
        self._whole = {buggy: folder / f"whole-{buggy}" for buggy in (False, True)}
        self._seconds = {
            ranks: Job(buggy, ranks, "path").run(self._whole[buggy])
            for buggy, ranks in ((False, 1), (True, 2))
        }

    def kill(self, folder: Path, role: str) -> tuple[str, str | None]:
        """Returns what the kill left behind, and ttrace's fault if there is one."""
        ranks = self._random.choice((1, 2))
        job = Job(role == "buggy", ranks, self._random.choice(("path", "continue", "record")))
        victims = self._random.sample(range(ranks), self._random.randint(1, ranks))
        processes, pipe = job.start(folder)
        time.sleep(self._random.random() * self._seconds[ranks])
        for rank in victims:
            os.kill(processes[rank], signal.SIGKILL)
        statuses = wait_for(processes)
        os.close(pipe)

        names = {path.name for path in folder.glob("*")}
        done = sum(all(f"step{s}-rank{r}.h5" in names for r in range(ranks)) for s in range(STEPS))
        # Whatever the machine's load, about one kill in ten is to come after the last step.
        self._seconds[ranks] *= 0.76 if done == STEPS else 1.03
        begun = any(name.startswith(f"step{done}-") for name in names)
        left = "whole" if done == STEPS else "in a step" if begun else "between steps"
        if None in statuses:
            return left, "hang"
        if not set(statuses) <= {0, 1, -signal.SIGKILL}:
            return left, "crash"
        return left, self._judge(folder, role, done, any("incomplete" in name for name in names))

    def _judge(self, folder: Path, role: str, done: int, marked: bool) -> str | None:
        pair = (folder, self._whole[True]) if role == "reference" else (self._whole[False], folder)
        verdict = 2 if done < STEPS or (marked and role == "correct") else int(role != "correct")
        fault = judge(*pair, {verdict})
        if fault or not 0 < done < STEPS:
            return fault
        if not marked:
            return judge(*pair, {0}, "--steps", f"0:{done}")
        readable = run_ttrace("show", folder, "--steps", f"0:{done}") == 0
        return judge(*pair, {2}, "--steps", f"0:{done}") if readable else "lost step"


def main(count: int = 200, seed: int = 0) -> bool:
    """Prints the tally, and says whether there was no fault."""
    tally: collections.Counter[str | None] = collections.Counter()
    with tempfile.TemporaryDirectory() as name:
        trials = Trials(Path(name), seed)
        for number in range(count):
            folder, role = Path(name, str(number)), ("correct", "buggy", "reference")[number % 3]
            left, fault = trials.kill(folder, role)
            tally.update([left, fault])
            if fault:
                print(f"{fault}: {role} job, which left {sorted(p.name for p in folder.glob('*'))}")
    moments = ", ".join(f"{tally[left]} {left}" for left in ("in a step", "between steps", "whole"))
    print(f"{count} kills ({moments}): " + ", ".join(f"{tally[f]} {f}" for f in FAULTS))
    return tally[None] == count


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
