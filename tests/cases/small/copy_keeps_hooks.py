"""Makes an average of the model inside the traced block, as scripts do at their first step."""

import io

import torch
from torch import nn

import ttrace

model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with ttrace.trace(model, optimizer):
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    average = torch.optim.swa_utils.AveragedModel(model)
    average(torch.randn(2, 4))

for module in average.modules():
    assert not [name for name, held in vars(module).items() if "_forward" in name and held]
saved = io.BytesIO()
torch.save(average, saved)
assert b"ttrace" not in saved.getvalue()
torch.jit.script(average.module)
