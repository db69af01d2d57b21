"""Records and compares real jobs through the installed `ttrace` program."""

import dataclasses
import itertools
import json
import linecache
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from ttrace._build import installed

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
MEGATRON = ROOT / "examples/megatron/train.py"
TENSOR_PARALLEL = ROOT / "examples/tensor_parallel.py"
JOBS = ROOT / "examples/pytorch"
ATTACHED = ROOT / "tests/api/attached.py"

_COMMON = ["torch", "torch._dynamo", "ttrace._session.block"]
_IMPORTS = {
    "megatron": ["cpu_shim", "model", "bugs", *_COMMON],
    "pytorch": [
        *_COMMON,
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
        "torchao.float8",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
        "transformers.models.olmo2.modeling_olmo2",
    ],
}


@dataclasses.dataclass
class Result:
    status: int
    text: str
    report: dict

    @property
    def first(self):
        assert self.status == 1, self.text
        return self.report["findings"][0]

    def blames(self, module, phase, cause=None):
        found = self.first
        assert (found["module"], found["phase"]) == (module, phase), self.text
        assert cause in (None, found["cause"]), self.text

    def explains(self, bug):
        """Asserts one finding, with the place, the cause and the line that the zoo expects."""
        self.blames(bug.module, bug.phase)
        assert len(self.report["findings"]) == 1, self.text
        assert self.first["cause"] in bug.causes.split(), self.text
        if bug.lines:
            file, _, line = self.first["op"]["line"].rpartition(":")
            assert any(part in linecache.getline(file, int(line)) for part in bug.lines), self.text

    def matches(self, inside_fused=()):
        """Asserts a match that compared 95% of the tensors, those with the given names aside."""
        assert self.status == 0, self.text
        coverage = self.report["coverage"]
        fused = sum(any(n in skip["tensor"] for n in inside_fused) for skip in coverage["skipped"])
        assert coverage["compared"] >= 0.95 * (coverage["reference"] - fused), coverage["skipped"]


def ttrace(*arguments, **options):
    command = [installed("bin/ttrace"), *map(str, arguments)]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900, **options
    )
    return Result(done.returncode, done.stdout, {})


class Lab:
    """Owns the warm servers, and keeps each reference so that it is recorded once."""

    def __init__(self, folder, preload=(), variables=None):
        self.folder = Path(folder)
        self._preload = preload  # More modules for the servers to import.
        self._variables = variables  # With these, the servers import little but `preload`.
        self.output = ""  # Of the last recording.
        self.runs = self.folder  # The traces and logs of the last check.
        self._sockets = tempfile.TemporaryDirectory()  # A socket's path must be short.
        self._servers = {}
        self._references = {}
        self._numbers = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers.values():
            server.communicate()
        self._sockets.cleanup()

    def new_path(self):
        return self.folder / str(next(self._numbers))

    def command(self, script, ranks=1, flags=""):
        """What `torchrun --nproc-per-node RANKS SCRIPT FLAGS` does, without the import time."""
        kind = "megatron" if str(MEGATRON.parent) in f"{script} {flags}" else "pytorch"
        address = f"{self._sockets.name}/{kind}"
        if kind not in self._servers:
            imports = (
                [*self._preload, *_COMMON] if self._variables else [*_IMPORTS[kind], *self._preload]
            )
            self._servers[kind] = server = subprocess.Popen(
                [sys.executable, SUPPORT / "warm_server.py", address, *imports],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": str(MEGATRON.parent), **(self._variables or {})},
            )
            assert b"ready\n" in iter(server.stdout.readline, b"")
        client = [sys.executable, "-IS", str(SUPPORT / "warm_client.py"), address]
        return [*client, str(ranks), str(script), *shlex.split(flags)]

    def run(self, script, ranks=1, flags=""):
        """Runs a job without `ttrace record`."""
        done = subprocess.run(self.command(script, ranks, flags), stdout=subprocess.PIPE, text=True)
        return Result(done.returncode, done.stdout, {})

    def record(self, script, ranks=1, flags="", options=()):
        folder = self.new_path()
        result = ttrace("record", *options, folder, "--", *self.command(script, ranks, flags))
        assert result.status == 0, result.text
        self.output = result.text
        return folder

    def reference(self, script, flags="", ranks=1, calibrate=True):
        key = (script, ranks, tuple(flags.split()), calibrate)
        if key not in self._references:
            options = ["--calibrate"] if calibrate else []
            self._references[key] = self.record(script, ranks, flags, options)
        return self._references[key]

    def _with_report(self, *arguments):
        path = self.new_path()
        result = ttrace(*arguments, "--json", path)
        return dataclasses.replace(result, report=json.loads(path.read_text()))

    def compare(self, reference, candidate, *options):
        return self._with_report("compare", reference, candidate, *options)

    def check(self, reference, candidate, *options):
        """Takes two results of `command`."""
        commands = ("--reference", shlex.join(reference), "--candidate", shlex.join(candidate))
        self.runs = self.new_path() / "1"
        return self._with_report("check", "--dir", self.runs.parent, *commands, *options)

    def audit(self, job, *options):
        """Takes a trace, or a result of `command`."""
        path = self.new_path()
        if isinstance(job, list):
            self.runs = self.new_path() / "1"
            options = (*options, "--dir", self.runs.parent, "--", *job)
        result = ttrace("audit", "--json", path, *options, *([] if "--" in options else [job]))
        return dataclasses.replace(result, report=json.loads(path.read_text()))

    def versus(self, script, common, ranks, flags, calibrate=True):
        """Compares `ranks` ranks with `common` and `flags` against one rank with `common`."""
        reference = self.reference(script, common, calibrate=calibrate)
        return self.compare(reference, self.record(script, ranks, f"{common} {flags}"))

    def live(self, reference, script, ranks=1, flags=""):
        """Runs a script as a live check, and asserts that all ranks got the same report."""
        folder = self.new_path()
        paths = shlex.join(map(str, (reference, folder, script)))
        result = self.run(SUPPORT / "live_script.py", ranks, f"{paths} {flags}")
        assert result.status == 0, result.text
        [text] = {(folder / f"{rank}.json").read_text() for rank in range(ranks)}
        report = json.loads(text)
        status = ["match", "diverged", "incomparable"].index(report["verdict"])
        return Result(status, result.text, report)

    def rules(self, text):
        path = self.new_path()
        path.write_text(text)
        return "--rules", path
