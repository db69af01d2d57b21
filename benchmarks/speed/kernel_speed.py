"""A few of the cases of `ttrace_bench_kernel`, which has many more."""

import tables
import timing
from workspace import Workspace

CASES = (
    "bfloat16 against bfloat16",
    "float32 against float32",
    "float32 against bfloat16",
    "float8_e4m3fn against float8_e4m3fn",
    "bfloat16, calls of half a row of 768",
    "bfloat16, rows of 64",
    "bfloat16, a sum of 4",
    "bfloat16, at 1e-25",
    "bfloat16, at 1e25",
)


def measure(workspace: Workspace) -> None:
    program, mebibytes = workspace.program("ttrace_bench_kernel"), 1 if workspace.quick else 128
    tables.section("Kernel", f"One thread on tensors of {mebibytes} MiB, in CPU time; best of 5.")
    tables.table(
        ["Case", "GB/s", "Reading, GB/s", "Ratio"],
        (
            timing.run([program, mebibytes, case]).output.splitlines()[1].rsplit(maxsplit=3)
            for case in CASES
        ),
    )
