"""Audits each bug of examples/zoo.py and its clean twin, with no reference, and prints the score.

zoo_audit.py [NUMBER...]    the default is all of them
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "tests/support")]

from harness import Lab  # noqa: E402
from zoo import ZOO, Bug  # noqa: E402


def audit(lab: Lab, bug: Bug, flags: str, *options: str) -> Any:
    """Audits the bug's layout with these flags."""
    with tempfile.TemporaryDirectory() as folder:
        lab.folder = Path(folder)
        job = lab.command(bug.script, bug.ranks, f"{bug.model} {bug.layout} {flags}")
        return lab.audit(job, "--no-narrow", *options)


def main(lab: Lab) -> bool:
    """Prints a Markdown table, and says whether all twins are clean."""
    twins: dict[tuple[Any, ...], bool] = {}
    found = {"": 0, "--exact": 0}
    print("| No. | Bug | Audit | With --exact | Twin clean |\n" + "|---" * 5 + "|")
    for number in map(int, sys.argv[1:] or ZOO):
        bug, cells = ZOO[number], []
        twin = (bug.script, bug.model, bug.ranks, bug.layout)
        is_new = twin not in twins
        for mode in found:
            result = audit(lab, bug, bug.bug, *mode.split())
            found[mode] += result.status == 1
            first = result.first if result.status == 1 else None
            cells.append(f"{first['cause']} in {first['module'] or 'the model'}" if first else "")
            clean = audit(lab, bug, bug.twin, *mode.split()) if is_new else None
            twins[twin] = twins.get(twin, True) and not (clean and clean.status)
            if clean and clean.status:
                print(clean.text, file=sys.stderr)
        print(f"| {number} | {bug.title} | {' | '.join(cells)} | {twins[twin]} |", flush=True)
    print(f"\nFound: {found['']}, and with --exact {found['--exact']}")
    print(f"Clean twins with an alarm: {list(twins.values()).count(False)} of {len(twins)}")
    return all(twins.values())


if __name__ == "__main__":
    with Lab(".") as warm:
        sys.exit(0 if main(warm) else 1)
