"""`ttrace compare` on traces that real jobs recorded, and how capture and comparison grow."""

import functools
import shutil
import statistics
import sys
from pathlib import Path

import tables
import timing
from workspace import CORES, HERE, Pair, Workspace

JOB = HERE / "programs/recorded_job.py"
QUICK = "layers=2 width=64 tokens=16"
SHAPES = {
    "24 wide norms": "norms layers=24 width=8192 tokens=512",
    "24 narrow norms": "norms layers=24 width=128 tokens=32768",
    "Linear layers, mostly AdamW's state": "linears layers=8 width=2048 tokens=8",
}
# What is made ten times as large.
GROWTHS = {
    "tokens": "norms layers=4 width=512 tokens={}00",
    "layers": "norms layers={} width=512 tokens=64",
    "microbatches": "norms layers=4 width=512 tokens=64 microbatches={}",
    "tokens, with experts": "experts layers=1 width=32 tokens={}00",
}
SMALL = 40
ROUND_OFF = 0.003
ORDER_ONLY = 1e-9  # It changes no value, where round-off would add up over hundreds of layers.


def _record(workspace: Workspace, arguments: str, folder: Path, noise: float = 0) -> float:
    """Returns the seconds of the traced step."""
    shape, *sizes = arguments.split() + QUICK.split() * workspace.quick
    for earlier in (folder, f"{folder}-warm-up"):
        shutil.rmtree(earlier, ignore_errors=True)
    return float(timing.run([sys.executable, JOB, shape, folder, noise, *sizes]).output)


def _record_pair(workspace: Workspace, arguments: str, noise: float) -> Pair:
    pair = Pair(workspace.folder / "recorded", workspace.folder / "recorded-with-noise", 0)
    _record(workspace, arguments, pair.reference)
    _record(workspace, arguments, pair.candidate, noise)
    timing.sync(workspace.folder)
    return pair


def measure_shapes(workspace: Workspace) -> None:
    tables.section("Recorded traces", f"`ttrace compare` on one warm BF16 step, {CORES} threads.")
    rows = []
    for name in list(SHAPES)[: 1 if workspace.quick else None]:
        pair = _record_pair(workspace, SHAPES[name], ROUND_OFF)
        read = [workspace.program("ttrace_read"), "mmap", CORES, *pair.files()]
        jobs = {"compare": pair.compare, "read": functools.partial(timing.run, read)}
        timing.alternate(jobs, 1)
        runs = timing.alternate(jobs, workspace.repeats)
        share = timing.median(runs["read"]) / timing.median(runs["compare"])
        size = f"{pair.size() / 1e6:,.0f}"
        rows.append([name, size, *map(timing.spread, runs.values()), f"{share:.0%}"])
    tables.table(["Model", "MB", "Compare, s", "Reading, s", "Share of read speed"], rows)


def measure_growth(workspace: Workspace) -> None:
    tables.section("Growth", "How many times as long a step of ten times the size takes.")

    def seconds(arguments: str) -> tuple[float, float]:
        pair = _record_pair(workspace, arguments, ORDER_ONLY)
        alone = workspace.folder / "timed"
        step = statistics.median(
            _record(workspace, arguments, alone) for _ in range(workspace.repeats)
        )
        return step, timing.median(timing.alternate({0: pair.compare}, workspace.repeats)[0])

    rows = []
    for name in list(GROWTHS)[-1 if workspace.quick else 0 :]:
        small, large = (seconds(GROWTHS[name].format(size)) for size in (SMALL, 10 * SMALL))
        rows.append([name, *(f"{b / a:.1f}" for a, b in zip(small, large, strict=True))])
    tables.table(["Ten times the", "Traced step", "`compare`"], rows)
