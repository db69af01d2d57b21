"""Sends a function to a new process."""

import importlib.util
import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ttrace._errors import error


class PickledFunction:
    """Only `load` imports the function's module, which therefore sees the rank's environment. A
    module that pytest imported by its path, and that has no importable name, is found too."""

    def __init__(self, function: Callable[[], object]) -> None:
        files: dict[str, str | None] = {}

        class Pickler(pickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, (FunctionType, type)):
                    module = sys.modules.get(value.__module__)
                    files[value.__module__] = getattr(module, "__file__", None)
                return NotImplemented

        stream = io.BytesIO()
        try:
            if not callable(function):
                raise TypeError(f"it is a {type(function).__name__}")
            Pickler(stream).dump(function)
        except (AttributeError, TypeError, pickle.PicklingError) as failure:
            raise error(
                "cannot send the function to other processes",
                str(failure),
                advice="define it at the top of a module, and bind arguments with functools.partial",
            ) from None
        self._pickled = stream.getvalue()
        self._files = files

    def load(self) -> Callable[[], object]:
        """The function, in the process that is to run it."""
        for name, file in self._files.items():
            if file is not None and name not in sys.modules and not _importable(name, file):
                spec: Any = importlib.util.spec_from_file_location(name, file)
                sys.modules[name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules[name])
        return _Unpickler(io.BytesIO(self._pickled)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """The usual way would import the packages above a module that is loaded already."""
        if module in sys.modules and "." not in name:
            return getattr(sys.modules[module], name)
        return super().find_class(module, name)


def _importable(name: str, file: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except ImportError:
        return False
    return spec is not None and spec.origin == file
