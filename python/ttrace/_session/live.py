"""Checks each step against a stored reference as its block ends, and writes no trace."""

import atexit
import contextlib
import hashlib
import os
import shlex
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ttrace import _core
from ttrace._capture.model import Weight, chunks_of
from ttrace._capture.selection import Selection
from ttrace._capture.step import StepCapture, aborted_step_error, new_tracer
from ttrace._distributed.communicator import Communicator
from ttrace._distributed.rendezvous import Rendezvous, new_key_prefix, set_if_absent
from ttrace._distributed.world import world
from ttrace._errors import TraceError, error
from ttrace._native import capture
from ttrace._report import Report, parse_report
from ttrace._session import host_memory
from ttrace._session.policy import Policy


class LiveOptions(NamedTuple):
    """The arguments of `trace` that say what to compare with, and how."""

    reference: Path
    rules: Path | None
    steps: str | None
    false_alarm_rate: float | None


class LiveSession:
    """Checks one model against the reference's steps, on this rank. It is a `ttrace.LiveCheck`."""

    def __init__(self, options: LiveOptions) -> None:
        self.done = False
        self.report = _incomparable(error("no block has ended yet", advice="look after one has"))
        self._options = options
        self._key_prefix = new_key_prefix("live")
        self._blocks = 0
        self._inside = False
        self._native: _core.LiveCheck | None = None
        self._run = capture.Run()
        self._report_if_continued: Report | None = None
        self._printing_pid = os.getpid() if world()[0] == 0 else None
        self._printed_verdict: str | None = None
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
    ) -> Iterator["LiveSession"]:
        """The next step."""
        if self._inside:
            raise error("ttrace.trace blocks cannot be nested", advice="put one around each step")
        step = self._blocks
        self._blocks += 1
        if self._report_if_continued is not None:
            self.report, self._report_if_continued = self._report_if_continued, None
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
        """A failure on one rank ends the check on all. The first block has a rendezvous even if it
        is not checked, because a rank that cannot open the reference does not know the steps."""
        captured = Rendezvous(f"{self._key_prefix}/captured", step, policy.timeout)
        with StepCapture(self._run, step) as hooks:
            if step == 0:
                with hooks.catching():
                    self._open()
            if self._run.steps.contains(step):
                hooks.begin(model, optimizer, selection, lambda w: self._tracer(step, w))
            if hooks.failure is not None and world()[1] == 1:
                self._fail(hooks.failure, policy)
            try:
                yield
            except BaseException as exception:
                if not hooks.forked:
                    self._abort(captured.report_failure(aborted_step_error(exception, step)))
                raise
            if hooks.forked or self.done:
                return
            if step == 0:
                with hooks.catching():
                    self._require_equal_options()
            held = hooks.commit() if self._run.steps.contains(step) else None

        group = Communicator(chunks_of(model), policy.timeout)
        own = hooks.failure
        failure = captured.report_failure(own) if own else captured.wait(group.synchronize())
        if failure is None and held is not None:
            failure = self._compare(step, held, group, policy)
        if failure is not None:
            del held  # The error's traceback would keep it.
            self._fail(failure, policy)

    def _open(self) -> None:
        self._native = _core.LiveCheck(*self._options)
        self._run.id = self._key_prefix
        self._run.command = shlex.join(sys.argv)
        self._run.steps = capture.parse_steps("{}:{}".format(*self._native.steps()))
        self.report = parse_report(self._native.before_any_step())

    def _require_equal_options(self) -> None:
        """Ranks that judged differently would not make the same collectives."""
        if self._native is None:
            return
        options = self._options
        digest = hashlib.sha256(repr((self._native.steps(), options.false_alarm_rate)).encode())
        for path in (options.rules, options.reference / "calibration.json"):
            if path is not None and path.is_file():
                digest.update(path.read_bytes())
        if set_if_absent(f"{self._key_prefix}/options", digest.hexdigest()) != digest.hexdigest():
            raise error(
                "the ranks differ in their steps, rules, false-alarm rate or calibration",
                advice="pass the same arguments on all ranks, and files that all nodes share",
            )

    def _tracer(self, step: int, weights: list[Weight]) -> Any:
        whole = [] if self._run.sketching == capture.Sketching.always else weights
        return new_tracer(None, self._run, step, host_memory.memory_budget(step, whole))

    def _compare(
        self, step: int, held: object, group: Communicator, policy: Policy
    ) -> TraceError | None:
        """No rank takes its report, or leaves the group, before all have one."""
        native = self._native
        assert native is not None
        compared = Rendezvous(f"{self._key_prefix}/compared", step, policy.timeout)
        with contextlib.closing(group):
            try:
                report = parse_report(native.add(held, group.connect()))
                self._require_equal_reports(step, report)
            except TraceError as problem:
                return compared.report_failure(TraceError(str(problem)))
            except Exception as cause:
                return compared.report_failure(aborted_step_error(cause, step))
            if (failure := compared.wait()) is not None:
                return failure
            group.succeeded = native.undecided() or report.verdict != "incomparable"
        self.report = report
        if step == self._run.steps.end - 1:
            self.done, self._native = True, None
            continued = native.if_it_goes_on()
            self._report_if_continued = None if continued is None else parse_report(continued)
        if not native.undecided():
            self._print()
        return None

    def _require_equal_reports(self, step: int, report: Report) -> None:
        """A collective can time out on one rank and still succeed on another."""
        digest = hashlib.sha256(report.to_json().encode()).hexdigest()
        if set_if_absent(f"{self._key_prefix}/report/{step}", digest) != digest:
            raise error(
                f"the ranks did not finish comparing step {step} together",
                *str(report).splitlines()[:2],
                advice="see whether a rank has died; if one is only slow, raise timeout=",
            )

    def _abort(self, failure: TraceError) -> None:
        """Ends the check. A divergence that has been found stays in the report."""
        if not self.done and self.report.verdict != "diverged":
            self.report = _incomparable(failure)
        self.done, self._native = True, None

    def _fail(self, failure: TraceError, policy: Policy) -> None:
        self._abort(failure)
        if policy.continues:
            return self._print()
        atexit.unregister(self._print)
        raise TraceError(str(failure)) from failure.__cause__

    def _print(self) -> None:
        atexit.unregister(self._print)
        if self._printing_pid == os.getpid() and self._printed_verdict != self.report.verdict:
            self._printed_verdict = self.report.verdict
            print(self.report, flush=True)


_checks: dict[tuple[int, int, LiveOptions], LiveSession] = {}


def block(
    model: Any, optimizer: Any, options: LiveOptions, selection: Selection, policy: Policy
) -> contextlib.AbstractContextManager[LiveSession]:
    """The next step of this model's check. Another model starts one of its own."""
    first = chunks_of(model)[0]
    key = (os.getpid(), id(first), options)
    if key not in _checks:
        _checks[key] = LiveSession(options)
        weakref.finalize(first, _checks.pop, key, None)
    return _checks[key].block(model, optimizer, selection, policy)


def _incomparable(failure: TraceError) -> Report:
    text, _, advice = str(failure).encode(errors="replace").partition(b"\nhelp: ")
    summary, *evidence = text.split(b"\n")
    lines = [line.removeprefix(b"  ") for line in evidence]
    return parse_report(_core.incomparable(summary, lines, advice))
