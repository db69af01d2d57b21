import sys

import torch
from torch import nn

import ttrace

bug = "--bug" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16)).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
if bug:
    optimizer.param_groups[0]["lr"] *= -1  # Every update goes the wrong way.
for _ in range(2):
    x, y = torch.randn(32, 64).bfloat16(), torch.randint(16, (32,))
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x).float(), y).backward()
        optimizer.step()
