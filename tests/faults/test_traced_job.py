"""Faults of the machine and of the job, met by ranks that no launcher would end if they hung."""

import pytest
from harness import ROOT, ttrace

from ttrace._build import installed


def never_passes(lab, folder, whole, *options):
    for pair in ((whole, folder), (folder, whole), (folder, folder)):
        result = lab.compare(*pair, *options)
        assert result.status == 2, result.text
    return result.text


FAILURES = [
    ("FullDisk", "cannot write", 1),
    ("NoRoom", "would not fit", 1),
    ("ReadOnly", "Permission denied", 0),
    ("ReadOnlyLater", "Permission denied", 1),
]


@pytest.mark.parametrize(("scenario", "words", "step"), FAILURES)
def test_one_rank_s_failure_is_raised_on_all(lab, job, whole, scenario, words, step):
    folder, ranks = job(scenario)
    text = job.one_error(ranks)
    assert text.startswith("rank 1: ") and words in text
    assert all(f"stopped in step {step}" in output for _, output in ranks)
    never_passes(lab, folder, whole)
    assert all(path.stat().st_size == 0 for path in folder.glob("*.part"))
    if step > 0:
        lab.compare(whole, folder, "--steps", "0:1").matches()


@pytest.mark.parametrize(("scenario", "words", "step"), FAILURES)
def test_training_may_outlive_a_failure_but_its_trace_never_passes(
    lab, job, whole, untraced_weights, scenario, words, step
):
    folder, ranks = job(scenario, on_error="continue")
    assert job.weights(ranks) == untraced_weights
    assert ranks[1][1].count("rank 1 goes on untraced") == 1 and words in ranks[1][1]
    never_passes(lab, folder, whole)
    if step > 0:
        assert "marked as incomplete" in never_passes(lab, folder, whole, "--steps", "0:1")
        assert ttrace("show", folder, "--steps", "0:1").status == 0


@pytest.mark.parametrize("on_error", ["raise", "continue"])
def test_a_lone_rank_s_trace_does_not_look_merely_short(lab, job, whole, on_error):
    never_passes(lab, job("NoRoom", 1, on_error=on_error)[0], whole)


def test_without_a_failure_nothing_stays_marked(lab, job, whole):
    lab.compare(whole, job("Sound", on_error="continue")[0]).matches()
    short = job("OneStep", 1, on_error="continue")[0]
    assert [path.name for path in short.iterdir()] == ["step0-rank0.h5"]


def test_a_reference_that_was_killed_between_steps_passes_no_longer_candidate(lab, job, whole):
    result = lab.compare(job("KilledBetweenSteps", 1)[0], whole)
    assert result.status == 2 and "ends after step 0" in result.text


def test_an_exception_stays_the_job_s_own(lab, job, whole):
    folder, (first, second) = job("Raises")
    assert second[0] == 1 and "ZeroDivisionError" in second[1] and "TraceError" not in second[1]
    assert "rank 1: an exception ended step 1 early\n  ZeroDivisionError" in job.one_error([first])
    never_passes(lab, folder, whole)
    lab.compare(whole, folder, "--steps", "0:1").matches()


def test_a_rank_that_dies_is_not_waited_for(lab, job, whole):
    folder, (first, second) = job("Death")
    assert second[0] == -9
    assert "the process of rank 1 ended before step 1 was done" in job.one_error([first])
    never_passes(lab, folder, whole)
    lab.compare(whole, folder, "--steps", "0:1").matches()


def test_a_rank_that_dies_in_the_middle_of_a_write_to_a_file_store(job):
    _, (first, _) = job("DeathWhileWritingToTheStore")
    assert "store was lost" in job.one_error([first])


def test_ranks_whose_blocks_depend_on_each_other_s_sequel_go_on(lab, job, whole, untraced_weights):
    folder, ranks = job("Staggered", timeout=0.3)
    assert job.weights(ranks) == untraced_weights
    assert ranks[0][1].count("rank 1 did not reach the end of step 0 within 0.3 s") == 1
    lab.compare(whole, folder).matches()


