"""The whole `ttrace compare` command against msprobe's, a script and just reading the files."""

import csv
import functools
import json
import shutil
import sys
from pathlib import Path

import tables
import timing
from workspace import CORES, HERE, Workspace

ROUND_OFF = 0.01
SCRIPT, MSPROBE = "The script", "`msprobe compare`"


def _script(dumps: Path) -> timing.Finished:
    folders = [dumps / side / "dump_tensor_data" for side in ("reference", "candidate")]
    done = timing.run([sys.executable, HERE / "script_compare.py", *folders, CORES])
    if not 0 < max(json.loads(done.output)["errors"]) < ROUND_OFF:
        raise SystemExit(f"error: the exported tensors do not differ by round-off\n{done.output}")
    return done


def _msprobe(workspace: Workspace, dumps: Path) -> timing.Finished:
    ours, theirs = (dumps / side / "dump.json" for side in ("reference", "candidate"))
    program = [sys.executable, workspace.peers / "bin/msprobe"]
    done = timing.run(
        [*program, "compare", "-gp", ours, "-tp", theirs, "-o", dumps / "result"],
        variables=workspace.peer_variables(),
    )
    # It exits with 0 whether or not it could read the tensors.
    with next((dumps / "result").glob("*.csv")).open() as file:
        close = sum(float(row["Cosine"]) > 1 - ROUND_OFF for row in csv.DictReader(file))
    if close != len(json.loads(ours.read_text())["data"]):
        raise SystemExit(f"error: msprobe compared only {close} tensors\n{done.output[-2000:]}")
    return done


def measure(workspace: Workspace) -> None:
    pair, dumps = workspace.pair("large"), workspace.folder / "dumps"
    size = pair.size()
    tables.section("Compare", f"{size / 1e9:.2f} GB of warm BF16 traces in all, {CORES} threads.")
    timing.run([sys.executable, HERE / "export.py", pair.reference, pair.candidate, dumps])
    reader = workspace.program("ttrace_read")
    readers = {
        f"Reading with `{way}`": functools.partial(timing.run, [reader, way, CORES, *pair.files()])
        for way in ("read", "mmap")
    }
    jobs = {"`ttrace compare`": pair.compare, **readers, SCRIPT: functools.partial(_script, dumps)}
    timing.alternate(readers, 1)
    runs = timing.alternate(jobs, workspace.repeats)
    if workspace.peers:  # Once, for it takes longer than all the rest.
        runs[MSPROBE] = [_msprobe(workspace, dumps)]
    shutil.rmtree(dumps)

    tables.table(
        ["Command", "Seconds", "CPU seconds", "GB/s"],
        (
            [
                name,
                timing.spread(results),
                f"{timing.median(results, 'cpu_seconds'):.2f}",
                f"{size / 1e9 / timing.median(results):.2f}",
            ]
            for name, results in runs.items()
        ),
    )
    ours = timing.median(runs["`ttrace compare`"])
    ratios = {name: timing.median(results) / ours for name, results in runs.items()}
    loop = min(json.loads(done.output)["seconds"] for done in runs[SCRIPT])
    tables.targets(
        [
            tables.at_least("Speed over msprobe's", ratios.get(MSPROBE), 20),
            tables.at_least("Speed over the script's", ratios[SCRIPT], 4),
            tables.figure("Speed over the script's best loop, without its start-up", loop / ours),
            tables.at_least("Speed over the faster reading's", min(map(ratios.get, readers)), 0.25),
        ]
    )
