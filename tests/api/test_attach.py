"""A script without the two lines gives the trace that it would give with them."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import pytest
from harness import JOBS, MEGATRON, TENSOR_PARALLEL, ttrace
from rewriting import command_as, rewritten

ATTACHED = Path(__file__).with_name("attached.py")
TRAINER = Path(__file__).with_name("trainer_script.py")


def contents(folder):
    """Every stored tensor's name and checksum, read without ttrace."""
    found = {}
    for path in folder.glob("step*"):
        with h5py.File(path) as file:
            rows = file["index"].fields(["module", "role", "path", "layout", "xxh3"])[()]
            found[path.name] = sorted(rows.tolist())
    assert found
    return found


def attach(lab, script, ranks=1, flags="", options=()):
    return lab.record(ATTACHED, ranks, f"{script} {flags}", options)


def test_a_parameter_in_no_module_is_checked_beside_a_tap_and_torchs_own_trace(lab, script):
    path = script("""
        heat = nn.Parameter(torch.eye(4))
        optimizer = torch.optim.Adam([*model.parameters(), heat])
        heat.register_hook(lambda gradient: gradient * float(sys.argv[1]))
        for _ in range(3):
            optimizer.zero_grad()
            (ttrace.tap("logits", model(torch.randn(8, 16))) * torch.trace(heat)).square().mean().backward()
            optimizer.step()
    """)
    reference = attach(lab, path, flags="1")
    lab.compare(reference, attach(lab, path, flags="1")).matches()
    lab.compare(reference, attach(lab, path, flags="2")).blames("1", "gradients", "scale")


@pytest.mark.parametrize(
    ("script", "ranks", "flags"),
    [
        (TENSOR_PARALLEL, 2, ""),
        (JOBS / "convolutions.py", 1, ""),
        (JOBS / "hugging_face.py", 2, "--fsdp --clip 0.5 --micro 1"),
        (JOBS / "hugging_face.py", 1, "--compile"),
        (JOBS / "distributed_tensors.py", 2, "--pipeline Interleaved1F1B"),
        (MEGATRON, 2, "--bf16 --pp 2 --vpp 2 --global-batch 4"),
        (MEGATRON, 2, "--bf16 --layers 1 --experts 2 --ep 2 --dist-opt --overlap --global-batch 4"),
    ],
    ids=lambda value: getattr(value, "stem", value),
)
@pytest.mark.sample(2)
def test_an_example_gives_the_same_trace(lab, script, ranks, flags):
    attached = attach(lab, script, ranks, flags)
    assert "ttrace: attached to" in lab.output
    assert contents(attached) == contents(lab.reference(script, flags, ranks, calibrate=False))


def test_a_megatron_loop_that_evaluates_and_saves_is_stopped_in_time(lab, tmp_path):
    evaluate = """\
        with torch.no_grad():
            get_forward_backward_func()(
                forward_step_func=forward_step, data_iterator=microbatches(a, 99), model=chunks,
                num_microbatches=1, seq_length=a.seq, micro_batch_size=2, forward_only=True)
"""
    loop = "    for step in range(a.steps):\n"
    script = rewritten(MEGATRON, tmp_path, lambda text: text.replace(loop, loop + evaluate))
    flags = f"--layers 1 --global-batch 4 --steps 4 --save {tmp_path}/saved"

    def record(folder, runner, arguments):
        command = command_as(lab, MEGATRON, runner, 1, arguments)
        result = ttrace("record", "--steps", "1:3", folder, "--", *command)
        assert result.status == 0, result.text
        return contents(folder)

    attached = record(tmp_path / "attached", ATTACHED, f"{script} {flags}")
    assert not (tmp_path / "saved.0").exists()
    assert attached == record(tmp_path / "marked", script, flags)
    assert (tmp_path / "saved.0").exists()


