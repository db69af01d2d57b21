"""Replaces an attribute for a while."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()

# Wraps a hook, so that what it raises is kept from the job.
Shield = Callable[[Callable[..., Any]], Callable[..., Any]]


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Afterwards, an attribute that came from the owner's class does so again."""
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if own is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
