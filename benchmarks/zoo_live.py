"""Checks each bug of examples/zoo.py and each clean twin both live and with `ttrace compare`.

zoo_live.py [NUMBER...]    the default is all of them

The question is whether the two agree, so the references are not calibrated and nothing is run a
second time, as `ttrace check` would for dropout, routing ties or unrelated weights.
"""

import collections
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "tests/support")]

from harness import Lab  # noqa: E402
from zoo import ZOO, Bug  # noqa: E402

ASPECTS = ("verdict", "module", "phase", "cause", "outcomes")


def _aspects(report: dict[str, Any]) -> dict[str, Any]:
    """Of all findings. The outcomes say for each tensor whether it matches."""
    return {
        "verdict": report["verdict"],
        **{key: [found[key] for found in report["findings"]] for key in ASPECTS[1:4]},
        "outcomes": [(t["step"], t["tensor"], t["matches"]) for t in report["tensors"]],
    }


def agreement(lab: Lab, bug: Bug, flags: str) -> tuple[str, list[str]]:
    """The verdict of `compare`, and the aspects in which the live check differs from it."""
    reference = lab.reference(bug.script, bug.model, calibrate=False)
    job = (bug.script, bug.ranks, f"{bug.model} {bug.layout} {flags}")
    stored = lab.compare(reference, candidate := lab.record(*job))
    shutil.rmtree(candidate)
    live = lab.live(reference, *job)
    ours, theirs = _aspects(live.report), _aspects(stored.report)
    differences = [aspect for aspect in ASPECTS if ours[aspect] != theirs[aspect]]
    if differences:
        print(f"live:\n{live.text}compare:\n{stored.text}", file=sys.stderr, flush=True)
    return theirs["verdict"], differences


def main(lab: Lab) -> bool:
    """Prints a line for each job and the tally, and says whether all verdicts agree."""
    results: dict[tuple[Any, ...], tuple[str, str, list[str]]] = {}
    for number in map(int, sys.argv[1:] or ZOO):
        bug = ZOO[number]
        for kind, flags in (("bug", bug.bug), ("twin", bug.twin)):
            job = (bug.script, bug.model, bug.ranks, bug.layout, flags)
            if job not in results:
                verdict, differences = agreement(lab, bug, flags)
                results[job] = (kind, verdict, differences)
                how = f"differs in {', '.join(differences)}" if differences else "agrees"
                print(f"{number} {kind}: {verdict}; the live check {how}", flush=True)

    verdicts = collections.Counter(f"{kind}s {verdict}" for kind, verdict, _ in results.values())
    print("By compare:", ", ".join(f"{count} {what}" for what, count in sorted(verdicts.items())))
    same = {key: sum(key not in result[2] for result in results.values()) for key in ASPECTS}
    print(f"The same of {len(results)}:", ", ".join(f"{key} {n}" for key, n in same.items()))
    return same["verdict"] == len(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Lab(folder) as warm:
        sys.exit(0 if main(warm) else 1)
