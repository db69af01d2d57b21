"""The process group in which the ranks compare one step. It uses the job's own backend."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ttrace._native import capture


class Communicator:
    """`close` destroys the group that `connect` made, and so frees the backend's buffers."""

    def __init__(self, chunks: list[torch.nn.Module], timeout: float) -> None:
        self.succeeded = False
        self._distributed = dist.is_available() and dist.is_initialized()
        self._device = _device(chunks) if self._distributed else torch.device("cpu")
        self._timeout = timedelta(seconds=timeout)
        self._group: Any = None

    def synchronize(self) -> Callable[[], bool]:
        """Returns a function that polls whether the device has finished the job's outstanding work.

        Collectives of two NCCL groups can deadlock if they overlap. But the job's may be waiting
        for a rank that will never come, so this thread must not be the one that waits for them.
        """
        wait = torch.get_device_module(self._device.type).synchronize
        thread = threading.Thread(target=wait, args=(self._device,), daemon=True)
        thread.start()
        return lambda: not thread.is_alive()

    def connect(self) -> object:
        """Makes the group, once all ranks are known to do so. Returns what `_core` takes for it."""
        if not self._distributed:
            return None
        self._group = dist.new_group(timeout=self._timeout, group_desc="ttrace")
        return capture.communicator_of(self._group, str(self._device), self._timeout)

    def close(self) -> None:
        group, self._group = self._group, None
        if group is None:
            return
        with contextlib.suppress(RuntimeError):
            if not self.succeeded:  # An orderly end would wait for collectives that cannot finish.
                group.abort()
            dist.destroy_process_group(group)


def _device(chunks: list[torch.nn.Module]) -> torch.device:
    """The CPU if the backend supports it, as Gloo does, and otherwise the model's device."""
    served = [entry.partition(":")[0] for entry in dist.get_backend_config().split(",")]
    if "cpu" in served:
        return torch.device("cpu")
    used = (parameter.device for chunk in chunks for parameter in chunk.parameters())
    found = next((device for device in used if device.type in served), None)
    return found or torch.device(served[0], torch.get_device_module(served[0]).current_device())
