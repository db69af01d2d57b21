"""The job's default process group."""

from typing import Any

import torch.distributed as dist


def world() -> tuple[int, int]:
    """This process's rank and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def from_first_rank(value: Any) -> Any:
    """What the first rank passes. Every rank must call this."""
    box = [value]
    if world()[1] > 1:
        dist.broadcast_object_list(box)
    return box[0]
