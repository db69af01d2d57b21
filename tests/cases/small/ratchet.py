import sys

import torch
from torch import nn

import ttrace


class Rotate(nn.Module):
    """Turns pairs of features by an angle that grows with the layer's number."""

    def __init__(self, layer):
        super().__init__()
        self.angle = layer**2 * (0.0025 if "--bug" in sys.argv else 0.001)

    def forward(self, x):
        a, b = x.float().chunk(2, -1)
        cos, sin = torch.tensor(self.angle).cos(), torch.tensor(self.angle).sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), *map(Rotate, range(12)), nn.Linear(64, 16)).bfloat16()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(2):
    x, y = torch.randn(128, 64).bfloat16(), torch.randint(16, (128,))
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x).float(), y).backward()
        optimizer.step()
