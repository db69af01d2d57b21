"""Puts a `ttrace.trace` block around each step of a script that has none.

A step begins with the first call of the model that records gradients, and ends when the optimizers
of all its parameters have stepped. torch's global hooks cannot mark either point: hooks that one
of them adds miss the call that is under way, and none may be removed while they run.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ttrace._attach import discovery, explicit_calls
from ttrace._capture.hook import Hook, uncompiled
from ttrace._capture.model import Model
from ttrace._errors import error, notice

_ADD_A_BLOCK = "put `with ttrace.trace(model, optimizer):` around the training step"


def _records_gradients() -> bool:
    """A reentrant checkpoint disables gradients too, but unlike `no_grad` also forward AD."""
    if torch.is_grad_enabled():
        return True
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class Attachment:
    """Watches one process's training, from the import of torch on."""

    def __init__(self, folder: Path, on_explicit_call: Callable[[], None]) -> None:
        self._on_explicit_call = on_explicit_call
        self._folder = folder
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._training: discovery.Training | None = None
        self._unattached: discovery.Unattached | None = None
        self._watching = contextlib.ExitStack()
        self._between_steps = contextlib.ExitStack()
        self._step: contextlib.ExitStack | None = None
        self._steps = 0
        self._depth = 0  # Optimizers step inside one another.
        self._unstepped: set[int] = set()
        self._stepped: set[int] = set()
        self._active = True

        self._watch_optimizers()
        self._await_forward()

    def detach(self) -> None:
        """Leaves torch as it was."""
        if self._steps > 0:
            raise error(
                "the script reached its own ttrace call after ttrace had attached to it",
                "no loaded module used ttrace.trace when the model was first trained",
                advice="import the module that does before the first training step",
            )
        self._active = False
        self._between_steps.close()
        self._watching.close()

    def _live_optimizers(self) -> list[Any]:
        return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]

    def _watch_optimizers(self) -> None:
        initialize = torch.optim.Optimizer.__init__
        watched: set[Any] = set()

        @functools.wraps(initialize)
        def watched_init(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            initialize(optimizer, *args, **kwargs)
            # Checked before `step` is patched: a scheduler would keep the patch after `detach`.
            if not watched and explicit_calls.in_loaded_code():
                return self._on_explicit_call()
            self._optimizers.append(weakref.ref(optimizer))
            if not watched:  # It skips the optimizer's step after an overflow.
                watch(torch.amp.GradScaler, lambda _, optimizer, *args, **kwargs: optimizer)
            if type(optimizer).step not in watched:
                watch(type(optimizer), lambda optimizer, *args, **kwargs: optimizer)

        # On the class, so that the wrappers of a scheduler or of Accelerate lie outside ours.
        def watch(kind: Any, optimizer_of: Callable[..., Any]) -> None:
            step = self._around(kind.step, optimizer_of)
            self._watching.enter_context(patch.object(kind, "step", step))
            watched.add(kind.step)

        self._watching.enter_context(patch.object(torch.optim.Optimizer, "__init__", watched_init))

    def _await_forward(self) -> None:
        call = nn.Module.__call__
        evaluating: set[int] = set()  # Threads.

        def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (thread := threading.get_ident()) in evaluating:
                return call(module, *args, **kwargs)
            if _records_gradients():
                self._begin(module)
                return call(module, *args, **kwargs)
            # Some layers turn gradients on for a while, even as they evaluate.
            evaluating.add(thread)
            try:
                return call(module, *args, **kwargs)
            finally:
                evaluating.remove(thread)

        self._between_steps.enter_context(patch.object(nn.Module, "__call__", watched_call))

    def _around(self, step: Hook, optimizer_of: Callable[..., Any]) -> Hook:
        @functools.wraps(step)
        def watched_step(*args: Any, **kwargs: Any) -> Any:
            if any(map(callable, (*args[1:], *kwargs.values()))):
                self._begin(None)  # The forward pass is in a closure, and so is yet to come.
            self._depth += 1
            try:
                result = step(*args, **kwargs)
            finally:
                self._depth -= 1
            if self._active and self._depth == 0:
                self._after_step(optimizer_of(*args, **kwargs))
            return result

        return uncompiled(watched_step)

    def _begin(self, called: nn.Module | None) -> None:
        if not self._active or self._step is not None:
            return
        if self._training is None:
            self._training = discovery.find_training(called, self._live_optimizers())
            if self._training is None:
                return self._watch_unattached(called)
            if explicit_calls.in_loaded_code():
                return self._on_explicit_call()
            root, optimizer = Model(self._training.chunks).chunks[0], self._training.optimizer
            notice(f"attached to {type(root).__name__} and {type(optimizer).__name__}")
            atexit.register(self._drop_unfinished_step, os.getpid())
        elif called is not None and id(called) not in self._training.module_ids:
            return

        from ttrace._capture.selection import Selection
        from ttrace._session.block import block

        chunks, optimizer = self._training.chunks, self._training.optimizer
        self._between_steps.close()
        self._steps += 1
        self._stepped = set()
        self._unstepped = {id(p) for chunk in chunks for p in chunk.parameters()}
        self._unstepped &= discovery.held_by(self._live_optimizers()).keys()
        self._step = step = contextlib.ExitStack()
        everything = Selection((), (), "modules")
        step.enter_context(block(chunks, optimizer, self._folder, None, everything, stops=True))
        if self._training.from_adapter:
            watched = self._around(optimizer.step, lambda *args, **kwargs: optimizer)
            step.enter_context(patch.object(optimizer, "step", watched))

    def _watch_unattached(self, called: nn.Module | None) -> None:
        """The module may yet get an optimizer. If it learns without one, no step will ever be seen."""
        if self._unattached is not None and self._unattached.has_learned():
            self._give_up(
                f"{self._unattached.name} is being trained, but not by an optimizer that ttrace knows"
            )
        if called is not None and self._unattached is None:
            self._unattached = discovery.Unattached.of(called)

    def _give_up(self, why: str) -> None:
        if explicit_calls.in_loaded_code():
            return self._on_explicit_call()
        from ttrace._session.guards.checkpoints import end_process

        problem = error(
            "cannot attach to this job", why, advice=f"{_ADD_A_BLOCK}, or write an adapter"
        )
        print(f"ttrace: {problem}", file=sys.stderr)
        end_process(1)

    def _after_step(self, optimizer: Any) -> None:
        if self._step is None or self._training is None:
            if self._steps == 0 and self._unattached is not None and self._unattached.has_gradient:
                self._give_up(
                    f"{type(optimizer).__name__} stepped, but holds none of the parameters of {self._unattached.name}"
                )
            if self._steps == 0:
                notice(f"an optimizer stepped, but no call of its model was seen; {_ADD_A_BLOCK}")
            return
        if torch._C._current_graph_task_id() != -1:
            raise error(
                "cannot tell where a step ends, because an optimizer steps inside the backward pass",
                advice=_ADD_A_BLOCK,
            )
        if self._training.from_adapter:
            ends = optimizer is self._training.optimizer
        else:
            held = discovery.held_by([optimizer]).keys()
            # An optimizer that seldom steps, or never, must not keep the step open for good.
            again = id(optimizer) in self._stepped
            ends = again or self._unstepped <= held
            self._unstepped -= held
            self._stepped.add(id(optimizer))
        if ends:
            step, self._step = self._step, None
            step.close()
            self._await_forward()

    def _drop_unfinished_step(self, pid: int) -> None:
        """A call after the last step, such as an evaluation without `no_grad`, began no step."""
        from ttrace._session.on_error import NotAStep

        if self._step is not None and os.getpid() == pid:
            self._step.__exit__(NotAStep, NotAStep(), None)
