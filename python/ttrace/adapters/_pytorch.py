"""PyTorch's own parallelism: DDP, FSDP2, DTensor and pipelining, and torchao's FP8 tensors."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ttrace._errors import error
from ttrace._introspect import is_instance, live_instances, stack_frames, version_fact
from ttrace.adapters._base import Adapter, LocalTensor, TracedModel

_FUNCTIONAL = "torch.distributed._functional_collectives"
_STAGE = "torch.distributed.pipelining.stage"


class PyTorchAdapter(Adapter):
    def check_supported(self, model: TracedModel, optimizer: Any) -> None:
        if any(hasattr(module, "_fsdp_wrapped_module") for module in model.modules):
            raise error(
                "cannot trace FullyShardedDataParallel (FSDP1), which flattens its parameters",
                advice="use torch.distributed.fsdp.fully_shard (FSDP2)",
            )

    def find_chunks(self, called: nn.Module) -> list[nn.Module]:
        if self.pipeline_stage(called) is None:
            return []
        stages = live_instances(_STAGE, "_PipelineStageBase")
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

    def is_by_product(self, result: object) -> bool:
        """Hugging Face's models fill a key-value cache as they train, unless they recompute."""
        is_cache = is_instance(result, "transformers.cache_utils", "Cache")
        return (is_cache and torch.is_grad_enabled()) or super().is_by_product(result)

    def local_tensor(self, tensor: Any) -> LocalTensor:
        if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
            return self.local_tensor(tensor._local_tensor)._replace(placement=_placement(tensor))
        if is_instance(tensor, _FUNCTIONAL, "AsyncCollectiveTensor"):
            return self.local_tensor(tensor.trigger_wait())
        if is_instance(tensor, "torchao.float8.float8_training_tensor", "Float8TrainingTensor"):
            scale = self.local_tensor(tensor._scale).values
            return self.local_tensor(tensor._data)._replace(scale=scale)
        if is_instance(tensor, "torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor"):
            return self.local_tensor(tensor._tensor)
        return super().local_tensor(tensor)

    def facts(self, model: TracedModel) -> dict[str, str]:
        facts = super().facts(model) | version_fact("torch", "torch")
        if "transformers" in sys.modules:
            facts |= version_fact("transformers", "transformers")
        if any(map(_reduces_in_16_bits, model.modules)):
            facts["coarse_reduction"] = "1"
        if any(map(_defers_reduction, [*model.wrappers, *model.modules])):
            facts["pending_sync"] = "declared"
        return facts

    def role(self, kind: str, name: str) -> str | None:
        return "data" if (kind, name) == ("axis", "ddp") else super().role(kind, name)


def _stage_frames() -> list[FrameType]:
    """A pipeline stage offers no hooks, so only the stack shows that it is the caller."""
    frames = stack_frames() if _STAGE in sys.modules else ()
    return [frame for module, frame in frames if module == _STAGE]


def _reduces_in_16_bits(module: Any) -> bool:
    if not is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
        return False
    policy = module._get_fsdp_state()._mp_policy
    return (policy.reduce_dtype or policy.param_dtype) in (torch.bfloat16, torch.float16)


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
