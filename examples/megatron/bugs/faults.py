"""Faults of a chosen --size, to measure how small a one is caught."""

from typing import Any

import torch

from bugs.switch import Job, bug


@bug
def scaled_loss(job: Job) -> None:
    """The loss that is differentiated is 1 + size times too large."""
    config = job.gpts[0].config
    scale = config.grad_scale_func
    config.grad_scale_func = lambda loss: scale(loss) * (1 + job.size)


@bug
def scaled_gradients(job: Job) -> None:
    """So is each parameter's gradient, after the backward pass."""

    def scale() -> None:
        for parameter in (p for gpt in job.gpts for p in gpt.parameters()):
            parameter.main_grad *= 1 + job.size

    job.around_reduction(after=scale)


@bug
def scaled_output(job: Job) -> None:
    """So is one linear's output."""
    for layer in job.layers(1):
        layer.mlp.linear_fc2.register_forward_hook(
            lambda _, __, out: (out[0] * (1 + job.size), out[1])
        )


@bug
def noisy_token(job: Job) -> None:
    """One token of one linear's first output gets noise, `size` times as large as itself."""

    def disturb(_module: Any, _inputs: Any, out: Any) -> Any:
        once.remove()
        token = out[0][5, 0].detach().float()
        noise = torch.zeros_like(out[0], dtype=torch.float32)
        noise[5, 0] = torch.randn(len(token), generator=torch.Generator().manual_seed(0))
        noise *= job.size * token.norm() / noise.norm()
        return (out[0] + noise).to(out[0].dtype), out[1]

    once = job.layers(1)[0].mlp.linear_fc2.register_forward_hook(disturb)


@bug
def one_gradient_element(job: Job) -> None:
    """One element of one linear's gradient is 1 + size times too large, on the first rank."""

    def change() -> None:
        for layer in job.layers(1) if torch.distributed.get_rank() == 0 else ():
            layer.mlp.linear_fc2.weight.main_grad[3, 5] *= 1 + job.size

    job.around_reduction(after=change)
