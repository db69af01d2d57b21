"""A small GPT, its data and the command line that the cases share."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
V, D, T, B = 256, 64, 32, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.n1, self.qkv, self.proj = (
            nn.LayerNorm(D),
            nn.Linear(D, 3 * D, bias=False),
            nn.Linear(D, D),
        )
        self.n2, self.up, self.down = nn.LayerNorm(D), nn.Linear(D, 4 * D), nn.Linear(4 * D, D)

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (4, -1)).transpose(1, 2) for t in self.qkv(self.n1(x)).chunk(3, -1)
        )
        x = x + self.proj(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.down(F.gelu(self.up(self.n2(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(V, D), nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(D), nn.Linear(D, V, bias=False)
        for p in self.parameters():
            if p.dim() == 2:
                nn.init.normal_(p, std=0.02)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def batch(step):
    g = torch.Generator().manual_seed(step)
    return (
        torch.randint(V, (B, 1), generator=g)
        + torch.randint(1, 4, (B, T + 1), generator=g).cumsum(1)
    ) % V


def lm_loss(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).float().flatten(0, 1), rows[:, 1:].flatten())


def bf16():
    return torch.autocast("cpu", torch.bfloat16)


def main(train, steps=2):
    parser = argparse.ArgumentParser()
    parser.add_argument("--candidate", action="store_true")
    parser.add_argument("--bug", action="store_true")
    parser.add_argument("--steps", type=int, default=steps)
    a = parser.parse_args()
    if WORLD > 1:
        dist.init_process_group("gloo")
    train(a.candidate, a.bug, a.steps)
    if dist.is_initialized():
        dist.destroy_process_group()
