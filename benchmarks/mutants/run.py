"""Checks seeded, generated faults with ttrace, and scores its verdicts, modules and causes.

Results are appended to a file as they come, and a second run goes on where the first one stopped.
"""

import argparse
import itertools
import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from checker import check, fork_server, plain_command
from draw import draw_mutant
from mutant import Mutant
from oracle import largest_change
from score import Outcome, print_losses, print_scores
from setups import Setup

# Nothing in ttrace may be chosen while looking at the seeds from this one on. Use --first-seed 0.
HELD_OUT = 200_000


class Results:
    """The file's lines by their keys, which are job.py's arguments."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        whole = [line for line in lines if line.endswith("\n")]
        self.known: dict[str, dict[str, Any]] = dict(map(json.loads, whole))
        path.write_text("".join(whole))
        self._lock = threading.Lock()

    def add(self, key: str, result: dict[str, Any]) -> None:
        """Stores a result at once."""
        with self._lock, self.path.open("a") as file:
            self.known[key] = result
            print(json.dumps([key, result]), file=file)
            print(f"{key}: {result['verdict']}", file=sys.stderr, flush=True)


def judge(address: str, folder: Path, mutant: Mutant, flags: list[str]) -> dict[str, Any]:
    """The oracle's answer and ttrace's."""
    start = time.monotonic()
    change, tensor = largest_change(mutant)
    result = {"mutant": f"[{mutant.setup}] {mutant}", "change": change, "tensor": tensor}
    result |= check(address, folder, mutant.setup, "mutant", mutant.seed, flags)
    if "Large, matched" in Outcome(mutant, result).marks():
        # Not scored. It tells a miss from a fault that 16 bits round away.
        result["own_dtype_change"] = largest_change(mutant, exact=False)[0]
    return result | {"seconds": round(time.monotonic() - start, 2)}


def run_missing(results: Results, mutants: list[Mutant], jobs: int, flags: list[str]) -> None:
    """Checks each mutant that has no result yet, and its setup's correct candidate."""
    missing = [m for m in mutants if f"mutant {m.seed}" not in results.known]
    if not missing:
        return
    stopping = threading.Event()

    def run_block(setup: Setup, block: list[Mutant]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for mutant in [None, *block]:
                key = f"mutant {mutant.seed}" if mutant else f"correct {setup.number}"
                if key in results.known or stopping.is_set():
                    continue
                if mutant:
                    result = judge(address, Path(folder), mutant, flags)
                else:
                    result = check(address, Path(folder), setup, "correct", setup.number, flags)
                if not stopping.is_set():  # A check that Ctrl-C cut short is no result.
                    results.add(key, result)

    with fork_server() as address, ThreadPoolExecutor(jobs) as pool:
        blocks = itertools.groupby(missing, lambda mutant: mutant.setup)
        try:
            for future in [pool.submit(run_block, setup, list(block)) for setup, block in blocks]:
                future.result()
        finally:
            stopping.set()


def show(mutant: Mutant, flags: list[str]) -> None:
    """Checks one mutant anew, and prints all about it."""
    setup = mutant.setup
    with fork_server() as address, tempfile.TemporaryDirectory() as folder:
        result = judge(address, Path(folder), mutant, flags)
    print(Outcome(mutant, result))
    print("right modules:", ", ".join(f'"{name}"' for name in sorted(mutant.right_modules)))
    print("true causes:", ", ".join(sorted(mutant.true_causes)))
    print("\nttrace check", *flags, f"--steps {setup.window} \\")
    print(f'    --reference "{plain_command(1, "reference", setup.number)}" \\')
    print(f'    --candidate "{plain_command(setup.ranks, "mutant", mutant.seed)}"\n')
    print(result["text"], end="")


def main() -> int:
    """Fails if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", help="remove it after a change to ttrace")
    parser.add_argument("--first-seed", type=int, default=HELD_OUT)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1, help="how many checks run at a time")
    parser.add_argument("--show", type=int, metavar="SEED", help="check and explain one mutant")
    for flag in ("--exact", "--sketch", "--calibrate"):
        parser.add_argument(
            flag, dest="flags", action="append_const", const=flag, help="pass it to ttrace check"
        )
    parser.add_argument("--whole", type=Path, help="results without --sketch, to set beside these")
    parser.set_defaults(flags=[])
    a = parser.parse_args()
    if a.show is not None:
        show(draw_mutant(a.show), a.flags)
        return 0
    if a.results is None:
        parser.error("give a file for the results, or --show")
    if min(a.count, a.jobs) < 1:
        parser.error("--count and --jobs must be at least 1")
    mutants = [draw_mutant(seed) for seed in range(a.first_seed, a.first_seed + a.count)]
    results = Results(a.results)
    run_missing(results, mutants, a.jobs, a.flags)
    outcomes = [Outcome(m, results.known[f"mutant {m.seed}"]) for m in mutants]
    correct = {m.setup: results.known[f"correct {m.setup.number}"] for m in mutants}
    if a.whole is None:
        return 0 if print_scores(outcomes, correct) else 1
    whole = Results(a.whole)
    run_missing(whole, mutants, a.jobs, [flag for flag in a.flags if flag != "--sketch"])
    print_scores(outcomes, correct)
    kept = print_losses(outcomes, [Outcome(m, whole.known[f"mutant {m.seed}"]) for m in mutants])
    return 0 if kept and all(result["verdict"] == "match" for result in correct.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
