"""Records and calibrates a reference without launching it again."""

from __future__ import annotations

import inspect
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ttrace._api.steps import step_range
from ttrace._attach import startup
from ttrace._errors import TraceError, error

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    import torch


def calibrate(
    step: Callable[[int], object],
    model: torch.nn.Module | Sequence[torch.nn.Module],
    optimizer: object | None = None,
    *,
    path: str | os.PathLike[str],
    steps: str | None = None,
    restore: object = (),
    candidate_dtype: torch.dtype | None = None,
    overwrite: bool = False,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    level: Literal["modules", "layers"] = "modules",
) -> None:
    """Records a reference with its calibration, as `ttrace record --calibrate` does.

    The steps run six times, each time from the state at this call. Afterwards, and after an error,
    the model, its gradients, the optimizer and the global random generators are bit for bit as they
    were. The copy of those takes host memory.
    With several ranks, all must call this. `model`, `include`, `exclude` and `level` are as
    for `trace`.

    Args:
        step: Runs one whole training step, given its number from 0. The same number must bring
            the same data.
        optimizer: The optimizer that `step` steps.
        path: The trace's folder.
        steps: Which steps to trace, as "A:B". The default is the first two.
        restore: A list of what else `step` changes, such as a scheduler, a `GradScaler` or a
            generator. An iterator cannot be put back.
        candidate_dtype: The dtype that the candidates compute in, if it is the coarser one.
        overwrite: Whether to replace a trace that the folder holds.

    Raises:
        TraceError: The step does not repeat itself, or could not be traced or stored.
    """
    from ttrace import _core
    from ttrace._capture.model import Model
    from ttrace._capture.selection import Selection
    from ttrace._distributed.rendezvous import from_first_rank
    from ttrace._distributed.world import world
    from ttrace._session.block import next_step, wait_for_ranks
    from ttrace._session.session import open_session
    from ttrace._session.snapshot import Snapshot

    startup.detach()
    _check_callable(step)
    chosen = step_range(steps)
    selection = Selection(include, exclude, level)
    Model(model)  # Raises if it is not a model.
    others = restore if isinstance(restore, (list, tuple)) else [restore]
    snapshot = Snapshot([model, *([] if optimizer is None else [optimizer]), *others])

    def run_steps(folder: Path) -> None:
        session = open_session(folder, None)
        try:
            with snapshot.keeping_optimizers():
                for number in range(session.run.steps.end):
                    with next_step(session, model, optimizer, selection):
                        step(number)
        finally:
            snapshot.restore()
        wait_for_ranks(session)

    # Rank 0 drives the calibration. It broadcasts the folder of each run, and at the end its error
    # or None.
    if world()[0] > 0:
        while isinstance(message := from_first_rank(None), Path):
            run_steps(message)
        if message is not None:
            raise message
        return

    others_idle = True

    def run_on_all_ranks(_command: str, folder: Path, _log: Path | None) -> bool:
        nonlocal others_idle
        others_idle = False
        run_steps(from_first_rank(folder))
        others_idle = True
        return True

    dtype = None if candidate_dtype is None else str(candidate_dtype).removeprefix("torch.")
    try:
        _core.calibrate(
            Path(path).absolute(), shlex.join(sys.argv), chosen, dtype, overwrite, run_on_all_ranks
        )
    except TraceError as problem:
        if others_idle:
            from_first_rank(problem)
        raise
    from_first_rank(None)


def _check_callable(step: Callable[[int], object]) -> None:
    try:
        inspect.signature(step).bind(0)
    except TypeError as failure:
        raise error(
            "the first argument of ttrace.calibrate must be a function of the step's number",
            str(failure),
            advice="call ttrace.calibrate(lambda number: train_step(), model, optimizer, path=...)",
        ) from None
    except ValueError:
        return  # A built-in need not have a signature.
