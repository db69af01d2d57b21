"""What PyTorch's own parallelism declares: wrappers, DTensor placements and pipeline stages."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import nn


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class whose module, if the job has not imported it, stays unimported."""
    found = getattr(sys.modules[module], name, None) if module in sys.modules else None
    return isinstance(found, type) and isinstance(value, found)


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper that is no part of the model."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return module._modules["module"]
    for key in ("_orig_mod", "_checkpoint_wrapped_module"):
        if key in module._modules:
            return module._modules[key]
    return None


def is_dtensor(value: object) -> bool:
    """Whether the value is a DTensor."""
    return is_a(value, "torch.distributed.tensor", "DTensor")


def replicated(tensor: Any) -> Any:
    """A DTensor whole on every rank, which takes a collective; or a plain tensor as it is."""
    if not is_dtensor(tensor):
        return tensor
    whole = sys.modules["torch.distributed.tensor"].Replicate()
    return tensor.redistribute(placements=[whole] * tensor.device_mesh.ndim)


def _layout(tensor: Any) -> str:
    mesh = tensor.device_mesh
    position = mesh.get_coordinate()
    names = mesh.mesh_dim_names or [f"mesh{axis}" for axis in range(mesh.ndim)]
    plain: list[str] = []
    strided: list[str] = []
    for axis, placement in enumerate(tensor.placements if position is not None else ()):
        at = f"{names[axis]}[{position[axis]}/{mesh.size(axis)}]"
        factor = getattr(placement, "split_factor", 1)
        later = tensor.placements[axis + 1 :]
        if placement.is_replicate():
            plain.append(f"{at}=replicated")
        elif placement.is_partial():
            plain.append(f"{at}={'mean' if placement.reduce_op == 'avg' else 'sum'}")
        elif factor == 1:
            plain.append(f"{at}=slice({placement.dim})")
        elif any(getattr(other, "dim", None) == placement.dim for other in later):
            # FSDP over TP: the later mesh axis made the first cut.
            strided.insert(0, f"{at}=slice({placement.dim})")
        else:
            plain.append(f"{at}=slice({placement.dim},{':'.join('1' * factor)})")
    return " ".join(plain + strided)


def unwrap(tensor: Any) -> tuple[torch.Tensor, str, torch.Tensor | None]:
    """The plain tensor inside a subclass, its layout, and its scale if it is FP8.

    Called from autograd's threads too.
    """
    layout, scale = "", None
    while type(tensor) not in (torch.Tensor, nn.Parameter):
        if is_dtensor(tensor):
            tensor, layout = tensor._local_tensor, _layout(tensor)
        elif is_a(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
            tensor = tensor.trigger_wait()
        elif is_a(tensor, "torchao.float8.float8_training_tensor", "Float8TrainingTensor"):
            tensor, scale = tensor._data, unwrap(tensor._scale)[0]
        elif is_a(tensor, "torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor"):
            tensor = tensor._tensor
        else:
            break
    return tensor, layout, scale


def user_line() -> str:
    """The innermost line on this thread's stack that is not torch's or ours. A file inside the
    working folder is given relative to it."""
    frame = sys._getframe().f_back  # A GPU's backward pass may have no Python below it.
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if not _only_forwards(frame):
            file = frame.f_code.co_filename
            with contextlib.suppress(OSError):  # The folder may be gone.
                file = file.removeprefix(os.path.join(os.getcwd(), ""))
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def _only_forwards(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "ttrace"):
        return True
    # The layers of Megatron and of Hugging Face have a `__call__` of their own.
    return frame.f_code.co_name == "__call__" and isinstance(frame.f_locals.get("self"), nn.Module)


def axes(wrappers: Iterable[nn.Module]) -> list[tuple[str, int, int]]:
    """The data-parallel axis, if DDP names it."""
    for wrapper in wrappers:
        if isinstance(wrapper, nn.parallel.DistributedDataParallel):
            return [("ddp", wrapper.process_group.rank(), wrapper.process_group.size())]
    return []


def facts(modules: Iterable[Any]) -> dict[str, str]:
    """What the comparison must know of the configuration."""
    for module in modules:
        if is_a(module, "torch.distributed.fsdp", "FSDPModule"):
            policy = module._get_fsdp_state()._mp_policy
            if (policy.reduce_dtype or policy.param_dtype) in (torch.bfloat16, torch.float16):
                return {"coarse_reduction": "1"}
    return {}


def pipeline_stage() -> tuple[int | None, bool]:
    """The stage of `torch.distributed.pipelining` that is calling, and whether it is only
    rehearsing to learn the shapes. Stages offer no hook for either."""
    stage, rehearsing = None, False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and "torch.distributed.pipelining.stage" in sys.modules:
        if frame.f_globals.get("__name__") == "torch.distributed.pipelining.stage":
            stage = getattr(frame.f_locals.get("self"), "stage_index", stage)
            rehearsing = rehearsing or frame.f_code.co_name.endswith("_inference")
        frame = frame.f_back
    return stage, rehearsing


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` has taken over the module or its `forward`."""
    return (
        "_orig_mod" in module._modules
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def is_capturing_graph() -> bool:
    """Whether this thread's stream is being recorded into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def uncompiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` out of a hook, when a whole step function is compiled."""
    compiler: Any = torch.compiler
    return compiler.disable(hook) if "torch._dynamo" in sys.modules else hook


def autocast_dtype(device: str) -> str | None:
    """The format to which autocast rounds the operands of matrix products just now, if it is on."""
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return str(torch.get_autocast_dtype(device)).removeprefix("torch.")
    return None
