"""Megatron's loop with TransformerEngine's layers and optimizer, on stand-in kernels."""

import pytest
from stacks import GPT, TP, Stack, bench_of, sampled

bench = bench_of(
    Stack("pretrain_gpt.py", "engine_on_cpu megatron_on_cpu", "common megatron engine")
)
ENGINE = f"{GPT} --vocab-size 255 --attention-backend unfused"
QUICK = f"{ENGINE} --hidden-dropout 0 --attention-dropout 0"
EXPERTS = "--bf16 --num-experts 4 --moe-grouped-gemm --disable-bias-linear"
AWARE = "--use-distributed-optimizer --use-precision-aware-optimizer"
FP8 = "--bf16 --fp8-format hybrid"


@pytest.mark.parametrize(
    ("common", "flags"),
    sampled(
        (EXPERTS, f"--expert-model-parallel-size 2 {AWARE}"),
        (EXPERTS, f"{TP} --sequence-parallel --flag-experts"),
        ("--bf16 --hidden-dropout 0.1 --attention-dropout 0.1", f"{TP} --sequence-parallel"),
        (f"--bf16 {AWARE} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16", ""),
        (FP8, ""),
        (f"{FP8} --fp8-recipe tensorwise", TP),
    ),
)
def test_it_matches(bench, common, flags):
    bench.check(f"{QUICK} {common}", 2, flags).matches()


@pytest.mark.sweep
@pytest.mark.parametrize("common", ["", "--bf16", EXPERTS])
def test_it_matches_the_local_layers_in_every_weight(bench, common):
    local = "--transformer-impl local"
    model = common.replace("--moe-grouped-gemm", "")
    result = bench.check(QUICK, 1, common, reference=f"{model} {local}")
    assert result.status == 0, result.text
    unpaired = [skip for skip in result.report["coverage"]["skipped"] if skip["step"] > 0]
    assert all("put" in skip["tensor"].rpartition(":")[2] for skip in unpaired), unpaired


@pytest.mark.parametrize(
    ("common", "flags", "module", "phase"),
    sampled(
        ("--bf16", f"{TP} --bug model", "decoder.layers.1.mlp.linear_fc2", "forward"),
        ("--bf16", "--bug reduction", "", "gradients"),
        ("--bf16", f"{AWARE} --bug optimizer", "decoder.layers.0.mlp.linear_fc1", "optimizer"),
        # Megatron's own bug: its gradient norm takes the experts' shards for replicas.
        (
            EXPERTS,
            f"{TP} --sequence-parallel",
            "decoder.layers.0.mlp.experts.local_experts.0.linear_fc1",
            "setup",
        ),
    ),
)
def test_a_bug_is_placed(bench, common, flags, module, phase):
    bench.check(f"{QUICK} {common}", 2, flags).blames(module, phase)


@pytest.mark.sweep
def test_fp8_parameters_refuse_the_references_weights(bench):
    result = bench.check(
        f"{QUICK} {FP8}", 2, f"{TP} --fp8-param-gather --use-distributed-optimizer"
    )
    assert result.status == 2 and "which is quantized" in result.text, result.text


@pytest.mark.sweep
@pytest.mark.parametrize("flags", [f"--bf16 {TP} --sequence-parallel", FP8])
def test_an_exact_audit_is_clean(bench, flags):
    result = bench.differentiate(2, f"{QUICK} {flags}")
    assert result.status == 0, result.text
