"""Checks the correct runs of both accuracy sweeps with --exact or --sketch, or both."""

import argparse
import concurrent.futures
import dataclasses
import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))

import architectures
from cases import FAMILIES, MANY_ROWS
from harness import MEGATRON, Lab, ttrace
from sweep import HELD_OUT, header, row


@dataclasses.dataclass(frozen=True)
class Case:
    """One reference and its candidates. A layout is "RANKS FLAGS"."""

    group: str
    script: Path
    model: str
    layouts: tuple[str, ...]


def cases(seed: int, *, sketch: bool) -> list[Case]:
    """One seed of each family, and of each architecture in two formats."""
    found = [
        Case(
            f.group,
            f.script,
            f"{f.model} --seed {seed}" + f" --data-seed {seed}" * (f.script == MEGATRON),
            f.layouts,
        )
        for f in FAMILIES + MANY_ROWS * sketch
    ]
    for case in architectures.cases(seed):
        layouts = ("{} {}".format(*architectures.LAYOUTS[name]) for name in case.layouts)
        found.append(Case("Architectures", architectures.JOB, case.flags, tuple(layouts)))
    return found


def check(lab: Lab, case: Case, mode: dict[str, bool]) -> list[dict[str, Any]]:
    """What each candidate's report says."""

    def command(layout: str) -> str:
        ranks, _, flags = layout.partition(" ")
        return shlex.join(lab.command(case.script, int(ranks), f"{case.model} {flags}"))

    folder = lab.new_path()
    folder.mkdir()
    candidates = {str(number): command(layout) for number, layout in enumerate(case.layouts)}
    # With no narrowing, whole tensors cannot clear a false alarm of the sketches.
    gate = {**mode, "narrow": False, "reference": command("1"), "candidates": candidates}
    (folder / "ttrace.yaml").write_text(json.dumps(gate, indent=2))
    result = ttrace("check", "--json", "report.json", cwd=folder)
    reports = [c["report"] for c in json.loads((folder / "report.json").read_text())["candidates"]]
    shutil.rmtree(folder)
    print(
        case.script.name, case.model, *(r["verdict"] for r in reports), file=sys.stderr, flush=True
    )
    if result.status or "were judged at the precision" in result.text:
        print(result.text, file=sys.stderr)
    return [summary(report) for report in reports]


def summary(report: dict[str, Any]) -> dict[str, Any]:
    """The errors are of the activations and gradients."""
    phases = ("forward", "backward", "gradients")
    errors = [t["measured"]["error"] for t in report["tensors"] if t["phase"] in phases]
    weakened = any("were judged at the precision" in note for note in report["notes"])
    return {"verdict": report["verdict"], "weakened": weakened, "error": max(errors, default=0)}


def main() -> int:
    """Fails unless every run matches."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=HELD_OUT, help="develop with 0")
    parser.add_argument("--only", default="", help="a part of the group's name or of the flags")
    parser.add_argument("--jobs", type=int, default=1, help="how many checks run at a time")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--sketch", action="store_true")
    a = parser.parse_args()
    mode = {"exact": a.exact, "sketch": a.sketch}
    wanted = [
        case for case in cases(a.seed, sketch=a.sketch) if a.only in f"{case.group} {case.model}"
    ]
    preload = architectures.modules(architectures.ARCHITECTURES)
    with tempfile.TemporaryDirectory() as folder, Lab(folder, preload) as lab:
        for case in wanted:  # Starts the servers, which the threads must not race to do.
            lab.command(case.script)
        with concurrent.futures.ThreadPoolExecutor(a.jobs) as pool:
            outcomes = list(pool.map(lambda case: check(lab, case, mode), wanted))
    runs = [(case.group, run) for case, runs in zip(wanted, outcomes, strict=True) for run in runs]
    header("Correct runs", "Comparisons", "No match", "Lost precision", "Largest error of the rest")
    for group in (*dict.fromkeys(case.group for case in wanted), "All"):
        chosen = [run for name, run in runs if group in ("All", name)]
        misses = sum(run["verdict"] != "match" for run in chosen)
        error = max((run["error"] for run in chosen if not run["weakened"]), default=0)
        row(group, len(chosen), misses, sum(run["weakened"] for run in chosen), f"{error:.0e}")
    return int(any(run["verdict"] != "match" for _, run in runs))


if __name__ == "__main__":
    sys.exit(main())
