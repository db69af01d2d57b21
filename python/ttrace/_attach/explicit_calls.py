"""Tells whether a script calls `ttrace.trace` or `ttrace.calibrate`, before it gets there.

A script may warm up first, so waiting for its call of `ttrace.trace` would not do. Importing
ttrace does not tell either: a script may only use `ttrace.tap`.
"""

import itertools
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType

from ttrace._introspect import stack_frames

_ENTRY_POINTS = {"trace", "calibrate"}


def in_running_code() -> bool:
    """Looks at the code on this thread's stack, which includes the whole main script."""
    return any(not _is_ours(name) and _calls_ttrace(frame.f_code) for name, frame in stack_frames())


def in_loaded_code() -> bool:
    """Also reads the project's own modules, and the libraries that have imported ttrace."""
    import sysconfig

    package = sys.modules["ttrace"]
    handles = {id(package), *(id(getattr(package, name)) for name in _ENTRY_POINTS)}
    standard = sysconfig.get_path("stdlib")
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
        file = names.get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or _is_ours(names.get("__name__")):
            continue
        library = file.startswith(standard) or "-packages/" in file
        if (not library or not handles.isdisjoint(map(id, list(names.values())))) and _in_file(
            file
        ):
            return True
    return in_running_code()


def _is_ours(module_name: object) -> bool:
    return str(module_name).partition(".")[0] == "ttrace"


def _in_file(file: str) -> bool:
    try:
        with open(file, "rb") as stream:
            source = stream.read()
        return b"ttrace" in source and _calls_ttrace(compile(source, file, "exec"))
    except (OSError, SyntaxError, ValueError):
        return False


def _calls_ttrace(code: CodeType) -> bool:
    """Whether the code takes an entry point from ttrace itself. `torch.trace` is none."""
    parts = list(_nested(code))
    names = {name for part in parts for name in part.co_names}
    if "ttrace" not in names or _ENTRY_POINTS.isdisjoint(names):
        return False
    import dis

    steps = [step for part in parts for step in dis.get_instructions(part)]
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    aliases, imported = {"ttrace"}, None
    for before, step in itertools.pairwise(steps):
        if before.opname == "IMPORT_NAME":
            imported = before.argval
            if imported == "ttrace" and step.opname.startswith("STORE_"):
                aliases.add(step.argval)
        if step.opname == "IMPORT_FROM" and imported == "ttrace" and step.argval in _ENTRY_POINTS:
            return True
    return any(
        step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        and step.argval in _ENTRY_POINTS
        # Some instructions load two names at once.
        and (before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,))
        in [(a,) for a in aliases]
        for before, step in itertools.pairwise(steps)
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
