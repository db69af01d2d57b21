"""Runs the real `ttrace check`, with its jobs forked from a server that has made their imports."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from setups import Setup

from ttrace._build import installed

HERE = Path(__file__).resolve().parent
SUPPORT = HERE.parents[1] / "tests/support"
JOB = HERE / "job.py"
# Fewer than the tests' server has, since each import makes every fork dearer.
IMPORTS = ["torch", "torch._dynamo", "ttrace._session.block", "draw", "training"]


@contextlib.contextmanager
def fork_server() -> Iterator[str]:
    """Gives the server's address."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/socket"
        with subprocess.Popen(
            [sys.executable, SUPPORT / "warm_server.py", address, *IMPORTS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": str(HERE)},
        ) as server:
            if b"ready\n" not in iter(server.stdout.readline, b""):
                raise RuntimeError("the fork server did not start")
            yield address


def plain_command(ranks: int, role: str, number: int) -> str:
    """A job as a user would start it."""
    launcher = "python" if ranks == 1 else f"torchrun --standalone --nproc-per-node {ranks}"
    return f"{launcher} {shlex.quote(os.path.relpath(JOB))} {role} {number}"


def check(
    address: str, folder: Path, setup: Setup, role: str, number: int, flags: list[str]
) -> dict[str, Any]:
    """Checks one candidate. Checks in one folder reuse its reference and calibration."""

    def command(*arguments: object) -> str:
        client = [sys.executable, "-IS", SUPPORT / "warm_client.py", address]
        return shlex.join(map(str, [*client, *arguments]))

    path = folder / f"{role}-{number}.json"
    options = {
        "--reference": command(1, JOB, "reference", setup.number),
        "--candidate": command(setup.ranks, JOB, role, number),
        "--steps": setup.window,
        "--depends-on": JOB,
        "--versions": "echo unchanged",  # The folder does not outlive the server.
        "--dir": folder / "runs",
        "--json": path,
    }
    arguments = [word for option in options.items() for word in option]
    done = subprocess.run(
        [installed("bin/ttrace"), "check", *arguments, *flags], capture_output=True, text=True
    )
    if done.returncode not in (0, 1, 2) or not path.exists():
        return {"verdict": "incomparable", "findings": [], "text": done.stdout + done.stderr}
    report = json.loads(path.read_text())
    keys = ("module", "phase", "cause", "step")
    findings = [{key: finding[key] for key in keys} for finding in report["findings"]]
    return {
        "verdict": report["verdict"],
        "findings": findings,
        "exact": report["exact"],
        "text": done.stdout,
    }
