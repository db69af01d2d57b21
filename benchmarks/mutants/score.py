"""Holds ttrace's answers against what the mutants say of themselves, and prints the result."""

import dataclasses
import math
from typing import Any

from kinds import FAMILIES
from mutant import Mutant
from setups import Setup

RIGHT_MODULE, FALSE_CAUSE, KEPT_BY_SKETCHES = 0.95, 0.02, 0.95
LARGE_IF_EXACT = 1e-10  # Above the oracle's own round-off, every change must show in exact mode.
COLUMNS = (
    "Mutants",
    "Large",
    "Large, matched",
    "Incomparable",
    "Caught",
    "Right module",
    "False cause",
    "Several findings",
)


@dataclasses.dataclass
class Outcome:
    """A mutant, and its line of the results."""

    mutant: Mutant
    result: dict[str, Any]

    def marks(self) -> set[str]:
        """The columns that count it, and "Wrong module". Only the first finding is scored."""
        mutant, result = self.mutant, self.result
        large = result["change"] > (LARGE_IF_EXACT if result.get("exact") else mutant.setup.large)
        marks = {
            "Mutants": True,
            "Large": large,
            "Large, matched": large and result["verdict"] == "match",
            "Incomparable": result["verdict"] == "incomparable",
        }
        if result["verdict"] == "diverged":
            first = result["findings"][0]
            overflow = {"non-finite"} if math.isinf(result["change"]) else set()
            marks |= {
                "Caught": True,
                "Right module": first["module"] in mutant.right_modules,
                "Wrong module": first["module"] not in mutant.right_modules,
                "False cause": first["cause"] not in mutant.true_causes | overflow,
                "Several findings": len(result["findings"]) > 1,
            }
        return {name for name, holds in marks.items() if holds}

    def __str__(self) -> str:
        mutant, result = self.mutant, self.result
        change = f"{result['change']:.2g} in {result['tensor']}"
        if "own_dtype_change" in result:
            change += f" (at most {result['own_dtype_change']:.2g} in the run's own dtypes)"
        return f"{mutant.seed} [{mutant.setup}] {mutant}; change {change}; {_answer(result)}"


def _answer(result: dict[str, Any]) -> str:
    if result["findings"]:
        return 'ttrace: step {step} {phase} "{module}" {cause}'.format(**result["findings"][0])
    return "ttrace: " + " ".join(result["text"].strip().partition("\n")[0].split())


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def _list(title: str, lines: list[str]) -> None:
    if lines:
        print(f"\n{title}:\n", *(f"- {line}" for line in lines), sep="\n")


def print_scores(outcomes: list[Outcome], correct: dict[Setup, dict[str, Any]]) -> bool:
    """Prints the table and the misses, and returns whether every target is met."""

    def having(mark: str, family: str = "All") -> list[Outcome]:
        return [o for o in outcomes if mark in o.marks() and family in ("All", o.mutant.family)]

    _row("Faults", *COLUMNS)
    _row(*["---"] * (len(COLUMNS) + 1))
    for family in (*(family.__name__ for family in FAMILIES), "All"):
        _row(family, *(len(having(column, family)) for column in COLUMNS))
    for mark in ("Large, matched", "Incomparable", "Wrong module", "False cause"):
        _list(mark, [str(outcome) for outcome in having(mark)])
    alarms = [
        f"setup {setup.number} [{setup}] {_answer(result)}"
        for setup, result in correct.items()
        if result["verdict"] != "match"
    ]
    _list("False alarms", alarms)

    matched, caught = len(having("Large, matched")), len(having("Caught"))
    right = len(having("Right module")) / caught if caught else 1.0
    false = len(having("False cause")) / caught if caught else 0.0
    targets = [
        ("Large mutants that match", matched, "0", matched == 0),
        (
            "Caught in the right module",
            f"{right:.1%}",
            f"at least {RIGHT_MODULE:.0%}",
            right >= RIGHT_MODULE,
        ),
        (
            "Caught with a false cause",
            f"{false:.1%}",
            f"under {FALSE_CAUSE:.0%}",
            false < FALSE_CAUSE,
        ),
        (f"False alarms in {len(correct)} correct runs", len(alarms), "0", not alarms),
    ]
    print()
    _row("Measure", "Value", "Target", "Met")
    _row(*["---"] * 4)
    for *cells, met in targets:
        _row(*cells, "yes" if met else "no")
    return all(met for *_, met in targets)


def print_losses(sketched: list[Outcome], whole: list[Outcome]) -> bool:
    """Prints what whole traces catch and sketches do not, and returns whether that is few enough."""

    def module_of(outcome: Outcome) -> str | None:
        return outcome.result["findings"][0]["module"] if "Caught" in outcome.marks() else None

    caught = [(s, w) for s, w in zip(sketched, whole, strict=True) if "Caught" in w.marks()]
    lost = [f"{s}; whole, {_answer(w.result)}" for s, w in caught if module_of(s) != module_of(w)]
    _list("Not caught in the same module", lost)
    kept = len(caught) - len(lost)
    print(f"\nOf {len(caught)} that whole traces catch, sketches catch {kept} in the same module.")
    exact = any(outcome.result.get("exact") for outcome in whole)
    return kept >= (1 if exact else KEPT_BY_SKETCHES) * len(caught)