LOOP = """
    for _ in range(3):
        {before}
        with ttrace.trace({model}, optimizer):
            {step}
"""
BACKWARD = "optimizer.zero_grad(); {}.square().mean().backward()"
BATCH = "torch.randn(8, 16)"
STEPS = {
    "parts called one by one": {
        "step": BACKWARD.format(f"model.head(model.layers({BATCH}))") + "; optimizer.step()"
    },
    "closure": {"step": f"optimizer.step(lambda: model({BATCH}).sum().backward())"},
    "frozen teacher first": {
        "before": "nn.Linear(16, 16)(torch.ones(16)); torch.no_grad()(model)(torch.ones(16))"
    },
    "two optimizers": {
        "setup": "optimizer = torch.optim.Adam(model.layers.parameters())\n"
        "other = torch.optim.SGD(model.head.parameters(), lr=0.1)",
        "step": "train_step(); other.step()",
    },
    "scheduler": {
        "setup": "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)",
        "step": "train_step(); scheduler.step()",
    },
    "skipped by the scaler": {
        "setup": "scaler = torch.amp.GradScaler('cpu', init_scale=2.0**127)",
        "step": f"optimizer.zero_grad(); scaler.scale(model({BATCH}).sum() * 8).backward(); "
        "scaler.step(optimizer); scaler.update()",
    },
    "reentrant checkpoint": {
        "setup": "from torch.utils.checkpoint import checkpoint",
        "step": BACKWARD.format(f"checkpoint(model, {BATCH}.requires_grad_(), use_reentrant=True)")
        + "; optimizer.step()",
    },
    "separate modules": {
        "setup": "body, head = model; del model, layers",
        "model": "nn.ModuleList([body, head])",
        "step": BACKWARD.format(f"head(body({BATCH}))") + "; optimizer.step()",
    },
    "taps": {"step": f"ttrace.tap('loss', model({BATCH}).sum()).backward(); optimizer.step()"},
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_found_in_a_loop_with(lab, script, name):
    parts = {"before": "", "model": "model", "step": "train_step()"} | STEPS[name]
    path = script(parts.get("setup", "") + LOOP.format(**parts).replace("\n    ", "\n"))
    assert contents(attach(lab, path)) == contents(lab.record(path))


@pytest.mark.parametrize("imported", ["before the optimizer", "after it"])
def test_a_script_with_the_two_lines_is_left_alone(lab, script, tmp_path, imported):
    (tmp_path / "loop.py").write_text(
        "def train(model, step):\n"
        "    from ttrace import trace\n"
        "    for _ in range(3):\n"
        "        with trace(model):\n"
        "            step()\n"
    )
    importing = f"import sys; sys.path.append('{tmp_path}'); import loop"
    path = script(f"""
        # as it is
        {importing}
        for _ in range(3):
            train_step()
        loop.train(model, train_step)
        assert nn.Module.__call__ is nn.Module._wrapped_call_impl
        assert optimizer.step.__func__.__code__.co_filename.endswith("optim/optimizer.py")
        print("the script ran to its end")
    """)
    if imported == "before the optimizer":
        path.write_text(importing + path.read_text())
    attached = attach(lab, path)
    assert "ran to its end" in lab.output
    assert "attached" not in lab.output
    assert contents(attached) == contents(lab.record(path))


def test_an_altered_run_that_fails_saves_nothing(lab, script, tmp_path):
    path = script(f"""
        import copy
        try:
            for step in range(2):
                train_step()
                average = copy.deepcopy(model)
                assert "jittered" not in os.environ["TTRACE_DIR"], "a step failed"
        finally:
            torch.save(model.state_dict(), "{tmp_path}/checkpoint")
    """)
    command = lab.command(ATTACHED, 1, str(path))
    result = ttrace("record", "--calibrate", tmp_path / "trace", "--", *command)
    assert result.status == 2
    assert "a step failed" in result.text
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("model.head.weight.sum().backward(); optimizer.step()", "no call of its model was seen"),
        (
            "model.head.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())\n"
            "train_step()",
            "steps inside the backward pass",
        ),
        ("train_step(); getattr(ttrace, 'trace')(model)", "after ttrace had attached"),
    ],
)
def test_a_script_that_cannot_be_followed_says_why(lab, script, tmp_path, body, words):
    command = lab.command(ATTACHED, 1, str(script(f"# as it is\n{body}")))
    result = ttrace("record", tmp_path, "--", *command)
    assert result.status == 2
    assert words in result.text


def test_a_step_that_never_ends_is_dropped(lab, script):
    path = script("import atexit; train_step(); model(torch.ones(16)); atexit._run_exitfuncs()")
    assert list(contents(attach(lab, path))) == ["step0-rank0.h5"]


@pytest.mark.parametrize("handed_down", ["nothing", "a folder", "a run"])
def test_python_starts_without_torch_and_without_ttrace_unless_asked(tmp_path, handed_down):
    variables = {k: v for k, v in os.environ.items() if k != "TTRACE_DIR"}
    if handed_down != "nothing":
        variables["TTRACE_DIR"] = str(tmp_path)
    if handed_down == "a run":
        (tmp_path / "run.json").touch()
    code = "import sys; print('ttrace' in sys.modules, 'torch' in sys.modules, sys.meta_path)"
    output = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert output.split()[:2] == [str(handed_down != "nothing"), "False"]
    assert ("_TorchFinder" in output) == (handed_down == "a run")


def test_a_hugging_face_trainer_is_checked_as_it_is(lab, tmp_path):
    def job(ranks, flags=""):
        return lab.command(ATTACHED, ranks, f"{TRAINER} --output {tmp_path} {flags}")

    lab.check(job(1), job(2), "--no-calibrate").matches()
    wrong = lab.check(job(1), job(2, "--unequal-replicas"), "--no-calibrate", "--no-narrow")
    wrong.blames("model.norm", "gradients")
    assert not list(tmp_path.glob("**/*.safetensors"))
