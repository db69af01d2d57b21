"""Lets torchtitan start without a GPU or a download. Import this before torchtitan.

Its trainer, parallel plans, loss and optimizer are left as they are.
"""

import collections
import sys
import types
from unittest import mock

import torch._utils
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

# They are imported but not used here, and need Triton, a data set or TensorBoard.
for name in ("torchtitan.models.moe.kernels", "datasets", "datasets.distributed"):
    sys.modules[name] = mock.MagicMock()
sys.modules["torch.utils.tensorboard"] = mock.MagicMock()

device = mock.Mock(
    current_device=lambda: 0,
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=2**34),
    memory_stats=lambda _: collections.defaultdict(int),
)
with mock.patch.multiple(
    torch._utils, _get_available_device_type=lambda: "cpu", _get_device_module=lambda _: device
):
    import torchtitan.tools.utils

import torchtitan.distributed.utils  # noqa: E402
import torchtitan.models.llama3  # noqa: E402
import torchtitan.train  # noqa: E402

torchtitan.distributed.utils.set_pg_timeouts = lambda *args, **kwargs: None

set_factor = FSDPModule.set_gradient_divide_factor


def set_factor_for_gloo(module, factor):
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)  # Gloo cannot multiply as it reduces.


FSDPModule.set_gradient_divide_factor = set_factor_for_gloo


def drawn_whole(initialize):
    """DTensor gives its shards different random numbers only on a GPU."""

    def draw(tensor, *args, **kwargs):
        if not isinstance(tensor, DTensor):
            return initialize(tensor, *args, **kwargs)
        whole = initialize(torch.empty(tensor.shape, dtype=tensor.dtype), *args, **kwargs)
        parts = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
        return tensor.detach().copy_(parts)

    return draw


torch.nn.init.normal_ = drawn_whole(torch.nn.init.normal_)
torch.nn.init.trunc_normal_ = drawn_whole(torch.nn.init.trunc_normal_)
