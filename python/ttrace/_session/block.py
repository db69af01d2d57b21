"""One `with ttrace.trace(...)` block, from its first hook to its finished file."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ttrace._capture.model import Model, Weight
from ttrace._capture.selection import Selection
from ttrace._capture.step import StepCapture, new_tracer
from ttrace._distributed.rendezvous import set_if_absent
from ttrace._distributed.world import world
from ttrace._errors import TraceError, error, notice
from ttrace._native import capture
from ttrace._session import disk_space, dropout, exact, padding
from ttrace._session.guards.checkpoints import end_process, guard_checkpoints, skip_checkpoints
from ttrace._session.incomplete_marker import IncompleteMarker
from ttrace._session.nudge import nudge
from ttrace._session.on_error import NotAStep, mark_and_continue, raise_on_all_ranks
from ttrace._session.policy import DEFAULT_POLICY, Policy
from ttrace._session.session import Session, session_for
from ttrace._session.starting_weights import load_weights

_WAIT_SECONDS = 600.0


@contextlib.contextmanager
def block(
    model: Any,
    optimizer: Any,
    folder: Path,
    steps: str | None,
    selection: Selection,
    policy: Policy = DEFAULT_POLICY,
    *,
    stops: bool = False,
) -> Iterator[None]:
    """The next step of the folder's run. The process ends with it if the run must not go on."""
    session = session_for(folder, steps, model)
    if session.inside:
        raise error("ttrace.trace blocks cannot be nested", advice="put one around each step")
    run = session.run
    # A forward-only step may last until the job exits, whose status must then stay its own.
    stops = stops or (run.stops and not run.forward_only) or run.altered or session.unshared
    if stops:  # Such a run exists only for its trace, so it must not go on without one.
        policy = dataclasses.replace(policy, continues=False)
    try:
        if run.altered and session.blocks == 0:
            guard_checkpoints(Model(model).chunks)
        if run.altered or (run.stops and not run.saves_checkpoints):
            skip_checkpoints(Model(model))
        with next_step(session, model, optimizer, selection, policy):
            yield
    except NotAStep:
        session.unfinished_file(session.blocks - 1).unlink(missing_ok=True)
        return
    except BaseException:
        if run.altered:
            traceback.print_exc()
            end_process(1)
        raise
    if stops and session.blocks == run.steps.end:
        if session.timed_out:  # A rank that left first would break the others' last collectives.
            wait_for_ranks(session)
        notice("the check needs no more steps, so this run ends here, before it can save anything")
        end_process(0)


@contextlib.contextmanager
def next_step(
    session: Session,
    model: Any,
    optimizer: Any,
    selection: Selection,
    policy: Policy = DEFAULT_POLICY,
) -> Iterator[None]:
    """Counts the step, and alters and traces it as the run asks."""
    step, run = session.blocks, session.run
    session.blocks += 1
    session.inside = True
    try:
        with contextlib.ExitStack() as stack:
            if run.exact:
                stack.enter_context(exact.step())
            if step == 0 and run.loads_weights:
                load_weights(Model(model), optimizer, session.folder)
            if step == run.steps.begin and run.nudged:
                nudge(Model(model), optimizer, run.nudged, run.nudge_scale)
            if run.without_dropout:
                dropout.turn_off(Model(model), stack)
            if run.masked_padding is not None:
                padding.mask(Model(model), run.masked_padding.size, run.masked_padding.kept, stack)
            traced = run.steps.contains(step) or run.jittered
            if traced or step == 0:  # An unusable folder is reported in the first block.
                on_error = mark_and_continue if policy.continues else raise_on_all_ranks
                hooks = stack.enter_context(StepCapture(run, step))
                with hooks.catching():
                    _prepare(session, policy)
                if traced:
                    hooks.begin(model, optimizer, selection, lambda w: _tracer(session, step, w))
                stack.enter_context(on_error(session, step, hooks, policy))
            yield
            may_grow = run.steps.contains(step) and run.steps.end < session.last_end
            if may_grow and (learns := hooks.learns()) is not None:
                set_if_absent(f"{session.key_prefix}/learns/{step}", str(learns))
        # The ranks have met by now, so one that steps no parameter gets the others' answer.
        if (
            may_grow
            and set_if_absent(f"{session.key_prefix}/learns/{step}", str(learns is not False))
            == "False"
        ):
            run.steps = capture.parse_steps(f"{run.steps.begin}:{run.steps.end + 1}")
    finally:
        session.inside = False


def _prepare(session: Session, policy: Policy) -> None:
    if session.unshared:
        raise TraceError(str(session.setup_error))
    try:
        session.folder.mkdir(parents=True, exist_ok=True)
    except OSError as failure:
        raise error(
            f"cannot create the folder {session.folder}",
            str(failure),
            advice="trace to another one",
        ) from None
    if policy.continues and session.marker is None:
        session.marker = IncompleteMarker(session.folder, session.run.steps)
    if session.setup_error is not None:
        raise TraceError(str(session.setup_error))


def wait_for_ranks(session: Session) -> None:
    """Waits, for a bounded time, until every rank has stored the latest step."""
    capture.wait_for_ranks(session.folder, session.blocks - 1, world()[1], _WAIT_SECONDS)


def _tracer(session: Session, step: int, weights: list[Weight]) -> Any:
    stored = session.run.steps.contains(step)
    if stored:
        disk_space.sketch_if_large(session.run, weights)
        disk_space.check(session.folder, step, weights, session.run)
    tracer = new_tracer(session.folder, session.run, step)
    session.has_files = session.has_files or stored
    return tracer
