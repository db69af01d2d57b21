"""What Megatron's own training loop needs on a CPU, beyond the shim of examples/megatron."""

import collections
import sys
import types
import typing
from unittest import mock

import typing_extensions

typing.override = typing_extensions.override  # Muon's package is written for Python 3.12.
sys.modules["emerging_optimizers.triton_kernels"] = mock.MagicMock()

import cpu_shim  # noqa: E402, F401
import torch  # noqa: E402


def only_at_startup(query, answer):
    """torch, Megatron-Core and ttrace still get the truth."""

    def ask():
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("transformer_engine"):
            return answer
        return answer if caller == "megatron.training.initialize" else query()

    return ask


torch.cuda.is_available = only_at_startup(torch.cuda.is_available, True)
torch.cuda.device_count = only_at_startup(torch.cuda.device_count, 1)
torch.cuda.set_device = lambda device: None
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(
    major=10, minor=0, name="cpu", multi_processor_count=1, total_memory=2**36
)
torch.cuda.memory_stats = lambda *_: collections.defaultdict(int)
all_gather = torch.distributed.all_gather


def all_gather_unevenly(outputs, tensor, group=None, **options):
    """Distributed Muon gathers parts of unequal sizes, which Gloo cannot."""
    if len({output.shape for output in outputs}) == 1:
        return all_gather(outputs, tensor, group, **options)
    outputs[torch.distributed.get_rank(group)].copy_(tensor)
    for source, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=source)
    return None


torch.distributed.all_gather = all_gather_unevenly
torch.nn.Module.cuda = lambda module, *_: module
# It imports Triton, and serves only --batch-invariant-mode.
sys.modules["megatron.core.transformer.custom_layers.batch_invariant_kernels"] = mock.MagicMock()

from megatron.core import parallel_state  # noqa: E402
from megatron.core.distributed.fsdp import mcore_fsdp_adapter  # noqa: E402
from megatron.core.distributed.fsdp.src.megatron_fsdp import megatron_fsdp  # noqa: E402
from megatron.training import initialize, training  # noqa: E402

initialize._compile_dependencies = lambda: None  # It needs nvcc.
initialize.inprocess_restart.maybe_force_nccl_backend_init = lambda device: None
training.set_jit_fusion_options = lambda: None  # It warms up GPU kernels.

# Megatron-FSDP spells out the GPU's name.
without_gpu = types.SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})
mcore_fsdp_adapter.torch = megatron_fsdp.torch = without_gpu
mesh_from_group = torch.distributed.DeviceMesh.from_group
torch.distributed.DeviceMesh.from_group = staticmethod(
    lambda groups, device_type, **options: mesh_from_group(groups, "cpu", **options)
)
parallel_state.get_nccl_options = lambda *_: None
torch.cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)

import without_engine  # noqa: E402, F401
