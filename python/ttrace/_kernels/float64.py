"""Runs plain PyTorch code in float64, whatever dtypes it asks for."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
# These use a tensor's identity or its bytes, and not its values.
_UNTOUCHED = ("__get__", "__set__", "view", "register_hook", "requires_grad_", "data_ptr")


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return value.double() if _is_float(value) else value


class InFloat64(TorchFunctionMode):
    """Widens every argument and the default dtype. Autocast leaves float64 alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in _CASTS:
            return args[0].double()
        if name in _UNTOUCHED or "out" in kwargs:
            return func(*args, **kwargs)
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        kept = 1 if in_place else 0
        rest, kwargs = tree_map(_widened, (tuple(args[kept:]), kwargs))
        return func(*args[:kept], *rest, **kwargs)

    def __enter__(self) -> Any:
        self._default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        torch.set_default_dtype(self._default)
