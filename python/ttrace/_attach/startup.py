"""What ttrace-attach.pth runs as Python starts, if TTRACE_DIR is set. It does not import torch:
the process may be a launcher, or may have to set variables first."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from ttrace._attach import explicit_calls

# Set while ttrace is attached to this process, or waits for torch in order to attach.
_detach: Callable[[], None] | None = None


def start() -> None:
    """Attaches as soon as torch is imported, in a job that a ttrace command has started."""
    global _detach
    _cross_launcher()
    folder = os.environ.get("TTRACE_DIR")
    # A TTRACE_DIR that was set by hand must not make every training job end after two steps.
    # A command's own ends in "/.", and a node that cannot see that folder must say so.
    if _detach is not None or not folder:
        return
    if not folder.endswith("/.") and not os.path.isfile(f"{folder}/run.json"):
        return
    if "torch" in sys.modules:
        _attach(Path(folder).absolute())
    else:
        finder = _TorchFinder(Path(folder).absolute())
        sys.meta_path.insert(0, finder)
        _detach = finder.remove


def _cross_launcher() -> None:
    """DeepSpeed's launcher hands other nodes only the variables whose names begin as it expects."""
    if carried := os.environ.get("PYTHON_TTRACE_DIR"):
        os.environ.setdefault("TTRACE_DIR", carried)
    elif "TTRACE_DIR" in os.environ and any(
        os.path.basename(word) in ("deepspeed", "ds", "deepspeed.launcher.runner")
        for word in sys.orig_argv[1:3]
    ):
        os.environ["PYTHON_TTRACE_DIR"] = os.environ["TTRACE_DIR"]


def detach() -> None:
    """Stops attaching, because the script calls ttrace itself."""
    global _detach
    undo, _detach = _detach, None
    if undo is not None:
        undo()


def _attach(folder: Path) -> None:
    global _detach
    import json

    # A rank may receive before its first step what another sends inside its own.
    run = folder / "run.json"
    asked = json.loads(run.read_bytes()) if run.is_file() else {}
    if asked.get("exact"):
        from ttrace._session import exact

        exact.start()
    if not explicit_calls.in_running_code():
        from ttrace._attach.attachment import Attachment
        from ttrace._attach.forward_only import ForwardOnly

        _detach = (ForwardOnly if asked.get("forward_only") else Attachment)(folder, detach).detach


class _TorchFinder:
    """Lets the other finders find torch, and steps in once it has been imported."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                detach()
                _attach(self._folder)

        loader.exec_module = exec_module
