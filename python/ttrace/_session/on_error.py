"""How a traced block ends on each rank, for the two values of `on_error`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ttrace._capture.step import StepCapture, aborted_step_error
from ttrace._distributed.rendezvous import Rendezvous, RendezvousTimeoutError, publish_process_id
from ttrace._distributed.world import world
from ttrace._errors import TraceError, notice
from ttrace._native import capture
from ttrace._session.policy import Policy
from ttrace._session.session import Session


class NotAStep(BaseException):
    """Thrown into a block that turns out to be no step, which then leaves no file."""


@contextlib.contextmanager
def raise_on_all_ranks(
    session: Session, step: int, step_capture: StepCapture, policy: Policy
) -> Iterator[None]:
    """Raises any rank's failure on all of them, once none can be in the step's collectives."""
    rank, ranks = world()
    captured, stored = (
        Rendezvous(f"{session.key_prefix}/{point}", step, policy.timeout)
        for point in ("captured", "stored")
    )

    def barrier(rendezvous: Rendezvous) -> None:
        failure = None
        if step_capture.failure is not None:
            failure = rendezvous.report_failure(step_capture.failure)
        elif not session.timed_out:
            failure = rendezvous.wait()
        if isinstance(failure, RendezvousTimeoutError):
            session.timed_out = True
            notice(f"{failure}\nttrace: the ranks go on, and no longer wait for one another")
        elif failure is not None:
            step_capture.release()
            if session.has_files and not os.path.exists(
                capture.step_path(session.folder, step, rank)
            ):
                with contextlib.suppress(OSError):  # Else the trace might look merely short.
                    unfinished_file(session, step, rank).touch()
            raise failure

    if ranks == 1:
        barrier(captured)
    publish_process_id()
    try:
        yield
    except BaseException as exception:
        if not step_capture.forked and not isinstance(exception, NotAStep):
            captured.report_failure(aborted_step_error(exception, step))
        raise
    if step_capture.forked:
        return
    # Before the commit, so that two jobs that write to one folder cannot make up a step together.
    barrier(captured)
    step_capture.commit()
    barrier(stored)


@contextlib.contextmanager
def mark_and_continue(
    session: Session, step: int, step_capture: StepCapture, _: Policy
) -> Iterator[None]:
    """Ends this rank's tracing at its first failure, and waits for no other rank."""
    try:
        yield
        if not step_capture.forked:
            step_capture.commit()
    except BaseException as exception:
        step_capture.failure = step_capture.failure or aborted_step_error(exception, step)
        raise
    finally:
        step_capture.release()
        if not step_capture.forked:
            _update_marker(session, step, step_capture.failure)


def _update_marker(session: Session, step: int, failure: TraceError | None) -> None:
    if failure is None:
        if session.marker is not None and step == session.run.steps.end - 1:
            session.marker.remove()
    elif not session.failed:
        session.failed = True
        session.setup_error = TraceError(str(failure))
        state = "is marked as incomplete"
        if session.marker is None:
            state = "could not be marked, and holds nothing of this rank's"
        else:
            session.marker.keep(failure)
        text = f"rank {world()[0]} goes on untraced; {session.folder} {state}"
        print(f"ttrace: {text}\n{failure}", file=sys.stderr, flush=True)


def unfinished_file(session: Session, step: int, rank: int) -> Path:
    """The file that shows that the rank began a step and did not finish it."""
    return Path(f"{capture.step_path(session.folder, step, rank)}.part")
