"""Checks each step against a stored reference as its block ends, and writes no trace."""

import atexit
import contextlib
import dataclasses
import hashlib
import os
import shlex
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ttrace import _core
from ttrace._capture.model import Model, Weight
from ttrace._capture.selection import Selection
from ttrace._capture.step import Capturing, left_by, new_tracer
from ttrace._distributed import rendezvous as _meeting
from ttrace._distributed.communicator import Team
from ttrace._distributed.world import world
from ttrace._errors import TraceError, error
from ttrace._native import capture
from ttrace._report import Report, parse_report
from ttrace._session import host_memory as _host_memory
from ttrace._session.policy import Policy


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `trace` that say what to compare with, and how."""

    reference: Path
    rules: Path | None
    steps: str | None
    false_alarm_rate: float | None

    @classmethod
    def of(cls, reference: Any, rules: Any, steps: str | None, rate: float | None) -> "Request":
        """Takes them as the user gave them."""
        rules = None if rules is None else Path(rules).absolute()
        return cls(Path(reference).absolute(), rules, steps, rate)


class Check:
    """One model's way through a reference's steps, on this rank. It is a `ttrace.LiveCheck`."""

    def __init__(self, request: Request) -> None:
        self.done = False
        self.report = _incomparable(error("no block has ended yet", advice="look after one has"))
        self._request = request
        self._series = _meeting.new_series("live")
        self._blocks = 0
        self._inside = False
        self._native: _core.LiveRun | None = None
        self._run = capture.Run()
        self._if_it_goes_on: Report | None = None
        self._printer = os.getpid() if world()[0] == 0 else None
        self._printed: str | None = None  # The verdict.
        atexit.register(self._print)  # The job may end before the reference does.

    def __bool__(self) -> NoReturn:
        # No TraceError, which a script may catch and go on.
        raise TypeError(
            "a live check is neither true nor false\n"
            "help: test `check.report` for a match, or `check is not None` for whether one runs"
        )

    @contextlib.contextmanager
    def block(
        self, model: Any, optimizer: Any, selection: Selection, policy: Policy
    ) -> Iterator["Check"]:
        """The next step."""
        if self._inside:
            raise error("ttrace.trace blocks cannot be nested", advice="put one around each step")
        step = self._blocks
        self._blocks += 1
        if self._if_it_goes_on is not None:
            self.report, self._if_it_goes_on = self._if_it_goes_on, None
            self._print()
        if self.done or not (step == 0 or self._run.steps.contains(step)):
            yield self
            return
        self._inside = True
        try:
            with self._checked(step, model, optimizer, selection, policy):
                yield self
        finally:
            self._inside = False

    @contextlib.contextmanager
    def _checked(
        self, step: int, model: Any, optimizer: Any, selection: Selection, policy: Policy
    ) -> Iterator[None]:
        """The ranks meet after the first block too: one that cannot open the reference knows no
        other. Whatever goes wrong on one rank ends the check on all."""
        captured = _meeting.Meeting(f"{self._series}/captured", step, policy.timeout)
        with Capturing(self._run, step) as capturing:
            if step == 0:
                with capturing.guarded():
                    self._open()
            if self._run.steps.contains(step):
                capturing.begin(model, optimizer, selection, lambda w: self._tracer(step, w))
            if capturing.failure is not None and world()[1] == 1:
                self._fail(capturing.failure, policy)
            try:
                yield
            except BaseException as exception:
                if not capturing.forked:
                    self._give_up(captured.excuse(left_by(exception, step)))
                raise
            if capturing.forked or self.done:
                return
            if step == 0:
                with capturing.guarded():
                    self._agree_on_terms()
            held = capturing.commit() if self._run.steps.contains(step) else None

        team = Team(model, policy.timeout)
        if capturing.failure is not None:
            failure: TraceError | None = captured.excuse(capturing.failure)
        else:
            failure = captured.attend(team.synchronize())
        if failure is None and held is not None:
            failure = self._compare(step, held, team, policy)
        if failure is not None:
            del held  # The error's traceback would keep it.
            self._fail(failure, policy)

    def _open(self) -> None:
        self._native = _core.LiveRun(*dataclasses.astuple(self._request))
        self._run.id = self._series
        self._run.command = shlex.join(sys.argv)
        self._run.steps = capture.parse_steps("{}:{}".format(*self._native.steps()))
        self.report = parse_report(self._native.before_any_step())

    def _agree_on_terms(self) -> None:
        """Ranks that judged differently would not make the same collectives."""
        if self._native is None:
            return
        request = self._request
        terms = hashlib.sha256(repr((self._native.steps(), request.false_alarm_rate)).encode())
        for path in (request.rules, request.reference / "calibration.json"):
            if path is not None and path.is_file():
                terms.update(path.read_bytes())
        if _meeting.first_said(f"{self._series}/terms", terms.hexdigest()) != terms.hexdigest():
            raise error(
                "the ranks differ in their steps, rules, false-alarm rate or calibration",
                advice="pass the same arguments on all ranks, and files that all nodes share",
            )

    def _tracer(self, step: int, weights: list[Weight]) -> Any:
        return new_tracer(None, self._run, step, _host_memory.room_for(step, weights))

    def _compare(self, step: int, held: object, team: Team, policy: Policy) -> TraceError | None:
        """No rank takes its report, or leaves the group, before all have one."""
        native = self._native
        assert native is not None
        compared = _meeting.Meeting(f"{self._series}/compared", step, policy.timeout)
        with team:
            try:
                report = parse_report(native.add(held, team.join()))
                self._agree_on_report(step, report)
            except TraceError as problem:
                return compared.excuse(TraceError(str(problem)))
            except Exception as cause:
                return compared.excuse(left_by(cause, step))
            if (failure := compared.attend()) is not None:
                return failure
            team.succeeded = native.undecided() or report.verdict != "incomparable"
        self.report = report
        if step == self._run.steps.end - 1:
            self.done, self._native = True, None
            sequel = native.if_it_goes_on()
            self._if_it_goes_on = None if sequel is None else parse_report(sequel)
        if not native.undecided():
            self._print()
        return None

    def _agree_on_report(self, step: int, report: Report) -> None:
        """A collective can time out on one rank and still succeed on another."""
        digest = hashlib.sha256(report.to_json().encode()).hexdigest()
        if _meeting.first_said(f"{self._series}/report/{step}", digest) != digest:
            raise error(
                f"the ranks did not finish comparing step {step} together",
                *str(report).splitlines()[:2],
                advice="see whether a rank has died; if one is only slow, raise timeout=",
            )

    def _give_up(self, failure: TraceError) -> None:
        """A fault that has been found stays found."""
        if not self.done and self.report.verdict != "diverged":
            self.report = _incomparable(failure)
        self.done, self._native = True, None

    def _fail(self, failure: TraceError, policy: Policy) -> None:
        self._give_up(failure)
        if policy.goes_on:
            return self._print()
        atexit.unregister(self._print)
        raise TraceError(str(failure)) from failure.__cause__

    def _print(self) -> None:
        atexit.unregister(self._print)
        if self._printer == os.getpid() and self._printed != self.report.verdict:
            self._printed = self.report.verdict
            print(self.report, flush=True)


_checks: dict[tuple[int, int, Request], Check] = {}


def block(
    model: Any, optimizer: Any, request: Request, selection: Selection, policy: Policy
) -> contextlib.AbstractContextManager[Check]:
    """The next step of this model's check. Another model starts one of its own."""
    first = model[0] if isinstance(model, (list, tuple)) and model else model
    key = (os.getpid(), id(first), request)
    if key not in _checks:
        Model(model)  # Refuses what is no model.
        _checks[key] = Check(request)
        weakref.finalize(first, _checks.pop, key, None)
    return _checks[key].block(model, optimizer, selection, policy)


def _incomparable(failure: TraceError) -> Report:
    text, _, advice = str(failure).encode(errors="replace").partition(b"\nhelp: ")
    summary, *evidence = text.split(b"\n")
    lines = [line.removeprefix(b"  ") for line in evidence]
    return parse_report(_core.incomparable(summary, lines, advice))
