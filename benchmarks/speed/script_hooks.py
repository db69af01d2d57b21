"""The capture that a user would write: hooks that `torch.save` the tensors that ttrace stores."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn


def tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(item)


@contextlib.contextmanager
def saving(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> Iterator[None]:
    numbers = itertools.count()
    names = {module: name for name, module in model.named_modules()}
    before = {}

    def save(name: str, tensor: torch.Tensor) -> None:
        tensor = tensor.detach()
        if (
            tensor.untyped_storage().nbytes() > tensor.nbytes
        ):  # A view would be saved with its base.
            tensor = tensor.clone()
        torch.save(tensor, folder / f"{next(numbers)}-{name}.pt")

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        for tensor in tensors((args, kwargs)):
            save(f"{names[module]}.input", tensor)

    def save_gradients(name: str, value: Any) -> None:
        for tensor in tensors(value):
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: save(name, gradient))

    def leave(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        for tensor in tensors(output):
            save(f"{names[module]}.output", tensor)
        if not any(output is argument for argument in args):  # As from a dropout that is off.
            save_gradients(f"{names[module]}.input_grad", (args, kwargs))
            save_gradients(f"{names[module]}.output_grad", output)

    def before_step(*_: Any) -> None:
        for name, parameter in model.named_parameters():
            save(f"{name}.weight", parameter)
            save(f"{name}.gradient", parameter.grad)
            before[name] = parameter.detach().clone()

    def after_step(*_: Any) -> None:
        for name, parameter in model.named_parameters():
            for key in ("exp_avg", "exp_avg_sq"):
                save(f"{name}.{key}", optimizer.state[parameter][key])
            save(f"{name}.update", parameter.detach() - before.pop(name))
            save(f"{name}.master", parameter)

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        hooks.enter_context(optimizer.register_step_pre_hook(before_step))
        hooks.enter_context(optimizer.register_step_post_hook(after_step))
        yield
