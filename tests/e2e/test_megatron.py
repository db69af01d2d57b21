"""Real Megatron-Core, sharded in each way, against one rank."""

from importlib.metadata import version

import pytest
from harness import MEGATRON, ttrace
from packaging.version import Version

LLAMA = "--style llama --bf16"
GPT2 = "--style gpt2 --bf16"
MOE = f"{LLAMA} --experts 4 --layers 2"
SOFTMAX = ("scale_mask_softmax", "attention_dropout")


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("model", [LLAMA, GPT2, "--style llama", "--style gpt2"])
@pytest.mark.sample(5)
def test_tensor_parallelism_matches(lab, model, ranks):
    candidate = lab.record(MEGATRON, ranks, f"{model} --tp {ranks}")
    for calibrate in (True, False):
        result = lab.compare(lab.reference(MEGATRON, model, calibrate=calibrate), candidate)
        result.matches()
        assert (result.report["calibration_runs"] > 0) == calibrate


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        (LLAMA, 2, "--tp 2 --sp"),
        (GPT2, 2, "--tp 2 --sp"),
        (GPT2, 2, "--pp 2"),
        (LLAMA, 2, "--pp 2 --vpp 2"),
        (LLAMA, 2, "--pp 2 --first-stage-layers 1"),
        (GPT2, 2, "--micro-batch 1"),
        (LLAMA, 1, "--micro-batch 8"),
        (GPT2, 2, "--dist-opt --overlap"),
        (LLAMA, 2, "--tp 2 --recompute full"),
        (GPT2, 2, "--tp 2 --recompute selective"),
        (LLAMA, 2, "--per-token-loss"),
        ("--style llama", 2, "--tp 2 --fused-ce"),
        ("--style llama", 2, "--tp 2 --bf16"),
        (f"{LLAMA} --qk-norm --untied --layers 2", 2, "--tp 2"),
        ("--style gpt2 --fp16 --layers 2", 2, "--tp 2 --loss-scale 4096"),
        (LLAMA, 8, "--tp 2 --sp --pp 2 --vpp 2 --dist-opt --overlap"),
        (MOE, 2, "--ep 2"),
        (f"{MOE} --hidden 256 --steps 1 --global-batch 4", 2, "--ep 2"),
    ],
)
@pytest.mark.sample(3)
def test_a_correct_layout_matches(lab, model, ranks, flags):
    lab.versus(MEGATRON, model, ranks, flags).matches()


@pytest.mark.parametrize(("ranks", "flags"), [(2, "--cp 2"), (4, "--cp 2 --tp 2 --sp")])
def test_context_parallelism_matches(lab, ranks, flags):
    lab.versus(MEGATRON, LLAMA, ranks, flags).matches(inside_fused=SOFTMAX)


def test_experts_that_are_sharded_themselves_match(lab):
    model = f"{MOE} --dispatcher allgather"
    reference = lab.reference(MEGATRON, model)
    routed = lab.record(MEGATRON, 4, f"{model} --ep 2 --tp 2 --sp", ["--routing-from", reference])
    lab.compare(reference, routed).matches()


@pytest.mark.sweep
def test_a_sharded_reference_serves(lab):
    reference = lab.reference(MEGATRON, f"{LLAMA} --tp 2", ranks=2)
    lab.compare(reference, lab.record(MEGATRON, 4, f"{LLAMA} --tp 4 --sp")).matches()
    buggy = lab.record(MEGATRON, 4, f"{LLAMA} --tp 4 --bug missing-backward-reduce")
    lab.compare(reference, buggy).blames("decoder.layers.2.self_attention.linear_qkv", "backward")