@pytest.mark.parametrize("scenario", ["LoaderWorkers", "ChildThatUnwinds"])
def test_forked_children_leave_the_trace_alone(lab, job, whole, untraced_weights, scenario):
    folder, ranks = job(scenario, on_error="continue" if "Unwinds" in scenario else "raise")
    assert job.weights(ranks) == untraced_weights
    lab.compare(whole, folder).matches()


def test_leaving_a_block_removes_its_hooks_even_while_its_traceback_is_kept(job):
    [(status, output)] = job("Leftovers", 1)[1]
    assert status == 0, output


def test_a_second_job_takes_nothing_from_a_folder_s_trace(lab, job, whole):
    folder, _ = job("Sound")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "already holds a trace" in job.one_error(job("Sound", folder=folder)[1])
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    # The first job's trace must not pass for that of a job which went on without one.
    job.weights(job("Sound", folder=folder, on_error="continue")[1])
    assert all(path.read_bytes() == content for path, content in before.items())
    assert "already holds a trace" in never_passes(lab, folder, whole)


def test_two_jobs_that_each_get_one_rank_s_name_make_no_step(lab, job, whole):
    folder = lab.new_path()
    ttrace("record", folder, "--", "true")  # Its run.json gives both jobs one id.
    _, ranks = job("TwoJobs", folder=folder)
    assert all("already holds a trace" in job.one_error(pair) for pair in (ranks[:2], ranks[2:]))
    assert not list(folder.glob("*.h5"))


def test_record_refuses_a_folder_that_another_is_recording_into(tmp_path):
    second = f"'{installed('bin/ttrace')}' record {tmp_path} -- true"
    assert (
        "another job is being recorded" in ttrace("record", tmp_path, "--", "sh", "-c", second).text
    )


def test_record_fails_if_its_job_went_on_untraced(lab, job):
    folder = lab.new_path()
    command = job.command("NoRoom", 1, folder, on_error="continue")
    result = ttrace("record", folder, "--", *command)
    assert result.status == 2 and "marked as incomplete" in result.text
    assert "wrote no trace" in ttrace("record", "--overwrite", folder, "--", "true").text


@pytest.mark.parametrize(("name", "size"), [("kills", 12), ("growth", 120)])
def test_a_sample_of_make_faults(lab, name, size):
    result = lab.run(ROOT / f"benchmarks/faults/{name}.py", 1, str(size))
    assert result.status == 0 and result.text.startswith(f"{size} "), result.text


def test_two_folders_of_one_job_cannot_be_mixed(lab, script):
    first, second = lab.new_path(), lab.new_path()
    path = script(f"""
        torch.distributed.init_process_group("gloo")
        for folder in ({str(first)!r}, {str(second)!r}):
            with ttrace.trace(model, optimizer, path=folder):
                train_step()
        torch.distributed.barrier()
    """)
    assert lab.run(path, 2).status == 0
    assert ttrace("verify", first).status == 0
    (second / "step0-rank1.h5").replace(first / "step0-rank1.h5")
    mixed = ttrace("verify", first)
    assert mixed.status == 2 and "does not belong" in mixed.text


def test_a_model_can_be_copied_and_pickled_inside_a_block(lab, script):
    path = script(f"""
        import copy, pickle
        with ttrace.trace(model, optimizer, path={str(lab.new_path())!r}):
            train_step()
            saved, average = pickle.dumps(model), copy.deepcopy(model)
        batch = torch.ones(2, 16)
        for pickled in (saved, pickle.dumps(average)):
            assert b"ttrace" not in pickled
            assert torch.equal(pickle.loads(pickled)(batch), model(batch))
        assert torch.equal(average(batch), model(batch))
    """)
    done = lab.run(path)
    assert done.status == 0, done.text
