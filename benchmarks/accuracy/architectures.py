"""Checks correct runs of many Hugging Face architectures, and counts those that ttrace refuses.

Results are appended to a file as they come, and a second run goes on where the first one stopped.
"""

import argparse
import concurrent.futures
import dataclasses
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))
sys.path.append(str(Path(__file__).parents[2] / "examples/pytorch"))

from harness import JOBS, ROOT, Lab, ttrace
from sweep import HELD_OUT, header, row
from tiny_models import ARCHITECTURES

JOB = JOBS / "train_architecture.py"
PROOF = Path(__file__).with_name("same_gradients.py")
# Ranks and flags. A microbatch is padded to its own longest row, except with --same-length.
LAYOUTS = {
    "accumulation": (1, "--micro 2"),
    "ddp": (2, ""),
    "fsdp": (2, "--fsdp --same-length"),
    "eager": (1, "--eager"),
}
VERDICTS = ("match", "diverged", "incomparable")
INCOMPARABLE_SHARE = 0.02  # The sweep must stay under this.

Outcome = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Case:
    """One reference."""

    model: str
    padded: bool
    bf16: bool
    seed: int

    @property
    def flags(self) -> str:
        """For the job, and for the proof, which chooses its own format."""
        switches = " --padded" * self.padded + " --bf16" * self.bf16
        return f"--model {self.model}{switches} --seed {self.seed}"

    @property
    def layouts(self) -> list[str]:
        """Those that the architecture has."""
        return [name for name in LAYOUTS if name != "eager" or ARCHITECTURES[self.model].sdpa]

    def command(self, layout: str) -> str:
        """What checks one layout from the repository's root, without the fork server."""
        ranks, flags = LAYOUTS[layout]
        job = f"{JOB.relative_to(ROOT)} {self.flags}"
        launcher = f"torchrun --standalone --nproc-per-node {ranks}" if ranks > 1 else "python"
        candidate = f"{launcher} {job} {flags}".strip()
        return f"ttrace check --reference 'python {job}' --candidate '{candidate}'"


def cases(seed: int) -> list[Case]:
    """Two for each architecture, one in each format. Which is the padded one alternates."""
    return [
        Case(name, padded and bool(architecture.pad), (index + seed + padded) % 2 == 1, seed)
        for index, (name, architecture) in enumerate(ARCHITECTURES.items())
        for padded in (False, True)
    ]


def modules(models: Iterable[str]) -> list[str]:
    """What the fork server should import for these architectures."""
    folders = {"auto", "clip", *(m.removesuffix("_text").replace("-", "_") for m in models)}
    return [f"transformers.models.{name}.modeling_{name}" for name in sorted(folders)]


def a_priori(runs: Path, layout: str) -> dict[str, str]:
    """Compares the check's traces again, without the calibration."""
    plain = runs / "reference-a-priori"
    if not plain.exists():
        skipped = shutil.ignore_patterns("calibration*")
        shutil.copytree(runs / "reference", plain, ignore=skipped, copy_function=os.link)
    candidate = runs / "candidates" / layout / "candidate"
    routed = candidate.with_name("candidate-routed")
    result = ttrace("compare", plain, routed if routed.exists() else candidate)
    return {"verdict": VERDICTS[result.status], "text": result.text}


def check(lab: Lab, case: Case, keep: Path | None = None) -> Outcome:
    """Proves the layouts correct and checks them. The traces of a miss stay in `keep`."""
    proof = lab.run(PROOF, 1, case.flags)
    if proof.status:
        raise RuntimeError(f"{case.flags} is not a correct run:\n{proof.text}")

    def command(ranks: int, flags: str) -> str:
        return shlex.join(lab.command(JOB, ranks, f"{case.flags} {flags}"))

    folder = keep / case.flags.replace("--", "").replace(" ", "-") if keep else lab.new_path()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    candidates = {name: command(*LAYOUTS[name]) for name in case.layouts}
    gate = {"reference": command(1, ""), "candidates": candidates}
    (folder / "ttrace.yaml").write_text(json.dumps(gate, indent=2))
    result = ttrace("check", "--json", "report.json", cwd=folder)
    report = json.loads((folder / "report.json").read_text())
    if report["problem"]:
        raise RuntimeError(f"{case.flags} has no reference:\n{result.text}")
    layouts = {
        candidate["name"]: {
            "verdict": candidate["report"]["verdict"],
            "summary": summary(candidate["report"]),
            "a priori": a_priori(folder / report["folder"], candidate["name"]),
        }
        for candidate in report["candidates"]
    }
    missed = result.status or any(r["a priori"]["verdict"] != "match" for r in layouts.values())
    if not (keep and missed):
        shutil.rmtree(folder)
    return {"proof": proof.text.splitlines()[-1], "text": result.text, "layouts": layouts}


