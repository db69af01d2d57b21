"""What `check` does by itself about a script's ordinary settings, and about what it cannot know."""

import os
import textwrap

import pytest
from harness import ROOT, ttrace

JOB = """
import os, sys
import torch
from torch import nn

has = sys.argv.__contains__
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 64))
{setup}
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
texts = torch.randint(50, (20, 8, 9), generator=torch.Generator().manual_seed(1))

def loss_of(text):
    return nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1).float(), text[:, 1:].flatten())

{before}
for step, text in enumerate(texts):
    optimizer.zero_grad()
{step}
"""
STEP = "loss_of(text).backward()\noptimizer.step()"


@pytest.fixture
def job(lab):
    """Gives a function from flags to a command. The script does not mention ttrace."""

    def write(setup="", before="", step=STEP):
        setup, before, step = map(textwrap.dedent, (setup, before, step))
        path = lab.new_path().with_suffix(".py")
        path.write_text(JOB.format(setup=setup, before=before, step=textwrap.indent(step, "    ")))
        return lambda flags="": lab.command(ROOT / "tests/api/attached.py", 1, f"{path} {flags}")

    return write


def test_steps_at_a_learning_rate_of_0_do_not_count(lab, job):
    command = job(
        step=f"""\
optimizer.param_groups[0]["lr"] = 0.01 * (step > 2)
{STEP}
if has("late") and step == 3:
    model[1].bias.data += 0.1"""
    )
    result = lab.check(command(), command())
    assert result.status == 0 and "in 5 steps" in result.text, result.text
    assert lab.check(command(), command("late"), "--no-narrow").first["module"] == "1"


def test_a_loss_scale_that_overflows_is_lowered(lab, job):
    command = job(
        before='scaler = torch.amp.GradScaler("cpu", init_scale=2.0**32)',
        step="""
            with torch.autocast("cpu", torch.float16):
                loss = 300 * loss_of(text)
            scaler.scale(loss).backward()
            if has("bug"):
                model[1].weight.grad *= 1.5
            scaler.step(optimizer)
            scaler.update()""",
    )
    result = lab.check(command(), command())
    assert result.status == 0 and "the loss scale started at" in result.text, result.text
    assert any(tensor["tensor"].endswith(":update") for tensor in result.report["tensors"])
    lab.check(command(), command("bug"), "--no-narrow").blames("1", "gradients")


@pytest.mark.parametrize(("reference", "candidate"), [("", "pad"), ("pad", "")])
def test_padding_is_one_finding_and_hides_no_other(lab, job, reference, candidate):
    command = job("""
        if has("pad"):
            head, model[3] = model[3], nn.Linear(32, 96)
            model[3].weight.data[:64], model[3].bias.data[:64] = head.weight, head.bias
        if has("bug"):
            model[1].register_forward_hook(lambda _, __, y: 1.01 * y)
    """)
    for bug, others in (("", []), ("bug", ["scale"])):
        result = lab.check(command(reference), command(f"{candidate} {bug}"))
        causes = [finding["cause"] for finding in result.report["findings"]]
        assert result.status == 1 and causes == ["unmasked-padding", *others], result.text


def test_older_checkpoints_outlast_a_script_that_rotates_them(lab, job, tmp_path):
    command = job(
        before=f"import shutil\nos.chdir('{tmp_path}')",
        step=f"""{STEP}
os.replace("last.pt", "previous.pt")
for name in ("last.pt", "new.pt"):
    with open(name, "wb") as file:
        torch.save(model.state_dict(), file)
shutil.copy("new.pt", "best.pt")
assert torch.equal(torch.load("best.pt")["1.bias"], model[1].bias)
os.remove("oldest.pt")
shutil.rmtree("folder")""",
    )
    names = ("last.pt", "previous.pt", "best.pt", "oldest.pt", "folder/shard.pt")
    (tmp_path / "folder").mkdir()
    for name in names:
        (tmp_path / name).write_text(name)
    result = lab.check(command(), command())
    assert result.status == 0, result.text
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert {str(p.relative_to(tmp_path)): p.read_text() for p in files} == {n: n for n in names}


