"""Runs `ttrace check` on each bug of examples/zoo.py and on its clean twin, and prints the score.

zoo_scoreboard.py [NUMBER...]    the default is all of them
"""

import dataclasses
import linecache
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "tests/support")]

from harness import Lab  # noqa: E402
from zoo import ZOO, Bug  # noqa: E402

LOSS_TOLERANCE = 0.01
MEGATRON_BOUND = 0.083


@dataclasses.dataclass
class Score:
    """`cause` and `line` are "right", "wrong" or "none"; `line` is empty unless the bug is forward."""

    found: bool
    placed: bool
    cause: str
    line: str
    findings: int
    by_loss: bool
    by_bound: bool
    text: str


def _losses(log: Path) -> list[float]:
    return [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", log.read_text(), re.M)]


def _peers(lab: Lab, runs: Path) -> tuple[bool, bool]:
    """What a check of the loss and a fixed bound on gradients make of the same runs."""
    suffix = "-no-dropout" if (runs / "reference-no-dropout").exists() else ""
    ours, theirs = (runs / f"{name}{suffix}" for name in ("reference", "candidate"))
    pairs = zip(*(_losses(run.with_suffix(".log")) for run in (ours, theirs)), strict=False)
    routed = Path(f"{theirs}-routed")
    tensors = lab.compare(ours, routed if routed.exists() else theirs).report["tensors"]
    errors = [t["measured"]["error"] for t in tensors if t["tensor"].endswith(":gradient")]
    return (
        any(not abs(b / a - 1) <= LOSS_TOLERANCE for a, b in pairs),
        max(errors, default=0) > MEGATRON_BOUND,
    )


def _judge_line(bug: Bug, finding: dict[str, Any]) -> str:
    if bug.phase != "forward":
        return ""
    file, _, number = (finding.get("op") or {}).get("line", "").rpartition(":")
    if not file:
        return "none"
    return (
        "right"
        if any(part in linecache.getline(file, int(number)) for part in bug.lines)
        else "wrong"
    )


def _check(lab: Lab, bug: Bug, flags: str) -> Any:
    reference = lab.command(bug.script, 1, bug.model)
    return lab.check(
        reference, lab.command(bug.script, bug.ranks, f"{bug.model} {bug.layout} {flags}")
    )


def score(lab: Lab, bug: Bug) -> Score:
    """Checks the buggy run."""
    result = _check(lab, bug, bug.bug)
    by_loss, by_bound = _peers(lab, lab.runs)
    first = result.report["findings"][0] if result.status == 1 else {}
    cause = first.get("cause", "unexplained")
    return Score(
        found=result.status == 1,
        placed=(first.get("module"), first.get("phase")) == (bug.module, bug.phase),
        cause="right"
        if cause in bug.causes.split()
        else "unexplained"
        if cause == "unexplained"
        else "wrong",
        line=_judge_line(bug, first),
        findings=len(result.report["findings"]),
        by_loss=by_loss,
        by_bound=by_bound,
        text=result.text,
    )


def twin_is_quiet(lab: Lab, bug: Bug) -> bool:
    """Checks the same job without the bug."""
    result = _check(lab, bug, bug.twin)
    if result.status != 0:
        print(result.text, file=sys.stderr)
    return result.status == 0


def main(lab: Lab) -> bool:
    """Prints a Markdown table, and says whether all bugs were found and all twins quiet. Reports
    that fall short go to standard error."""
    scores: dict[int, Score] = {}
    twins: dict[tuple[Any, ...], bool] = {}
    print(
        "| No. | Bug | Found | Place | Cause | Line | Findings | Twin quiet | 1% loss | 8.3% bound |"
    )
    print("|---" * 10 + "|")
    for number in map(int, sys.argv[1:] or ZOO):
        bug = ZOO[number]
        with tempfile.TemporaryDirectory() as folder:
            lab.folder = Path(folder)
            s = scores[number] = score(lab, bug)
            twin = (bug.script, bug.model, bug.ranks, bug.layout)
            if twin not in twins:
                twins[twin] = twin_is_quiet(lab, bug)
        cells = (
            s.found,
            s.placed,
            s.cause,
            s.line,
            str(s.findings),
            twins[twin],
            s.by_loss,
            s.by_bound,
        )
        words = (c if isinstance(c, str) else "yes" if c else "no" for c in cells)
        print(f"| {number} | {bug.title} | {' | '.join(words)} |", flush=True)
        if not (s.placed and s.findings == 1 and s.cause == "right" and s.line in ("", "right")):
            print(re.sub(r"(?m)^ttrace: .*\n", "", s.text), file=sys.stderr, flush=True)

    found = [s for s in scores.values() if s.found]
    forward = [s for s in found if s.line]
    print(f"\nFound: {len(found)} of {len(scores)}", end="; ")
    print(f"by the loss: {sum(s.by_loss for s in scores.values())}", end="; ")
    print(f"by the bound: {sum(s.by_bound for s in scores.values())}")
    print(f"Right module and phase: {sum(s.placed for s in found)} of {len(found)}")
    print(f"Right cause: {sum(s.cause == 'right' for s in found)}", end="; ")
    print(f"wrong cause: {sum(s.cause == 'wrong' for s in found)}")
    print(f"Right line: {sum(s.line == 'right' for s in forward)} of {len(forward)} forward bugs")
    print(f"Clean twins with an alarm: {list(twins.values()).count(False)} of {len(twins)}")
    return len(found) == len(scores) and all(twins.values())


if __name__ == "__main__":
    with Lab(".") as warm:
        sys.exit(0 if main(warm) else 1)
