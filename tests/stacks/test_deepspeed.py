"""DeepSpeed's engine against plain PyTorch on one device."""

import pytest
from stacks import Stack, bench_of, sampled

bench = bench_of(Stack("deepspeed_job.py", "deepspeed"))


@pytest.mark.parametrize(
    ("ranks", "flags"),
    sampled(
        (3, "--zero 3 --dtype fp16 --accumulate 2"),
        *((2, f"--zero {z} --dtype {d}") for z in (1, 2, 3) for d in ("fp32", "bf16", "fp16")),
        (3, "--zero 2 --accumulate 2"),
        (2, "--zero 0"),
    ),
)
def test_it_matches_and_saves_nothing(bench, tmp_path, ranks, flags):
    bench.check("", ranks, f"{flags} --save {tmp_path}").matches()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "module", "phase"),
    sampled(
        ("--zero 2 --bug reduction", "", "gradients"),
        ("--zero 3 --bug reduction", "", "gradients"),
        ("--zero 3 --bug model", "blocks.1.norm", "forward"),
        ("--zero 1 --bug optimizer", "embed", "optimizer"),
    ),
)
def test_a_bug_is_placed(bench, flags, module, phase):
    bench.check("", 2, flags).blames(module, phase)


@pytest.mark.sweep
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_it_loads_the_references_weights(bench, stage):
    result = bench.check("", 2, f"--zero {stage} --seed 1")
    result.matches()
    assert "loaded the reference's starting weights" in result.text


@pytest.mark.sweep
@pytest.mark.parametrize("flags", ["--zero 1 --dtype bf16", "--zero 2 --accumulate 2", "--zero 3"])
def test_an_exact_audit_is_clean(bench, flags):
    result = bench.differentiate(2, flags)
    assert result.status == 0, result.text
