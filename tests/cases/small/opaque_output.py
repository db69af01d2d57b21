import sys

import torch
from torch import nn

import ttrace


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_std = nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x):
        mean, log_std = self.mean(x), self.log_std(x)
        if "--bug" in sys.argv:
            mean = -100 * mean
        return torch.distributions.Normal(mean, log_std.exp())


torch.manual_seed(0)
model = Policy()
for _ in range(2):
    with ttrace.trace(model), torch.no_grad():
        model(torch.randn(8, 16))
