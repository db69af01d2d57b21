"""`ttrace.trace`. With tracing off, it imports nothing."""

from __future__ import annotations

import functools
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn, Protocol, TypedDict, overload

from ttrace._api.steps import step_range
from ttrace._attach import startup
from ttrace._errors import TraceError, error, notice
from ttrace._session.policy import DEFAULT_POLICY, Policy

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from typing_extensions import Unpack

    from ttrace._report import Report


def _policy(on_error: str, timeout: float) -> Policy:
    if on_error not in ("raise", "continue"):
        raise error(f"{on_error!r} is no value of on_error", advice='use "raise" or "continue"')
    if not isinstance(timeout, (int, float)) or not 0 < timeout <= 1e6:
        raise error(f"{timeout!r} is no timeout", advice="give seconds, up to a million")
    return Policy(on_error == "continue", timeout)


@functools.cache
def _validate_live_options(
    rules: Path | None, false_alarm_rate: float | None, policy: Policy
) -> None:
    """A recording ignores these, so that one script serves both runs, but still reports a mistake."""
    from ttrace import _core

    try:  # Bad options raise, and missing traces do not.
        _core.compare(os.devnull, os.devnull, rules, None, false_alarm_rate, None)
    except TraceError as failure:
        if not policy.continues:
            raise
        notice(f"a live check would fail: {failure}")


class LiveCheck(Protocol):
    """What `with ttrace.trace(..., against=...) as check` gives: one object for all its blocks."""

    @property
    def report(self) -> Report:
        """The same on every rank. It is a match only once the last step has been compared."""

    @property
    def done(self) -> bool:
        """Whether no step is left to compare."""

    def __bool__(self) -> NoReturn:
        """Raises `TypeError`, so that `assert check` cannot pass for `assert check.report`."""


class _Common(TypedDict, total=False):
    steps: str | None
    include: str | Sequence[str]
    exclude: str | Sequence[str]
    level: Literal["modules", "layers"]
    sketch: bool
    on_error: Literal["raise", "continue"]
    timeout: float
    rules: str | os.PathLike[str] | None
    false_alarm_rate: float | None


@overload
def trace(
    model: torch.nn.Module | Sequence[torch.nn.Module],
    optimizer: object | None = None,
    *,
    against: str | os.PathLike[str],
    **options: Unpack[_Common],
) -> AbstractContextManager[LiveCheck]: ...
@overload
def trace(
    model: torch.nn.Module | Sequence[torch.nn.Module],
    optimizer: object | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    against: str | os.PathLike[str] | None = None,
    **options: Unpack[_Common],
) -> AbstractContextManager[LiveCheck | None]: ...
def trace(
    model: torch.nn.Module | Sequence[torch.nn.Module],
    optimizer: object | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    steps: str | None = None,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    level: Literal["modules", "layers"] = "modules",
    on_error: Literal["raise", "continue"] = "raise",
    timeout: float = DEFAULT_POLICY.timeout,
    against: str | os.PathLike[str] | None = None,
    rules: str | os.PathLike[str] | None = None,
    false_alarm_rate: float | None = None,
    sketch: bool = False,
) -> AbstractContextManager[LiveCheck | None]:
    """Traces the training step that runs inside the `with` block.

    Put the whole step into it: zeroing, all microbatches, clipping, the update and the scheduler.
    The step gives bit for bit what an untraced one gives. A block never replaces a trace.

    Args:
        model: A module, wrapped or not, or the list of this rank's pipeline chunks.
        optimizer: The optimizer that steps inside the block. One from `torch.optim` is found
            without being named.
        path: The trace's folder. The default is the one that a `ttrace` command has chosen.
            With neither, tracing is off.
        steps: Which blocks to trace, as "A:B", where no `ttrace` command has chosen them. The
            default is the first two, or with `against` all of the reference's.
        include: Patterns of the modules to capture, with all that lies in them. The default is all.
        exclude: Patterns of the modules to leave out, with all that lies in them.
        level: "layers" captures activations only down to the boundaries of the repeated layers.
        on_error: What follows if tracing fails on any rank. "raise" raises one error on all of
            them. "continue" lets training go on, and marks the trace so that it cannot pass.
        timeout: How many seconds a rank waits for the others at the end of a traced block.
        against: The folder of a reference. Each step is then compared with it as its block ends,
            and no trace is written. The block gives a `LiveCheck`.
        rules: A rules file for that comparison. Without `against`, it is only validated.
        false_alarm_rate: As for `compare`. Without `against`, it is only validated.
        sketch: Whether to keep a few numbers for each row of a tensor, in place of all of it.

    Raises:
        TraceError: The step could not be traced, stored or checked. A divergence raises nothing.
    """
    startup.detach()
    policy = _policy(on_error, timeout)
    steps = step_range(steps)
    if against is not None:
        if path or not os.fspath(against):
            raise error(
                "a live check needs a reference's folder, and writes no trace",
                f"it got against={against!r} and path={path!r}",
                advice="pass path= to record a trace, or against= to check with one",
            )
        from ttrace._capture.selection import Selection
        from ttrace._session import live

        rules = None if rules is None else Path(rules).absolute()
        options = live.LiveOptions(Path(against).absolute(), rules, steps, false_alarm_rate)
        return live.block(
            model, optimizer, options, Selection(include, exclude, level, sketch=sketch), policy
        )
    if rules is not None or false_alarm_rate is not None:
        _validate_live_options(None if rules is None else Path(rules), false_alarm_rate, policy)
    folder = path or os.environ.get("TTRACE_DIR")
    if not folder:
        notice("tracing is off; run this under `ttrace record` or `ttrace check`, or pass path=")
        return nullcontext()

    from ttrace._capture.selection import Selection
    from ttrace._session.block import block

    selection = Selection(include, exclude, level, sketch=sketch)
    return block(model, optimizer, Path(folder).absolute(), steps, selection, policy)
