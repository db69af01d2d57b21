"""Compares two traces. This needs no torch."""

import os

from ttrace._api.steps import step_range
from ttrace._report import Report, parse_report


class MatchError(AssertionError):
    """The candidate diverged, or could not be compared. The message is the text of `report`."""

    __module__ = "ttrace"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def compare(
    reference: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    *,
    rules: str | os.PathLike[str] | None = None,
    steps: str | None = None,
    false_alarm_rate: float | None = None,
    step_offset: int | None = None,
) -> Report:
    """Checks a candidate's trace against a reference's, as `ttrace compare` does.

    A trace that is missing, damaged or unrelated gives the verdict "incomparable".

    Args:
        reference: The folder of the trusted trace.
        candidate: The folder of the trace to check.
        rules: A rules file.
        steps: Which steps to compare, as "A:B". The default is all of the reference's.
        false_alarm_rate: The chance that a correct candidate is said to diverge. The default is
            that of the command.
        step_offset: The reference's step at which the candidate resumes from a checkpoint.

    Raises:
        TraceError: An option or the rules file is malformed.
    """
    from ttrace import _core

    chosen = step_range(steps)
    return parse_report(
        _core.compare(reference, candidate, rules, chosen, false_alarm_rate, step_offset)
    )


def assert_match(
    reference: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    *,
    rules: str | os.PathLike[str] | None = None,
    steps: str | None = None,
    false_alarm_rate: float | None = None,
    step_offset: int | None = None,
) -> Report:
    """As `compare`, but raises `MatchError` for any verdict other than "match"."""
    __tracebackhide__ = True  # pytest then points at the caller.
    report = compare(
        reference,
        candidate,
        rules=rules,
        steps=steps,
        false_alarm_rate=false_alarm_rate,
        step_offset=step_offset,
    )
    if not report:
        raise MatchError(report)
    return report
