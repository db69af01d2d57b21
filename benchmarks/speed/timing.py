"""Runs whole commands and says what they cost.

It imports nothing large, because a child's peak RSS starts from its parent's.
"""

import dataclasses
import os
import re
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

Key = TypeVar("Key")
Result = TypeVar("Result")

_SAMPLE_SECONDS = 0.002


@dataclasses.dataclass
class Finished:
    """`anonymous` is the peak of the memory that no file backs, in bytes, if it was watched."""

    seconds: float
    cpu_seconds: float
    resident: int
    anonymous: int
    faults: int
    output: str
    errors: str


def run(
    command: Sequence[object],
    *,
    status: int = 0,
    variables: Mapping[str, str] | None = None,
    watch_memory: bool = False,
) -> Finished:
    """Ends the benchmark unless the command exits with `status`: a failure has no speed."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        environment = {**os.environ, **(variables or {})}
        start = time.perf_counter()
        child = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=environment
        )
        anonymous = _watch(child.pid) if watch_memory else 0
        _, ending, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(ending)
        output.seek(0)
        errors.seek(0)
        texts = output.read(), errors.read()
    if child.returncode != status:
        raise SystemExit(
            f"error: {shlex.join(words)[:500]}\n  exited with {child.returncode}, not {status}\n"
            + "".join(text[-2000:] for text in texts)
        )
    cpu_seconds = usage.ru_utime + usage.ru_stime
    faults = usage.ru_minflt + usage.ru_majflt
    return Finished(seconds, cpu_seconds, usage.ru_maxrss * 1024, anonymous, faults, *texts)


def _watch(pid: int) -> int:
    """Linux keeps no peak of anonymous memory, so this samples it until the process ends."""
    peak = 0
    while os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            peak = max(peak, int(found[1]) * 1024)
        time.sleep(_SAMPLE_SECONDS)
    return peak


def sync(folder: Path) -> float:
    """Writes back all that the folder's file system has in memory, and says how long it took."""
    return run(["sync", "--file-system", folder]).seconds


def alternate(jobs: Mapping[Key, Callable[[], Result]], repeats: int) -> dict[Key, list[Result]]:
    """Runs the jobs in turn, so that a slow spell of the machine hits them all."""
    results: dict[Key, list[Result]] = {key: [] for key in jobs}
    for _ in range(repeats):
        for key, job in jobs.items():
            results[key].append(job())
    return results


def median(results: Sequence[object], field: str = "seconds") -> float:
    return statistics.median(getattr(result, field) for result in results)


def spread(results: Sequence[object]) -> str:
    """The median time, with the least and the greatest."""
    times = [result.seconds for result in results]
    digits = 3 if max(times) < 1 else 2
    text = f"{median(results):.{digits}f}"
    return text if len(times) == 1 else f"{text} ({min(times):.{digits}f}-{max(times):.{digits}f})"
