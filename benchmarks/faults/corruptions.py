"""Damages traces at random, and judges what `ttrace compare` and `ttrace verify` make of them.

    corruptions.py [COUNT [SEED]]

The victim is a file of the reference or of the candidate, which is correct or has a bug. Both
commands must exit 2 and name the file. Only if h5py or json reads the same from it as before, or if
a file that a trace can do without is gone, may they answer as they did before. And where
only the last step is gone, `compare` may still report the bug that it finds in the first.
"""

import collections
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from damage import DAMAGES, content

from ttrace._build import installed

sys.path.append(str(Path(__file__).parents[2] / "tests/support"))
from harness import TENSOR_PARALLEL, Lab

FINE = ("refused", "harmless", "bug found")
FAULTS = ("false pass", "false blame", "unnoticed", "unnamed", "crash", "hang")
original_content = cache(content)


def run(*arguments: object) -> subprocess.CompletedProcess[str]:
    """Raises `TimeoutExpired` for a hang."""
    command = [installed("bin/ttrace"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, errors="replace", timeout=120)


class Sweep:
    """Records each of three jobs twice, so that there is another run to mix files from."""

    def __init__(self, lab: Lab) -> None:
        jobs = {
            "reference": (1, "", ["--calibrate"]),
            "correct": (2, "", []),
            "buggy": (2, "--bug missing-backward-reduce", []),
        }
        self.folder = lab.new_path()
        self.folder.mkdir()
        self.traces, self.twins = (
            {name: lab.record(TENSOR_PARALLEL, *job) for name, job in jobs.items()}
            for _ in range(2)
        )
        self.answers = {
            name: self._compare(self.traces["reference"], self.traces[name])[1]
            for name in ("correct", "buggy")
        }
        assert self.answers["correct"] == ("match", []) and self.answers["buggy"][1], self.answers

    def _compare(self, *traces: Path) -> tuple[subprocess.CompletedProcess[str], object]:
        path = self.folder / "report.json"
        done = run("compare", *traces, "--json", path)
        report = json.loads(path.read_text())
        return done, (report["verdict"], [(f["module"], f["phase"]) for f in report["findings"]])

    def trial(self, seed: int) -> tuple[str, str]:
        """Returns the kind of damage and one of `FINE` or `FAULTS`."""
        rng = random.Random(seed)
        kind = list(DAMAGES)[seed % len(DAMAGES)]
        pattern, damage = DAMAGES[kind]
        candidate = rng.choice(["correct", "buggy"])
        victim = rng.choice(["reference", candidate])
        original = rng.choice(sorted(self.traces[victim].glob(pattern)))
        copy = shutil.copytree(original.parent, self.folder / "copy", copy_function=os.link)
        path = copy / original.name
        path.unlink()
        damage(rng, path, original, self.twins[victim] / original.name)
        try:
            pair = [
                copy if name == victim else self.traces[name] for name in ("reference", candidate)
            ]
            return kind, self._judge(pair, candidate, path, original)
        except subprocess.TimeoutExpired:
            return kind, "hang"
        finally:
            shutil.rmtree(copy)

    def _judge(self, pair: list[Path], candidate: str, path: Path, original: Path) -> str:
        compared, answer = self._compare(*pair)
        verified = run("verify", path.parent)
        if compared.returncode not in (0, 1, 2) or verified.returncode not in (0, 2):
            return "crash"
        if compared.returncode != 2 and answer != self.answers[candidate]:
            return "false pass" if compared.returncode == 0 else "false blame"
        if 2 not in (compared.returncode, verified.returncode):
            if path.exists():
                return "harmless" if content(path) == original_content(original) else "unnoticed"
            return "harmless" if path.suffix == ".json" else "unnoticed"
        if (compared.returncode, verified.returncode) == (1, 2) and not path.exists():
            return "bug found" if path.name.startswith("step1") else "unnoticed"
        if compared.returncode != verified.returncode:
            return "unnoticed"
        # A file that was renamed is named as it is now.
        new = {file.name for file in path.parent.iterdir()} - set(os.listdir(original.parent))
        swapped = {file.name for file in path.parent.glob("*.h5") if file.stat().st_nlink == 1}
        names = "|".join(map(re.escape, {path.name} | new | swapped))
        named = all(re.search(names, done.stdout + done.stderr) for done in (compared, verified))
        return "refused" if named else "unnamed"


def main() -> None:
    """Prints a table, and fails if any trial ended in a fault."""
    count, first = (*map(int, sys.argv[1:]), 0)[:2] if sys.argv[1:] else (2000, 0)
    tally: collections.Counter[tuple[str, str]] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, Lab(folder) as lab:
        sweep = Sweep(lab)
        for seed in range(first, first + count):
            kind, outcome = sweep.trial(seed)
            tally[kind, outcome] += 1
            if outcome in FAULTS:
                print(f"seed {seed}, {kind}: {outcome}", flush=True)
    print(f"{'':20}" + "".join(f"{outcome:>13}" for outcome in FINE + FAULTS))
    for kind in DAMAGES:
        print(f"{kind:20}" + "".join(f"{tally[kind, outcome]:13}" for outcome in FINE + FAULTS))
    sys.exit(any(outcome in FAULTS for _, outcome in tally))


if __name__ == "__main__":
    main()
