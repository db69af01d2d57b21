import sys

import torch
from torch import nn

import ttrace


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64, eps=1e-3 if "--bug" in sys.argv else 1e-5)
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        self.for_logging = x.detach()[0, :2].bfloat16()  # In both runs; nothing reads it.
        return x + self.linear(self.norm(x))


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), Block(), Block())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    x = torch.randn(32, 64)
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
