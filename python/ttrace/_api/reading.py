"""Reads a trace's tensors, reassembled from their shards."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy.typing
    import torch

    from ttrace._core import Reader


class Trace:
    """A recorded trace, from `ttrace.open`. Where `step` is left out, it is the trace's first."""

    def __init__(self, path: Path, reader: Reader) -> None:
        self.path = path
        self.steps = tuple(reader.steps())
        self._reader = reader
        self._lock = threading.Lock()  # The reader is not thread-safe, and releases the GIL.

    def __repr__(self) -> str:
        return f"<ttrace.Trace of {self.path}, steps {list(self.steps)}>"

    def names(self, pattern: str = "", *, step: int | None = None) -> list[str]:
        """The tensors in execution order, or those that a pattern of `ttrace show` selects."""
        with self._lock:
            return self._reader.names(self._step(step), pattern)

    def microbatches(self, *, step: int | None = None) -> int:
        """How many microbatches a step has, over all data-parallel replicas."""
        with self._lock:
            return self._reader.microbatches(self._step(step))

    def tensor(
        self,
        name: str,
        *,
        step: int | None = None,
        microbatch: int | None = None,
        replica: int | None = None,
    ) -> torch.Tensor:
        """A new CPU tensor with the whole of what the ranks hold in shards.

        Stored values come bit for bit, in their dtype. Sums of shards and FP8 come as float32.

        Args:
            name: One of `names()`, such as "mlp.up:output" or "mlp.up.weight:gradient".
            step: One of `steps`.
            microbatch: Needed for an activation if the step has several.
            replica: Needed if ranks hold different values for the same part.

        Raises:
            TraceError: There is no such tensor, a choice is needed, or its layout is unknown.
        """
        import torch

        with self._lock:
            whole = self._reader.read(name, self._step(step), microbatch, replica, False)
        dtype = getattr(torch, whole.dtype)
        if 0 in whole.shape:
            return torch.empty(whole.shape, dtype=dtype)
        return torch.frombuffer(whole, dtype=dtype).reshape(whole.shape)

    def numpy(
        self,
        name: str,
        *,
        step: int | None = None,
        microbatch: int | None = None,
        replica: int | None = None,
    ) -> numpy.typing.NDArray[Any]:
        """As `tensor`, and without torch. NumPy has no bfloat16, so that comes as float32."""
        import numpy

        with self._lock:
            whole = self._reader.read(name, self._step(step), microbatch, replica, True)
        return numpy.frombuffer(memoryview(whole), whole.dtype).reshape(whole.shape)

    def _step(self, step: int | None) -> int:
        return self.steps[0] if step is None else step


def open(
    path: str | os.PathLike[str],
    *,
    reference: str | os.PathLike[str] | None = None,
    rules: str | os.PathLike[str] | None = None,
) -> Trace:
    """Opens a trace for reading its tensors.

    Args:
        path: The trace's folder.
        reference: The trace against which to infer the layouts that no framework declares. Names,
            microbatches and the shapes of activations are then the reference's.
        rules: A rules file, for its renames and layouts.

    Raises:
        TraceError: A folder holds no trace, or the rules file is malformed.
    """
    from ttrace import _core

    folder = Path(path).absolute()
    other = None if reference is None else Path(reference).absolute()
    return Trace(folder, _core.Reader(folder, other, rules))
