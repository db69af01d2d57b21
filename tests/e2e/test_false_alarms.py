"""Differences that are harmless, and that have misled people or tools before."""

import pytest
from harness import JOBS, MEGATRON, TENSOR_PARALLEL

HF = JOBS / "hugging_face.py"
GPT2 = "--style gpt2 --bf16 --layers 2"
MOE = "--style llama --bf16 --experts 8 --layers 2 --steps 1 --seq 64"

# One element lies on either side of a ReLU's kink. Going back, its feature then counts double.
SMALL_JUMP = """
    class Source(nn.Module):
        def __init__(self):
            super().__init__()
            self.values = nn.Parameter(torch.ones(256, 512))

        def forward(self, x):
            tie = torch.zeros_like(x)
            tie[0, 0] = float(sys.argv[1]) - 1
            return self.values + tie

    class Stretch(nn.Module):
        def forward(self, x):
            return x * torch.tensor([2] + 511 * [1])

    model = nn.Sequential(Source(), Stretch(), nn.ReLU()).bfloat16()
    with ttrace.trace(model):
        model(torch.ones(256, 512).bfloat16()).sum().backward()
"""


def errors(result, ending):
    tensors = result.report["tensors"]
    return [t["measured"]["error"] for t in tensors if t["tensor"].endswith(ending)]


def layout(result, tensor):
    return next(t["layout"] for t in result.report["tensors"] if t["tensor"] == tensor)


def test_partial_results_that_are_rounded_before_their_sum(lab):
    result = lab.versus(TENSOR_PARALLEL, "--bf16", 4, "")
    result.matches()
    assert min(errors(result, "down:output")) > 1e-3


def test_one_seed_that_gives_other_weights_under_another_sharding(lab):
    model = f"{GPT2} --megatron-init"
    result = lab.versus(MEGATRON, model, 2, "--pp 2", calibrate=False)
    assert (result.status, result.report["findings"]) == (2, [])
    assert "--weights-from" in result.text


def test_dropout_that_draws_in_another_order_under_another_sharding(lab):
    model = f"{GPT2} --dropout 0.1 --steps 1"
    flags = "--pp 2 --tp 2 --sp --recompute full"
    checked = lab.check(
        lab.command(MEGATRON, 1, model), lab.command(MEGATRON, 4, f"{model} {flags}")
    )
    checked.matches()
    assert "masks are consistent across ranks" in checked.text
    compared = lab.compare(lab.runs / "reference", lab.runs / "candidate")
    assert (compared.status, compared.report["findings"]) == (2, [])
    assert "different dropout masks" in compared.text


def test_arbitrary_outputs_at_padded_positions(lab):
    model = "--bf16 --ragged --pad left"
    lab.versus(HF, model, 1, "--attention eager").matches(inside_fused=["attention_mask"])


def test_routing_that_flips_at_a_tie(lab):
    checked = lab.check(
        lab.command(MEGATRON, 1, MOE), lab.command(MEGATRON, 2, f"{MOE} --tp 2 --sp")
    )
    checked.matches()
    compared = lab.compare(lab.runs / "reference", lab.runs / "candidate")
    assert (compared.status, compared.report["findings"]) == (2, [])
    assert "at scores that tie" in compared.text


def test_routing_that_flips_without_a_tie_is_a_finding(lab):
    result = lab.versus(MEGATRON, MOE, 2, "--ep 2 --bug shifted-router-scores", calibrate=False)
    result.blames("decoder.layers.1.mlp.router", "forward")


def test_adam_that_turns_round_off_into_flipped_signs_over_several_steps(lab):
    steps = ["--steps", "0:6"]
    model = f"{GPT2} --steps 6 --global-batch 4"
    reference = lab.record(MEGATRON, 1, model, [*steps, "--calibrate"])
    result = lab.compare(reference, lab.record(MEGATRON, 2, f"{model} --tp 2", steps))
    result.matches()
    assert max(errors(result, ":master")) > 1e-3


def test_one_flipped_update_that_moves_one_feature_in_the_next_step(lab):
    model = "--style llama --layers 2 --seed 101 --data-seed 101"
    lab.versus(MEGATRON, model, 2, "--tp 2", calibrate=False).matches()


def test_a_jump_at_a_kink_that_only_the_next_gradient_makes_large(lab, script):
    path = script(SMALL_JUMP)
    result = lab.compare(lab.record(path, 1, "0.01"), lab.record(path, 1, "-0.01"))
    result.matches()
    tensors = {t["tensor"]: t for t in result.report["tensors"]}
    kink, after = tensors["2:input_grad(input)"], tensors["1:input_grad(x)"]
    assert kink["measured"]["row"] == pytest.approx(512**-0.5)
    assert after["measured"]["row"] == pytest.approx(2 * 515**-0.5)
    assert after["thresholds"]["row"] < 0.2 and kink["thresholds"]["row"] == 0.5


def test_a_key_bias_whose_true_gradient_is_zero(lab):
    script = JOBS / "distributed_tensors.py"
    for calibrate in (True, False):
        result = lab.versus(script, "--bf16", 2, "--tp", calibrate)
        result.matches()
        noisy = {tensor["tensor"] for tensor in result.report["strength"]["noisy"]}
        assert "layers.0.attention.k.bias:gradient" in noisy


def test_fused_qkv_whose_shards_interleave(lab):
    result = lab.versus(TENSOR_PARALLEL, "--bf16", 2, "")
    result.matches()
    assert "slice(0,1:1:1)" in layout(result, "blocks.0.qkv.weight:weight")


def test_norm_gradients_that_are_partial_until_a_later_reduction(lab):
    result = lab.versus(JOBS / "distributed_tensors.py", "--bf16", 2, "--tp --sp")
    result.matches()
    assert "sum" in layout(result, "layers.0.norm1.weight:gradient")


def test_another_batch_shape(lab):
    result = lab.versus(MEGATRON, GPT2, 1, "--micro-batch 8")
    result.matches()
    assert max(errors(result, "weight:gradient")) > 1e-3


@pytest.mark.parametrize(
    ("script", "model", "flags"),
    [
        (HF, "--bf16 --float8 tensorwise", "--tp 2"),
        (HF, "--bf16 --float8 rowwise", "--fsdp"),
        (JOBS / "delayed_scaling.py", "--bf16", "--recompute"),
    ],
)
@pytest.mark.sample(2)
def test_fp8_that_rounds_on_another_grid(lab, script, model, flags):
    reference = lab.reference(script, f"{model} --steps 1")
    for size, status in ((0, 0), (0.1, 1)):
        candidate = lab.record(script, 2, f"{model} --steps 1 {flags} --size {size}")
        result = lab.compare(reference, candidate)
        assert result.status == status, result.text
