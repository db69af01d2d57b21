"""torchtitan's trainer under FSDP2, TP and PP against the same trainer on one device."""

import pytest
from stacks import Stack, bench_of, sampled

bench = bench_of(Stack("titan_job.py", "titan_on_cpu"))
PP = "--parallelism.pipeline_parallel_degree 2"


@pytest.mark.parametrize(
    ("ranks", "flags"),
    sampled(
        (2, ""),
        (2, "--parallelism.tensor_parallel_degree 2"),
        (4, "--parallelism.tensor_parallel_degree 2"),
        (2, f"{PP} --divide-loss"),
    ),
)
def test_it_matches(bench, ranks, flags):
    bench.check("", ranks, flags).matches()


@pytest.mark.parametrize(
    ("flags", "module", "phase"),
    sampled(
        ("--bug reduction", "", "gradients"),
        ("--bug model", "layers.1.ffn_norm", "forward"),
        ("--bug optimizer", "tok_embeddings", "optimizer"),
        (PP, "", "gradients"),  # Its own bug: a pipeline's loss is not divided by the tokens.
    ),
)
def test_a_bug_is_placed(bench, flags, module, phase):
    bench.check("", 2, flags).blames(module, phase)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "flags", ["", "--parallelism.tensor_parallel_degree 2", f"{PP} --divide-loss"]
)
def test_an_exact_audit_is_clean(bench, flags):
    result = bench.differentiate(2, flags)
    assert result.status == 0, result.text
