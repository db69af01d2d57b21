"""Two linear layers, cut by hand over the ranks, with faults that are hard for a sketch to see."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import ttrace

parser = argparse.ArgumentParser()
for name, default in {"rows": 320, "width": 128, "hidden": 256, "classes": 64}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--fault", default="")
parser.add_argument("--centred", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--sketch", action="store_true")
a = parser.parse_args()
GATED = a.hidden % 2 == 0  # Fused parts cannot be cut unevenly.
torch.set_num_threads(1)
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")


def gathered(part):
    parts = [None] * ranks
    dist.all_gather_object(parts, part.detach().clone())
    return parts


class Sum(torch.autograd.Function):
    """Adds up over the ranks, in the forward pass or in the backward one."""

    @staticmethod
    def forward(ctx, x, forward):
        ctx.in_backward = not forward
        return sum(gathered(x)) if forward and ranks > 1 else x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return sum(gathered(gradient)) if ctx.in_backward and ranks > 1 else gradient, None


class Linear(nn.Module):
    def __init__(self, inputs, outputs, cut, fused=1):
        super().__init__()
        sections = (torch.randn(outputs, inputs) / inputs**0.5).chunk(fused, cut)
        self.weight = nn.Parameter(torch.cat([s.chunk(ranks, cut)[rank] for s in sections], cut))
        self.cut = cut

    def forward(self, x):
        if self.cut == 1:
            return Sum.apply(x @ self.weight.T, True)
        y = Sum.apply(x, False) @ self.weight.T
        if a.fault == "swapped-outputs" and self is model.layers[1].up:
            y = y + (gathered(y)[1 - rank] - y).detach()
        return y


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = Linear(a.width, (1 + GATED) * a.hidden, cut=0, fused=1 + GATED)
        self.down = Linear(a.hidden, a.width, cut=1)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1) if GATED else (self.up(x), 1)
        return x + self.down(nn.functional.silu(gate) * value)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer())
        self.head = Linear(a.width, a.classes, cut=0)

    def forward(self, x):
        x = self.layers(x)
        return self.head(x - x.mean(-1, keepdim=True) if a.centred else x)


torch.manual_seed(0)
dtype = torch.bfloat16 if a.bf16 else torch.float32
model = Model().to(dtype)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
target = model.layers[1].down.weight
for _ in range(2):
    x = torch.randn(1, a.rows, a.width)
    x[0, 0] *= 4  # It comes to outweigh the others, as a trained model's first token does.
    with ttrace.trace(model, optimizer, sketch=a.sketch):
        optimizer.zero_grad()
        model(x.to(dtype)).float().square().sum().backward()
        if a.fault == "swapped-gradients":
            target.grad = gathered(target.grad)[1 - rank]
        if a.fault == "one-row":
            target.grad[5] *= 1.05
        if a.fault == "offset":
            target.grad += target.grad.std() / 100
        before = target.detach().clone()
        optimizer.step()
        if a.fault == "stale":
            target.data.copy_(before)
