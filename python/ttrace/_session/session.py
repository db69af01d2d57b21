"""Which run a process's blocks belong to, for each folder."""

import dataclasses
import os
import shlex
import sys
import weakref
from pathlib import Path
from typing import Any

from ttrace._capture.model import Model
from ttrace._distributed import rendezvous as _meeting
from ttrace._distributed.world import world
from ttrace._errors import TraceError, error, notice
from ttrace._native import capture
from ttrace._session.incomplete_marker import Mark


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
        session.run.steps = capture.parse_steps(steps)
    return session


def session_for(folder: Path, steps: str | None, model: Any) -> Session:
    """A folder that has all its steps may be used for a new run, as by a notebook's cell. That
    run's blocks must not pass for later steps of the old one, whose trace would then be judged."""
    key = (os.getpid(), folder)
    old, obstacle = _sessions.get(key), None
    if old is not None:
        end, rank = old.run.steps.end, world()[0]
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
