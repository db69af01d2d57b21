# Reduced from transformers' LLaVA, whose output holds a list with one tensor for each image.
import sys

import torch
from torch import nn

import ttrace


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        y = self.linear(x)
        return {"loss": y.square().mean(), "per_sample": list(y.unbind(0))}


parts = 2 if "--candidate" in sys.argv else 1
torch.manual_seed(0)
model, x = Model(), torch.randn(4, 4, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        for rows in x.chunk(parts):
            (model(rows)["loss"] / parts).backward()
        optimizer.step()
