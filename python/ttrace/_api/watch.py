"""`ttrace.watch`. It imports torch only when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Protocol

from ttrace._errors import error

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch


class Watch(Protocol):
    """What `ttrace.watch` returns."""

    @property
    def finding(self) -> str | None:
        """What it has found, the same on every rank. It stops checking once it has."""

    def remove(self) -> None:
        """Ends the watch. Call it on all ranks."""


def watch(
    model: torch.nn.Module | Sequence[torch.nn.Module],
    optimizer: object,
    *,
    every: int = 100,
    on_error: Literal["raise", "continue"] = "raise",
) -> Watch:
    """Checks, for a whole training run, that the ranks' replicas of each weight stay equal.

    Call it once on every rank, after the model is wrapped and the optimizer made. It writes no
    trace, and changes no result.

    Args:
        model: A module, wrapped or not, or the list of this rank's pipeline chunks.
        optimizer: The optimizer whose steps it counts. All ranks must step it together.
        every: The number of steps from one check to the next. The first is before step 0.
        on_error: If replicas have parted, "raise" has `optimizer.step()` raise `TraceError` on all
            ranks, before it changes anything. "continue" prints the finding, and training goes on.

    Raises:
        TraceError: An argument is malformed.
    """
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise error(f"{every!r} is no number of steps", advice="give every= a whole number above 0")
    if on_error not in ("raise", "continue"):
        raise error(f"{on_error!r} is no value of on_error", advice='use "raise" or "continue"')
    if not callable(getattr(optimizer, "step", None)):
        raise error(
            "the second argument of ttrace.watch is no optimizer",
            f"it is a {type(optimizer).__name__}, which has no step()",
            advice="pass the optimizer that the script steps",
        )
    from ttrace._api.replica_watch import ReplicaWatch

    return ReplicaWatch(model, optimizer, every, raises=on_error == "raise")
