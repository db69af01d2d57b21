"""Which run a process's blocks belong to, for each folder."""

import dataclasses
import os
import shlex
import socket
import sys
import weakref
from pathlib import Path
from typing import Any

from ttrace._capture.model import chunks_of
from ttrace._distributed import rendezvous
from ttrace._distributed.world import world
from ttrace._errors import TraceError, error, notice
from ttrace._native import capture
from ttrace._session.incomplete_marker import IncompleteMarker


@dataclasses.dataclass
class Session:
    """This process's part in the trace of one folder."""

    folder: Path
    run: Any
    key_prefix: str = dataclasses.field(default_factory=lambda: rendezvous.new_key_prefix("trace"))
    blocks: int = 0
    inside: bool = False
    parameters: Any = dataclasses.field(default_factory=weakref.WeakValueDictionary)  # By id.
    setup_error: TraceError | None = None  # Why no step can be traced.
    unshared: bool = False  # That is because this node does not see the launcher's folder.
    has_files: bool = False  # This rank has created a step's file.
    failed: bool = False  # Tracing failed, and the job went on under on_error="continue".
    timed_out: bool = False  # A rendezvous timed out, so the ranks no longer wait for one another.
    marker: IncompleteMarker | None = None
    last_end: int = 0  # Up to which `run.steps` may grow, by the steps that learn nothing.

    def file(self, step: int) -> Path:
        """This rank's file of a step."""
        return Path(capture.step_path(self.folder, step, world()[0]))

    def unfinished_file(self, step: int) -> Path:
        """The name of that file until the step is complete."""
        return Path(f"{self.file(step)}.part")


_sessions: dict[tuple[int, Path], Session] = {}


def _unshared_folder(folder: Path) -> TraceError:
    """It is printed at once too, since the other ranks' alterations may keep the step from ending."""
    problem = error(
        f"the node {socket.gethostname()} cannot see the trace's folder",
        f"rank {world()[0]} finds no {folder / 'run.json'}",
        advice="choose a folder that all nodes share under one path: `--dir` for `ttrace check`",
    )
    print(f"ttrace: {problem}", file=sys.stderr, flush=True)
    return problem


def open_session(folder: Path, steps: str | None) -> Session:
    """Joins the folder's run, or starts one of the given steps."""
    session = Session(folder, capture.Run())
    try:
        if (prepared := capture.read_run(folder)) is not None:
            session.run = prepared
            if prepared.learning_steps is not None:
                begin, session.last_end = prepared.steps.begin, prepared.steps.end
                prepared.steps = capture.parse_steps(f"{begin}:{begin + prepared.learning_steps}")
            return session
        named = os.environ.get("TTRACE_DIR", "")
        if named.endswith("/.") and Path(named) == folder:  # As a ttrace command writes it.
            session.unshared = True
            raise _unshared_folder(folder)
        session.run.id = rendezvous.set_if_absent(f"{session.key_prefix}/run", capture.new_run_id())
    except TraceError as failure:
        session.setup_error = failure
    session.run.command = shlex.join(sys.argv)
    if steps is not None:
        session.run.steps = capture.parse_steps(steps)
    return session


def session_for(folder: Path, steps: str | None, model: Any) -> Session:
    """The folder's session, or a new one if the process reuses a finished folder, as a notebook's
    cell does. Counting its blocks as later steps would leave the old trace to be judged."""
    key = (os.getpid(), folder)
    old, setup_error = _sessions.get(key), None
    if old is not None:
        end, rank = old.run.steps.end, world()[0]
        if old.blocks < end or os.path.exists(folder / "run.json"):
            return old
        complete = os.path.exists(old.file(end - 1))
        if complete and _is_same_model(old, model):
            notice(f"{folder} has its steps, so later blocks are not traced")
            return old
        if complete:
            setup_error = error(
                f"{folder} already holds a trace, of another model",
                advice="trace to a new folder, or remove that one first",
            )
        elif not old.has_files or any(folder.glob(f"step*-rank{rank}.h5*")):
            return old
    parameters = {id(p): p for chunk in chunks_of(model) for p in chunk.parameters()}
    session = _sessions[key] = open_session(folder, steps)
    session.setup_error = setup_error or session.setup_error
    session.parameters.update(parameters)
    return session


def _is_same_model(session: Session, model: Any) -> bool:
    known = (id(p) in session.parameters for chunk in chunks_of(model) for p in chunk.parameters())
    return next(known, True) or any(known)
