"""Marks a trace as incomplete under `on_error="continue"`."""

import atexit
import contextlib
import os
from pathlib import Path
from typing import Any

from ttrace._distributed.world import world
from ttrace._errors import TraceError, error
from ttrace._native import capture


class IncompleteMarker:
    """Written before the first step, because a disk that fails later could not take it."""

    def __init__(self, folder: Path, steps: Any) -> None:
        self._rank = world()[0]
        self._path = Path(capture.new_incomplete_marker(folder, self._rank))
        self._owner: int | None = os.getpid()
        try:
            self._path.touch()
        except OSError as failure:
            raise error(
                f"cannot write to {folder}", str(failure), advice="trace to another folder"
            ) from None
        self._write(f"rank {self._rank} has not yet finished the steps {steps.begin}:{steps.end}")
        atexit.register(self.remove)  # A script may have fewer steps.

    def remove(self) -> None:
        """Removes the file, unless there has been a failure."""
        atexit.unregister(self.remove)
        if self._owner == os.getpid():
            with contextlib.suppress(OSError):
                self._path.unlink()

    def keep(self, failure: TraceError) -> None:
        """Leaves the file for good, with the reason if there is room for it."""
        self._owner = None
        reason = str(failure).partition("\nhelp: ")[0]
        self._write(f"rank {self._rank} stopped tracing: {reason}")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._path.write_text(f"{text}\n", errors="replace")
