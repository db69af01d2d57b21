"""One `with ttrace.trace(...)` block, from its first hook to its finished file."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import sys
import traceback
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ttrace import _dropout, _meeting, _megatron, _pytorch
from ttrace._capturing import Capturing, left_by, new_tracer
from ttrace._errors import TraceError, error
from ttrace._mark import Mark
from ttrace._model import Model, Weight
from ttrace._native import capture
from ttrace._selection import Selection
from ttrace._trace import DEFAULT_POLICY, Policy, notice

_WAIT_SECONDS = 600


@dataclasses.dataclass
class Session:
    """This process's part in the trace of one folder."""

    folder: Path
    run: Any
    series: str = dataclasses.field(default_factory=lambda: _meeting.new_series("trace"))
    blocks: int = 0
    inside: bool = False
    parameters: Any = dataclasses.field(default_factory=weakref.WeakValueDictionary)  # By id.
    obstacle: TraceError | None = None  # Why no step can be traced.
    begun: bool = False  # This rank has made a step's file.
    failed: bool = False  # And the job has gone on.
    apart: bool = False  # The ranks once failed to meet, and no longer try.
    mark: Mark | None = None


class Abandoned(BaseException):
    """Thrown into a block that turns out to be no step, which then leaves no file."""


_sessions: dict[tuple[int, Path], Session] = {}


def open_session(folder: Path, steps: str | None) -> Session:
    """Joins the folder's run, or starts one of the given steps."""
    session = Session(folder, capture.Run())
    try:
        if (handed_down := capture.read_run(folder)) is not None:
            session.run = handed_down
            return session
        session.run.id = _meeting.first_said(f"{session.series}/run", capture.new_run_id())
    except TraceError as failure:
        session.obstacle = failure
    session.run.command = shlex.join(sys.argv)
    if steps is not None:
        session.run.steps = capture.parse_steps(str(steps))
    return session


def _session_for(folder: Path, steps: str | None, model: Any) -> Session:
    """A folder that has all its steps may be used for a new run, as by a notebook's cell. That
    run's blocks must not pass for later steps of the old one, whose trace would then be judged."""
    key = (os.getpid(), folder)
    old, obstacle = _sessions.get(key), None
    if old is not None:
        end, rank = old.run.steps.end, _pytorch.world()[0]
        if old.blocks < end or os.path.exists(folder / "run.json"):
            return old
        whole = os.path.exists(capture.step_path(folder, end - 1, rank))
        if whole and _has_trained(old, model):
            notice(f"{folder} has its steps, so later blocks are not traced")
            return old
        if whole:
            obstacle = error(
                f"{folder} already holds a trace, of another model",
                advice="trace to a new folder, or remove that one first",
            )
        elif not old.begun or any(folder.glob(f"step*-rank{rank}.h5*")):
            return old
    parameters = Model(model).parameters
    session = _sessions[key] = open_session(folder, steps)
    session.obstacle = obstacle or session.obstacle
    session.parameters.update((id(weight.tensor), weight.tensor) for weight in parameters)
    return session


def _has_trained(session: Session, model: Any) -> bool:
    chunks = model if isinstance(model, (list, tuple)) else [model]
    known = (id(p) in session.parameters for chunk in chunks for p in chunk.parameters())
    return next(known, True) or any(known)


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
    session = _session_for(folder, steps, model)
    if session.inside:
        raise error("ttrace.trace blocks cannot be nested", advice="put one around each step")
    run, rank = session.run, _pytorch.world()[0]
    stops = stops or run.stops or run.altered
    if stops:  # Such a run is there for its trace alone.
        policy = dataclasses.replace(policy, goes_on=False)
    try:
        with next_step(session, model, optimizer, selection, policy):
            yield
    except Abandoned:
        _unfinished(session, session.blocks - 1, rank).unlink(missing_ok=True)
        return
    except BaseException:
        if run.altered:
            traceback.print_exc()
            end_process(1)
        raise
    if stops and session.blocks == run.steps.end:
        if session.apart:  # A rank that left first would break the others' last collectives.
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
        if step == 0 and run.loads_weights:
            _load_weights(Model(model), optimizer, session.folder)
        with contextlib.ExitStack() as stack:
            if run.without_dropout:
                _dropout.turn_off(Model(model), stack)
            traced = run.steps.contains(step) or run.jittered
            if traced or step == 0:  # A folder that is of no use shows in the first block.
                outcome = _marking if policy.goes_on else _raising
                capturing = stack.enter_context(Capturing(run, step))
                with capturing.guarded():
                    _prepare(session, policy)
                if traced:
                    capturing.begin(
                        model, optimizer, selection, lambda w: _tracer(session, step, w)
                    )
                stack.enter_context(outcome(session, step, capturing, policy))
            yield
    finally:
        session.inside = False


