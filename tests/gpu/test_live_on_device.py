"""The live check over the job's own backend: one body for Gloo on the host and NCCL on GPUs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

JOB = Path(__file__).with_name("live_job.py")


def on_gpus(count):
    absent = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")
    return pytest.param("cuda", count, marks=[pytest.mark.gpu, absent])


@pytest.mark.parametrize(("kind", "ranks"), [("cpu", 1), ("cpu", 2), on_gpus(1), on_gpus(2)])
def test_every_rank_gets_the_verdict(lab, tmp_path, kind, ranks):
    def run(count, *flags):
        command = lab.command(JOB, count)
        if kind == "cuda":  # A process that has been forked cannot count on CUDA.
            launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
            command = [sys.executable, *launcher, JOB]
        return subprocess.check_output([*command, kind, *flags], text=True, timeout=600)

    run(1, "path", tmp_path)
    assert run(ranks, "against", tmp_path).count("result: match []") == ranks
    blame = "result: diverged [('2', 'gradients')]"
    assert run(ranks, "against", tmp_path, "bug").count(blame) == ranks
