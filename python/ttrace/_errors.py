"""The package's exception, and its notices."""

import os
import sys

_printed: set[str] = set()


class TraceError(RuntimeError):
    """Tracing failed. The message says what failed, gives the evidence and names the next step."""

    __module__ = "ttrace"


def error(summary: str, *evidence: str, advice: str) -> TraceError:
    """Builds an error in the form that the native code uses."""
    return TraceError("\n".join([summary, *(f"  {line}" for line in evidence), f"help: {advice}"]))


def notice(text: str) -> None:
    """Tells the user something once, from the first rank."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        first = distributed.get_rank() == 0
    else:
        first = os.environ.get("RANK", "0") == "0"
    if first and text not in _printed:
        _printed.add(text)
        print(f"ttrace: {text}", file=sys.stderr, flush=True)
