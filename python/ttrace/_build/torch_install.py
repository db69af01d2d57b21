"""Finds the installed torch without importing it. CMake runs this file as a script."""

import hashlib
import importlib.util
import json
import re
import sys
import sysconfig
from pathlib import Path

# Older releases on PyPI use libstdc++'s old string ABI, and so cannot link with the core.
OLDEST = (2, 7)


def root() -> Path | None:
    """The folder of the torch that `import torch` would load."""
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def version(torch_root: Path) -> str:
    """What `torch.__version__` would say."""
    found = re.search(r"__version__\b.*=\s*['\"](.+)['\"]", (torch_root / "version.py").read_text())
    return found[1] if found else "unknown"


def too_old(torch_root: Path) -> bool:
    """Whether the capture code is known not to fit. An unreadable version is accepted."""
    release = re.match(r"(\d+)\.(\d+)", version(torch_root))
    return release is not None and (int(release[1]), int(release[2])) < OLDEST


def tag(torch_root: Path) -> str:
    """Names a build of torch and of Python. Capture code fits only the one it was built for."""
    digest = hashlib.sha256((torch_root / "version.py").read_bytes()).hexdigest()[:8]
    return f"torch-{version(torch_root)}-{digest}-{sysconfig.get_config_var('SOABI')}"


if __name__ == "__main__":
    folder = root()
    if folder is None or too_old(folder):
        sys.exit(1)
    print(json.dumps({"root": str(folder), "tag": tag(folder)}))
