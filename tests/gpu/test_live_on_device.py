"""The live check over the job's own backend: one body for Gloo on the host and NCCL on GPUs."""

from pathlib import Path

import pytest

JOB = Path(__file__).with_name("live_job.py")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("where", ["lab", pytest.param("gpu_lab", marks=pytest.mark.gpu)])
def test_every_rank_gets_the_verdict(request, tmp_path, where, ranks):
    def run(count, flags):
        result = request.getfixturevalue(where).run(JOB, count, flags)
        assert result.status == 0, result.text
        return result.text

    run(1, f"path {tmp_path}")
    assert run(ranks, f"against {tmp_path}").count("result: match []") == ranks
    blame = "result: diverged [('2', 'gradients')]"
    assert run(ranks, f"against {tmp_path} --bug").count(blame) == ranks


@pytest.mark.gpu
def test_a_collective_that_another_rank_never_joins_does_not_hang_the_check(gpu_lab, tmp_path):
    assert gpu_lab.run(JOB, 1, f"path {tmp_path}").status == 0
    text = gpu_lab.run(JOB, 2, f"against {tmp_path} --stray").text
    assert "did not reach the end of step 1 within 5 s" in text
