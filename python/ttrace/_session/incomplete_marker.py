"""The file that keeps a trace from passing while a job that outlives its failures writes it."""

import atexit
import contextlib
import os
from pathlib import Path
from typing import Any

from ttrace._distributed.world import world
from ttrace._errors import TraceError, error
from ttrace._native import capture


class Mark:
    """Written ahead of the first step, because a disk that has failed would not take it."""

    def __init__(self, folder: Path, steps: Any) -> None:
        self._rank = world()[0]
        self._path = Path(capture.new_incomplete_mark(folder, self._rank))
        self._owner: int | None = os.getpid()
        try:
            self._path.touch()
        except OSError as failure:
            raise error(
                f"cannot write to {folder}", str(failure), advice="trace to another folder"
            ) from None
        self._say(f"rank {self._rank} has not yet finished the steps {steps.begin}:{steps.end}")
        atexit.register(self.lift)  # A script may have fewer steps.

    def lift(self) -> None:
        """Removes the file, unless there has been a failure."""
        atexit.unregister(self.lift)
        if self._owner == os.getpid():
            with contextlib.suppress(OSError):
                self._path.unlink()

    def keep(self, failure: TraceError) -> None:
        """Leaves the file for good, with the reason if there is room for it."""
        self._owner = None
        reason = str(failure).partition("\nhelp: ")[0]
        self._say(f"rank {self._rank} stopped tracing: {reason}")

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._path.write_text(f"{text}\n", errors="replace")
