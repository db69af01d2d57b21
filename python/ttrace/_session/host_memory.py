"""How much of the host's memory a live check may fill."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ttrace._capture.model import Weight
from ttrace._errors import error

_USABLE_FRACTION = 0.8  # The rest is for the job, and for the comparison itself.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
)
# For each version of cgroups: the mount, the limit, the use, and the part of it that is file cache.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def _free_amounts(root: Path) -> Iterator[int]:
    with contextlib.suppress(OSError, KeyError):
        yield 1024 * _numbers(root / "proc/meminfo")["MemAvailable:"]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, used, prefix = _CGROUPS[controller]
        for group in (own := Path(name.lstrip("/")), *own.parents):
            folder = root / mount / group
            with contextlib.suppress(OSError, KeyError, ValueError):  # Not every group has a limit.
                most, taken = (int((folder / file).read_text()) for file in (limit, used))
                stat = _numbers(folder / "memory.stat")
                yield most - taken + stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]


def free_bytes(root: Path = Path("/")) -> int:
    """What this machine, and any container or job allocation around this process, can still give."""
    return max(min(_free_amounts(root), default=1 << 62), 0)


def memory_budget(step: int, weights: list[Weight]) -> int:
    """The bytes that this rank may hold. Activations cannot be sized before they exist, so this
    refuses only a step whose parameters alone are too large; the tracer enforces the rest."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    ranks = max(next((int(count) for count in counts if count.isdigit()), 1), 1)
    free = free_bytes()
    room = int(_USABLE_FRACTION * free / ranks)
    # A value, and if it is trained at least a gradient. An optimizer's part may be sharded.
    needed = sum(w.local.values.nbytes * (2 if w.tensor.requires_grad else 1) for w in weights)
    if needed > room:
        raise error(
            f"step {step} would not fit into the host's memory",
            f"its weights and gradients alone take {needed / 1e9:.2f} GB on this rank",
            f"{free / 1e9:.2f} GB are free, for {ranks} rank(s) on this machine",
            advice='capture less with level="layers", include= or exclude=, or record a trace '
            "and compare that",
        )
    return room
