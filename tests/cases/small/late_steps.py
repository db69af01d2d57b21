import sys

import torch
from torch import nn

import ttrace

bug = "--bug" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16))
if bug:
    model[1] = nn.SiLU()  # Another activation function, in FP32.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(102):
    x, y = torch.randn(32, 64), torch.randint(16, (32,))
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
