"""Traces a script that trains nothing: one step, from the model's first call to the job's end."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from ttrace._attach import discovery, explicit_calls
from ttrace._errors import error, notice


class ForwardOnly:
    """Waits for the first call of a module that has weights."""

    def __init__(self, folder: Path, on_explicit_call: Callable[[], None]) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._is_waiting = True
        self._waiting = contextlib.ExitStack()
        self._step = contextlib.ExitStack()
        call = nn.Module.__call__

        def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # The script may have kept this function, as a bound `model.__call__`.
            waits = self._is_waiting and not torch.compiler.is_compiling()
            if waits and any(True for _ in module.parameters()):
                self.detach()
                on_explicit_call() if explicit_calls.in_loaded_code() else self._begin(module)
            return call(module, *args, **kwargs)

        self._waiting.enter_context(patch.object(nn.Module, "__call__", watched_call))

    def detach(self) -> None:
        """Stops waiting."""
        self._is_waiting = False
        self._waiting.close()

    def _begin(self, called: nn.Module) -> None:
        from ttrace._capture.selection import Selection
        from ttrace._session.block import block

        model = discovery.outermost_holder(called)
        notice(f"attached to {type(model).__name__}, forward only")
        self._step.enter_context(
            block(model, None, self._folder, None, Selection((), (), "modules"))
        )
        self._refuse_other_models(model)
        atexit.register(self._end)
        destroy = dist.destroy_process_group

        @functools.wraps(destroy)
        def end_first(group: Any = None) -> None:
            if group is None:  # The ranks meet at the end of a step.
                self._end()
            destroy(group)

        self._step.enter_context(patch.object(dist, "destroy_process_group", end_first))

    def _refuse_other_models(self, model: nn.Module) -> None:
        """A second model would go unchecked. One that the first calls is a part of its code."""
        known = set(map(id, model.parameters()))
        call, is_inside = nn.Module.__call__, False

        def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if torch.compiler.is_compiling() or is_inside:
                return call(module, *args, **kwargs)
            own = set(map(id, module.parameters()))
            if own and own.isdisjoint(known):
                raise error(
                    "the script calls two separate models, and ttrace has attached to only one",
                    f"the first is a {type(model).__name__}, and this one a {type(module).__name__}",
                    advice="put both into one nn.ModuleList, or put `with ttrace.trace(model):` "
                    "around the calls to check",
                )
            is_inside = True
            try:
                return call(module, *args, **kwargs)
            finally:
                is_inside = False

        self._step.enter_context(patch.object(nn.Module, "__call__", watched_call))

    def _end(self) -> None:
        from ttrace._session.on_error import NotAStep

        if os.getpid() != self._pid:
            return
        if hasattr(sys, "last_value"):  # An exception has ended the script.
            self._step.__exit__(NotAStep, NotAStep(), None)
        self._step.close()
