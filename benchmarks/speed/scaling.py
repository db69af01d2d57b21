"""The memory of `ttrace compare` on the largest traces, and how its time grows."""

import dataclasses
import json

import tables
import timing
from workspace import Pair, Workspace

# What grows, from which pair to which.
GROWTHS = [
    ("bytes", "fewer bytes", "large"),
    ("tensors", "fewer tensors", "wide"),
    ("tensors", "shallow", "deep"),
    ("ranks", "fewer ranks", "wide"),
]


@dataclasses.dataclass
class Extent:
    bytes: int
    ranks: int
    tensors: int
    shards: int


def _extent(workspace: Workspace, pair: Pair) -> tuple[Extent, timing.Finished]:
    """Also checks that everything is compared, in a run that watches the memory and is not timed."""
    report = workspace.folder / "report.json"
    done = timing.run(pair.command("--json", report), watch_memory=True)
    coverage = json.loads(report.read_text())["coverage"]
    if coverage["compared"] != coverage["reference"]:
        raise SystemExit(f"error: not all of {pair.candidate} was compared\n{done.output}")
    ranks = len(list(pair.candidate.iterdir()))
    return Extent(pair.size(), ranks, coverage["compared"], pair.shards()), done


def measure(workspace: Workspace) -> None:
    tables.section("Memory and scaling", "`ttrace compare` on generated pairs of one step.")
    pairs = {name: workspace.pair(name) for _, *names in GROWTHS for name in names}
    extents, watched = {}, {}
    for name, pair in pairs.items():
        extents[name], watched[name] = _extent(workspace, pair)
    runs = timing.alternate({name: pair.compare for name, pair in pairs.items()}, workspace.repeats)

    tables.table(
        ["Pair", "MB", "Ranks", "Tensors", "Shards", "Seconds", "Anonymous MB", "Resident MB"],
        (
            [
                name,
                *(
                    f"{n:,.0f}"
                    for n in (extent.bytes / 1e6, extent.ranks, extent.tensors, extent.shards)
                ),
                timing.spread(runs[name]),
                *(f"{n / 1e6:,.0f}" for n in (watched[name].anonymous, watched[name].resident)),
            ]
            for name, extent in extents.items()
        ),
    )
    peak = max(done.anonymous for done in watched.values())
    rows = [tables.under("Peak of its own, anonymous memory", peak / 1e6, 512, " MB")]
    for what, small, large in GROWTHS:
        growth = getattr(extents[large], what) / getattr(extents[small], what)
        slowdown = timing.median(runs[large]) / timing.median(runs[small])
        name = f"Time for 10 times the {what} ({large}: {slowdown:.2f} for {growth:.2f} times)"
        rows.append(tables.at_most(name, slowdown * 10 / growth, 12))
    tables.targets(rows)
