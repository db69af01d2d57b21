"""Each supported layout agrees with one rank to ten digits, in BF16, for two steps."""

import pytest
from harness import JOBS, MEGATRON

HF = JOBS / "hugging_face.py"
PLAIN = JOBS / "distributed_tensors.py"
LLAMA = "--style llama --bf16 --layers 4"
GPT2 = "--style gpt2 --bf16 --layers 2"
MOE = "--style llama --bf16 --experts 4 --layers 2"
DEEP = "--style llama --bf16 --layers 48 --global-batch 2 --hidden 32"
HF_LLAMA = "--bf16 --model llama --clip 0.5"


def assert_exact(result):
    assert result.status == 0 and result.report["exact"], result.text
    assert result.report["leaks"] == [], result.text
    tensors = result.report["tensors"]
    assert max(t["measured"]["error"] for t in tensors) < 1e-10
    assert result.report["strength"]["error"] < 1e-10
    assert {t["step"] for t in tensors if t["tensor"].endswith(":update")} == {0, 1}


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        (LLAMA, 4, "--tp 4"),
        (LLAMA, 2, "--pp 2 --first-stage-layers 1"),
        (LLAMA, 8, "--tp 2 --sp --pp 2 --vpp 2 --overlap"),
        (LLAMA, 4, "--cp 2 --tp 2 --sp"),
        (LLAMA, 2, "--tp 2 --recompute full --fused-ce"),
        (LLAMA, 2, "--tp 2 --padded-vocab 256 --mask-padding"),
        (GPT2, 2, "--pp 2 --recompute selective"),
        (GPT2, 2, "--overlap --micro-batch 1 --per-token-loss"),
        ("--style gpt2 --fp16 --layers 2", 2, "--tp 2 --loss-scale 4096"),
        (MOE, 2, "--ep 2"),
        (f"{MOE} --dispatcher allgather", 4, "--ep 2 --tp 2 --sp"),
        (DEEP, 2, "--tp 2 --sp"),
    ],
)
@pytest.mark.sample(4)
def test_megatron_with_clipping_and_the_distributed_optimizer(versus, model, ranks, flags):
    assert_exact(versus(MEGATRON, model, ranks, f"{flags} --dist-opt"))


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        (HF_LLAMA, 2, "--shuffle --micro 1"),
        (HF_LLAMA, 4, "--hsdp 2 --checkpoint plain"),
        ("--bf16 --model llama", 4, "--tp 2 --fsdp"),
        (HF_LLAMA, 1, "--checkpoint reentrant --micro 2"),
        ("--model llama", 2, "--autocast"),
        ("--bf16 --model llama --ragged", 1, "--pad left"),
        ("--bf16 --model llama --ragged", 2, "--pack"),
        ("--bf16 --float8 tensorwise", 2, "--tp 2"),
        ("--bf16 --float8 rowwise", 2, "--fsdp"),
    ],
)
@pytest.mark.sample(2)
def test_hugging_face(versus, model, ranks, flags):
    result = versus(HF, model, ranks, flags)
    assert_exact(result)
    assert ("quantization left out" in result.text) == ("float8" in model)


@pytest.mark.parametrize("flags", ["--tp --sp", "--pipeline GPipe", "--pipeline Interleaved1F1B"])
def test_uneven_dtensors_and_pipelines(versus, flags):
    assert_exact(versus(PLAIN, "--bf16", 2, flags))


@pytest.mark.parametrize(
    ("bug", "phase", "words"),
    [
        ("scaled-output --size 1e-8", "forward", "is (1 + 1e-08) times the reference"),
        ("one-gradient-element --size 1e-6", "gradients", "differs in 1 of its"),
    ],
)
@pytest.mark.sample(2)
def test_a_tiny_fault_in_48_layers_is_placed(versus, bug, phase, words):
    result = versus(MEGATRON, DEEP, 2, f"--tp 2 --sp --bug {bug}")
    result.blames("decoder.layers.1.mlp.linear_fc2", phase)
    assert words in result.text
