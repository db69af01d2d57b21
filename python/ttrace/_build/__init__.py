"""Finds the capture code for the installed torch, and compiles it if there is none yet."""

import fcntl
import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from ttrace._build import torch_install
from ttrace._errors import TraceError, error

_FILE = "_capture.so"


def installed(relative: str) -> Path:
    """A file that CMake installed. An editable install keeps those apart from the Python files."""
    paths = [Path(folder, relative) for folder in sys.modules["ttrace"].__path__]
    return next((path for path in paths if path.exists()), paths[0])


def library() -> Path:
    """The capture module for this Python's torch. Several processes may ask at once."""
    torch_root = torch_install.root()
    if torch_root is None:
        raise error(f"{sys.executable} has no torch", advice="install torch, then run this again")
    if torch_install.too_old(torch_root):
        raise error(
            f"ttrace cannot trace torch {torch_install.version(torch_root)}",
            f"{sys.executable} finds it in {torch_root}",
            advice="install torch {}.{} or newer".format(*torch_install.OLDEST),
        )
    tag = torch_install.tag(torch_root)
    shipped = installed(f"lib/{tag}/{_FILE}")
    if shipped.exists():
        return shipped

    sources = sorted(installed("native/src").rglob("*.cpp"))
    digest = hashlib.sha256()
    for path in [*sources, *sorted(installed("native").rglob("*.h"))]:
        digest.update(path.read_bytes())
    target = _cache() / f"{tag}-{digest.hexdigest()[:12]}" / _FILE
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_name("lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not target.exists():
                _compile(sources, torch_root, tag, target)
    except OSError as failure:
        raise error(
            f"cannot build ttrace's capture code in {target.parent}",
            str(failure),
            advice="install a C++20 compiler (`apt-get install g++`) or name one in CXX, and "
            "set TTRACE_CACHE if that folder is not writable",
        ) from None
    return target


def _cache() -> Path:
    if folder := os.environ.get("TTRACE_CACHE"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ttrace")


def _compile(sources: list[Path], torch_root: Path, tag: str, target: Path) -> None:
    print(f"ttrace: building the capture code for {tag}; this happens once", file=sys.stderr)
    # One translation unit, because parsing torch's headers is most of the work.
    unit = target.with_name("capture.cpp")
    unit.write_text("".join(f'#include "{source}"\n' for source in sources))
    headers = [torch_root / "include", torch_root / "include/torch/csrc/api/include"]
    headers.append(Path(sysconfig.get_path("include")))
    unfinished = target.with_suffix(".tmp")
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O1", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
        *(f"-I{installed(folder)}" for folder in ("native/include", "native/src/hooks")),
        *(f"-isystem{folder}" for folder in headers),
        *(str(unit), "-o", str(unfinished)),
        *(f"-L{folder}" for folder in (installed("lib"), torch_root / "lib")),
        *("-lttrace", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        log = target.with_name("build.log")
        log.write_text(f"{shlex.join(command)}\n{result.stderr}")
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise error(
            f"ttrace's capture code does not compile against {tag}",
            *errors[:3],
            f"the whole output is in {log}",
            advice="it needs GCC 12 or newer (name it in CXX), Python's headers (`apt-get install "
            "python3-dev`) and a supported torch; then run the ttrace command again",
        )
    unfinished.replace(target)


def main() -> None:
    """Builds ahead of a job. The job may use another Python, so a missing torch is not an error."""
    try:
        if torch_install.root() is not None:
            library()
    except TraceError as problem:
        sys.exit(f"error: {problem}")
