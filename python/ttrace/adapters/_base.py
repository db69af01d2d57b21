"""The questions that ttrace asks about a framework, with plain PyTorch's answers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

_ROLES = {
    ("type", "Dropout"): "dropout",
    ("state", "exp_avg"): "first_moment",
    ("state", "exp_avg_sq"): "second_moment",
    ("state", "momentum_buffer"): "momentum",
    ("input", "labels"): "labels",
    ("input", "attention_mask"): "attention_mask",
    ("input", "position_ids"): "positions",
}


@dataclasses.dataclass(frozen=True)
class TracedModel:
    """This rank's part of the model."""

    chunks: Sequence[nn.Module]  # The root of each pipeline chunk, unwrapped.
    modules: Sequence[nn.Module]  # The roots and all modules in them, without the wrappers.
    wrappers: Sequence[nn.Module]


class LocalTensor(NamedTuple):
    """The plain tensor that a tensor subclass holds on this rank."""

    values: Tensor
    placement: str = ""
    scale: Tensor | None = None  # What FP8 values were multiplied by before their cast.


class StoredParameter(NamedTuple):
    """What this rank keeps of a parameter that its module holds only while it runs."""

    values: Tensor  # Those elements of the flattened parameter that `flat_range` gives.
    shape: Sequence[int]
    flat_range: tuple[int, int]


class StepObserver(Protocol):
    """What `Adapter.watch_step` reports to."""

    def clipped(
        self,
        parameters: Iterable[Tensor] | None,
        max_norm: float,
        norm: float | Tensor | None = None,
    ) -> None:
        """These parameters' gradients, or all, are clipped before the optimizer gets them."""

    def scaled_loss(self, scale: float, set_scale: Callable[[float], object] | None = None) -> None:
        """The loss is about to be scaled. With `set_scale`, ttrace may start a dynamic scale lower."""


@dataclasses.dataclass(frozen=True)
class OptimizerShard:
    """What an optimizer holds of one parameter on this rank."""

    master: Tensor  # The copy that the step updates, which may be the parameter itself.
    state: Callable[[], Mapping[str, Any]]  # Moments and the like, as they are when it is called.
    flat_range: tuple[int, int] | None = None  # The parameter's elements in `master`, if not all.
    settings: Callable[[], Mapping[str, Any]] = dict  # Its parameter group, likewise.
    # The gradient of `master`, if `Adapter.gradient` does not have it.
    gradient: Callable[[], Tensor | None] | None = None
    # The master's values, if they are not all in `master`.
    master_values: Callable[[], Tensor] | None = None


