"""Lets unmodified Megatron-Core run on CPU and Gloo. Import this before megatron.

Only device plumbing is replaced: no arithmetic, collective or schedule is touched.
"""

import contextlib
import functools
import logging
import os
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")  # Megatron's fused ops use torch.compile

warnings.filterwarnings("ignore", module="megatron")  # About the GPU libraries that are absent.
warnings.filterwarnings("ignore", category=FutureWarning)

import torch  # noqa: E402


def _is_cuda(device: object) -> bool:
    return isinstance(device, (str, torch.device)) and str(device).startswith("cuda")


def _on_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return wrapper


class _Idle:
    """A stream or an event with nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    wait = wait_stream = wait_event = record = synchronize = __init__

    def record_event(self) -> "_Idle":
        return self


# Allocation.
for _name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
    setattr(torch, _name, _on_cpu(getattr(torch, _name)))
torch.Tensor.cuda = lambda self, *args, **kwargs: self
torch.cuda.current_device = lambda: torch.device("cpu")

# Streams.
torch.cuda.Stream = torch.cuda.Event = _Idle
torch.cuda.current_stream = torch.cuda.default_stream = _Idle
torch.cuda.stream = lambda stream: contextlib.nullcontext()
torch.cuda.synchronize = lambda device=None: None
torch.cuda.is_current_stream_capturing = lambda: False

# The optimizers compare Tensor.type() with strings such as "torch.cuda.FloatTensor".
_real_type = torch.Tensor.type


def _type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _real_type(self, *args, **kwargs)
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if isinstance(result, str) and caller.startswith("megatron."):
        return result.replace("torch.", "torch.cuda.")
    return result


torch.Tensor.type = _type

# One module imports triton unguarded; its kernels serve only MoE paged stashing.
sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = mock.MagicMock()

# The CPU generator plays the GPU generator, so the RNG tracker really forks dropout streams.
torch.cuda.manual_seed = torch.default_generator.manual_seed
torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *a, **k: torch.get_rng_state()

import megatron.core.tensor_parallel.random as _rng  # noqa: E402

_rng._set_cuda_rng_state = lambda state, *a, **k: torch.set_rng_state(state)
logging.getLogger(_rng.__name__).addFilter(lambda r: "CPU RNG state changed" not in r.getMessage())

# MoE split sizes become numpy arrays only when they start on a GPU; all_to_all needs them to.
import megatron.core.transformer.moe.token_dispatcher as _moe  # noqa: E402

_moe.maybe_move_tensor_to_cpu = lambda t, as_numpy=False, **k: (
    t.numpy() if as_numpy and torch.is_tensor(t) else t
)

# Megatron-Core 0.21 names the GPU when it caches its rotary table.
import megatron.core.models.common.embeddings.rotary_pos_embedding as _rotary  # noqa: E402

_rotary.torch = types.SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})
