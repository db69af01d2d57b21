"""PyTorch's own parallelism, on Hugging Face models and on a plain one, against one rank."""

import pytest
from harness import JOBS

HF = JOBS / "hugging_face.py"
PLAIN = JOBS / "distributed_tensors.py"
LLAMA = "--bf16 --model llama"
GPT2 = "--bf16 --model gpt2 --clip 0.5"
RAGGED = f"{LLAMA} --ragged"


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        (GPT2, 2, ""),
        (GPT2, 2, "--fsdp"),
        (GPT2, 4, "--hsdp 2"),
        (GPT2, 2, "--shuffle --micro 1"),
        (GPT2, 1, "--attention eager"),
        (LLAMA, 2, "--tp 2"),
        (LLAMA, 4, "--tp 2 --fsdp"),
        (LLAMA, 2, "--fsdp --checkpoint plain"),
        (LLAMA, 1, "--checkpoint reentrant --micro 2"),
        ("--model llama", 2, "--autocast"),
    ],
)
@pytest.mark.sample(2)
def test_a_hugging_face_model_matches(lab, model, ranks, flags):
    lab.versus(HF, model, ranks, flags).matches(inside_fused=["attn:output(1)"])


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, "--attention eager"), (2, "--shuffle"), (1, "--pad left"), (1, "--pack"), (2, "--pack")],
)
def test_padding_is_left_out_and_packed_documents_are_found(lab, ranks, flags):
    masks = ["attention_mask", "position", "rotary_emb"]
    lab.versus(HF, RAGGED, ranks, flags).matches(inside_fused=masks)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "--tp"),
        (2, "--tp --sp"),
        (2, "--pipeline GPipe"),
        (2, "--pipeline 1F1B"),
        (2, "--pipeline Interleaved1F1B"),
    ],
)
def test_uneven_dtensors_and_pipelines_match(lab, ranks, flags):
    lab.versus(PLAIN, "--bf16", ranks, flags).matches()


@pytest.mark.parametrize(
    ("script", "model", "ranks", "flags", "module", "phase"),
    [
        (HF, GPT2, 2, "--fsdp --bug same-data", "", "setup"),
        (HF, RAGGED, 1, "--pack --bug documents-see-each-other", "model.layers.0.self_attn", "forward"),
        (PLAIN, "--bf16", 2, "--pipeline 1F1B --bug dropped-layer", "layers.2", "setup"),
    ],
)  # fmt: skip
def test_a_bug_is_found(lab, script, model, ranks, flags, module, phase):
    lab.versus(script, model, ranks, flags).blames(module, phase)


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        ("distilbert/distilgpt2 --layers 2", 2, "--fsdp"),
        ("distilbert/distilgpt2 --layers 0 --bf16", 2, "--fsdp"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct --layers 4 --bf16", 3, "--tp 3"),
    ],
)
@pytest.mark.sample(3)
def test_a_pretrained_model_matches_on_real_text(lab, model, ranks, flags):
    lab.versus(HF, f"--steps 1 --model {model}", ranks, flags, calibrate=False).matches()
