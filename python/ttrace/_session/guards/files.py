"""Keeps the user's files as they are, in a run whose checkpoints are not written.

A script that saves also overwrites, moves and removes its older checkpoints, and may read the new
one. So what it saves goes to a file that ends with the process, and what was there before stays.
"""

import builtins
import functools
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_diverted: dict[str, str] = {}  # From the path that the script uses to the one that has the bytes.
_scratch_files: list[Any] = []  # They last as long as they are open.
_start = 0.0


def divert(path: Any) -> str:
    """Where to write in place of `path`. From now on, opening `path` opens that file."""
    if _key(path) not in _diverted:
        _scratch_files.append(tempfile.TemporaryFile())  # noqa: SIM115
        _diverted[_key(path)] = f"/proc/self/fd/{_scratch_files[-1].fileno()}"
    return _diverted[_key(path)]


def is_scratch(path: Any) -> bool:
    return path in _diverted.values()


@functools.cache
def protect_files() -> None:
    """For the rest of the process."""
    global _start
    _start = time.time() - 0.01  # A file's time stamp lags behind the clock.
    builtins.open = io.open = _guarded(_open, io.open)
    os.remove, os.unlink = (_guarded(_remove, f) for f in (os.remove, os.unlink))
    shutil.rmtree = _guarded(_remove_tree, shutil.rmtree)
    for owner, name in ((os, "rename"), (os, "replace"), (shutil, "move")):
        setattr(owner, name, _guarded(_move, getattr(owner, name)))
    for name in ("copyfile", "copy", "copy2"):
        setattr(shutil, name, _guarded(_copy, getattr(shutil, name)))


def _guarded(guard: Callable[..., Any], original: Any) -> Any:
    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        has_path = args and isinstance(args[0], (str, os.PathLike))
        has_path = has_path and not any(key.endswith(("dir_fd", "dst")) for key in kwargs)
        return guard(original, *args, **kwargs) if has_path else original(*args, **kwargs)

    return guarded


def _key(path: Any) -> str:
    return os.path.abspath(path)


def _is_old(path: Any) -> bool:
    is_file = os.path.isfile(path) or os.path.islink(path)
    return is_file and not is_scratch(path) and os.lstat(path).st_mtime < _start


def _holds_old(path: Any) -> bool:
    return _is_old(path) or (os.path.isdir(path) and any(map(_is_old, Path(path).rglob("*"))))


def _open(original: Any, file: Any, /, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if "w" in mode and "b" in mode and _is_old(file) and os.path.getsize(file) > 0:
        divert(file)
    return original(_diverted.get(_key(file), file), mode, *args, **kwargs)


def _remove(original: Any, path: Any) -> None:
    if _diverted.pop(_key(path), None) is None and not _is_old(path):
        original(path)


def _remove_tree(original: Any, path: Any, /, *args: Any, **kwargs: Any) -> None:
    if not _holds_old(path):
        original(path, *args, **kwargs)


def _copy(original: Any, source: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _key(source) not in _diverted:
        return original(source, target, *args, **kwargs)
    target = os.path.join(target, os.path.basename(source)) if os.path.isdir(target) else target
    _diverted[_key(target)] = _diverted[_key(source)]
    return target


def _move(original: Any, source: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _key(source) in _diverted:
        target = _copy(original, source, target)
        del _diverted[_key(source)]
    elif _is_old(target) and os.path.isfile(source) and not _is_old(source):
        shutil.copyfile(source, divert(target))
        os.remove(source)
    elif not _holds_old(source):
        return original(source, target, *args, **kwargs)
    return target
