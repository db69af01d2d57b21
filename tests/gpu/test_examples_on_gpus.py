"""The examples with real CUDA kernels and NCCL, against one GPU."""

import pytest
import torch
from harness import JOBS, MEGATRON
from zoo import ZOO

pytestmark = pytest.mark.gpu

HF = JOBS / "hugging_face.py"
PLAIN = JOBS / "distributed_tensors.py"
CONVOLUTIONS = JOBS / "convolutions.py"
LLAMA = "--style llama --bf16"
GPT2 = "--style gpt2 --bf16"
FUSED = ["scale_mask_softmax", "attention_dropout", "attn:output(1)", "attention_mask"]


def name_of(value):
    return getattr(value, "stem", None)


@pytest.mark.parametrize(
    ("script", "model", "flags"),
    [
        (MEGATRON, "--style llama", "--tp 2"),
        (MEGATRON, GPT2, "--tp 2 --sp"),
        (MEGATRON, GPT2, "--dist-opt --overlap"),
        (MEGATRON, LLAMA, "--pp 2 --recompute full"),
        (MEGATRON, LLAMA, "--cp 2"),
        (MEGATRON, "--style gpt2 --fp16 --layers 2", "--tp 2 --loss-scale 4096"),
        (HF, "--model gpt2 --clip 0.5", "--attention eager"),
        (HF, "--bf16 --model gpt2 --clip 0.5", "--fsdp"),
        (HF, "--bf16", "--tp 2 --checkpoint plain"),
        (HF, "--bf16 --ragged", "--shuffle"),
        (HF, "", "--autocast"),
        (HF, "--bf16 --float8 tensorwise", "--fsdp"),
        (PLAIN, "--bf16", "--tp --sp"),
        (PLAIN, "--bf16", "--pipeline 1F1B"),
        (CONVOLUTIONS, "", "--tp 2"),
    ],
    ids=name_of,
)
def test_a_correct_layout_matches_without_calibration(gpu_lab, script, model, flags):
    gpu_lab.versus(script, model, 2, flags, calibrate=False).matches(inside_fused=FUSED)


@pytest.mark.parametrize(
    ("script", "model", "flags"),
    [
        (MEGATRON, f"{GPT2} --dropout 0.1 --steps 1", "--tp 2 --sp --recompute full"),
        (MEGATRON, f"{LLAMA} --experts 4 --layers 2 --steps 1", "--ep 2"),
        (HF, "--bf16 --model gpt2 --dropout 0.1", "--fsdp"),
    ],
    ids=name_of,
)
def test_check_calibrates_and_deals_with_dropout_and_routing(gpu_lab, script, model, flags):
    commands = gpu_lab.command(script, 1, model), gpu_lab.command(script, 2, f"{model} {flags}")
    result = gpu_lab.check(*commands)
    result.matches()
    assert result.report["calibration_runs"] == 4


@pytest.mark.parametrize("number", [1, 2, 12, 31])
def test_a_bug_of_the_zoo_is_one_finding_with_its_place_cause_and_line(gpu_lab, number):
    bug = ZOO[number]
    result = gpu_lab.check(
        gpu_lab.command(bug.script, 1, bug.model),
        gpu_lab.command(bug.script, bug.ranks, f"{bug.model} {bug.layout} {bug.bug}"),
        "--no-calibrate",
    )
    result.explains(bug)


@pytest.mark.parametrize("layout", ["--tp 2 --sp", "--pp 2", "--dist-opt --overlap"])
def test_the_live_check_of_a_correct_layout_matches(gpu_lab, layout):
    reference = gpu_lab.reference(MEGATRON, LLAMA, calibrate=False)
    gpu_lab.live(reference, MEGATRON, 2, f"{LLAMA} {layout}").matches()


def test_the_live_check_blames_a_bug(gpu_lab):
    reference = gpu_lab.reference(MEGATRON, LLAMA, calibrate=False)
    result = gpu_lab.live(reference, MEGATRON, 2, f"{LLAMA} --tp 2 --bug missing-forward-reduce")
    result.blames("decoder.layers.1.mlp.linear_fc2", "forward", "missing-reduction")


def test_a_traced_run_is_bit_for_bit_an_untraced_one(gpu_lab, tmp_path):
    flags = f"{LLAMA} --tp 2 --sp --dropout 0.1 --overlap"
    assert gpu_lab.run(MEGATRON, 2, f"{flags} --save {tmp_path}/plain").status == 0
    gpu_lab.record(MEGATRON, 2, f"{flags} --save {tmp_path}/traced")
    for rank in range(2):
        ours, theirs = (sum(torch.load(tmp_path / f"{n}.{rank}"), ()) for n in ("traced", "plain"))
        assert len(ours) == len(theirs) > 20
        assert all(map(torch.equal, ours, theirs))


def test_round_off_at_a_real_width_and_length_is_no_finding_and_a_small_fault_is(gpu_lab):
    sizes = "--hidden 1024 --seq 1024 --vocab 16384 --layers 8 --global-batch 2 --micro-batch 1"
    model = f"{LLAMA} {sizes} --fused-attention --megatron-init --steps 1"
    gpu_lab.versus(MEGATRON, model, 2, "--tp 2 --sp", calibrate=False).matches()
    faulty = gpu_lab.versus(MEGATRON, model, 2, "--tp 2 --bug scaled-output --size 0.02", False)
    faulty.blames("decoder.layers.1.mlp.linear_fc2", "forward", "scale")


@pytest.mark.parametrize(
    ("script", "model", "flags"),
    [
        (MEGATRON, LLAMA, "--tp 2 --sp"),
        (MEGATRON, GPT2, "--dist-opt --overlap"),
        (MEGATRON, LLAMA, "--pp 2"),
        (HF, "--bf16 --model llama", "--fsdp"),
    ],
    ids=name_of,
)
def test_exact_mode_matches_to_ten_digits(gpu_lab, script, model, flags):
    candidate = gpu_lab.command(script, 2, f"{model} {flags}")
    result = gpu_lab.check(gpu_lab.command(script, 1, model), candidate, "--exact")
    assert result.status == 0 and result.report["strength"]["error"] < 1e-10, result.text
