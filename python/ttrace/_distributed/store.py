"""The job's c10d key-value store, under a prefix of ttrace's own."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

FILE_SECONDS = 30.0


def job_store() -> Any:
    """Its calls raise `RuntimeError` rather than hang. Do not keep it past a block."""
    c10d: Any = dist.distributed_c10d
    whole = c10d._get_default_store()
    store = c10d.PrefixStore(f"ttrace/{_attempt(os.getpid())}", whole)
    in_file = type(store._underlying_non_prefix_store).__name__ == "FileStore"
    return _StoreWithTimeout(store) if in_file else store


@functools.cache
def _attempt(_pid: int) -> int:
    """torchrun keeps one store over all restarts. Each node's agent counts those on its own, so on
    several nodes each rank counts its starts in the store."""
    if os.environ.get("GROUP_WORLD_SIZE", "1") == "1":
        return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    return dist.distributed_c10d._get_default_store().add(f"ttrace/starts/{dist.get_rank()}", 1)


class _StoreWithTimeout:
    """torch's `FileStore` reads for ever if a rank was killed in the middle of a write. So each call
    runs on a thread that can be abandoned."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: _call_with_timeout(getattr(self._store, name), *arguments)


def _call_with_timeout(call: Callable[..., Any], *arguments: Any) -> Any:
    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            answer.set_result(call(*arguments))
        except Exception as failure:
            answer.set_exception(RuntimeError(str(failure)))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(FILE_SECONDS)
    if not answer.done():
        raise RuntimeError(f"its file gave no answer within {FILE_SECONDS:g} s")
    return answer.result()
