"""Ends a run that ttrace has altered, before it can save its weights."""

import contextlib
import functools
import os
import sys
import traceback
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import nn

from ttrace._trace import notice

_LIBRARIES = ("contextlib", "torch", "ttrace")

# A script may do all its training inside an `except` clause.
_handled_before: BaseException | None = None


def end_process(status: int) -> NoReturn:
    """Unlike `sys.exit`, this runs no `finally` clause or exit handler that could save a model."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def guard_checkpoints(roots: list[nn.Module]) -> None:
    """No `with` of ours sees an exception between two steps, so a `finally` could save altered
    weights. From here on, the process ends if it begins to save while it handles an exception."""
    global _handled_before
    _handled_before = sys.exc_info()[1]
    for root in roots:
        root.register_state_dict_pre_hook(_refuse_last_checkpoint)
    _guard_torch_save()
    _guard_open()


def _refuse_last_checkpoint(*_: Any) -> None:
    """It is no closure, because a copy or a pickle of the model takes its hooks along."""
    if (exception := sys.exc_info()[1]) is not None and exception is not _handled_before:
        traceback.print_exc()
        notice("this run was altered for the check, so it ends before it can save anything")
        end_process(1)


def _guard_torch_save() -> None:
    """It opens its file in C++."""
    save = torch.save

    @functools.wraps(save)
    def guarded_save(*args: Any, **kwargs: Any) -> None:
        _refuse_last_checkpoint()
        save(*args, **kwargs)

    torch.save = guarded_save


def _guard_open() -> None:
    """Libraries write files as they handle exceptions of their own, and scripts append to logs.
    So this is only about new contents, and exceptions that have reached the training loop."""
    pid = os.getpid()
    loop: set[CodeType] = {
        frame.f_code
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    }

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or os.getpid() != pid:
            return
        path, mode, _ = arguments
        _, exception, frames = sys.exc_info()
        if isinstance(path, int) or path == os.devnull or isinstance(exception, StopIteration):
            return
        if {"w", "x"} & set(mode or "") and any(
            frame.f_code in loop for frame, _ in traceback.walk_tb(frames)
        ):
            _refuse_last_checkpoint()

    sys.addaudithook(audit)
