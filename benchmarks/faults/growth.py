"""Traces many steps on two ranks, and checks that the processes do not grow.

    growth.py [STEPS]

Rank 0 is measured after each tenth of the steps. `heap` is what malloc has handed out and not got
back, which unlike the resident size does not depend on what it keeps in reserve. A leak shows in
every tenth, so memory is judged by the median one: pathlib interns each file's name, and
Python's table of those may double once.
"""

import contextlib
import ctypes
import gc
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tiny_training import Training, fork_ranks, wait_for

import ttrace

# For each step. One leaked tensor or table would be several kB; the job's FileStore caches its keys.
ALLOWED = {"heap": 1000, "objects": 1, "threads": 0}


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _resting_threads() -> int:
    """A thread that Python has joined is still there until it has had the time to exit."""
    for _ in range(200):
        time.sleep(0.01)
        with contextlib.suppress(OSError):
            tasks = Path("/proc/self/task").glob("*/stat")
            states = [task.read_text().rpartition(")")[2].split()[0] for task in tasks]
            if states.count("S") == len(states) - 1:
                break
    return len(os.listdir("/proc/self/task"))


def measure() -> dict[str, int]:
    """This process's holdings."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    sys._clear_type_cache()  # It keeps the last few thousand attribute names alive.
    gc.collect()
    counts = mallinfo().counts
    return {
        "heap": counts[4] + counts[7],  # Mapped blocks, and the rest.
        "resident": int(Path("/proc/self/statm").read_text().split()[1])
        * os.sysconf("SC_PAGESIZE"),
        "objects": sys.getallocatedblocks(),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": _resting_threads(),
    }


def main(steps: int = 200) -> bool:
    """Prints the growth, and says whether there is none to speak of."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def train(rank: int) -> None:
            gc.freeze()  # Collecting torch's own objects would take most of the time.
            training = Training(width=128)
            for step in range(steps):
                with ttrace.trace(training.model, path=folder / "trace", steps=f"0:{steps}"):
                    training.step(step)
                if (step + 1) % (steps // 10) == 0:
                    with (folder / f"{rank}.jsonl").open("a") as file:  # A list would grow.
                        print(json.dumps(measure()), file=file)

        if wait_for(fork_ranks(train, 2, folder / "job"), 600) != [0, 0]:
            sys.exit((folder / "job/0.log").read_text())
        samples = list(map(json.loads, (folder / "0.jsonl").read_text().splitlines()))
        traced = ttrace.open(folder / "trace").steps
        size = (folder / "trace/step0-rank0.h5").stat().st_size

    print(f"{len(traced)} traced steps of {size:,} bytes; growth in each tenth but the first:")
    growth = {key: [b[key] - a[key] for a, b in itertools.pairwise(samples)] for key in samples[0]}
    for key, values in growth.items():
        print(f"  {key}:", *(f"{value:+,}" for value in values))
    return (
        len(traced) == steps
        and all(statistics.median(growth[key]) <= ALLOWED[key] * steps / 10 for key in ALLOWED)
        and sum(growth["files"]) == 0
    )


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
