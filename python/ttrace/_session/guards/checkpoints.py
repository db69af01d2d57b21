"""Keeps a run that ttrace has altered, or will cut short, from saving its weights."""

import contextlib
import functools
import os
import sys
import traceback
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ttrace._capture.model import Model
from ttrace._errors import notice
from ttrace._session.guards import files

# A script may do all its training inside an `except` clause.
_initial_exception: BaseException | None = None
_state_was_taken = False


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


def skip_checkpoints(model: Model) -> None:
    """From now on, saving the model does nothing. Call it before each step, since a framework may
    import its writers late."""
    for owner, name in model.adapter.checkpoint_writers():
        setattr(owner, name, _skip)
    for root in model.chunks:
        if _note_state_taken not in root._state_dict_pre_hooks.values():
            root.register_state_dict_pre_hook(_note_state_taken)
    _skip_saving_state()


def _skip(*_: Any, **__: Any) -> None:
    notice("this run is only for the check, so it saves no checkpoint")


def _note_state_taken(*_: Any) -> None:
    global _state_was_taken
    _state_was_taken = True


@functools.cache
def _skip_saving_state() -> None:
    """What else a script saves, such as a cache of data, a later run may need."""
    save = torch.save

    @functools.wraps(save)
    def save_unless_state(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        holds_state = _state_was_taken or any(
            isinstance(leaf, (nn.Module, nn.Parameter)) for leaf in tree_leaves(obj)
        )
        path = f if isinstance(f, (str, os.PathLike)) else getattr(f, "name", None)
        if holds_state and isinstance(path, (str, os.PathLike)) and not files.is_scratch(path):
            notice(f"this run is only for the check, so it does not keep {path}")
            if (
                path is not f and f.tell() == 0
            ):  # The script has created it, and it would stay empty.
                os.remove(path)
            f = files.divert(path)
        save(obj, f, *args, **kwargs)

    torch.save = save_unless_state
    files.protect_files()
