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


def live_instances(module: str, name: str, *, collect: bool = False) -> list[Any]:
    """All objects of the class `module.name`. Unless it is to `collect` first, which is slow, some
    may be garbage. `isinstance` would wake up lazy proxies."""
    kind = getattr(sys.modules.get(module), name, None)
    if kind is None:
        return []
    if collect:
        gc.collect()
    kinds, pending = set(), [kind]
    while pending:
        kinds.add(found := pending.pop())
        pending += type.__subclasses__(found)
    everything = gc.get_referrers(*kinds) if len(kinds) < 8 else gc.get_objects()
    return [value for value in everything if type(value) in kinds]


def attributes_of(module: str, name: str, *attributes: str) -> list[tuple[object, str]]:
    """Those that `module.name` has, or the module itself if `name` is empty, each with its owner."""
    owner = getattr(sys.modules.get(module), name, None) if name else sys.modules.get(module)
    return [(owner, attribute) for attribute in attributes if hasattr(owner, attribute)]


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
