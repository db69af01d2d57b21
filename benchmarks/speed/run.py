"""Measures the speed and memory of capture and comparison. benchmarks/README.md has the method."""

import argparse
import importlib.metadata
import os
import platform
import re
import tempfile
import time
from pathlib import Path

import capture_cost
import compare_speed
import exact_cost
import kernel_speed
import large_model
import mpi_split
import recorded_traces
import scaling
import watch_cost
from workspace import CORES, HERE, Workspace

PARTS = {
    "compare": compare_speed.measure,
    "scaling": scaling.measure,
    "mpi": mpi_split.measure,
    "kernel": kernel_speed.measure,
    "capture": capture_cost.measure_step,
    "small": capture_cost.measure_small_tensors,
    "exact": exact_cost.measure,
    "sketch": capture_cost.measure_sketches,
    "recorded": recorded_traces.measure_shapes,
    "growth": recorded_traces.measure_growth,
    "watch": watch_cost.measure,
}
ON_REQUEST = {"gpu": capture_cost.measure_step_on_gpu, "large": large_model.measure}


def describe_machine(peers: Path | None) -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    packages = [importlib.metadata.distribution(name) for name in ("ttrace-torch", "torch")]
    if peers:
        packages += importlib.metadata.distributions(name="mindstudio-probe", path=[str(peers)])
    return (
        f"{CORES} cores of {named[1] if named else platform.machine()}, {memory / 1e9:.0f} GB of "
        f"memory. {', '.join(f'{package.name} {package.version}' for package in packages)}."
    )


def main() -> None:
    build = HERE.parents[1] / "build"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS | ON_REQUEST, default=PARTS, help="the parts to run"
    )
    parser.add_argument("--quick", action="store_true", help="toy sizes, whose times mean nothing")
    parser.add_argument("--repeats", type=int, help="the default is 3, or 1 with --quick")
    parser.add_argument("--dir", type=Path, default=build, help="where to make a scratch folder")
    parser.add_argument("--build", type=Path, default=build / "dev", help="that of `make setup`")
    parser.add_argument("--peers", type=Path, help="a folder that has msprobe installed")
    options = parser.parse_args()
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.peers and not (options.peers / "msprobe").is_dir():
        parser.error(f"{options.peers} has no msprobe; `make bench` installs it")

    start = time.perf_counter()
    peers = options.peers and options.peers.resolve()
    repeats = options.repeats or (1 if options.quick else 3)
    print(describe_machine(peers), "Times are medians, with their range.", flush=True)
    options.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.dir.resolve()) as folder:
        workspace = Workspace(Path(folder), options.build.resolve(), peers, options.quick, repeats)
        for part in options.only:
            (PARTS | ON_REQUEST)[part](workspace)
    print(f"\nThe run took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
