"""Audits each correct job of both accuracy sweeps with --exact. None may have a finding."""

import argparse
import concurrent.futures
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))

import architectures
import modes
from harness import Lab, ttrace
from sweep import HELD_OUT


def audit(lab: Lab, case: modes.Case, layout: str) -> str:
    """The first word of the report, or "UNTESTED" for a clean one without the derivative."""
    ranks, _, flags = layout.partition(" ")
    job, folder = lab.command(case.script, int(ranks), f"{case.model} {flags}"), lab.new_path()
    result = ttrace("audit", "--exact", "--no-narrow", "--dir", folder, "--", *job)
    shutil.rmtree(folder)
    word = ["CLEAN", "FAULTY", "INCOMPARABLE"][result.status]
    if word == "CLEAN" and "are the derivative of the loss" not in result.text:
        word = "UNTESTED"
    print(word, case.script.name, case.model, layout, file=sys.stderr, flush=True)
    if result.status:
        print(result.text, file=sys.stderr, flush=True)
    return word


def main() -> int:
    """Fails unless every audit is clean."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=HELD_OUT, help="develop with 0")
    parser.add_argument("--only", default="", help="a part of the group's name or of the flags")
    parser.add_argument("--every", type=int, default=1, help="audit only every n-th job")
    parser.add_argument("--jobs", type=int, default=1, help="how many audits run at a time")
    a = parser.parse_args()
    wanted = [
        (case, layout)
        for case in modes.cases(a.seed, sketch=False)
        for layout in case.layouts
        if a.only in f"{case.group} {case.model} {layout}"
    ][:: a.every]
    preload = architectures.modules(architectures.ARCHITECTURES)
    with tempfile.TemporaryDirectory() as folder, Lab(folder, preload) as lab:
        for case, _ in wanted:  # Starts the servers, which the threads must not race to do.
            lab.command(case.script)
        with concurrent.futures.ThreadPoolExecutor(a.jobs) as pool:
            words = list(pool.map(lambda job: audit(lab, *job), wanted))
    failed = len(words) - words.count("CLEAN") - words.count("UNTESTED")
    print(f"{failed} of {len(words)} correct jobs are not clean.")
    print(f"In {words.count('UNTESTED')} clean ones, the derivative could not be tested.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
