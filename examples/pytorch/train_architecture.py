"""Trains any architecture of tiny_models.py: alone, with accumulation, under DDP or under FSDP2."""

from argparse import Namespace
from typing import Any

import job
import torch
from tiny_models import ARCHITECTURES
from tiny_training import Batch, build
from torch.distributed.fsdp import fully_shard

import ttrace


def blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The members of the outermost module lists, which are a model's layers or stages."""
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks(child)]


def parallelize(a: Namespace, model: Any) -> Any:
    """Wraps the model for FSDP2 or DDP, if there are several ranks."""
    if a.fsdp:
        # A group must have one format, and DeepSeek's router is always in FP32.
        wider = [m for m in model.modules() if any(p.dtype != a.dtype for p in m.parameters(False))]
        for module in (*wider, *blocks(model), model):
            fully_shard(module)
    elif job.RANKS > 1:
        unused = ARCHITECTURES[a.model].unused_parameters
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)
    return model


a = job.start("padded same-length fsdp eager", model="llama", micro=0)
plain = build(a.model, a.dtype, a.eager)
model = parallelize(a, plain)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step in range(a.steps):
    batch = Batch(plain, a.padded, job.generator(a, step))
    mine = batch.rows[job.RANK :: job.RANKS]
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        loss = batch.backward(model, mine, a.micro, a.same_length, job.RANKS)
        optimizer.step()
    job.report(step, loss)
job.finish()
