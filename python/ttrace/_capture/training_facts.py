"""What an audit must know of a step that its tensors do not show. docs/reference/format.md lists the facts."""

import collections
import contextlib
import types
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd import Variable
from torch.optim import optimizer as optimizers
from torch.utils.weak import WeakIdKeyDictionary

from ttrace._capture.hook import Guard
from ttrace._capture.model import Model

_STANDARD = {"Adam", "AdamW", "SGD", "FusedAdam", "FusedSGD", "DeepSpeedCPUAdam"}
_SAMPLE = 64
# For each parameter: a few elements of the gradient that the last block left.
_left: Any = WeakIdKeyDictionary()


class TrainingFacts:
    """Lives for one block."""

    def __init__(self, model: Model, *, records_losses: bool) -> None:
        self._model = model
        self._records_losses = records_losses
        self._names = {id(weight.tensor): weight.name for weight in model.parameters}
        self._tensors = [weight.tensor for weight in model.parameters]
        self._optimizers: dict[int, Any] = {}
        self._losses: list[float] = []
        self._kept: set[str] = set()
        self._unzeroed: list[torch.Tensor] | None = None  # As the block before left them.
        self._flags: set[str] = set()

    def attach(self, guard: Guard, undo: contextlib.ExitStack) -> None:
        """Watches the optimizers, and each backward pass however it is started."""
        engine: Any = Variable._execution_engine
        before = guard(self._before_backward)

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(("tensors", "grad_tensors"), args, strict=False)) | kwargs
            if torch._C._current_graph_task_id() == -1 and given.get("accumulate_grad"):
                before(given["tensors"], given["grad_tensors"], undo)
            return engine.run_backward(*args, **kwargs)

        methods = {name: getattr(engine, name) for name in dir(engine) if name[0] != "_"}
        watched = types.SimpleNamespace(**methods | {"run_backward": run_backward})
        undo.enter_context(patch.object(Variable, "_execution_engine", watched))
        undo.enter_context(optimizers.register_optimizer_step_pre_hook(self._before_step))
        clip = torch.nn.utils.clip_grad_value_

        def watched_clip(*args: Any, **kwargs: Any) -> None:
            self._flags.add("clips_values")
            clip(*args, **kwargs)

        undo.enter_context(patch.object(torch.nn.utils, "clip_grad_value_", watched_clip))

    def _before_step(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def _sample(self, parameter: Any) -> torch.Tensor | None:
        adapter = self._model.adapter
        gradient = adapter.gradient(parameter) if isinstance(parameter, torch.Tensor) else None
        values = None if gradient is None else adapter.local_tensor(gradient).values
        if type(values) is not torch.Tensor or values.is_sparse:
            return None
        if values.untyped_storage().nbytes() == 0:  # A sharded optimizer has freed it.
            return None
        return values.detach().reshape(-1)[:: values.numel() // _SAMPLE + 1].clone()

    def _before_backward(self, roots: Any, gradients: Any, undo: contextlib.ExitStack) -> None:
        for root, gradient in zip(roots, gradients, strict=True) if self._records_losses else ():
            # A pipeline may have freed its output, and left one element of garbage in its place.
            if isinstance(root, torch.Tensor) and root.dim() == 0:
                local = self._model.adapter.local_tensor
                self._losses.append(local(root).values.item() * local(gradient).values.item())
        if self._optimizers:
            self._flags.add("steps_between_losses")
        is_first = self._unzeroed is None
        suspects = self._tensors if self._unzeroed is None else self._unzeroed
        self._unzeroed = [parameter for parameter in suspects if self._is_as_left(parameter)]
        # A script may also replace its gradients, or zero some before a later backward pass.
        for parameter in self._unzeroed if is_first else ():
            hook = parameter.register_post_accumulate_grad_hook(self._note_accumulation)
            undo.callback(hook.remove)

    def _is_as_left(self, parameter: Any) -> bool:
        left = _left.get(parameter) if isinstance(parameter, torch.Tensor) else None
        now = None if left is None or not parameter.requires_grad else self._sample(parameter)
        return now is not None and left is not None and bool(now.any()) and torch.equal(now, left)

    def _note_accumulation(self, parameter: torch.Tensor) -> None:
        if any(parameter is other for other in self._unzeroed or ()):
            self._kept.add(self._names[id(parameter)])

    def facts(self) -> dict[str, str]:
        """At the end of the block."""
        # An optimizer that wraps another shares its groups.
        groups = {id(g): g for o in self._optimizers.values() for g in o.param_groups}
        held = collections.Counter(id(p) for group in groups.values() for p in group["params"])
        wraps = any(_wraps_others(optimizer) for optimizer in self._optimizers.values())
        facts = {"training": "1", "losses": " ".join(map(repr, self._losses))}
        facts |= dict.fromkeys(self._flags, "1")
        facts |= {f"kept_gradient:{name}": "1" for name in self._kept}
        for parameter, weight in zip(self._tensors, self._model.parameters, strict=True):
            if not getattr(parameter, "requires_grad", False):
                facts[f"frozen:{weight.name}"] = "held" if held[id(parameter)] else "1"
                continue
            if held[id(parameter)] > 1 and not wraps:
                facts[f"stepped_twice:{weight.name}"] = "1"
            if isinstance(parameter, torch.Tensor):
                _left[parameter] = self._sample(parameter)
        kinds = {type(optimizer).__name__ for optimizer in self._optimizers.values()}
        if kinds and kinds <= _STANDARD:
            facts["standard_optimizer"] = "1"
        return {key: value for key, value in facts.items() if value}


def _wraps_others(optimizer: Any) -> bool:
    members = (m for v in vars(optimizer).values() for m in (v if isinstance(v, list) else [v]))
    return any(isinstance(member, torch.optim.Optimizer) for member in members)
