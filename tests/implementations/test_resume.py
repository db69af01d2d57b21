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


BY_HAND = """
how, file = sys.argv[1:]
model.bfloat16()
masters = [p.detach().float().requires_grad_() for p in model.parameters()]
optimizer = torch.optim.Adam(masters)
if how != "save":
    weights, state, saved = torch.load(file)
    model.load_state_dict(weights), optimizer.load_state_dict(state)
    for master, values in zip(masters, saved if how == "resume" else model.parameters()):
        master.data.copy_(values)
for step in range(0 if how == "save" else 2, 4):
    batch = torch.randn(8, 16, generator=torch.Generator().manual_seed(step)).bfloat16()
    with ttrace.trace(model, optimizer):
        model.zero_grad()
        model(batch).float().square().mean().backward()
        for master, weight in zip(masters, model.parameters()):
            master.grad = weight.grad.float()
        optimizer.step()
        for master, weight in zip(masters, model.parameters()):
            weight.data.copy_(master)
    if step == 1:
        torch.save((model.state_dict(), optimizer.state_dict(), masters), file)
"""


def test_master_weights_that_are_made_anew_are_named(lab, script):
    job, file = script(BY_HAND), lab.new_path()
    reference = lab.record(job, 1, f"save {file}", ["--steps", "2:4"])
    right, wrong = (
        lab.compare(reference, lab.record(job, 1, f"{how} {file}"), "--step-offset", "2")
        for how in ("resume", "forget")
    )
    assert right.status != 1, right.text
    assert wrong.first["cause"] == "not-restored" and "master weights" in wrong.text, wrong.text
