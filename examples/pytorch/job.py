"""What the scripts in this folder share. Each runs alone, or under torchrun: on CPUs with Gloo,
or, if it has the flag --cuda, on GPUs with NCCL."""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def start(switches: str = "", **defaults: Any) -> argparse.Namespace:
    """Parses the flags, joins the other ranks and seeds torch."""
    parser = argparse.ArgumentParser()
    parser.set_defaults(cuda=False)
    for name in f"bf16 {switches}".split():
        parser.add_argument(f"--{name}", action="store_true")
    for name, default in ({"steps": 2, "seed": 0, "bug": ""} | defaults).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    a = parser.parse_args()
    a.device = "cuda" if a.cuda else "cpu"
    a.dtype = torch.bfloat16 if a.bf16 else torch.float32
    torch.set_num_threads(1)
    if a.cuda:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    if RANKS > 1:
        dist.init_process_group("nccl" if a.cuda else "gloo")
    torch.manual_seed(a.seed)
    return a


def report(step: int, loss: Any) -> None:
    """Prints the mean of the ranks' losses."""
    mean = torch.as_tensor(loss).detach().double() / RANKS
    if RANKS > 1:
        dist.all_reduce(mean)
    if RANK == 0:
        print(f"step {step}: loss {mean.item()}", flush=True)


def finish() -> None:
    if RANKS > 1:
        dist.barrier()
        dist.destroy_process_group()


def generator(a: argparse.Namespace, step: int) -> torch.Generator:
    """The source of a step's data, the same on every rank."""
    return torch.Generator().manual_seed(1000 * a.seed + step)
