"""The correct runs and the faults of the accuracy sweep."""

import dataclasses
from pathlib import Path

from harness import JOBS, MEGATRON

HF = JOBS / "hugging_face.py"
DELAYED = JOBS / "delayed_scaling.py"


@dataclasses.dataclass(frozen=True)
class Family:
    """One reference for each seed, and each layout against it. A layout is "RANKS FLAGS"."""

    group: str
    script: Path
    model: str
    layouts: tuple[str, ...]
    seeds: int = 3


@dataclasses.dataclass(frozen=True)
class Fault:
    """Tried at each size, smallest first, until nine of ten seeds show it."""

    name: str
    script: Path
    model: str
    layout: str
    sizes: tuple[float, ...]


GPT2, LLAMA = "--style gpt2", "--style llama"
DEEP = ("2 --tp 2 --sp", "2 --pp 2 --micro-batch 1", "2 --cp 2")
SHARDED = (
    "2 --tp 2",
    "4 --tp 4 --sp",
    "2 --pp 2",
    "2 --dist-opt --overlap",
    "2 --cp 2",
    "1 --fused-attention",
    "1 --micro-batch 8",
    "2 --tp 2 --sp --recompute full --micro-batch 1",
    "4 --tp 2 --pp 2",
)
EXPERTS = (
    "2 --ep 2",
    "2 --tp 2 --sp",
    "4 --ep 2 --tp 2 --sp --dispatcher allgather",
    "2 --pp 2",
    "1 --micro-batch 8",
)
REPLICATED = ("2", "2 --fsdp", "1 --attention eager", "2 --shuffle --micro 1", "4 --hsdp 2")
WITH_TP = (*REPLICATED, "2 --tp 2", "4 --tp 2 --fsdp --checkpoint plain")
FLOAT8 = ("2 --tp 2", "2 --fsdp", "1 --micro 1", "2", "1 --attention eager")

# fmt: off
FAMILIES = [
    Family("BF16", MEGATRON, f"{LLAMA} --bf16 --steps 3", (*SHARDED, "2 --pp 2 --vpp 2")),
    Family("BF16", MEGATRON, f"{GPT2} --bf16 --steps 1 --hidden 128 --seq 32", SHARDED),
    Family("BF16", HF, "--bf16 --model llama --steps 1", WITH_TP),
    Family("BF16", HF, "--bf16 --model gpt2 --steps 3 --clip 0.5", REPLICATED),
    Family("BF16", JOBS / "convolutions.py", "--bf16 --steps 3", ("2", "2 --tp 2", "4 --tp 2", "4 --tp 4")),
    Family("BF16", JOBS / "distributed_tensors.py", "--bf16 --steps 3", ("2 --tp", "2 --tp --sp", "2 --pipeline 1F1B")),
    Family("BF16, 12 to 48 layers", MEGATRON, f"{LLAMA} --bf16 --steps 3 --layers 12 --global-batch 4", DEEP, 2),
    Family("BF16, 12 to 48 layers", MEGATRON, f"{GPT2} --bf16 --steps 1 --layers 24 --global-batch 4", DEEP, 2),
    Family("BF16, 12 to 48 layers", MEGATRON, f"{LLAMA} --bf16 --steps 1 --layers 48 --global-batch 4", DEEP, 2),
    Family("BF16, pretrained", HF, "--bf16 --steps 1 --model distilbert/distilgpt2", ("2 --fsdp", "1 --attention eager", "1 --micro 1"), 1),
    Family("BF16, pretrained", HF, "--bf16 --steps 1 --model HuggingFaceTB/SmolLM2-135M-Instruct --layers 4", ("3 --tp 3", "1 --attention eager", "1 --micro 1"), 1),
    Family("BF16 against FP32", MEGATRON, f"{LLAMA} --layers 2 --steps 3", ("1 --bf16", "2 --bf16 --tp 2 --sp", "2 --tp 2 --fused-ce")),
    Family("BF16 against FP32", HF, "--model llama --steps 1", ("2 --autocast", "2 --bf16 --tp 2")),
    Family("FP32", MEGATRON, f"{LLAMA} --layers 2 --steps 3", SHARDED),
    Family("FP32", MEGATRON, f"{GPT2} --steps 1", SHARDED),
    Family("FP32", HF, "--model olmo2 --steps 3", REPLICATED),
    Family("FP16", MEGATRON, f"{GPT2} --fp16 --layers 2 --steps 3", SHARDED),
    Family("FP16", MEGATRON, f"{LLAMA} --fp16 --steps 1", SHARDED),
    Family("MoE", MEGATRON, f"{LLAMA} --bf16 --experts 4 --layers 2 --steps 3", EXPERTS),
    Family("MoE", MEGATRON, f"{LLAMA} --experts 8 --layers 2 --steps 1", EXPERTS),
    Family("FP8", HF, "--bf16 --float8 tensorwise --steps 3", FLOAT8),
    Family("FP8", HF, "--bf16 --float8 rowwise --steps 1", FLOAT8),
    Family("FP8", DELAYED, "--bf16 --steps 3", ("2", "4", "2 --recompute")),
]

# Past 256 rows, a sketch keeps one number for each and not eight.
TALL = "--layers 2 --hidden 320 --seq 80 --micro-batch 4 --global-batch 4 --vocab 512"
MANY_ROWS = [
    Family("Many rows", MEGATRON, f"{LLAMA} {TALL} --steps 3", ("2 --tp 2", "2 --tp 2 --sp", "2 --cp 2", "2 --dist-opt --micro-batch 2")),
    Family("Many rows", MEGATRON, f"{GPT2} {TALL} --hidden 128 --bf16 --steps 3", ("2 --tp 2", "2 --pp 2", "2 --dist-opt --micro-batch 2")),
    Family("Many rows", MEGATRON, f"{LLAMA} {TALL} --experts 4 --layers 1 --steps 1", ("2 --ep 2 --micro-batch 2", "2 --tp 2 --sp")),
]
# fmt: on

SUBJECT = f"{LLAMA} --bf16 --steps 1"
# fmt: off
FAULTS = [
    Fault("BF16, loss scaled", MEGATRON, SUBJECT, "2 --tp 2 --bug scaled-loss", (0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25)),
    Fault("BF16, one output scaled", MEGATRON, SUBJECT, "2 --tp 2 --bug scaled-output", (0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25)),
    Fault("BF16, noise on one token", MEGATRON, SUBJECT, "2 --tp 2 --bug noisy-token", (0.05, 0.1, 0.25, 0.5, 1, 2, 4)),
    Fault("FP8 by torchao, loss scaled", HF, "--bf16 --float8 tensorwise --steps 1", "2 --tp 2", (0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1)),
    Fault("FP8 delayed, loss scaled", DELAYED, "--bf16 --steps 1", "2", (0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1)),
]
# fmt: on

# Each gradient must show this by itself, without a calibration.
EVERY_GRADIENT = "2 --tp 2 --bug scaled-gradients --size 0.25"