class Adapter:
    """Override what your framework does differently, and leave the rest to `super()`: the adapters
    that apply to a job are the bases of one class, so `super()` asks the next of them."""

    @classmethod
    def applies(cls) -> bool:
        """Whether this process uses the framework. Asked often, so it must be cheap."""
        return True

    def check_supported(self, model: TracedModel, optimizer: Any) -> None:
        """Raises `ttrace.TraceError` for a job whose trace would be wrong."""

    def find_chunks(self, called: nn.Module) -> list[nn.Module]:
        """For attaching: this rank's pipeline chunks, if a schedule is calling one of them."""
        return []

    def find_optimizer(self, called: nn.Module) -> Any:
        """For attaching: the framework's optimizer of the model, whose `step` ends a step."""
        return None

    def wrapped_module(self, module: nn.Module) -> nn.Module | None:
        """The module inside a wrapper that the unsharded model does not have."""
        return None

    def skips_hooks(self, wrapper: nn.Module) -> bool:
        """Whether a wrapper calls its module's `forward` directly. It then gets the hooks itself."""
        return False

    def module_name(self, name: str, module: nn.Module, ancestors: Mapping[str, nn.Module]) -> str:
        """The dotted name in the unsharded model. All but the last part of `name` is global."""
        return name

    def is_placeholder(self, module: nn.Module) -> bool:
        """Whether the module only stands in for one that is absent or fused. It gets no hooks."""
        return False

    def has_fused_norm(self, module: nn.Module) -> bool:
        """Whether the module normalizes its first input, which unfused models do before the call."""
        return False

    def declared_placements(self, module: nn.Module) -> tuple[str, str]:
        """Of the first output and of the first input's gradient, where the module reduces them."""
        return "", ""

    def mesh_axes(self, model: TracedModel) -> "dict[str, torch.distributed.ProcessGroup]":
        """This rank's process group along each named axis of the mesh."""
        return {}

    def pipeline_stage(self, chunk: nn.Module) -> int | None:
        """The chunk's index in the whole pipeline. Asked as it is called, and as the step ends."""
        return None

    def is_dry_run(self) -> bool:
        """Whether the model is being called only to infer shapes. Such a call is not recorded."""
        return False

    def is_redirected(self, chunk: nn.Module) -> bool:
        """Whether this call of the chunk runs another method in place of `forward`, for a wrapper's
        sake. The unwrapped model has no such call, so only the calls inside it are recorded."""
        return False

    def own_parameters(
        self, module: nn.Module, wrappers: Sequence[nn.Module]
    ) -> Mapping[str, Tensor | None]:
        """The module's parameters by name. `wrappers` has those around it, the innermost last."""
        return module._parameters

    def stored_parameter(self, parameter: Tensor) -> StoredParameter | None:
        """For one of `own_parameters` that does not itself have its values between steps."""
        return None

    def parameter_name(self, module_name: str, name: str, chunk: nn.Module) -> tuple[str, str]:
        """The module's name and the own name of a parameter or buffer in the unsharded model."""
        return module_name, name

    def parameter_placement(self, module: nn.Module, parameter: Tensor) -> str:
        """How a parameter or buffer is sharded, beyond what `local_tensor` says."""
        return ""

    def replica_axis(self, parameter: Tensor) -> str | None:
        """The mesh axis along which the framework takes the parameter for a replica, because it is
        not flagged as sharded. If it is sharded all the same, that is a finding."""
        return None

    def is_by_product(self, result: object) -> bool:
        """Whether an object that a module returns is one that a correct run may just as well not
        make. It is not looked into."""
        return False

    def local_tensor(self, tensor: Tensor) -> LocalTensor:
        """Unwraps a tensor subclass, without a collective. Autograd's threads call this too."""
        return LocalTensor(tensor)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """The gradient for the optimizer. Where there is a `main_grad`, `grad` may be a dummy."""
        main_grad = getattr(parameter, "main_grad", None)
        return parameter.grad if main_grad is None else main_grad

    def stepping_optimizer(self, optimizer: Any) -> Any:
        """The optimizer whose `step` to watch, given the one that the script has."""
        return optimizer

    def watch_step(
        self, model: TracedModel, optimizer: Any, observer: StepObserver
    ) -> contextlib.AbstractContextManager[object]:
        """Around each traced step: tells the observer of clipping and loss scaling."""
        return contextlib.nullcontext()

    def optimizer_shards(
        self, optimizer: Any, parameters: Sequence[Tensor]
    ) -> dict[Tensor, OptimizerShard | None]:
        """For each of the parameters that the optimizer steps: its shard here, or None."""
        groups = getattr(optimizer, "param_groups", [])
        group_of = {id(p): group for group in groups for p in group["params"]}
        if isinstance(optimizer, torch.optim.Optimizer):
            parameters = [p for p in parameters if id(p) in group_of]
        # ZeroRedundancyOptimizer keeps its state in an optimizer inside it.
        state: Any = getattr(getattr(optimizer, "optim", optimizer), "state", {})
        return {
            p: OptimizerShard(
                p, functools.partial(state.get, p, {}), settings=group_of.get(id(p), {}).copy
            )
            for p in parameters
        }

    def loss_scale(self, optimizer: Any) -> float | None:
        """The factor that the gradients still carry as the optimizer's step begins."""
        return getattr(optimizer, "grad_scale", None)  # `GradScaler` sets it on a fused optimizer.

    def grad_norm(self, optimizer: Any, step_result: Any) -> float | Tensor | None:
        """The norm that the step clipped by, for an optimizer that is not of `torch.optim`."""
        return None

    def reload_master_weights(self, optimizer: Any) -> None:
        """Updates the optimizer's copies, after ttrace has overwritten the parameters."""

    def output_layer(self, chunk: nn.Module, vocabulary: int) -> tuple[nn.Module, int] | None:
        """The module that gives the logits of a vocabulary of that size, and the first of them
        that it has on this rank."""
        linears = [module for module in chunk.modules() if isinstance(module, nn.Linear)]
        return (linears[-1], 0) if linears and linears[-1].out_features == vocabulary else None

    def checkpoint_writers(self) -> list[tuple[object, str]]:
        """The functions that save a checkpoint, each as an owner and its attribute. In the runs
        of a check they do nothing."""
        return []

    def data_settings(self) -> dict[str, object]:
        """By the framework's own names: the settings that decide which samples a step gets."""
        return {}

    def facts(self, model: TracedModel) -> dict[str, str]:
        """What the comparison must know of the configuration. docs/reference/format.md lists the keys."""
        return {}

    def role(self, kind: str, name: str) -> str | None:
        """What a name means to the comparison. docs/reference/adapters.md lists the kinds and the roles."""
        if kind == "module" and "expert" in name:
            return "expert"
        if kind == "weight" and name.endswith(("weight", "bias")):
            return "weight" if name.endswith("weight") else "bias"
        if kind == "buffer" and ("scale" in name or "amax" in name):
            return "scale"
        if kind == "buffer" and name.startswith(("running_", "num_batches")):
            return "statistic"
        return _ROLES.get((kind, name))

    def is_stateful(self, value: object) -> bool:
        """For `ttrace.calibrate`: whether a step may change the object's attributes."""
        return isinstance(value, (nn.Module, torch.optim.Optimizer))

    def global_state(self) -> list[object]:
        """For `ttrace.calibrate`: the framework's global objects that a step may change."""
        return []
