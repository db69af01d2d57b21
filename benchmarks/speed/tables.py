"""Prints Markdown."""

from collections.abc import Iterable, Sequence

Row = Sequence[object]


def section(title: str, text: str) -> None:
    print(f"\n## {title}\n\n{text}", flush=True)


def table(head: Row, rows: Iterable[Row]) -> None:
    print()
    for row in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def targets(rows: Iterable[Row]) -> None:
    table(["Measure", "Result", "Target", "Met"], rows)


def at_least(name: str, value: float | None, bound: float, unit: str = "") -> Row:
    return _judged(name, value, unit, f"at least {bound}", value is not None and value >= bound)


def at_most(name: str, value: float | None, bound: float, unit: str = "") -> Row:
    return _judged(name, value, unit, f"at most {bound}", value is not None and value <= bound)


def under(name: str, value: float | None, bound: float, unit: str = "") -> Row:
    return _judged(name, value, unit, f"under {bound}", value is not None and value < bound)


def figure(name: str, value: float | None, unit: str = "") -> Row:
    """A result that has no target."""
    return [name, _number(value, unit), "", ""]


def yes(holds: bool) -> str:
    return "yes" if holds else "**no**"


def _judged(name: str, value: float | None, unit: str, target: str, met: bool) -> Row:
    return [name, _number(value, unit), target + unit, "" if value is None else yes(met)]


def _number(value: float | None, unit: str) -> str:
    if value is None:
        return "not measured"
    digits = 2 if abs(value) < 10 else 1 if abs(value) < 100 else 0
    return f"{value:,.{digits}f}{unit}"
