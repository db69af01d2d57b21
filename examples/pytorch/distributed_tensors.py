"""A small transformer under DTensor's tensor and sequence parallelism, or in a pipeline."""

from argparse import Namespace
from typing import Any

import job
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp

import ttrace

VOCAB, WIDTH, LAYERS = 61, 48, 4  # The vocabulary does not divide evenly.


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = (f(x).unflatten(-1, (-1, 12)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 75), nn.GELU(), nn.Linear(75, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleDict({str(i): Block() for i in range(LAYERS)})
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embedding(x) if self.embedding else x
        for layer in self.layers.values():
            x = layer(x)
        return self.head(self.norm(x)) if self.head else x


class MislabelGradient(torch.autograd.Function):
    """Takes a partial gradient for a replicated one, so that nothing reduces it."""

    @staticmethod
    def forward(ctx: Any, x: DTensor) -> DTensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> DTensor:
        return DTensor.from_local(gradient.to_local(), gradient.device_mesh, [Replicate()])


def shard(model: nn.Module, sequence: bool, device: str) -> None:
    between = Shard(1) if sequence else Replicate()
    plan = {
        "embedding": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "layers.*.attention": tp.PrepareModuleInput(
            input_layouts=between, desired_input_layouts=Replicate()
        ),
        "layers.*.attention.[qkv]": tp.ColwiseParallel(),
        "layers.*.attention.out": tp.RowwiseParallel(output_layouts=between),
        "layers.*.mlp.0": tp.ColwiseParallel(input_layouts=between, use_local_output=False),
        "layers.*.mlp.2": tp.RowwiseParallel(output_layouts=between),
        "head": tp.ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    if sequence:
        plan |= {"layers.*.norm?": tp.SequenceParallel(), "norm": tp.SequenceParallel()}
    tp.parallelize_module(model, init_device_mesh(device, (job.RANKS,)), plan)


def build(a: Namespace) -> Model:
    torch.manual_seed(a.seed)
    return Model().to(a.device, a.dtype)


def cut(a: Namespace, index: int, count: int) -> pipelining.PipelineStage:
    part = build(a)
    for i in range(LAYERS):
        if i * count // LAYERS != index or (a.bug == "dropped-layer" and i == 2):
            del part.layers[str(i)]
    if index > 0:
        part.embedding = None
    if index < count - 1:
        part.norm = part.head = None
    return pipelining.PipelineStage(part, index, count, torch.device(a.device))


def loss_of(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


a = job.start("cuda tp sp", pipeline="")
if a.pipeline:
    count = job.RANKS * (2 if a.pipeline == "Interleaved1F1B" else 1)
    stages = [cut(a, index, count) for index in range(job.RANK, count, job.RANKS)]
    kind = getattr(pipelining, f"Schedule{a.pipeline}")
    schedule = kind(stages if len(stages) > 1 else stages[0], 4, loss_fn=loss_of)
    chunks = [stage.submod for stage in stages]
else:
    chunks = [build(a)]
    if a.tp:
        shard(chunks[0], a.sp, a.device)
    if a.bug == "partial-as-replicated":
        chunks[0].head.register_forward_pre_hook(lambda _, xs: MislabelGradient.apply(*xs))
parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
optimizer = torch.optim.AdamW(parameters, lr=1e-3, foreach=False)
for step in range(a.steps):
    rows = torch.randint(VOCAB, (4, 13), generator=job.generator(a, step)).to(a.device)
    tokens, labels = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
    with ttrace.trace(chunks, optimizer):
        optimizer.zero_grad()
        if not a.pipeline:
            loss = loss_of(chunks[0](tokens), labels)
            loss.backward()
        elif job.RANK == 0:
            schedule.step(tokens)
        else:
            schedule.step(target=labels)
        optimizer.step()
    if not a.pipeline:
        job.report(step, loss)
job.finish()
