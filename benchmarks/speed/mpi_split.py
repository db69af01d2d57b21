"""How `mpirun -n N ttrace compare` shares the work, and whether the report depends on N."""

import functools
import os
import re
import sys
from pathlib import Path

import tables
import timing
from workspace import CORES, HERE, Pair, Workspace

RANKS = (1, 2, 4)
ONE_THREAD = ("--threads", 1)
SLACK = 1.1  # How far over an even share a rank may read.


def _mpirun(ranks: int) -> list[object]:
    flags = {"--allow-run-as-root": os.geteuid() == 0, "--oversubscribe": ranks > CORES}
    return ["mpirun", *(flag for flag, needed in flags.items() if needed), "-n", ranks]


def _reports(
    pair: Pair, ranks: int, folder: Path
) -> tuple[tuple[str, bytes], list[int], list[int]]:
    """The text and the JSON, and for each rank the bytes that it says it read and its page faults."""
    report = folder / "report.json"
    report.unlink(missing_ok=True)
    counter = [sys.executable, HERE / "programs/count_faults.py"]
    done = timing.run(
        [*_mpirun(ranks), *counter, *pair.command(*ONE_THREAD, "--json", report)],
        status=pair.status,
        variables={"TTRACE_PROFILE": "1"},
    )

    def by_rank(pattern: str) -> list[int]:
        found = dict(re.findall(pattern, done.errors))
        if pair.status == 0 and len(found) != ranks:
            raise SystemExit(f"error: not all of {ranks} ranks printed {pattern!r}\n{done.errors}")
        return [int(found[rank]) for rank in sorted(found, key=int)]

    read = by_rank(r"rank (\d+) of \d+ read (\d+) bytes")
    return (done.output, report.read_bytes()), read, by_rank(r"rank (\d+) had (\d+) page faults")


def _shares(counts: list[int], whole: int) -> str:
    return ", ".join(f"{count / whole:.1%}" for count in counts)


def measure(workspace: Workspace) -> None:
    large, faulty, tiny = map(workspace.pair, ("large", "faulty", "tiny"))
    tables.section("MPI", f"{large.size() / 1e9:.2f} GB, with one thread in each rank.")
    reports, read, faults, faulty_reports = {}, {}, {}, {}
    for ranks in RANKS:
        reports[ranks], read[ranks], counted = _reports(large, ranks, workspace.folder)
        idle = _reports(tiny, ranks, workspace.folder)[2]
        faults[ranks] = [busy - base for busy, base in zip(counted, idle, strict=True)]
        faulty_reports[ranks] = _reports(faulty, ranks, workspace.folder)[0]
    jobs = {
        (ranks, pair): functools.partial(timing.run, [*_mpirun(ranks), *pair.command(*ONE_THREAD)])
        for ranks in RANKS[:2]
        for pair in (large, tiny)
    }
    runs = timing.alternate(jobs, workspace.repeats)

    tables.table(
        ["Ranks", "Seconds", "Of which start-up", "Each rank's bytes", "Each rank's page faults"],
        (
            [
                ranks,
                *(
                    timing.spread(runs[ranks, p]) if (ranks, p) in runs else ""
                    for p in (large, tiny)
                ),
                _shares(read[ranks], read[1][0]),
                _shares(faults[ranks], max(faults[1][0], 1)),
            ]
            for ranks in RANKS
        ),
    )
    rows = []
    for name, found in (("matching", reports), ("faulty", faulty_reports)):
        same = len(set(found.values())) == 1
        result = "identical" if same else "different"
        rows.append([f"Text and JSON of a {name} pair", result, "identical", tables.yes(same)])
    most = max(ranks * max(read[ranks]) / read[1][0] for ranks in RANKS)
    rows.append(tables.at_most("A rank's bytes over an even share", most, SLACK))
    whole = {ranks: timing.median(runs[ranks, large]) for ranks in RANKS[:2]}
    net = {ranks: whole[ranks] - timing.median(runs[ranks, tiny]) for ranks in whole}
    rows.append(tables.figure("Speed-up on two ranks", whole[1] / whole[2]))
    rows.append(tables.figure("The same without start-up", net[1] / net[2]))
    tables.targets(rows)