@pytest.mark.parametrize(
    ("model", "ranks", "flags", "module", "phase", "cause"),
    [
        (LLAMA, 2, "--tp 2 --bug missing-forward-reduce", "decoder.layers.1.mlp.linear_fc2", "forward", "missing-reduction"),
        (LLAMA, 2, "--tp 2 --bug missing-backward-reduce", "decoder.layers.2.self_attention.linear_qkv", "backward", "missing-reduction"),
        (LLAMA, 2, "--tp 2 --bug embedding-mask", "embedding.word_embeddings", "forward", "localized"),
        (LLAMA, 2, "--tp 2 --sp --bug unsummed-norm-grad", "decoder.layers.1.pre_mlp_layernorm", "gradients", "missing-reduction"),
        (LLAMA, 2, "--pp 2 --bug dropped-layer", "decoder.layers.2", "setup", "never-ran"),
        (LLAMA, 2, "--bug unaveraged-grads", "", "gradients", "scale"),
        (LLAMA, 2, "--dist-opt --bug skipped-gather", "embedding.word_embeddings", "optimizer", "stale"),
        (LLAMA, 2, "--cp 2 --bug unsharded-rope", "rotary_pos_emb", "forward", None),
        (LLAMA, 1, "--recompute full --bug recompute-drifts", "decoder.layers.1.mlp.linear_fc1", "backward", "recompute-differs"),
        (MOE, 2, "--ep 2 --bug unaveraged-expert-grads", "decoder.layers.0.mlp.experts.local_experts.0.linear_fc1", "gradients", "scale"),
    ],
)  # fmt: skip
def test_a_bug_is_one_finding_in_the_right_place(lab, model, ranks, flags, module, phase, cause):
    result = lab.versus(MEGATRON, model, ranks, flags)
    result.blames(module, phase, cause)
    assert len(result.report["findings"]) == 1, result.text


def test_megatrons_own_batched_exchange_is_found_in_the_releases_that_mix_it_up(lab):
    result = lab.versus(MEGATRON, LLAMA, 2, "--pp 2 --vpp 2 --batch-p2p")
    if Version(version("megatron-core")) >= Version("0.21"):
        result.matches()
    else:
        result.blames("decoder", "forward")
        assert len(result.report["findings"]) == 1, result.text


def test_masked_padding_matches(lab):
    lab.versus(MEGATRON, LLAMA, 2, "--tp 2 --padded-vocab 256 --mask-padding").matches()


def test_unmasked_padding_is_one_finding_that_can_be_waived(lab):
    reference = lab.reference(MEGATRON, LLAMA)
    candidate = lab.record(MEGATRON, 2, f"{LLAMA} --tp 2 --padded-vocab 144")
    result = lab.compare(reference, candidate)
    result.blames("embedding.word_embeddings", "setup", "unmasked-padding")
    assert len(result.report["findings"]) == 1
    assert "--make-vocab-size-divisible-by" in result.text

    rules = lab.rules("waive:\n  - {cause: unmasked-padding, reason: as Megatron does}\n")
    waived = lab.compare(reference, candidate, *rules)
    assert waived.status == 0, waived.text
    assert [finding["cause"] for finding in waived.report["waived"]] == ["unmasked-padding"]


@pytest.mark.parametrize(("model", "flags"), [(GPT2, "--pp 2"), (MOE, "--ep 2 --dist-opt")])
def test_check_loads_the_weights_where_one_seed_gives_others(lab, model, flags):
    common = f"{model} --megatron-init"
    result = lab.check(
        lab.command(MEGATRON, 1, common),
        lab.command(MEGATRON, 2, f"{common} {flags}"),
        "--no-calibrate",
    )
    result.matches()
    assert "the statistics, replicas and shards were checked" in result.text
    assert ("has the same numbers as" in result.text) == (model == MOE)


def test_a_warm_up_step_is_not_counted_as_a_checked_update(lab):
    result = lab.versus(MEGATRON, f"{LLAMA} --lr 0 --steps 1", 2, "--tp 2", calibrate=False)
    assert result.status == 0, result.text
    assert "optimizer was not checked" in result.text
    assert not any(t["tensor"].endswith(":update") for t in result.report["tensors"])


def test_show_says_where_each_layout_came_from(lab):
    reference = lab.reference(MEGATRON, LLAMA)
    candidate = lab.record(MEGATRON, 2, f"{LLAMA} --tp 2")
    alone = ttrace("show", candidate, "*.0.mlp.linear_fc1").text
    assert "slice(0,1:1) over tp (declared)" in alone
    assert "to be inferred" in alone
    against = ttrace("show", candidate, "*.0.mlp.linear_fc1:output", "--reference", reference).text
    assert "slice(2,1:1) over 2 (inferred)" in against
