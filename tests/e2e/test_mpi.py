"""`mpirun ttrace compare` gives the report of one process, and each rank reads its share."""

import os
import re
import shutil
import subprocess

import pytest
from harness import MEGATRON

from ttrace._build import installed

LLAMA = "--style llama --bf16"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n"]


def compare(ranks, reference, candidate, folder, *options):
    files = [folder / f"{ranks}.{kind}" for kind in ("json", "html")]
    command = [installed("bin/ttrace"), "compare", reference, candidate, *options]
    command += ["--json", files[0], "--html", files[1]]
    done = subprocess.run(
        [*MPIRUN, str(ranks), *command] if ranks > 1 else command,
        capture_output=True,
        text=True,
        timeout=300,
        env={**os.environ, "TTRACE_PROFILE": "1"},
    )
    shares = [int(count) for count in re.findall(r"read (\d+) bytes", done.stderr)]
    return (done.returncode, done.stdout, *(file.read_text() for file in files)), shares


@pytest.fixture
def pair(lab):
    def record(flags=""):
        candidate = lab.reference(MEGATRON, f"{LLAMA} --tp 2 --sp {flags}", 2, calibrate=False)
        return lab.reference(MEGATRON, LLAMA), candidate

    return record


def test_a_match_is_the_same_on_any_number_of_ranks_which_share_the_bytes(pair, tmp_path):
    alone, [whole] = compare(1, *pair(), tmp_path, "--threads", "2")
    assert alone[0] == 0, alone[1]
    for ranks in (2, 4):
        together, shares = compare(ranks, *pair(), tmp_path)
        assert together == alone
        assert len(shares) == ranks and max(shares) < 1.3 * whole / ranks


def test_a_finding_is_the_same(pair, tmp_path):
    traces = pair("--bug unsummed-norm-grad")
    alone, _ = compare(1, *traces, tmp_path)
    assert alone[0] == 1, alone[1]
    assert compare(3, *traces, tmp_path)[0] == alone


def test_bad_input_is_refused_once(pair, tmp_path):
    reference, candidate = pair()
    candidate = shutil.copytree(candidate, tmp_path / "copy")
    (candidate / "step1-rank1.h5").unlink()
    alone, _ = compare(1, reference, candidate, tmp_path)
    assert alone[0] == 2 and "missing rank 1" in alone[1]
    assert compare(2, reference, candidate, tmp_path)[0] == alone


def test_ranks_that_read_different_rules_are_refused(pair, tmp_path):
    for rank, name in enumerate(("embedding", "decoder")):
        (tmp_path / f"{rank}.yaml").write_text(f"ignore: [{name}]")
    script = 'exec "$0" compare "$1" "$2" --rules "$OMPI_COMM_WORLD_RANK.yaml"'
    command = [*MPIRUN, "2", "sh", "-c", script, installed("bin/ttrace"), *pair()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert done.returncode == 2 and "rules" in done.stdout + done.stderr


def test_one_rank_of_a_job_can_compare_alone(pair):
    script = '[ "$OMPI_COMM_WORLD_RANK" != 0 ] || "$0" compare --no-mpi "$1" "$2"'
    command = [*MPIRUN, "2", "sh", "-c", script, installed("bin/ttrace"), *pair()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stdout.startswith("MATCH"), done.stdout + done.stderr


def test_a_build_without_mpi_says_so(pair, tmp_path):
    for name in ("bin/ttrace", "lib/libttrace.so"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(installed(name), tmp_path / name)
    command = [tmp_path / "bin/ttrace", "compare", *pair()]
    assert subprocess.run(command, capture_output=True).returncode == 0
    done = subprocess.run([*MPIRUN, "2", *command], capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 and "built without MPI" in done.stderr
