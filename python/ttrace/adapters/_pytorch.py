"""PyTorch's own parallelism: DDP, FSDP2, DTensor and pipelining, and torchao's FP8 tensors."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad

from ttrace._introspect import (
    attributes_of,
    is_instance,
    live_instances,
    stack_frames,
    version_fact,
)
from ttrace.adapters._base import Adapter, LocalTensor, StepObserver, TracedModel

_FUNCTIONAL = "torch.distributed._functional_collectives"
_STAGE = "torch.distributed.pipelining.stage"


class PyTorchAdapter(Adapter):
    def find_chunks(self, called: nn.Module) -> list[nn.Module]:
        if self.pipeline_stage(called) is None:
            return []
        stages = live_instances(_STAGE, "_PipelineStageBase", collect=True)
        chunks = [stage.submod for stage in sorted(stages, key=lambda stage: stage.stage_index)]
        return chunks if any(chunk is called for chunk in chunks) else []

    def wrapped_module(self, module: nn.Module) -> nn.Module | None:
        if isinstance(module, DistributedDataParallel):
            return module._modules["module"]
        inside = module._modules
        return inside.get("_orig_mod", inside.get("_checkpoint_wrapped_module"))

    def mesh_axes(self, model: TracedModel) -> dict[str, Any]:
        ddp = next((w for w in model.wrappers if isinstance(w, DistributedDataParallel)), None)
        return {} if ddp is None else {"ddp": ddp.process_group}

    def pipeline_stage(self, chunk: nn.Module) -> int | None:
        indices = [getattr(f.f_locals.get("self"), "stage_index", None) for f in _stage_frames()]
        return next((index for index in reversed(indices) if index is not None), None)

    def is_dry_run(self) -> bool:
        return any(frame.f_code.co_name.endswith("_inference") for frame in _stage_frames())

    def local_tensor(self, tensor: Any) -> LocalTensor:
        if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
            if (local := _summable_part(tensor)) is None:
                return LocalTensor(tensor)  # It is listed as not captured.
            return self.local_tensor(local)._replace(placement=_placement(tensor))
        if is_instance(tensor, _FUNCTIONAL, "AsyncCollectiveTensor"):
            return self.local_tensor(tensor.trigger_wait())
        if is_instance(tensor, "torchao.float8.float8_training_tensor", "Float8TrainingTensor"):
            scale = self.local_tensor(tensor._scale).values
            return self.local_tensor(tensor._data)._replace(scale=scale)
        if is_instance(tensor, "torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor"):
            return self.local_tensor(tensor._tensor)
        return super().local_tensor(tensor)

    @contextlib.contextmanager
    def watch_step(
        self, model: TracedModel, optimizer: Any, observer: StepObserver
    ) -> Iterator[None]:
        clip = clip_grad._clip_grads_with_norm_

        def watched_clip(
            parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kw: Any
        ) -> None:
            norm = local = total_norm
            if is_instance(norm, "torch.distributed.tensor", "DTensor"):
                # The clip would do this itself, so tracing adds no collective.
                replicate = sys.modules["torch.distributed.tensor"].Replicate()
                norm = norm.redistribute(placements=[replicate] * norm.device_mesh.ndim)
                local = norm.to_local()
            parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            observer.clipped(parameters, max_norm, local)
            clip(parameters, max_norm, norm, *args, **kw)

        def watching(scale: Any) -> Any:
            def watched_scale(scaler: Any, outputs: Any) -> Any:
                if scaler.is_enabled():
                    observer.scaled_loss(scaler.get_scale(), functools.partial(_set_scale, scaler))
                return scale(scaler, outputs)

            return watched_scale

        scalers: list[tuple[object, str]] = [(torch.amp.GradScaler, "scale")]
        scalers += attributes_of(
            "torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler", "scale"
        )
        with super().watch_step(model, optimizer, observer), contextlib.ExitStack() as undo:
            # clip_grad_norm_ looks the first name up when it runs, however the script imported it.
            undo.enter_context(patch.object(clip_grad, "_clip_grads_with_norm_", watched_clip))
            undo.enter_context(patch.object(nn.utils, "clip_grads_with_norm_", watched_clip))
            for kind, name in scalers:
                undo.enter_context(patch.object(kind, name, watching(getattr(kind, name))))
            yield

    def checkpoint_writers(self) -> list[tuple[object, str]]:
        return [
            *attributes_of("torch.distributed.checkpoint.state_dict_saver", "", "_save_state_dict"),
            *attributes_of("safetensors.torch", "", "serialize_file"),
        ]

    def data_settings(self) -> dict[str, object]:
        loaders = live_instances("torch.utils.data", "DataLoader")
        if not loaders:
            return {}
        shuffling = {_shuffling_sampler(loader) for loader in loaders} - {""}
        return {"the DataLoader's shuffling sampler": " and ".join(sorted(shuffling)) or "none"}

    def facts(self, model: TracedModel) -> dict[str, str]:
        facts = super().facts(model) | version_fact("torch", "torch")
        reduced_in = set(map(_reduce_dtype, model.modules))
        if reduced_in & {torch.bfloat16, torch.float16}:
            facts["coarse_reduction"] = "1"
        elif torch.float32 in reduced_in:
            facts["fp32_reduction"] = "1"
        if any(map(_defers_reduction, [*model.wrappers, *model.modules])):
            facts["pending_sync"] = "declared"
        return facts

    def role(self, kind: str, name: str) -> str | None:
        return "data" if (kind, name) == ("axis", "ddp") else super().role(kind, name)


def _set_scale(scaler: Any, scale: float) -> None:
    if scaler._scale is None:
        scaler._init_scale = scale
    else:
        scaler._scale.fill_(scale)


def _shuffling_sampler(loader: Any) -> str:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, torch.utils.data.DistributedSampler) and sampler.shuffle:
        return f"DistributedSampler(shuffle=True, seed={sampler.seed})"
    return type(sampler).__name__ if "Random" in type(sampler).__name__ else ""


def _summable_part(tensor: Any) -> Any:
    """A DTensor's local tensor, or None if it is a part of a maximum, a norm or the like."""
    local = tensor._local_tensor
    for placement in (p for p in tensor.placements if p.is_partial()):
        if hasattr(placement, "norm_type") or placement.reduce_op not in ("sum", "avg"):
            return None
        # An embedding's rows for other ranks' tokens are masked only as they are reduced.
        if (mask := getattr(getattr(placement, "mask_buffer", None), "data", None)) is not None:
            local = local.detach().masked_fill(
                mask if mask.dim() == local.dim() else mask[..., None], 0
            )
    return local


def _stage_frames() -> list[FrameType]:
    """A pipeline stage offers no hooks, so only the stack shows that it is the caller."""
    frames = stack_frames() if _STAGE in sys.modules else ()
    return [frame for module, frame in frames if module == _STAGE]


def _reduce_dtype(module: Any) -> torch.dtype | None:
    if not is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
        return None
    policy = module._get_fsdp_state()._mp_policy
    dtype: torch.dtype | None = policy.reduce_dtype or policy.param_dtype
    return dtype


def _defers_reduction(module: Any) -> bool:
    """Whether the last backward pass was told to leave the gradients unreduced."""
    if isinstance(module, DistributedDataParallel):
        return not module.require_forward_param_sync
    if not is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
        return False
    group = module._get_fsdp_state()._fsdp_param_group
    return group is not None and not (group.reduce_grads and group.all_reduce_grads)


def _placement(tensor: Any) -> str:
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
