"""`make bench` at toy sizes and without msprobe. Its times mean nothing there, and go unchecked."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """The tables' rows by their first cell, for each part."""
    scratch = tmp_path_factory.mktemp("bench")
    build = ROOT / os.environ.get("BUILD", "build/dev")  # make exports what it was given.
    command = [ROOT / "benchmarks/speed/run.py", "--quick", "--build", build, "--dir", scratch]
    command += [
        "--only",
        *["compare", "scaling", "mpi", "kernel", "capture", "small", "sketch", "recorded"],
    ]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not any(scratch.iterdir())
    parts = {}
    for part in done.stdout.split("\n## ")[1:]:
        title, *lines = part.splitlines()
        cells = (line[2:-2].split(" | ") for line in lines if line.startswith("| "))
        parts[title] = {first: rest for first, *rest in cells}
    return parts


@pytest.mark.parametrize("part", ["Capture", "Small tensors"])
def test_the_script_saves_as_many_tensors_as_ttrace_records(rows, part):
    column = rows[part]["Method"].index("Tensors")
    assert int(rows[part]["script"][column]) == int(rows[part]["ttrace"][column]) > 100


def test_a_peer_that_is_absent_meets_no_target(rows):
    assert rows["Compare"]["Speed over msprobe's"] == ["not measured", "at least 20", ""]
    assert float(rows["Compare"]["Speed over the script's"][0]) > 0


def test_the_kernels_cases_are_found_by_their_names(rows):
    assert {"bfloat16 against bfloat16", "bfloat16, at 1e25"} <= set(rows["Kernel"])


def test_only_the_ranks_grow_between_the_pairs_that_scale_them(rows):
    head, few, many = (rows["Memory and scaling"][key] for key in ("Pair", "fewer ranks", "wide"))
    growth = [
        int(many[head.index(what)].replace(",", "")) / int(few[head.index(what)].replace(",", ""))
        for what in ("Ranks", "Shards", "Tensors")
    ]
    assert growth == [10, 10, 1]


@pytest.mark.parametrize("pair", ["matching", "faulty"])
def test_mpi_ranks_give_one_report(rows, pair):
    assert rows["MPI"][f"Text and JSON of a {pair} pair"][0] == "identical"


def test_a_sketched_step_is_set_beside_a_whole_one(rows):
    assert float(rows["Sketches"]["Bytes of a whole step over a sketched one's"][0]) > 2
    assert rows["Recorded traces"]["24 wide norms"][-1].endswith("%")
