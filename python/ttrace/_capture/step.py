"""The hooks and the tracer of one step, whether it goes to a file or to a live check."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ttrace._capture.compiled import CompiledRegions
from ttrace._capture.facts import model_facts, role_facts
from ttrace._capture.hook import Hook
from ttrace._capture.model import Model, Weight
from ttrace._capture.module_hooks import ModuleHooks
from ttrace._capture.optimizer_hooks import OptimizerHooks
from ttrace._capture.selection import Selection
from ttrace._capture.training_facts import TrainingFacts
from ttrace._distributed.world import world
from ttrace._errors import TraceError, error
from ttrace._introspect import stack_frames
from ttrace._native import capture
from ttrace.adapters._registry import current_adapter

_open: list["StepCapture"] = []


class StepCapture:
    """Lives for one block. Its first error is kept in `failure` and not raised, because a rank that
    left in the middle of a step would leave the others waiting in a collective."""

    def __init__(self, run: Any, step: int) -> None:
        self.failure: TraceError | None = None
        self.forked = False  # This is a forked child, and only its parent may finish the step.
        self._run = run
        self._step = step
        self._hooks = contextlib.ExitStack()
        self._tracer: Any = None
        self._finish: Callable[[], Any] = lambda: None
        self.learns: Callable[[], bool | None] = lambda: None  # As `OptimizerHooks.learns`.

    def __enter__(self) -> "StepCapture":
        _open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open.remove(self)
        self.release()

    def release(self) -> None:
        """Removes every hook and frees the tracer's memory, even if this object lives on."""
        self._finish = self.learns = lambda: None
        try:
            self._hooks.close()
        finally:
            if self._tracer is not None:
                self._tracer.abandon()

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Keeps an exception of the enclosed code as `failure`."""
        try:
            yield
        except Exception as cause:
            self._keep(cause)

    def _keep(self, cause: Exception) -> None:
        if self.failure is None and isinstance(cause, TraceError):
            self.failure = cause
        elif self.failure is None:
            summary = f"cannot trace step {self._step}"
            self.failure = error(summary, _describe(cause), advice="see the error above it")
            self.failure.__cause__ = cause

    def _guard(self, hook: Hook) -> Hook:
        """Wraps a hook, so that its exceptions become `failure` and do not end the job's step."""

        def guarded_hook(*arguments: Any, **keywords: Any) -> Any:
            try:
                # A copy to the host would break the graph's capture.
                if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                    raise error(
                        "cannot trace a step that captures a CUDA graph, because its replay skips "
                        "hooks",
                        advice="turn CUDA graphs off for the check",
                    )
                return hook(*arguments, **keywords)
            except Exception as cause:
                return self._keep(cause)

        return guarded_hook

    def begin(
        self, model: Any, optimizer: Any, selection: Selection, tracer: Callable[..., Any]
    ) -> None:
        """Hooks the model. `tracer` makes the tracer for the weights that are to be captured."""
        with self.catching():
            selection.apply_to(self._run)
            walked = Model(model)
            if optimizer is not None and not callable(getattr(optimizer, "step", None)):
                raise error(
                    "the second argument of ttrace.trace is no optimizer",
                    f"it is a {type(optimizer).__name__}, which has no step()",
                    advice="pass one optimizer, or none; those of torch.optim are found without "
                    "being named",
                )
            walked.adapter.check_supported(walked.traced, optimizer)
            weights = [weight for weight in walked.parameters if selection.has(weight.name)]
            if self.failure is None:
                with self.catching():
                    self._tracer = tracer(weights)
            if self.failure is not None:
                # Still attach hooks, which store nothing, so that all ranks run the same code.
                weights, selection = [], Selection((), "*", "layers")
                self._tracer = new_tracer(None, capture.Run(), -1)
            self._attach(walked, optimizer, selection, weights)

    def commit(self) -> Any:
        """Ends the step, unless it has failed. Returns it if it is held in memory."""
        held = None
        if self.failure is None:
            with self.catching():
                self._hooks.close()
                held = self._finish()
        self.release()
        return held

    def _attach(
        self, model: Model, optimizer: Any, selection: Selection, weights: list[Weight]
    ) -> None:
        tracer, undo = self._tracer, self._hooks
        modules = ModuleHooks(tracer, model, selection, CompiledRegions(model, self._run, undo))
        optimizers = OptimizerHooks(
            tracer,
            model,
            weights,
            modules.record_unused_weights,
            records_start_state=self._run.isolated or self._step == self._run.steps.begin,
            max_loss_scale=self._run.max_loss_scale
            if self._step == self._run.steps.begin
            else None,
        )
        if self._run.isolated:
            modules.substitute_weights()
        modules.attach(self._guard, undo)
        optimizers.attach(optimizer, self._guard, undo)
        training = TrainingFacts(model, records_losses=self._run.audits)
        training.attach(self._guard, undo)
        tracer.observe_ops(True)
        undo.callback(tracer.observe_ops, False)

        def finish() -> Any:
            modules.record_unused_weights()
            optimizers.finish()
            modules.record_final_values()
            mesh = model.adapter.mesh_axes(model.traced)
            facts = optimizers.facts | model_facts(self._run, model, selection) | modules.facts
            facts |= training.facts()
            facts |= role_facts(model, mesh, modules.taps, modules.inputs, optimizers.state_keys)
            if self._step == self._run.steps.begin:
                facts |= {
                    f"data:{key}": str(value)
                    for key, value in model.adapter.data_settings().items()
                }
            axes = [(name, group.rank(), group.size()) for name, group in mesh.items()]
            return tracer.commit(self._run, self._step, *world(), axes, facts)

        self._finish = finish
        self.learns = lambda: optimizers.learns


def _forget_in_child() -> None:
    for step_capture in reversed(_open):
        step_capture.forked = True
        step_capture.release()


os.register_at_fork(after_in_child=_forget_in_child)


def new_tracer(folder: object, run: Any, step: int, max_bytes: int = sys.maxsize) -> Any:
    """Without a folder, the tracer holds the step in memory, up to `max_bytes`."""
    unwrap = current_adapter().local_tensor
    return capture.Tracer(folder, run, step, world()[0], unwrap, source_line, max_bytes)


_NOT_THE_USERS = {"torch", "ttrace", *sys.stdlib_module_names}


def source_line() -> str:
    """The user's innermost line on this thread's stack, relative to the working folder."""
    for module, frame in stack_frames():
        code = frame.f_code
        if code.co_name == "_engine_run_backward":
            break
        # Some frameworks' layers have a `__call__` of their own, which only forwards.
        forwards = code.co_name == "__call__" and isinstance(frame.f_locals.get("self"), nn.Module)
        package = module.partition(".")[0]
        if not forwards and package not in _NOT_THE_USERS:
            file = code.co_filename
            with contextlib.suppress(OSError):  # The folder may be gone.
                file = file.removeprefix(os.path.join(os.getcwd(), ""))
            return f"{file}:{frame.f_lineno}"
    return ""


def _describe(exception: BaseException) -> str:
    first_line = str(exception).partition("\n")[0]
    return f"{type(exception).__name__}: {first_line}".removesuffix(": ")


def aborted_step_error(exception: BaseException, step: int) -> TraceError:
    """The error that the other ranks get when this rank's block ends in an exception."""
    return error(
        f"an exception ended step {step} early",
        _describe(exception),
        advice="see that rank's traceback",
    )
