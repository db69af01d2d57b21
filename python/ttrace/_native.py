"""Loads the capture module. Importing this file imports torch."""

import ctypes
import importlib.util
from typing import Any

import torch

from ttrace import _build
from ttrace._errors import error


def _load() -> Any:
    path = _build.library()
    try:
        # With torch and the core loaded first, a cached build needs no search path of its own.
        ctypes.CDLL(str(_build.installed("lib/libttrace.so")))
        spec: Any = importlib.util.spec_from_file_location(f"{__name__}._capture", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (ImportError, OSError) as failure:
        raise error(
            f"ttrace's capture code does not load beside torch {torch.__version__}",
            str(failure),
            advice=f"remove {path.parent}; ttrace then builds it anew",
        ) from None
    return module


capture = _load()
