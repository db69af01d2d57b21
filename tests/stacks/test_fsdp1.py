"""FullyShardedDataParallel against plain PyTorch on one device."""

import pytest
from stacks import Stack, bench_of, sampled

bench = bench_of(Stack("fsdp1_job.py", "torch.distributed.fsdp"))


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "--seed 1"),
        (3, "--orig-params --accumulate 2 --seed 1"),
        (2, "--dtype bf16 --strategy SHARD_GRAD_OP"),
        (2, "--orig-params --strategy NO_SHARD"),
    ],
)
def test_it_matches(bench, ranks, flags):
    bench.check("", ranks, flags).matches()


@pytest.mark.parametrize(
    ("flags", "module", "phase"),
    sampled(
        ("--bug reduction", "blocks.0.norm", "gradients"),
        ("--bug model --orig-params", "blocks.1.norm", "forward"),
        ("--bug optimizer", "embed", "optimizer"),
    ),
)
def test_a_bug_is_placed(bench, flags, module, phase):
    bench.check("", 2, flags).blames(module, phase)


@pytest.mark.sweep
@pytest.mark.parametrize("flags", ["", "--orig-params --dtype bf16"])
def test_an_exact_audit_is_clean(bench, flags):
    result = bench.differentiate(2, flags)
    assert result.status == 0, result.text