def _prepare(session: Session, policy: Policy) -> None:
    try:
        session.folder.mkdir(parents=True, exist_ok=True)
    except OSError as failure:
        raise error(
            f"cannot create the folder {session.folder}",
            str(failure),
            advice="trace to another one",
        ) from None
    if policy.goes_on and session.mark is None:
        session.mark = Mark(session.folder, session.run.steps)
    if session.obstacle is not None:
        raise TraceError(str(session.obstacle))


@contextlib.contextmanager
def _raising(session: Session, step: int, capturing: Capturing, policy: Policy) -> Iterator[None]:
    """Raises any rank's failure on all of them, once none can be in the step's collectives."""
    rank, ranks = _pytorch.world()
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
                    _unfinished(session, step, rank).touch()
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
def _marking(session: Session, step: int, capturing: Capturing, _: Policy) -> Iterator[None]:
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
        text = f"rank {_pytorch.world()[0]} goes on untraced; {session.folder} {state}"
        print(f"ttrace: {text}\n{failure}", file=sys.stderr, flush=True)


def _unfinished(session: Session, step: int, rank: int) -> Path:
    return Path(f"{capture.step_path(session.folder, step, rank)}.part")


def wait_for_ranks(session: Session) -> None:
    """Waits, for a bounded time, until every rank has stored the latest step."""
    capture.wait_for_ranks(session.folder, session.blocks - 1, _pytorch.world()[1], _WAIT_SECONDS)


def end_process(status: int) -> NoReturn:
    """Unlike `sys.exit`, this runs no `finally` clause or exit handler that could save a model."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _load_weights(model: Model, optimizer: Any, folder: Path) -> None:
    plan = capture.Plan(folder)
    for weight in model.parameters:
        local, layout, _ = _pytorch.unwrap(weight.tensor)
        plan.load(weight.name, local, f"{layout} {weight.layout}", *_pytorch.world())
    if _megatron.is_optimizer(optimizer):
        optimizer.reload_model_params()


def _tracer(session: Session, step: int, weights: list[Weight]) -> Any:
    stored = session.run.steps.contains(step)
    if stored:
        _check_space(session, step, sum(_pytorch.unwrap(w.tensor)[0].numel() for w in weights))
    tracer = new_tracer(session.folder, session.run, step)
    session.begun = session.begun or stored
    return tracer


def _check_space(session: Session, step: int, elements: int) -> None:
    """Activations cannot be sized before they exist, so only a later step knows them."""
    rank, world_size = _pytorch.world()
    earlier = Path(capture.step_path(session.folder, max(step - 1, 0), rank))
    # A value, a gradient, an update, a master copy and two moments, of up to 4 bytes each.
    needed = world_size * (earlier.stat().st_size if earlier.exists() else 24 * elements)
    free = shutil.disk_usage(session.folder).free
    if needed > free:
        raise error(
            f"step {step} would not fit into {session.folder}",
            f"it needs about {needed / 1e9:.2f} GB, and {free / 1e9:.2f} GB are free",
            advice='capture less with level="layers", include= or exclude=, or use fewer layers',
        )
    if needed > 1e9 and not earlier.exists():
        notice(f"each step takes about {needed / 1e9:.1f} GB, plus its activations")
