"""Small jobs whose faults are easy to overlook, and their correct twins.

near_misses.py FOLDER CASE...    writes FOLDER/CASE/reference on one rank, or candidate on two
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ttrace

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CANDIDATE = RANKS > 1
CLASSES = 10


class Model(nn.Module):
    def __init__(self, has):
        super().__init__()
        self.has = has
        self.embedding = nn.Embedding(50, 32)
        self.first, self.other, self.second = (nn.Linear(32, 32) for _ in range(3))
        self.head = nn.Linear(32, CLASSES)
        if CANDIDATE and (extra := 2 * has("padded") - 7 * has("narrow")):
            self.head.weight.data = nn.functional.pad(self.head.weight.data, (0, 0, 0, extra))
            self.head.bias.data = nn.functional.pad(self.head.bias.data, (0, extra))
        if CANDIDATE and has("other-bias"):
            self.second.bias.data += 1

    def forward(self, ids, attention_mask=None, task=0):
        has = self.has
        x = self.embedding(ids)
        x = (self.other if task else self.first)(x).tanh()
        if CANDIDATE and has("fault"):
            x = torch.where(ids[..., None] > 3, -3 * x, x)  # Not where any mask hides it.
        if CANDIDATE and has("fp8"):
            x = x + (x.to(torch.float8_e4m3fn).float() - x).detach()
        y = self.head(self.second(x).tanh())
        if CANDIDATE and has("shifted"):
            y = y + 0.1 * torch.linspace(-1, 1, CLASSES)
        if has("filled"):
            fill = 5e3 if has("mildly") else -1e9
            y = y.masked_fill(torch.arange(CLASSES) >= CLASSES - 2, fill)
        if has("nan"):
            y = y * float("nan")
        return (y, 2 * y) if CANDIDATE and has("extra-output") else (y,)


class Tasks(Model):
    """Its ranks' first modules with weights differ."""

    def forward(self, ids, attention_mask=None, task=0):
        x = nn.functional.one_hot(ids % 32, 32).float()
        y = self.head((self.other if task else self.first)(x).tanh())
        return (y + 1 if CANDIDATE and self.has("fault") and task == 0 else y,)


def masks(has, ids):
    if has("additive-mask"):
        return torch.where(ids == 0, -1e4, 0.0)
    return (ids <= 3).long() if has("inverted-mask") else None


def reduce_gradients(model, has):
    for name, parameter in model.named_parameters():
        if has("tasks") and name.startswith(("first", "other")) and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if has("summed") else RANKS
    if has("no-gradient") and RANK == 1:
        model.second.weight.grad = None
    if has("wrong-gradient"):
        model.head.bias.grad *= 2


def update(model, optimizer, has, step):
    if has("clipped"):
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        nn.utils.clip_grads_with_norm_(model.parameters(), max_norm=0.01, total_norm=norm)
    if not (RANK == 1 and (has("broadcast") or (has("no-last-step") and step == 1))):
        optimizer.step()
    if CANDIDATE and (has("broadcast") or has("shared-out")):
        for number, parameter in enumerate(model.parameters()):
            dist.broadcast(parameter.data, number % 2 if has("shared-out") else 0)


def make_optimizer(model, has):
    held = list(model.parameters())
    if has("forgotten") and RANK == 1:
        held = [parameter for parameter in held if parameter is not model.second.weight]
    if has("shared-out"):
        held = held[RANK::RANKS]
    if has("two-forgotten") and CANDIDATE:
        del held[RANK]
    if has("outside"):
        held.append(nn.Parameter(torch.ones(3)))
    wrong = CANDIDATE and has("wrong-adam")
    return torch.optim.Adam(held, **({"lr": 0.1, "betas": (0.5, 0.9)} if wrong else {}))


def run(folder, has):
    torch.manual_seed(0)
    model = (Tasks if has("tasks") else Model)(has)
    optimizer = make_optimizer(model, has)
    for step in range(1 if has("one-step") else 2):
        ids = torch.randint(1, 50, (8, 12), generator=torch.Generator().manual_seed(step))
        ids[1::2, -3:] = 0
        parts = list(enumerate(ids.chunk(2)))[RANK::RANKS]
        named = None if has("outside") else optimizer
        with ttrace.trace(model, named, path=folder, steps="0:1" if has("one-step") else None):
            model.zero_grad()
            for number, part in parts:
                y = model(part, masks(has, part), number if has("tasks") else 0)[0]
                if not has("forward"):
                    loss = nn.functional.cross_entropy(y.flatten(0, 1), part.flatten() % 3)
                    (loss / len(parts)).backward()
            if CANDIDATE and not has("forward"):
                reduce_gradients(model, has)
            if not has("forward") and not has("no-optimizer"):
                update(model, optimizer, has, step)


if CANDIDATE:
    dist.init_process_group("gloo")
for case in sys.argv[2:]:
    name = "candidate" if CANDIDATE else "reference"
    run(Path(sys.argv[1], case, name), case.split("+").__contains__)
if CANDIDATE:
    dist.barrier()
