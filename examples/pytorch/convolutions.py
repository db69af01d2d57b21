"""An image classifier with hand-written channel and data parallelism. Nothing is declared."""

from typing import Any

import job
import torch
import torch.distributed as dist
from torch import nn

import ttrace

a = job.start("cuda batch-norm", tp=1)
REPLICAS, REPLICA, PART = job.RANKS // a.tp, job.RANK // a.tp, job.RANK % a.tp
channels = replicas = None
if job.RANKS > 1:
    mesh = torch.arange(job.RANKS).view(REPLICAS, a.tp)
    channels, _ = dist.new_subgroups_by_enumeration(mesh.tolist())
    replicas, _ = dist.new_subgroups_by_enumeration(mesh.T.tolist())


def summed(x: torch.Tensor, group: Any) -> torch.Tensor:
    x = x.contiguous().clone()
    if group is not None:
        dist.all_reduce(x, group=group)
    return x


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, forward: bool) -> torch.Tensor:
        ctx.backward_instead = not forward
        return summed(x, channels) if forward else x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return summed(gradient, channels) if ctx.backward_instead else gradient, None


def keep(module: nn.Module, dim: int, part: int = PART) -> nn.Module:
    for name, whole in list(module.named_parameters()):
        setattr(module, name, nn.Parameter(whole.detach().chunk(a.tp, dim)[part].clone()))
    return module


class Block(nn.Module):
    def __init__(self, bug: str) -> None:
        super().__init__()
        self.bug = bug
        part = a.tp - 1 - PART if bug == "swapped-shards" else PART
        self.widen = keep(nn.Conv2d(8, 16, 3, padding=1), 0, part)
        self.norm = (
            nn.BatchNorm2d(16 // a.tp) if a.batch_norm else nn.GroupNorm(4 // a.tp, 16 // a.tp)
        )
        self.act = nn.ReLU(inplace=True)
        self.narrow = keep(nn.Conv2d(16, 8, 3, padding=1, bias=False), 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        partial = self.narrow(self.act(self.norm(self.widen(Reduce.apply(x, False)))))
        return x + (partial if self.bug == "missing-reduce" else Reduce.apply(partial, True))


model = nn.Sequential(
    nn.Conv2d(3, 8, 3),
    Block(""),
    Block(a.bug),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(8 * 5 * 5, 10),
).to(a.device, a.dtype)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for step in range(a.steps):
    rng = job.generator(a, step)
    images, labels = (
        torch.randn(8, 3, 12, 12, generator=rng),
        torch.randint(10, (8,), generator=rng),
    )
    mine = slice(0 if a.bug == "same-data" else REPLICA, None, REPLICAS)
    with ttrace.trace(model):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(images[mine].to(a.device, a.dtype)).float(), labels[mine].to(a.device)
        ).backward()
        for name, parameter in model.named_parameters():
            chosen = name == "2.narrow.weight"
            if not (chosen and a.bug == "unreduced-gradient"):
                parameter.grad = summed(parameter.grad, replicas) / REPLICAS
            if chosen and a.bug == "doubled-gradient":
                parameter.grad *= 2
        optimizer.step()
job.finish()
