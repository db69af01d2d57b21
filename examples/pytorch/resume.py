"""Trains a small model, and saves a checkpoint after two steps or resumes from it.

ttrace check --step-offset 2 --reference 'python resume.py --save ck.pt' --candidate 'python resume.py --resume ck.pt'
"""

import argparse

import torch
from torch import nn

import ttrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--save")
parser.add_argument("--resume")
parser.add_argument("--forget", choices=["weights", "optimizer", "schedule", "data", "random"])
a = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.25), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 6))
data, first = torch.randn(10, 8, 16), 0
parts = {"weights": model, "optimizer": optimizer, "schedule": schedule}

if a.resume:
    checkpoint = torch.load(a.resume)
    for name, part in parts.items():
        if name != a.forget:
            part.load_state_dict(checkpoint[name])
    optimizer.param_groups[0]["lr"] = checkpoint["optimizer"]["param_groups"][0]["lr"]
    if a.forget != "random":
        torch.set_rng_state(checkpoint["random"])
    if a.forget != "data":
        first = checkpoint["data"]

for step in range(first, len(data)):
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        model(data[step]).square().mean().backward()
        optimizer.step()
    schedule.step()
    if a.save and step == 1:
        checkpoint = {name: part.state_dict() for name, part in parts.items()}
        torch.save(checkpoint | {"random": torch.get_rng_state(), "data": step + 1}, a.save)