def summary(report: dict[str, Any]) -> str:
    """Why a candidate was refused, in one line."""
    if report["problem"]:
        return report["problem"]["summary"]
    if not report["findings"]:
        return ""
    return "step {step}, {phase}: {tensor} ({cause})".format(**report["findings"][0])


def run(wanted: list[Case], results: Path, jobs: int, keep: Path | None) -> dict[Case, Outcome]:
    """Checks the cases that the file of results does not have yet."""
    results.parent.mkdir(parents=True, exist_ok=True)
    lines = results.read_text().splitlines(keepends=True) if results.exists() else []
    lines = [line for line in lines if line.endswith("\n")]
    results.write_text("".join(lines))
    known = dict(map(json.loads, lines))
    if missing := [case for case in wanted if case.flags not in known]:
        preload = modules(case.model for case in missing)
        with tempfile.TemporaryDirectory() as folder, Lab(folder, preload) as lab:
            lab.command(JOB)  # Starts the server, which the threads must not race to do.
            with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
                outcomes = pool.map(lambda case: check(lab, case, keep), missing)
                for case, outcome in zip(missing, outcomes, strict=True):
                    verdicts = (found["verdict"] for found in outcome["layouts"].values())
                    print(f"{case.flags}:", *verdicts, file=sys.stderr, flush=True)
                    known[case.flags] = outcome
                    with results.open("a") as file:
                        print(json.dumps([case.flags, outcome]), file=file)
    return {case: known[case.flags] for case in wanted}


def report(outcomes: dict[Case, Outcome]) -> bool:
    """Prints the table and the misses, and returns whether the calibrated check met its targets."""
    runs = [(case, *item) for case in outcomes for item in outcomes[case]["layouts"].items()]
    misses = ("False alarms", "Incomparable")
    header("Kind", "Architectures", "Comparisons", *misses, *(f"{m}, a priori" for m in misses))
    for kind in (*dict.fromkeys(ARCHITECTURES[case.model].kind for case in outcomes), "All"):
        chosen = [
            (c, found) for c, _, found in runs if kind in ("All", ARCHITECTURES[c.model].kind)
        ]
        calibrated = [found["verdict"] for _, found in chosen]
        plain = [found["a priori"]["verdict"] for _, found in chosen]
        counts = (verdicts.count(miss) for verdicts in (calibrated, plain) for miss in VERDICTS[1:])
        row(kind, len({case.model for case, _ in chosen}), len(chosen), *counts)
    print()
    for case, layout, found in runs:
        if found["verdict"] != "match":
            print(f"- {found['verdict']}, {found['summary']}: `{case.command(layout)}`")
        elif (verdict := found["a priori"]["verdict"]) != "match":
            print(f"- {verdict}, only a priori: `{case.command(layout)} --no-calibrate`")
    verdicts = [found["verdict"] for _, _, found in runs]
    share = verdicts.count("incomparable") / len(verdicts)
    return "diverged" not in verdicts and share < INCOMPARABLE_SHARE


def main() -> int:
    """Fails on a false alarm, or if too many runs could not be compared."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="remove it after a change to ttrace")
    parser.add_argument("--only", choices=ARCHITECTURES, action="append", metavar="NAME")
    parser.add_argument("--seed", type=int, default=HELD_OUT, help="develop with 0")
    parser.add_argument("--jobs", type=int, default=1, help="how many checks run at a time")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the traces of the misses")
    a = parser.parse_args()
    wanted = [case for case in cases(a.seed) if case.model in (a.only or ARCHITECTURES)]
    return 0 if report(run(wanted, a.results, a.jobs, a.keep)) else 1


if __name__ == "__main__":
    sys.exit(main())
