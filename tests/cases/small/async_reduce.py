"""A tensor-parallel MLP whose module returns while its all-reduce is in flight, as in Domino."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import ttrace

rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
if ranks > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(32, 16).chunk(ranks)[rank].clone())
        self.down = nn.Parameter(torch.randn(16, 32).chunk(ranks, 1)[rank].clone())

    def forward(self, x):
        y = torch.tanh(x @ self.up.T) @ self.down.T
        if ranks == 1:
            return y, None
        time.sleep(0.3 * rank)
        work = dist.all_reduce(y.detach(), async_op=True)
        time.sleep(0.1 * rank)  # Other work, during which the result arrives on the late rank.
        return y, work


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.head = Mlp(), nn.Linear(16, 4)

    def forward(self, x):
        y, work = self.mlp(x)
        if work and "--bug" not in sys.argv:
            work.wait()
        return self.head(y.view(-1, 16))


model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(2):
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
