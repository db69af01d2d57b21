"""Ends a run that ttrace has altered, before it can save its weights."""

import contextlib
import functools
import os
import sys
import traceback
from typing import Any, NoReturn

import torch
from torch import nn

from ttrace._errors import notice

# A script may do all its training inside an `except` clause.
_initial_exception: BaseException | None = None


def end_process(status: int) -> NoReturn:
    """Unlike `sys.exit`, this runs no `finally` clause or exit handler that could save a model."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    # mpirun takes a rank that ends without this for a failed one. After an error, it could hang.
    mpi = sys.modules.get("mpi4py.MPI")
    if status == 0 and mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()
    os._exit(status)


def guard_checkpoints(roots: list[nn.Module]) -> None:
    """From now on, the process ends if it begins to save while it handles an exception. No block
    sees an exception between two steps, so a `finally` clause could save altered weights."""
    global _initial_exception
    _initial_exception = sys.exc_info()[1]
    for root in roots:
        root.register_state_dict_pre_hook(_refuse_last_checkpoint)
    _guard_torch_save()


def _refuse_last_checkpoint(*_: Any) -> None:
    """Not a closure, because a copy or a pickle of the model takes its hooks along."""
    if (exception := sys.exc_info()[1]) is not None and exception is not _initial_exception:
        traceback.print_exc()
        notice("this run was altered for the check, so it ends before it can save anything")
        end_process(1)


def _guard_torch_save() -> None:
    """Saving after a failed lookup is allowed, because that is how a cache is filled."""
    save = torch.save

    @functools.wraps(save)
    def guarded_save(*args: Any, **kwargs: Any) -> None:
        if not isinstance(sys.exc_info()[1], (FileNotFoundError, LookupError, StopIteration)):
            _refuse_last_checkpoint()
        save(*args, **kwargs)

    torch.save = guarded_save
