"""Looks at the running job without importing anything that the job has not."""

import functools
import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for the class `module.name`. False if the job has not imported the module."""
    kind = getattr(sys.modules[module], name, None) if module in sys.modules else None
    return isinstance(kind, type) and isinstance(value, kind)


def live_instances(module: str, name: str) -> list[Any]:
    """All live objects of the class `module.name`. `isinstance` would wake up lazy proxies."""
    kind = getattr(sys.modules.get(module), name, None)
    if kind is None:
        return []
    gc.collect()
    everything = gc.get_objects()
    kinds = {other for other in set(map(type, everything)) if kind in other.__mro__}
    return [value for value in everything if type(value) in kinds]


def stack_frames() -> Iterator[tuple[str, FrameType]]:
    """This thread's frames with their modules' names, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


@functools.cache
def version_fact(module: str, distribution: str) -> dict[str, str]:
    """The fact `version:<module>`, if the distribution is installed."""
    from importlib import metadata

    try:
        return {f"version:{module}": metadata.version(distribution)}
    except metadata.PackageNotFoundError:
        return {}
