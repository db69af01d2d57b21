"""The programs, folders and generated traces that the parts of the benchmark share."""

import dataclasses
import os
import sys
from pathlib import Path

import timing

HERE = Path(__file__).resolve().parent
TTRACE = Path(sys.executable).with_name("ttrace")
CORES = len(os.sched_getaffinity(0))

_MANY = "tp=8 pp=2 hidden=16 vocabulary=256 sequence=16"
_FEW = "tp=2 pp=2 hidden=16 vocabulary=256 sequence=16"
_THIN = "tp=2 hidden=16 vocabulary=16 sequence=16"
# The arguments of `ttrace_generate` at full size, and for --quick.
SIZES = {
    "large": (
        "layers=9 hidden=1024 sequence=1024 vocabulary=8192",
        "layers=2 hidden=128 sequence=320 vocabulary=1024",
    ),
    "fewer bytes": (
        "layers=9 hidden=320 sequence=328 vocabulary=2560",
        "layers=2 hidden=40 sequence=100 vocabulary=320",
    ),
    "wide": (f"{_MANY} dp=64 layers=20", f"{_FEW} dp=10 layers=4"),
    "fewer tensors": (f"{_MANY} dp=64 layers=2", f"{_FEW} dp=10 layers=2"),
    "fewer ranks": (f"{_MANY} dp=6 layers=20", f"{_FEW} dp=1 layers=4"),
    "deep": (f"{_THIN} layers=2000", f"{_THIN} layers=20"),
    "shallow": (f"{_THIN} layers=200", f"{_THIN} layers=2"),
    "faulty": (
        "tp=2 dp=2 pp=2 layers=4 hidden=128 sequence=128 steps=2 fault",
        "tp=2 dp=2 layers=1 steps=2 fault",
    ),
    "tiny": ("layers=1 hidden=16 sequence=8",) * 2,
}


@dataclasses.dataclass(frozen=True)
class Pair:
    reference: Path
    candidate: Path
    status: int  # That of `ttrace compare`.

    def files(self) -> list[Path]:
        return sorted([*self.reference.iterdir(), *self.candidate.iterdir()])

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files())

    def shards(self) -> int:
        """How many the candidate holds. Another process counts them, to keep this one small."""
        code = "import h5py, sys; print(sum(len(h5py.File(f)['index']) for f in sys.argv[1:]))"
        return int(timing.run([sys.executable, "-c", code, *self.candidate.iterdir()]).output)

    def command(self, *flags: object) -> list[object]:
        return [TTRACE, "compare", self.reference, self.candidate, *flags]

    def compare(self) -> timing.Finished:
        return timing.run(self.command(), status=self.status)


@dataclasses.dataclass
class Workspace:
    folder: Path
    build: Path
    peers: Path | None  # Where msprobe is installed.
    quick: bool
    repeats: int

    def program(self, name: str) -> Path:
        """Builds one of this folder's C++ programs, if need be."""
        cache = self.build / "CMakeCache.txt"
        if not cache.exists():
            raise SystemExit(f"error: {self.build} holds no build\nhelp: run `make setup` first")
        if "TTRACE_BENCHMARKS:BOOL=ON" not in cache.read_text():
            timing.run(["cmake", self.build, "-DTTRACE_BENCHMARKS=ON"])
        timing.run(["cmake", "--build", self.build, "--target", name])
        return self.build / "benchmarks/speed" / name

    def pair(self, name: str) -> Pair:
        """Generates the pair when it is first asked for, which leaves it in the page cache."""
        folder, arguments = self.folder / name.replace(" ", "-"), SIZES[name][self.quick].split()
        if not folder.exists():
            timing.run([self.program("ttrace_generate"), folder, *arguments])
            timing.sync(folder)  # Or it would be written back while something is timed.
        return Pair(folder / "reference", folder / "candidate", int("fault" in arguments))

    def peer_variables(self) -> dict[str, str]:
        return {"PYTHONPATH": str(self.peers)}
