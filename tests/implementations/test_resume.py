"""A run that resumes from a checkpoint against one that was never stopped."""

import pytest
from harness import JOBS

RESUME = JOBS / "resume.py"


@pytest.fixture(scope="module")
def unbroken(lab):
    checkpoint = lab.new_path()
    return checkpoint, lab.record(RESUME, 1, f"--save {checkpoint}", ["--steps", "2:4"])


def test_steps_are_paired_by_the_optimizers_count(lab, unbroken):
    checkpoint, reference = unbroken
    result = lab.compare(reference, lab.record(RESUME, 1, f"--resume {checkpoint}"))
    result.matches()
    assert result.report["step_offset"] == 2


@pytest.mark.parametrize(
    ("forgotten", "words"),
    [
        ("weights", "the weights were not"),
        ("optimizer", "moments were not"),
        ("schedule", "schedule was not"),
        ("data", "data position was not"),
        ("random", "random state was not"),
    ],
)
def test_what_was_not_restored_is_named(lab, unbroken, forgotten, words):
    checkpoint, reference = unbroken
    candidate = lab.record(RESUME, 1, f"--resume {checkpoint} --forget {forgotten}")
    result = lab.compare(reference, candidate)
    assert result.first["cause"] == "not-restored" and words in result.text, result.text


def test_check_lets_the_reference_save_the_checkpoint(lab):
    checkpoint = lab.new_path()
    jobs = (lab.command(RESUME, 1, f"--{how} {checkpoint}") for how in ("save", "resume"))
    lab.check(*jobs, "--step-offset", "2").matches()
