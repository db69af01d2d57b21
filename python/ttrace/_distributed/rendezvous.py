"""Lets the ranks agree on how a step went, even if some never arrive.

They use the job's key-value store and no process group, so a rendezvous cannot be mistaken for
one of the job's collectives. One key holds the outcome, and the first rank to write it decides for
all: the last to arrive, one that has failed, or one that has waited long enough.
"""

import collections
import contextlib
import dataclasses
import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ttrace._distributed.store import job_store
from ttrace._distributed.world import world
from ttrace._errors import TraceError, error
from ttrace._native import capture

_WARN_SECONDS = 30  # After this, a waiting rank prints which ranks are missing.
_LINGER_SECONDS = 2
_MESSAGE_SECONDS = 600
_OK, _FAILED, _TIMEOUT = "ok", "failed", "timeout"

_key_prefixes: collections.Counter[str] = collections.Counter()


class RendezvousTimeout(TraceError):
    """Some ranks did not arrive in time. They may only be slow."""


def new_key_prefix(kind: str) -> str:
    """A new prefix for keys that is equal on all ranks, even if their folders' paths are not."""
    _key_prefixes[kind] += 1
    return f"{kind}{_key_prefixes[kind]}"


def _store_lost(failure: RuntimeError) -> TraceError:
    return error(
        "the job's key-value store was lost",
        str(failure).partition("\n")[0],
        advice="see whether a rank or the launcher has died",
    )


def set_if_absent(key: str, text: str) -> str:
    """Sets the key unless another rank has, and returns its value. Waits for no rank."""
    try:
        return job_store().compare_set(key, "", text).decode() if world()[1] > 1 else text
    except RuntimeError as failure:
        raise _store_lost(failure) from None


def from_first_rank(value: Any) -> Any:
    """What the first rank passes. Every rank must call this. A broadcast would need a device."""
    rank, ranks = world()
    key = new_key_prefix("message")
    try:
        if ranks > 1 and rank == 0:
            job_store().set(key, pickle.dumps(value))
        while rank > 0 and not job_store().check([key]):
            if _has_ended(job_store(), 0):
                raise error("the process of rank 0 has ended", advice="see that rank's output")
            time.sleep(0.01)
        value = value if rank == 0 else pickle.loads(job_store().get(key))
    except RuntimeError as failure:
        raise _store_lost(failure) from None
    # Rank 0 may host the store, and be about to exit.
    if (late := Rendezvous(key, 0, _MESSAGE_SECONDS).wait()) is not None:
        raise late
    return value


def _host_id() -> str:
    """Processes that agree on this can look one another up in /proc."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc').st_dev}"


def _start_time(pid: str) -> str | None:
    """When a process began, or None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in b"ZX" else fields[19].decode()


def publish_process_id() -> None:
    """Stores this rank's process id, so that ranks on its host can tell its death from a delay."""
    rank, ranks = world()
    if ranks > 1:
        with contextlib.suppress(OSError, RuntimeError):
            pid = os.readlink("/proc/self")
            job_store().set(f"process{rank}", f"{_host_id()} {pid} {_start_time(pid)}")


def _has_ended(store: Any, rank: int) -> bool:
    if not store.check([f"process{rank}"]):
        return False
    host, pid, start_time = store.get(f"process{rank}").decode().split()
    try:
        return host == _host_id() and _start_time(pid) != start_time
    except OSError:
        return False


@dataclasses.dataclass(frozen=True)
class Rendezvous:
    """A barrier at one point of one step. All ranks get the same error from it, or none."""

    name: str
    step: int
    timeout: float

    def report_failure(self, failure: TraceError) -> TraceError:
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

    def wait(self, ready: Callable[[], bool] = lambda: True) -> TraceError | None:
        """Waits until all ranks are here and `ready`, one has failed or died, or time is up."""
        if world()[1] == 1:
            return None
        publish_process_id()
        try:
            return self._poll(job_store(), ready)
        except RuntimeError as failure:
            return _store_lost(failure)

    def _key(self, suffix: object) -> str:
        return f"{self.name}/{self.step}/{suffix}"

    def _decide(self, store: Any, kind: str, problem: object = "") -> TraceError | None:
        proposal = f"{kind} {problem}".encode(errors="replace").decode()
        outcome = store.compare_set(self._key("outcome"), "", proposal).decode()
        kind, _, text = outcome.partition(" ")
        exception = RendezvousTimeout if kind == _TIMEOUT else TraceError
        return None if kind == _OK else exception(text)

    def _poll(self, store: Any, ready: Callable[[], bool]) -> TraceError | None:
        rank, ranks = world()
        start, pause, checked, arrived = time.monotonic(), 1e-4, 0, False
        while not store.check([self._key("outcome")]):
            waited = time.monotonic() - start
            if not arrived and ready():
                arrived = True
                store.set(f"position{rank}", self._key("arrived"))
                if store.add(self._key("arrived"), 1) == ranks:
                    break
            elif waited > self.timeout:
                self._time_out(store)
            elif int(waited) > checked:
                if checked < _WARN_SECONDS <= waited and store.add(self._key("warned"), 1) == 1:
                    text = f"ttrace: step {self.step} has ended on rank {rank}, which waits for"
                    print(f"{text} {self._missing_ranks(store)}", file=sys.stderr, flush=True)
                checked = int(waited)
                self._check_alive(store, {(rank - 1) % ranks, (rank + 1) % ranks})
            else:
                time.sleep(pause := min(1.5 * pause, 0.02))
        outcome = self._decide(store, _OK)
        if arrived:
            self._leave(store, rank, delete_keys=outcome is None)
        return outcome

    def _missing_ranks(self, store: Any) -> str:
        def is_here(key: str) -> bool:
            return store.check([key]) and store.get(key).decode() == self._key("arrived")

        ranks = range(world()[1])
        return capture.describe_ranks([rank for rank in ranks if not is_here(f"position{rank}")])

    def _time_out(self, store: Any) -> None:
        if store.add(self._key("timed out"), 1) > 1:  # One rank is enough to list the missing.
            store.wait([self._key("outcome")])
            return
        late = error(
            f"{self._missing_ranks(store)} did not reach the end of step {self.step} within "
            f"{self.timeout:g} s",
            advice="all ranks must enter the same blocks, and finish each without what another "
            "does after it; if one is only slow, raise timeout=",
        )
        self._decide(store, _TIMEOUT, late)

    def _check_alive(self, store: Any, neighbours: set[int]) -> None:
        for rank in neighbours:
            if _has_ended(store, rank):
                summary = f"the process of rank {rank} ended before step {self.step} was done"
                self._decide(store, _FAILED, error(summary, advice="see that rank's output"))

    def _leave(self, store: Any, rank: int, *, delete_keys: bool) -> None:
        """Rank 0 may host the store and be about to exit, so it lets the others read first."""
        with contextlib.suppress(RuntimeError):
            left, deadline = store.add(self._key("left"), 1), time.monotonic() + _LINGER_SECONDS
            while rank == 0 and left < store.add(self._key("arrived"), 0):
                if time.monotonic() > deadline:
                    return
                time.sleep(1e-3)
                left = store.add(self._key("left"), 0)
            if rank == 0 and delete_keys:
                for key in ("outcome", "arrived", "left"):
                    store.delete_key(self._key(key))
