"""Lightning's Trainer under DDP against the same script on one device."""

import pytest
from stacks import Stack, bench_of, sampled

bench = bench_of(Stack("lightning_job.py", "pytorch_lightning"))


@pytest.mark.parametrize(
    ("common", "ranks", "flags"), sampled(("", 2, "--accumulate 2"), ("--dtype bf16", 3, ""))
)
def test_it_matches_and_saves_nothing(bench, tmp_path, common, ranks, flags):
    bench.check(f"{common} --save {tmp_path}", ranks, flags).matches()
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("bug", "module", "phase"),
    sampled(
        ("reduction", "", "gradients"),
        ("model", "lm.blocks.1.norm", "forward"),
        ("optimizer", "lm.embed", "optimizer"),
    ),
)
def test_a_bug_is_placed(bench, bug, module, phase):
    bench.check("", 2, f"--bug {bug}").blames(module, phase)


def test_the_sampler_that_it_adds_is_named(bench):
    result = bench.check("--shuffle", 2, "")
    assert result.status == 2 and "use_distributed_sampler" in result.text, result.text


@pytest.mark.sweep
@pytest.mark.parametrize("flags", ["--accumulate 2"])
def test_an_exact_audit_is_clean(bench, flags):
    result = bench.differentiate(2, f"{flags} --save {bench.lab.new_path()}")
    assert result.status == 0, result.text
