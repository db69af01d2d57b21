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
VALUES = "reference/dump_tensor_data"
SCRIPT, MSPROBE = "The script", "`msprobe compare`"


def _script(dumps: Path) -> timing.Finished:
    folders = [dumps / side / "dump_tensor_data" for side in ("reference", "candidate")]
    done = timing.run([sys.executable, HERE / "peers/script_compare.py", *folders, CORES])
    if not 0 < max(json.loads(done.output)["errors"]) < ROUND_OFF:
        raise SystemExit(f"error: the exported tensors do not differ by round-off\n{done.output}")
    return done


def _msprobe_on(workspace: Workspace, dumps: Path, index: str) -> tuple[timing.Finished, int]:
    """The run, and how many bytes of the reference it compared."""
    ours, theirs = (dumps / side / "dump.json" for side in ("reference", "candidate"))
    for path in (ours, theirs):  # It takes no other name.
        shutil.copy(path.with_stem(index), path)
    program = [sys.executable, workspace.peers / "bin/msprobe"]
    done = timing.run(
        [*program, "compare", "-gp", ours, "-tp", theirs, "-o", dumps / index],
        variables=workspace.peer_variables(),
    )
    names = [
        call["output"][0]["data_name"] for call in json.loads(ours.read_text())["data"].values()
    ]
    # Its exit status does not say whether it could read the tensors.
    with next((dumps / index).glob("*.csv")).open() as file:
        close = sum(float(row["Cosine"]) > 1 - ROUND_OFF for row in csv.DictReader(file))
    if close != len(names):
        raise SystemExit(f"error: msprobe matched {close} of {len(names)} tensors\n{done.output}")
    return done, sum((dumps / VALUES / name).stat().st_size for name in names)


def _msprobe(workspace: Workspace, dumps: Path) -> timing.Finished:
    """All of it would take minutes, so a share is scaled by bytes, with start-up counted once."""
    start_up, _ = _msprobe_on(workspace, dumps, "start-up")
    done, size = _msprobe_on(workspace, dumps, "share")
    share = size / sum(file.stat().st_size for file in (dumps / VALUES).iterdir())
    print(
        f"\nmsprobe took {done.seconds:.1f} s for {share:.1%} of the bytes, and "
        f"{start_up.seconds:.1f} s for one small tensor. Its row is scaled to all of them."
    )
    for field in ("seconds", "cpu_seconds"):
        fixed = min(getattr(start_up, field), getattr(done, field))
        setattr(done, field, fixed + (getattr(done, field) - fixed) / share)
    return done


def measure(workspace: Workspace) -> None:
    pair, dumps = workspace.pair("large"), workspace.folder / "dumps"
    size = pair.size()
    tables.section("Compare", f"{size / 1e9:.2f} GB of warm BF16 traces in all, {CORES} threads.")
    timing.run([sys.executable, HERE / "peers/export.py", pair.reference, pair.candidate, dumps])
    timing.sync(dumps)
    reader = workspace.program("ttrace_read")
    readers = {
        f"Reading with `{way}`": functools.partial(timing.run, [reader, way, CORES, *pair.files()])
        for way in ("read", "mmap")
    }
    jobs = {"`ttrace compare`": pair.compare, **readers, SCRIPT: functools.partial(_script, dumps)}
    timing.alternate(readers, 1)
    runs = timing.alternate(jobs, workspace.repeats)
    if workspace.peers:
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
