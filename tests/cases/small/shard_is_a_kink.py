import sys

import torch
from torch import nn

import ttrace


def forward(ctx, x):
    return x.clone()


def backward(ctx, gradient):
    if "--bug" in sys.argv:  # An off-by-one at a shard's edge loses one token's gradient.
        gradient = gradient.clone()
        gradient[-1] = 0
    return gradient


# The name holds "hard", as the names of some kinks do.
methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
Gather = type("GatherShards", (torch.autograd.Function,), methods)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        h = self.up(x)
        if "--candidate" in sys.argv:  # Honest round-off, as any other layout has.
            h = h * 3 / 3
        return self.down(Gather.apply(h))


torch.manual_seed(0)
model = nn.Sequential(Block()).bfloat16()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(2):
    x = torch.randn(128, 64).bfloat16()
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()
