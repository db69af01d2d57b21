"""Compiled code runs compiled, and is compared at its borders."""

import pytest
from harness import JOBS


def check(lab, common, flags, *options):
    jobs = (lab.command(JOBS / "compiled.py", 1, f"{common} {own}") for own in ("", flags))
    return lab.check(*jobs, *options)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["", "--bf16"])
@pytest.mark.parametrize("model", ["llama", "gpt2", "convolutions"])
def test_inductor_matches_eager(lab, model, dtype):
    result = check(lab, f"--model {model} {dtype}", "--backend inductor")
    assert (result.status, result.report["compiled"]) == (0, [""]), result.text


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("what", "compiled"), [("model", [""]), ("blocks", ["blocks.0", "blocks.1", "blocks.2"])]
)
def test_a_correct_backend_matches_and_the_report_says_what_was_compiled(lab, what, compiled):
    result = check(lab, "", f"--backend aot_eager --what {what}")
    assert (result.status, result.report["compiled"]) == (0, compiled), result.text


@pytest.mark.sample(3)
@pytest.mark.parametrize("what", ["model", "in-place"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_miscompiled_graph_is_narrowed_to_its_block(lab, phase, what):
    check(lab, "", f"--backend bad-{phase} --what {what}").blames("blocks.1", phase)


@pytest.mark.sample(2)
@pytest.mark.parametrize(("flags", "options"), [("", ["--exact"]), ("--what step", [])])
def test_compiled_code_that_did_not_run_is_no_match(lab, flags, options):
    result = check(lab, "", f"--backend aot_eager {flags}", *options)
    assert result.status == 2 and "compiled code did not run" in result.text, result.text


FALLS_BACK = """
def broken(graph, inputs):
    raise RuntimeError

if sys.argv[1:]:
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    torch._dynamo.config.suppress_errors = True
    model = torch.compile(model, backend=broken)
with ttrace.trace(model, optimizer):
    train_step()
"""


def test_a_model_that_fell_back_to_eager_code_is_no_match(lab, script):
    result = lab.versus(script(FALLS_BACK), "", 1, "compile", calibrate=False)
    assert result.status == 2 and "ran eagerly" in result.text, result.text