def test_no_checkpoint_is_written_between_steps(lab, job, tmp_path):
    command = job(
        before="import safetensors.torch, torch.distributed.checkpoint as dcp",
        step=f"""{STEP}
torch.save({{"model": model.state_dict()}}, "{tmp_path}/new.pt")
os.replace("{tmp_path}/new.pt", "{tmp_path}/old.pt")
safetensors.torch.save_file(model.state_dict(), "{tmp_path}/model.safetensors")
dcp.save(model.state_dict(), checkpoint_id="{tmp_path}/dcp")""",
    )
    (tmp_path / "old.pt").write_text("precious")
    result = lab.check(command(), command())
    assert result.status == 0, result.text
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.pt": "precious"}


@pytest.mark.parametrize(
    ("before", "update", "why"),
    [
        (
            "del optimizer\noptimizer = model",
            "for p in model.parameters(): p.data -= p.grad",
            "not by an optimizer that ttrace knows",
        ),
        (
            "optimizer = torch.optim.SGD([torch.zeros(9, requires_grad=True)])",
            "optimizer.step()",
            "holds none of the parameters",
        ),
    ],
)
def test_a_job_that_cannot_be_attached_to_is_stopped_at_once(lab, job, before, update, why):
    command = job(
        before=before, step=f'loss_of(text).backward()\n{update}\nprint("step", step, flush=True)'
    )
    result = lab.check(command(), command())
    assert result.status == 2 and why in result.text and "step 1" not in result.text, result.text


def test_an_unknown_wrapper_is_no_dropped_layer(lab, job):
    command = job(
        'for p in model.parameters() if has("other") else []: p.data.normal_()\n'
        'model = nn.Sequential(model) if has("wrap") else model'
    )
    assert lab.check(command(), command("wrap")).status == 0  # Equal weights pair the modules.
    result = lab.check(command(), command("wrap other"))
    assert result.status == 2 and "a wrapper that ttrace does not know" in result.text, result.text


def test_an_unknown_optimizer_is_no_frozen_weight(lab, script):
    job = script("""
        flat = nn.utils.parameters_to_vector(model.parameters()).detach().requires_grad_()
        optimizer = torch.optim.Adam([flat]) if "flat" in sys.argv else optimizer
        for _ in range(2):
            with ttrace.trace(model):
                if "flat" not in sys.argv:
                    train_step()
                    continue
                model(torch.randn(8, 16)).square().mean().backward()
                flat.grad = torch.cat([p.grad.flatten() for p in model.parameters()])
                model.zero_grad()
                optimizer.step()
            nn.utils.vector_to_parameters(flat.detach().clone(), model.parameters()) if "flat" in sys.argv else None
    """)
    result = lab.versus(job, "", 1, "flat", calibrate=False)
    assert result.status == 2 and "an optimizer that ttrace does not know" in result.text


def test_record_turns_dropout_off(lab, job, tmp_path):
    command = job("model.insert(2, nn.Dropout(0.3))", before="torch.manual_seed(len(sys.argv))")
    for name, flags in (("a", ""), ("b", "other-masks")):
        assert ttrace("record", "--no-dropout", tmp_path / name, "--", *command(flags)).status == 0
    assert lab.compare(tmp_path / "a", tmp_path / "b").status == 0


def test_a_github_job_summary_is_added_to(lab, job, tmp_path):
    trace, summary = tmp_path / "trace", tmp_path / "summary.md"
    assert ttrace("record", trace, "--", *job()()).status == 0
    summary.write_text("An earlier step's text\n")
    variables = {**os.environ, "GITHUB_STEP_SUMMARY": str(summary)}
    assert ttrace("compare", trace, trace, "--markdown", summary, env=variables).status == 0
    assert (
        summary.read_text().startswith("An earlier step's text\n")
        and "MATCH" in summary.read_text()
    )
