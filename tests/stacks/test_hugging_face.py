"""A Llama with LoRA and dropout, under Hugging Face's Trainer and under Accelerate."""

import pytest
from stacks import Stack, bench_of, sampled

imports = "peft transformers.trainer transformers.models.llama.modeling_llama"
bench = bench_of(Stack("hugging_face_job.py", imports))


@pytest.mark.parametrize(
    ("common", "ranks", "flags"),
    sampled(
        ("", 2, "--accumulate 2"),
        ("--dtype bf16", 3, "--recompute"),
        ("--loop accelerate", 2, "--accumulate 2"),
        ("--loop accelerate --dtype bf16", 3, ""),
    ),
)
def test_it_matches_and_saves_nothing(bench, tmp_path, common, ranks, flags):
    bench.check(f"{common} --save {tmp_path}", ranks, flags).matches()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


LAYERS = "base_model.model.model.layers"
BUGS = [
    ("reduction", "", "gradients"),
    ("model", f"{LAYERS}.1.input_layernorm", "forward"),
    ("optimizer", f"{LAYERS}.0.self_attn.q_proj.lora_A.default", "optimizer"),
]


@pytest.mark.parametrize(
    ("loop", "bug", "module", "phase"),
    sampled(*((loop, *bug) for loop in ("accelerate", "trainer") for bug in BUGS)),
)
def test_a_bug_is_placed(bench, loop, bug, module, phase):
    bench.check(f"--loop {loop}", 2, f"--bug {bug}").blames(module, phase)


@pytest.mark.sweep
@pytest.mark.parametrize("flags", ["--accumulate 2", "--loop accelerate --dtype bf16"])
def test_an_exact_audit_is_clean(bench, flags):
    result = bench.differentiate(2, f"{flags} --save {bench.lab.new_path()}")
    assert result.status == 0, result.text
