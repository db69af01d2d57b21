"""How a traced block ends on each rank, for the two values of `on_error`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ttrace._capture.step import Capturing, left_by
from ttrace._distributed import rendezvous as _meeting
from ttrace._distributed.world import world
from ttrace._errors import TraceError, notice
from ttrace._native import capture
from ttrace._session.policy import Policy
from ttrace._session.session import Session


class Abandoned(BaseException):
    """Thrown into a block that turns out to be no step, which then leaves no file."""


@contextlib.contextmanager
def raising(session: Session, step: int, capturing: Capturing, policy: Policy) -> Iterator[None]:
    """Raises any rank's failure on all of them, once none can be in the step's collectives."""
    rank, ranks = world()
    captured, stored = (
        _meeting.Meeting(f"{session.series}/{point}", step, policy.timeout)
        for point in ("captured", "stored")
    )

    def meet(meeting: _meeting.Meeting) -> None:
        failure = None
        if capturing.failure is not None:
            failure = meeting.excuse(capturing.failure)
        elif not session.apart:
            failure = meeting.attend()
        if isinstance(failure, _meeting.LateError):
            session.apart = True
            notice(f"{failure}\nttrace: the ranks go on, and no longer wait for one another")
        elif failure is not None:
            capturing.release()
            if session.begun and not os.path.exists(capture.step_path(session.folder, step, rank)):
                with contextlib.suppress(OSError):  # Else the trace might look merely short.
                    unfinished(session, step, rank).touch()
            raise failure

    if ranks == 1:
        meet(captured)
    _meeting.introduce()
    try:
        yield
    except BaseException as exception:
        if not capturing.forked and not isinstance(exception, Abandoned):
            captured.excuse(left_by(exception, step))
        raise
    if capturing.forked:
        return
    # First, so that two jobs which each got some of a folder's names make no step together.
    meet(captured)
    capturing.commit()
    meet(stored)


@contextlib.contextmanager
def marking(session: Session, step: int, capturing: Capturing, _: Policy) -> Iterator[None]:
    """Ends this rank's tracing at its first failure, and waits for no other rank."""
    try:
        yield
        if not capturing.forked:
            capturing.commit()
    except BaseException as exception:
        capturing.failure = capturing.failure or left_by(exception, step)
        raise
    finally:
        capturing.release()
        if not capturing.forked:
            _update_mark(session, step, capturing.failure)


def _update_mark(session: Session, step: int, failure: TraceError | None) -> None:
    if failure is None:
        if session.mark is not None and step == session.run.steps.end - 1:
            session.mark.lift()
    elif not session.failed:
        session.failed = True
        session.obstacle = TraceError(str(failure))
        state = "is marked as incomplete"
        if session.mark is None:
            state = "could not be marked, and holds nothing of this rank's"
        else:
            session.mark.keep(failure)
        text = f"rank {world()[0]} goes on untraced; {session.folder} {state}"
        print(f"ttrace: {text}\n{failure}", file=sys.stderr, flush=True)


def unfinished(session: Session, step: int, rank: int) -> Path:
    """The file that stands for a step which the rank began."""
    return Path(f"{capture.step_path(session.folder, step, rank)}.part")
