"""Two ways to reduce over ranks: Gloo for the jobs, and threads for the oracle."""

import threading
from typing import Protocol

import torch
import torch.distributed as dist


class Group(Protocol):
    """One rank's view of its group."""

    rank: int

    def reduce(self, x: torch.Tensor, maximum: bool = False) -> torch.Tensor:
        """The sum or the maximum over the ranks, as a new tensor."""


class GlooGroup:
    """The job's processes."""

    def __init__(self, ranks: int) -> None:
        if ranks > 1:
            dist.init_process_group("gloo")
        self.rank = dist.get_rank() if ranks > 1 else 0

    def reduce(self, x: torch.Tensor, maximum: bool = False) -> torch.Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM)
        return x


class ThreadGroup:
    """One of two threads that share `slots` and `barrier`. Two terms have only one sum."""

    def __init__(
        self, rank: int, slots: dict[int, torch.Tensor], barrier: threading.Barrier
    ) -> None:
        self.rank, self.slots, self.barrier = rank, slots, barrier

    def reduce(self, x: torch.Tensor, maximum: bool = False) -> torch.Tensor:
        self.slots[self.rank] = x
        self.barrier.wait()
        result = (torch.maximum if maximum else torch.add)(self.slots[0], self.slots[1])
        self.barrier.wait()
        return result
