"""Lets the ranks agree on how a step went, even if some never come.

They meet in the job's key-value store and use no process group, so a meeting cannot be mistaken for
one of the job's collectives. One key holds the outcome, and the first rank to write it decides for
all: the last to arrive, one that has failed, or one that has waited long enough.
"""

import collections
import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ttrace._distributed.store import job_store
from ttrace._distributed.world import world
from ttrace._errors import TraceError, error
from ttrace._native import capture

_PATIENCE_SECONDS = 30  # Until a waiting rank says for whom.
_LINGER_SECONDS = 2
_FINE, _FAILED, _LATE = "fine", "failed", "late"

_series: collections.Counter[str] = collections.Counter()


class LateError(TraceError):
    """Some ranks did not come in time, and may be well all the same."""


def new_series(kind: str) -> str:
    """Names a series of meetings alike on all ranks, whose paths may differ."""
    _series[kind] += 1
    return f"{kind}{_series[kind]}"


def _lost(failure: RuntimeError) -> TraceError:
    return error(
        "the job's key-value store was lost",
        str(failure).partition("\n")[0],
        advice="see whether a rank or the launcher has died",
    )


def first_said(key: str, text: str) -> str:
    """What the first rank to call this with the key passed. None waits for another."""
    try:
        return job_store().compare_set(key, "", text).decode() if world()[1] > 1 else text
    except RuntimeError as failure:
        raise _lost(failure) from None


def _machine() -> str:
    """Processes that agree on this can look one another up in /proc."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc').st_dev}"


def _birth(pid: str) -> str | None:
    """When a process began, or None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in b"ZX" else fields[19].decode()


def introduce() -> None:
    """Says which process this rank is, so that its neighbours can tell its death from a delay."""
    rank, ranks = world()
    if ranks > 1:
        with contextlib.suppress(OSError, RuntimeError):
            pid = os.readlink("/proc/self")
            job_store().set(f"process{rank}", f"{_machine()} {pid} {_birth(pid)}")


def _has_ended(store: Any, rank: int) -> bool:
    if not store.check([f"process{rank}"]):
        return False
    machine, pid, birth = store.get(f"process{rank}").decode().split()
    try:
        return machine == _machine() and _birth(pid) != birth
    except OSError:
        return False


@dataclasses.dataclass(frozen=True)
class Meeting:
    """One point of one step. Both ways to take part give every rank the same error, or none."""

    name: str
    step: int
    timeout: float

    def excuse(self, failure: TraceError) -> TraceError:
        """Tells the others of this rank's failure, and waits for none of them."""
        rank, ranks = world()
        if ranks == 1:
            return failure
        own = TraceError(f"rank {rank}: {failure}")
        own.__cause__ = failure.__cause__
        try:
            agreed = self._decide(job_store(), _FAILED, own)
        except RuntimeError:
            return own
        return agreed if type(agreed) is TraceError and str(agreed) != str(own) else own

    def attend(self, ready: Callable[[], bool] = lambda: True) -> TraceError | None:
        """Waits until all ranks are here and `ready`, one has failed or died, or time is up."""
        if world()[1] == 1:
            return None
        introduce()
        try:
            return self._wait(job_store(), ready)
        except RuntimeError as failure:
            return _lost(failure)

    def _key(self, suffix: object) -> str:
        return f"{self.name}/{self.step}/{suffix}"

    def _decide(self, store: Any, kind: str, problem: object = "") -> TraceError | None:
        proposal = f"{kind} {problem}".encode(errors="replace").decode()
        outcome = store.compare_set(self._key("outcome"), "", proposal).decode()
        kind, _, text = outcome.partition(" ")
        return None if kind == _FINE else (LateError if kind == _LATE else TraceError)(text)

    def _wait(self, store: Any, ready: Callable[[], bool]) -> TraceError | None:
        rank, ranks = world()
        start, pause, looked, arrived = time.monotonic(), 1e-4, 0, False
        while not store.check([self._key("outcome")]):
            waited = time.monotonic() - start
            if not arrived and ready():
                arrived = True
                store.set(f"place{rank}", self._key("arrived"))
                if store.add(self._key("arrived"), 1) == ranks:
                    break
            elif waited > self.timeout:
                self._give_up(store)
            elif int(waited) > looked:
                if looked < _PATIENCE_SECONDS <= waited and store.add(self._key("told"), 1) == 1:
                    text = f"step {self.step} has ended on rank {rank}, which waits for"
                    print(f"ttrace: {text} {self._absent(store)}", file=sys.stderr, flush=True)
                looked = int(waited)
                self._look_for_deaths(store, {(rank - 1) % ranks, (rank + 1) % ranks})
            else:
                time.sleep(pause := min(1.5 * pause, 0.02))
        outcome = self._decide(store, _FINE)
        if arrived:
            self._leave(store, rank, tidy=outcome is None)
        return outcome

    def _absent(self, store: Any) -> str:
        def is_here(key: str) -> bool:
            return store.check([key]) and store.get(key).decode() == self._key("arrived")

        ranks = range(world()[1])
        return capture.describe_ranks([rank for rank in ranks if not is_here(f"place{rank}")])

    def _give_up(self, store: Any) -> None:
        if store.add(self._key("given up"), 1) > 1:  # One rank is enough to call the roll.
            store.wait([self._key("outcome")])
            return
        late = error(
            f"{self._absent(store)} did not reach the end of step {self.step} within "
            f"{self.timeout:g} s",
            advice="all ranks must enter the same blocks, and finish each without what another "
            "does after it; if one is only slow, raise timeout=",
        )
        self._decide(store, _LATE, late)

    def _look_for_deaths(self, store: Any, neighbours: set[int]) -> None:
        for rank in neighbours:
            if _has_ended(store, rank):
                summary = f"the process of rank {rank} ended before step {self.step} was done"
                self._decide(store, _FAILED, error(summary, advice="see that rank's output"))

    def _leave(self, store: Any, rank: int, *, tidy: bool) -> None:
        """Rank 0 may keep the store and be about to exit, so it lets the others read first."""
        with contextlib.suppress(RuntimeError):
            left, deadline = store.add(self._key("left"), 1), time.monotonic() + _LINGER_SECONDS
            while rank == 0 and left < store.add(self._key("arrived"), 0):
                if time.monotonic() > deadline:
                    return
                time.sleep(1e-3)
                left = store.add(self._key("left"), 0)
            if rank == 0 and tidy:
                for key in ("outcome", "arrived", "left"):
                    store.delete_key(self._key(key))
