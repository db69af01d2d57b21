"""The model, the data and the flags that the small jobs share. None of the jobs mentions ttrace."""

import argparse
import os

import torch
from torch import nn

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WIDTH, VOCABULARY, BATCH = 64, 67, 12


def parser():
    flags = argparse.ArgumentParser()
    flags.add_argument("--bug", choices=["model", "reduction", "optimizer"])
    flags.add_argument("--dtype", choices=DTYPES, default="fp32")
    flags.add_argument("--accumulate", type=int, default=1)
    flags.add_argument("--seed", type=int, default=0, help="of the weights")
    flags.add_argument("--save", help="a folder for checkpoints")
    return flags


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class LM(nn.Module):
    def __init__(self, bug=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if bug == "model":
            self.blocks[1].norm.eps = 0.5

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def adamw(parameters, bug=None):
    return torch.optim.AdamW(parameters, 1e-2, (0.5 if bug == "optimizer" else 0.9, 0.95))


def loss_of(model, text):
    logits = model(text[:, :-1]).flatten(0, 1).float()
    return nn.functional.cross_entropy(logits, text[:, 1:].flatten())


def texts(steps=20):
    """One global batch for each step."""
    generator = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (steps, BATCH, 17), generator=generator)


def sum_instead_of_mean(group, bucket):
    """A communication hook for DDP that forgets to divide."""
    work = torch.distributed.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])
