"""What Megatron-Core needs in order to run without TransformerEngine and Apex, on any device."""

import copy
from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.torch_norm import WrappedTorchNorm

# Megatron-Core 0.16 reads this name in the MoE router but defines it only with TransformerEngine.
moe_utils.te_general_gemm = None

_build_norm = WrappedTorchNorm.__new__


def _new_norm(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
    """Megatron's torch norm refuses sequence parallelism. This builds it anyway, and tags it as
    Apex's and TransformerEngine's are."""
    plain = copy.copy(config)
    plain.sequence_parallel = False
    norm = _build_norm(cls, plain, *args, **kwargs)
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return norm


WrappedTorchNorm.__new__ = _new_norm
