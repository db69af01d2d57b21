"""A data-parallel job that is small enough to be forked hundreds of times."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Optimizers import it, which no fork should have to repeat.
import torch.distributed as dist
from torch import nn

import ttrace._session.block  # noqa: F401

BLAME = ("2", "gradients")


class Training:
    """With `buggy`, the last layer's gradient is doubled, which ttrace blames as `BLAME`."""

    def __init__(self, width: int = 32) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 8))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self._width = width

    def step(self, number: int, buggy: bool = False) -> None:
        """This rank's share of one batch."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        batch = torch.randn(16, self._width, generator=torch.Generator().manual_seed(number))
        self.optimizer.zero_grad()
        self.model(batch.chunk(ranks)[rank]).square().mean().backward()
        for parameter in self.model.parameters() if ranks > 1 else ():
            dist.all_reduce(parameter.grad.div_(ranks))
        if buggy:
            self.model[2].weight.grad *= 2
        self.optimizer.step()


def fork_ranks(body: Callable[[int], Any], ranks: int, scratch: Path) -> list[int]:
    """Runs `body(rank)` in new processes, with no launcher to end the others when one fails.
    `scratch` is a new folder for their store and their output."""
    scratch.mkdir()
    sys.stdout.flush()
    return [os.fork() or _run_rank(body, rank, ranks, scratch) for rank in range(ranks)]


def _run_rank(body: Callable[[int], Any], rank: int, ranks: int, scratch: Path) -> int:
    status = 1
    try:
        with (scratch / f"{rank}.log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        # torch's own log of the last 2,000 collectives would look like a leak.
        os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE="0")
        torch.set_num_threads(1)
        if ranks > 1:
            options = {"rank": rank, "world_size": ranks, "timeout": timedelta(minutes=10)}
            dist.init_process_group("gloo", f"file://{scratch}/store", **options)
        body(rank)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def wait_for(processes: list[int], seconds: float = 120) -> list[int | None]:
    """Each one's exit status, or minus its signal. None for one that hung, and was killed."""
    deadline = time.monotonic() + seconds
    statuses: list[int | None] = []
    for process in processes:
        while (ended := os.waitpid(process, os.WNOHANG))[0] == 0 and time.monotonic() < deadline:
            time.sleep(0.005)
        if ended[0] == 0:
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
        statuses.append(os.waitstatus_to_exitcode(ended[1]) if ended[0] else None)
    return statuses
