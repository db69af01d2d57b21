"""New virtual environments outside the checkout, as a user would have them."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from harness import ROOT, TENSOR_PARALLEL
from manual import follow

DEVELOPMENT = Path(sysconfig.get_path("platlib"))


class Environment:
    """A new venv. It borrows the tests' torch, because installing another would take minutes."""

    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"
        self.bin = folder / "venv/bin"
        venv.create(folder / "venv", symlinks=True)
        [self.packages] = folder.glob("venv/lib/python*/site-packages")
        # Links, not a .pth file: the development build of ttrace must stay out of sight.
        for entry in DEVELOPMENT.iterdir():
            if "ttrace" not in entry.name and entry.name != "__pycache__":
                (self.packages / entry.name).symlink_to(entry)
        shutil.copy(TENSOR_PARALLEL, folder)

    def start(self, *command, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TTRACE_")}
        inherited.pop("PYTHONPATH", None)
        own = {"PATH": f"{self.bin}:{os.defpath}", "TTRACE_CACHE": self.cache, **variables}
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env={**inherited, **own},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, status=0, **variables):
        """The output of a command that must end with the given status."""
        process = self.start(*command, **variables)
        output, _ = process.communicate()
        assert process.returncode == status, output
        return output

    def install(self, requirement):
        """Installs with pip, and checks that this added ttrace and touched nothing else."""
        before = self._distributions()
        self.run("python", "-m", "pip", "install", requirement)
        assert before.pop("ttrace-torch", None) is None
        after = self._distributions()
        assert after.pop("ttrace-torch")
        assert after == before
        assert (self.packages / "torch").resolve() == (DEVELOPMENT / "torch").resolve()

    def check_example(self, script="tensor_parallel.py", **variables):
        """Runs `ttrace check` on two ranks of the plain PyTorch example, which must match."""
        launcher = "python -m torch.distributed.run --standalone --nproc-per-node 2"
        output = self.run(
            *("ttrace", "check", "--json", "report.json"),
            *("--reference", f"python {script}"),
            *("--candidate", f"{launcher} {script}"),
            **variables,
        )
        report = json.loads((self.folder / "report.json").read_text())
        assert report["verdict"] == "match"
        assert report["coverage"]["compared"] > 100
        return output

    def follow_the_tutorial(self, **variables):
        """With the real launchers. Returns what its commands printed."""
        torchrun = self.bin / "torchrun"  # The borrowed torch has not installed its own.
        torchrun.write_text('#!/bin/sh\nexec python -m torch.distributed.run "$@"\n')
        torchrun.chmod(0o755)
        statuses = iter([1, 0])

        def shell(script):
            return self.run("bash", "-ec", script, status=next(statuses), **variables)

        return "".join(follow("tutorial.md", self.folder, shell)[0])

    def _distributions(self):
        found = importlib.metadata.distributions(path=[str(self.packages)])
        return {distribution.name: distribution.version for distribution in found}


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    command = ["make", "-C", ROOT, "wheel", f"DIST={folder}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def wheel_user(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("user"))
    environment.install(wheel)
    return environment
