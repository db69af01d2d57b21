import sys

import torch
import torch.distributed as dist
from torch import nn

import ttrace

rank, ranks = 0, 1
if "--candidate" in sys.argv:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()


class MLP(nn.Module):  # Column-parallel, then row-parallel.
    def __init__(self):
        super().__init__()
        up, down = torch.randn(64, 16) / 4, torch.randn(16, 64) / 8
        self.up = nn.Linear(16, 64 // ranks, bias=False)
        self.down = nn.Linear(64 // ranks, 16, bias=False)
        self.up.weight.data = up.chunk(ranks, 0)[rank].clone()
        self.down.weight.data = down.chunk(ranks, 1)[rank].clone()

    def forward(self, x):
        y = self.down(nn.functional.gelu(self.up(x)))
        if ranks > 1 and "--bug" not in sys.argv:
            dist.all_reduce(y)
        return y


torch.manual_seed(0)
model = nn.Sequential(MLP())
for step in range(2):
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(step))
    with ttrace.trace(model), torch.no_grad():
        model(x)
