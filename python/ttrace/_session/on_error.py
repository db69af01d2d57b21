"""How a traced block ends on each rank, for the two values of `on_error`."""

import contextlib
import os
import sys
from collections.abc import Iterator

from ttrace._capture.step import StepCapture, aborted_step_error
from ttrace._distributed.rendezvous import Rendezvous, RendezvousTimeout, publish_process_id
from ttrace._distributed.world import world
from ttrace._errors import TraceError, notice
from ttrace._session.policy import Policy
from ttrace._session.session import Session


class NotAStep(BaseException):
    """Thrown into a block that turns out to be no step, which then leaves no file."""


@contextlib.contextmanager
def raise_on_all_ranks(
    session: Session, step: int, hooks: StepCapture, policy: Policy
) -> Iterator[None]:
    """Raises any rank's failure on all of them, once none can be in the step's collectives."""
    captured = Rendezvous(f"{session.key_prefix}/captured", step, policy.timeout)

    def barrier(rendezvous: Rendezvous) -> None:
        if hooks.failure is None and session.timed_out:
            return
        failure = rendezvous.report_failure(hooks.failure) if hooks.failure else rendezvous.wait()
        if isinstance(failure, RendezvousTimeout):
            session.timed_out = True
            notice(f"{failure}\nttrace: the ranks go on, and no longer wait for one another")
        elif failure is not None:
            hooks.release()
            if session.has_files and not os.path.exists(session.file(step)):
                with contextlib.suppress(OSError):  # Else the trace might look merely short.
                    session.unfinished_file(step).touch()
            raise failure

    if world()[1] == 1:
        barrier(captured)
    publish_process_id()
    try:
        yield
    except BaseException as exception:
        if not hooks.forked and not isinstance(exception, NotAStep):
            captured.report_failure(aborted_step_error(exception, step))
        raise
    if hooks.forked:
        return
    # Before the commit, so that two jobs that write to one folder cannot make up a step together.
    barrier(captured)
    hooks.commit()
    barrier(Rendezvous(f"{session.key_prefix}/stored", step, policy.timeout))


@contextlib.contextmanager
def mark_and_continue(session: Session, step: int, hooks: StepCapture, _: Policy) -> Iterator[None]:
    """Ends this rank's tracing at its first failure, and waits for no other rank."""
    try:
        yield
        if not hooks.forked:
            hooks.commit()
    except BaseException as exception:
        hooks.failure = hooks.failure or aborted_step_error(exception, step)
        raise
    finally:
        hooks.release()
        if not hooks.forked:
            _update_marker(session, step, hooks.failure)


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
