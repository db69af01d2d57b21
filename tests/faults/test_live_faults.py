"""However one rank of a live check strays, none hangs and none gets a match."""

import re
import shutil

import pytest


def verdicts(ranks):
    """After each block, on all these ranks alike."""
    [seen] = {tuple(re.findall(r"(?m)^verdict: (\w+)", output)) for _, output in ranks}
    return list(seen)


def test_the_report_is_a_match_only_from_the_last_step_on(job, whole, untraced_weights):
    before = sorted(whole.iterdir())
    folder, ranks = job("Sound", against=whole)
    assert job.weights(ranks) == untraced_weights
    assert verdicts(ranks) == ["incomparable", "match", "match"]
    assert [output.count("MATCH") for _, output in ranks] == [1, 0]
    assert not folder.exists() and sorted(whole.iterdir()) == before


def test_a_job_that_ends_early_is_told_so(job, whole):
    _, ranks = job("OneStep", against=whole)
    assert verdicts(ranks) == ["incomparable"]
    assert ranks[0][1].count("INCOMPARABLE  the job has not yet run step 1") == 1


def test_a_reference_that_ended_early_passes_no_longer_job(job):
    _, ranks = job("Sound", against=job("KilledBetweenSteps", 1)[0])
    assert verdicts(ranks)[1:] == ["incomparable"] * 2
    assert "the reference ends after step 0" in ranks[0][1]


def test_a_marked_reference_passes_no_job(job):
    _, ranks = job("Sound", against=job("NoRoom", 1, on_error="continue")[0], steps="0:1")
    assert verdicts(ranks) == ["incomparable"] * 3
    assert "marked as incomplete" in ranks[0][1]


def test_a_damaged_reference_is_named(job, whole, tmp_path):
    path = shutil.copytree(whole, tmp_path / "copy") / "step1-rank0.h5"
    path.write_bytes(path.read_bytes()[:-1000])
    _, ranks = job("Sound", against=path.parent)
    assert verdicts(ranks) == ["incomparable"] * 3
    assert str(path) in ranks[0][1]


def test_a_rank_that_runs_other_modules_is_no_match(job, whole):
    _, ranks = job("OtherModules", against=whole)
    assert job.weights(ranks) and "match" not in verdicts(ranks)


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        ("LacksReference", "rank 1: cannot open the trace"),
        ("OtherSteps", "the ranks differ in their steps"),
        ("NoMemory", "rank 1: step 1 would not fit into the host's memory"),
        ("LargeActivations", "memory"),
    ],
)
def test_one_rank_s_failure_is_raised_on_all(job, whole, scenario, words):
    assert words in job.one_error(job(scenario, against=whole)[1])


def test_training_may_outlive_the_check(job, whole, untraced_weights):
    _, ranks = job("NoMemory", against=whole, on_error="continue")
    assert job.weights(ranks) == untraced_weights
    assert verdicts(ranks) == ["incomparable"] * 3
    assert ranks[0][1].count("INCOMPARABLE  rank 1: step 1 would not fit") == 1


@pytest.mark.parametrize(
    ("scenario", "status", "words"),
    [
        ("Raises", 1, "rank 1: an exception ended step 1 early"),
        ("Death", -9, "the process of rank 1 ended before step 1 was done"),
        ("DeathWhileComparing", -9, "the process of rank 1 ended before step 1 was done"),
    ],
)
def test_a_rank_that_leaves_is_not_waited_for(job, whole, scenario, status, words):
    _, (first, second) = job(scenario, against=whole)
    assert second[0] == status and words in job.one_error([first])


@pytest.mark.parametrize("scenario", ["Staggered", "StuckDevice"])
def test_a_rank_that_does_not_come_is_waited_for_no_longer_than_asked(job, whole, scenario):
    _, ranks = job(scenario, against=whole, timeout=0.5)
    assert "did not reach the end of step 0 within 0.5 s" in job.one_error(ranks)


def test_a_rank_that_enters_fewer_blocks(job, whole):
    _, (first, second) = job("FewerBlocks", against=whole)
    assert "rank 1 did not reach the end of step 1 within 0.5 s" in job.one_error([first])
    assert second[0] == 0 and verdicts([second]) == ["incomparable"]


def test_a_check_leaves_no_group_thread_or_memory_behind(job, whole):
    _, ranks = job("LiveLeftovers", against=whole)
    assert [status for status, _ in ranks] == [0, 0], ranks
