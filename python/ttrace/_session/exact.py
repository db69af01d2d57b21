"""Exact mode's part in Python: the ways past the dispatcher that its twins cannot see."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.jit._builtins import _register_builtin
from torch.utils import _device
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ttrace._capture.step import source_line
from ttrace._native import capture

_twins = capture.twins


def is_on() -> bool:
    """Whether this process has begun a step on twins."""
    return _watch_borders.cache_info().currsize > 0


def start() -> None:
    """From now on collectives send twins, so all ranks must do this at the same point."""
    _twins.start(source_line)


@contextlib.contextmanager
def step() -> Iterator[None]:
    """Inside it, every floating-point tensor gets a twin."""
    start()
    _watch_borders()
    if "torch._dynamo" in sys.modules:  # Compiled kernels are no ops.
        torch.compiler.set_stance("force_eager")
    _twins.set_inside_step(True)
    try:
        yield
    finally:
        _twins.set_inside_step(False)


@functools.cache
def _watch_borders() -> None:
    """For the rest of the process, which ends with its last traced step."""
    _device._device_constructors()  # Cached, and `with torch.device(...)` needs the originals in it.
    for name in ("tensor", "as_tensor", "asarray"):
        _wrap(torch, name, functools.partial(_from_numbers, 0))
        wrapped = getattr(torch, name)
        wrapped.__qualname__ = name  # For pickle.
        _register_builtin(wrapped, f"aten::{name}")
    _wrap(_BaseDataLoaderIter, "__next__", _outside_step)
    _wrap(torch.Tensor, "new_tensor", functools.partial(_from_numbers, 1))
    _wrap(torch.Tensor, "__setitem__", _set_item)
    _wrap(torch.Tensor, "tolist", _to_list)
    _wrap(torch.Tensor, "data_ptr", _data_ptr)
    for name in ("numpy", "__dlpack__"):
        _wrap(torch.Tensor, name, functools.partial(_export, _twins.Export.numpy))
    _wrap(torch.Tensor, "__reduce_ex__", functools.partial(_export, _twins.Export.pickle))
    # These libraries' kernels have no float64, so torch is to use its own.
    torch._C._set_mkldnn_enabled(False)
    if torch.cuda.is_available():
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _from_numbers(position: int, build: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch rounds Python's floats before it dispatches any op. `args[position]` has them."""
    data = args[position] if len(args) > position else kwargs.get("data", kwargs.get("obj"))
    if isinstance(data, (torch.Tensor, bytes, bytearray, memoryview)):
        return build(*args, **kwargs)
    wide = {**kwargs, "dtype": torch.float64, "device": "cpu"}
    wide.pop("copy", None)
    return _twins.from_numbers(
        lambda: build(*args, **kwargs), lambda: build(*args[: position + 1], **wide)
    )


def _outside_step(load: Any, batches: Any) -> Any:
    """A batch has the same numbers whether a worker makes it, or the step, or the code before."""
    loaded = []
    _twins.outside_step(lambda: loaded.append(load(batches)))
    return loaded[0]


def _set_item(set_item: Any, tensor: torch.Tensor, index: Any, value: Any) -> None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if is_plain and tensor.is_floating_point() and isinstance(value, (int, float)):
        value = torch.tensor(value, dtype=tensor.dtype, device=tensor.device)
    set_item(tensor, index, value)


def _to_list(to_list: Any, tensor: torch.Tensor) -> Any:
    return to_list(tensor.detach().cpu().double() if tensor.is_floating_point() else tensor)


def _data_ptr(data_ptr: Any, tensor: torch.Tensor) -> Any:
    _twins.note_address_taken(tensor)
    return data_ptr(tensor)


def _export(kind: Any, export: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    _twins.note_export(tensor, kind)
    return export(tensor, *args, **kwargs)
