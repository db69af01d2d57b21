"""Megatron's own training loop and arguments, with its distributed optimizer, FSDP and Muon."""

import pytest
from stacks import GPT, TP, Stack, bench_of, sampled

bench = bench_of(Stack("pretrain_gpt.py", "megatron_on_cpu", "common megatron"))
LOCAL = f"{GPT} --transformer-impl local --no-gradient-accumulation-fusion"
PADDED = f"{LOCAL} --vocab-size 300 --use-distributed-optimizer"  # To 384, and under TP to 512.
PLAIN = f"{LOCAL} --vocab-size 255 --bf16"
QUICK = f"{PLAIN} --hidden-dropout 0 --attention-dropout 0"
FSDP = """--use-megatron-fsdp --use-distributed-optimizer --ckpt-format fsdp_dtensor
    --no-gradient-reduce-div-fusion --data-parallel-sharding-strategy"""
MUON = "--optimizer muon"
FC2 = "decoder.layers.1.mlp.linear_fc2"


def causes(result):
    return [(finding["module"], finding["cause"]) for finding in result.report["findings"]]


@pytest.mark.parametrize(("dtype",), sampled(("--bf16",), ("--fp16",)))
def test_with_its_defaults_only_the_padding_is_reported(bench, tmp_path, dtype):
    result = bench.check(f"{PADDED} {dtype} --save {tmp_path} --save-interval 1", 2, TP)
    assert causes(result) == [("embedding.word_embeddings", "unmasked-padding")], result.text
    coverage = result.report["coverage"]
    assert coverage["compared"] >= 0.95 * coverage["reference"]
    assert not list(tmp_path.iterdir())
    assert result.text.count("(job ") <= 4 or dtype == "--fp16", result.text


@pytest.mark.parametrize(("dtype",), sampled(("--fp16",), ("--bf16",)))
def test_a_dropped_all_reduce_is_reported_beside_the_padding(bench, dtype):
    result = bench.check(f"{PADDED} {dtype}", 2, f"{TP} --bug all-reduce")
    expected = [("embedding.word_embeddings", "unmasked-padding"), (FC2, "missing-reduction")]
    assert causes(result) == expected, result.text


@pytest.mark.sweep
def test_the_padding_can_be_waived(bench):
    waiver = bench.lab.rules("waive:\n  - cause: unmasked-padding\n    reason: we know\n")
    assert bench.check(f"{PADDED} --bf16", 2, TP, *waiver).status == 0


def test_another_global_batch_is_named(bench):
    result = bench.check(QUICK, 2, "--global-batch-size 16")
    assert result.status != 0 and "--global-batch-size is 16" in result.text, result.text


@pytest.mark.parametrize(
    ("common", "ranks", "flags"),
    [
        *sampled(
            (QUICK, 2, f"{FSDP} optim_grads_params"),
            (PLAIN, 4, f"{FSDP} optim_grads --seed 1"),
        ),
        *sampled(
            (f"{QUICK} {MUON}", 2, "--optimizer dist_muon"),
            (f"{PLAIN} {MUON}", 4, "--optimizer dist_muon --pipeline-model-parallel-size 2"),
            (PLAIN, 2, "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"),
            (PLAIN, 4, f"{TP} --sequence-parallel --pipeline-model-parallel-size 2"),
        ),
    ],
    ids=["fsdp", "fsdp-2", "muon", "muon-pp", "overlap", "tp-pp"],
)
def test_it_matches(bench, common, ranks, flags):
    bench.check(common, ranks, flags).matches()


BUGS = [
    ("--bug reduction", "", "gradients"),
    ("--bug model", FC2, "forward"),
    ("--bug optimizer", "decoder.layers.0.mlp.linear_fc1", "optimizer"),
]


@pytest.mark.parametrize(
    ("common", "flags", "bug", "module", "phase"),
    [
        *sampled(*(("", f"{FSDP} optim_grads_params", *bug) for bug in reversed(BUGS))),
        *sampled(
            *((MUON, "--optimizer dist_muon", *bug) for bug in reversed(BUGS)),
            *(("", "--use-distributed-optimizer", *bug) for bug in BUGS),
        ),
    ],
)
def test_a_bug_is_placed(bench, common, flags, bug, module, phase):
    bench.check(f"{QUICK} {common}", 2, f"{flags} {bug}").blames(module, phase)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "flags", [f"{TP} --sequence-parallel", f"{FSDP} optim_grads_params", "--optimizer dist_muon"]
)
def test_an_exact_audit_is_clean(bench, flags):
    result = bench.differentiate(2, f"{PLAIN} {flags}")
    assert result.status == 0, result.text
