"""The hooks and the tracer of one block, wherever its tensors go."""

import contextlib
import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ttrace._capture.model import Model, Weight
from ttrace._capture.module_hooks import ModuleHooks
from ttrace._capture.optimizer_hooks import OptimizerHooks
from ttrace._capture.selection import Selection
from ttrace._distributed.world import world
from ttrace._errors import TraceError, error, notice
from ttrace._native import capture
from ttrace.adapters import _megatron, _pytorch

_DISTRIBUTIONS = {
    "ttrace": "ttrace-torch",
    "torch": "torch",
    "megatron.core": "megatron-core",
    "transformers": "transformers",
}

_open: list["Capturing"] = []


class Capturing:
    """Lives for one block. Its first failure is kept and not raised, because a rank that left in
    the middle of a step would leave the others waiting in a collective."""

    def __init__(self, run: Any, step: int) -> None:
        self.failure: TraceError | None = None
        self.forked = False  # This is a child's copy, and the step is the parent's affair.
        self._run = run
        self._step = step
        self._hooks = contextlib.ExitStack()
        self._tracer: Any = None
        self._finish: Callable[[], Any] = lambda: None

    def __enter__(self) -> "Capturing":
        _open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open.remove(self)
        self.release()

    def release(self) -> None:
        """Removes every hook and frees the tracer's memory, whoever still refers to this object."""
        self._finish = lambda: None
        try:
            self._hooks.close()
        finally:
            if self._tracer is not None:
                self._tracer.abandon()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Keeps what the enclosed code raises as `failure`."""
        try:
            yield
        except Exception as cause:
            self._keep(cause)

    def _keep(self, cause: Exception) -> None:
        if self.failure is None and isinstance(cause, TraceError):
            self.failure = cause
        elif self.failure is None:
            summary = f"cannot trace step {self._step}"
            self.failure = error(summary, describe(cause), advice="see the error above it")
            self.failure.__cause__ = cause

    def _shield(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Nothing that goes wrong in a hook may end the job's step."""

        def shielded(*arguments: Any) -> Any:
            try:
                if _pytorch.is_capturing_graph():  # A copy to the host would break the capture.
                    raise error(
                        "cannot trace a step that captures a CUDA graph, because its replay skips "
                        "hooks",
                        advice="turn CUDA graphs off for the check",
                    )
                return hook(*arguments)
            except Exception as cause:
                return self._keep(cause)

        return shielded

    def begin(
        self,
        model: Any,
        optimizer: Any,
        selection: Selection,
        tracer: Callable[[list[Weight]], Any],
    ) -> None:
        """Hooks the model. `tracer` makes the tracer for the weights that are to be captured."""
        with self.guarded():
            walked = Model(model)
            _refuse_what_cannot_be_traced(walked, optimizer)
            weights = [weight for weight in walked.parameters if selection.has(weight.name)]
            if self.failure is None:
                with self.guarded():
                    self._tracer = tracer(weights)
            if self.failure is not None:
                # Hooks that keep nothing, so that this rank runs the code that the others run.
                weights, selection = [], Selection((), "*", "layers")
                self._tracer = new_tracer(None, capture.Run(), -1)
            self._attach(walked, optimizer, selection, weights)

    def commit(self) -> Any:
        """Ends the step, unless it has failed. Returns it if it is held in memory."""
        held = None
        if self.failure is None:
            with self.guarded():
                self._hooks.close()
                held = self._finish()
        self.release()
        return held

    def _attach(
        self, model: Model, optimizer: Any, selection: Selection, weights: list[Weight]
    ) -> None:
        tracer, undo = self._tracer, self._hooks
        modules = ModuleHooks(tracer, model, selection)
        optimizers = OptimizerHooks(tracer, model, weights, modules.record_unused_weights)
        if any(map(_pytorch.is_compiled, [*model.wrappers, *(p.module for p in model.parts)])):
            notice("torch.compile skips hooks, so the traced steps run eagerly")
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        modules.attach(self._shield, undo)
        optimizers.attach(optimizer, self._shield, undo)
        tracer.observe(True)
        undo.callback(tracer.observe, False)

        def finish() -> Any:
            modules.record_unused_weights()
            optimizers.record_unstepped()
            facts = _facts(self._run, model, selection) | modules.facts
            axes = _megatron.axes() or _pytorch.axes(model.wrappers)
            place = (self._step, *world())
            return tracer.commit(self._run, *place, axes, facts | optimizers.facts)

        self._finish = finish


def _forget_in_child() -> None:
    for capturing in reversed(_open):
        capturing.forked = True
        capturing.release()


os.register_at_fork(after_in_child=_forget_in_child)


def new_tracer(folder: object, run: Any, step: int, most_bytes: int = sys.maxsize) -> Any:
    """If there is no folder, one that holds the step in memory, up to `most_bytes`."""
    rank = world()[0]
    return capture.Tracer(folder, run, step, rank, _pytorch.unwrap, _pytorch.user_line, most_bytes)


def describe(exception: BaseException) -> str:
    """The exception's type and first line."""
    first_line = str(exception).partition("\n")[0]
    return f"{type(exception).__name__}: {first_line}".removesuffix(": ")


def left_by(exception: BaseException, step: int) -> TraceError:
    """What the others hear of a rank whose block ended in an exception."""
    return error(
        f"an exception ended step {step} early",
        describe(exception),
        advice="see that rank's traceback",
    )


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _facts(run: Any, model: Model, selection: Selection) -> dict[str, str]:
    names = [part.name for part in model.parts] + [weight.name for weight in model.parameters]
    return {
        "command": run.command,
        "steps": f"{run.steps.begin}:{run.steps.end}",
        **{
            f"version:{module}": version
            for module, distribution in _DISTRIBUTIONS.items()
            if module in sys.modules and (version := _version(distribution))
        },
        **selection.facts(names),
        **{f"alias:{name}": first for name, first in model.aliases.items()},
        **_megatron.facts(model),
        **_pytorch.facts(part.module for part in model.parts),
    }


def _refuse_what_cannot_be_traced(model: Model, optimizer: Any) -> None:
    if optimizer is not None and not callable(getattr(optimizer, "step", None)):
        raise error(
            "the second argument of ttrace.trace is no optimizer",
            f"it is a {type(optimizer).__name__}, which has no step()",
            advice="pass one optimizer, or none; those of torch.optim are found without being named",
        )
    if _megatron.uses_cuda_graphs(model):
        raise error(
            "cannot trace a model that replays CUDA graphs, because they skip hooks",
            advice="run the check with --cuda-graph-impl none",
        )
    if _megatron.shards_gradients(model) and not _megatron.is_optimizer(optimizer):
        raise error(
            "only the distributed optimizer knows which gradients are valid on this rank",
            advice="pass it: ttrace.trace(model, optimizer)",
        )
    if any(hasattr(part.module, "_fsdp_wrapped_module") for part in model.parts):
        raise error(
            "cannot trace FullyShardedDataParallel (FSDP1), which flattens its parameters",
            advice="use torch.distributed.fsdp.fully_shard (FSDP2)",
        )
