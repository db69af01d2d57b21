"""Two implementations of one model, with other names and fused or reordered weights."""

import pytest
from harness import ATTACHED, JOBS, MEGATRON

LLAMA, GPT2 = JOBS / "llama_port.py", JOBS / "gpt2_port.py"
PORT = MEGATRON.with_name("port.py")


def versus(lab, script, common, ranks, flags, *options):
    reference = lab.reference(script, f"hf {common}", calibrate=False)
    return lab.compare(reference, lab.record(script, ranks, f"{flags} {common}"), *options)


def assert_every_weight_is_paired(result):
    assert result.status == 0, result.text
    left_out = [skip["tensor"] for skip in result.report["coverage"]["skipped"]]
    assert [name for name in left_out if name.endswith((":weight", ":gradient"))] == []


@pytest.mark.parametrize(("common", "flags"), [("", ""), ("--train", "--interleaved --flat")])
def test_a_port_matches_with_no_rules(lab, common, flags):
    result = versus(lab, LLAMA, common, 1, f"port {flags}")
    assert_every_weight_is_paired(result)
    [fused] = [row["reference"] for row in result.report["mapping"] if "w13" in row["candidate"]]
    assert fused.index("gate_proj") < fused.index("up_proj")


@pytest.mark.parametrize(
    ("bug", "module", "phase", "words"),
    [
        ("swap", "model.layers.1.mlp", "setup", "w13"),
        ("swap-first", "model.layers.0.mlp", "setup", "w13"),
        ("same-layer", "model.layers.1", "setup", ""),
        ("swap-all", "model.layers.0.mlp", "forward", "suspect the conversion"),
        ("theta", "model.layers.0.self_attn", "forward", ""),
    ],
)
def test_pairing_by_value_excuses_no_bug(lab, bug, module, phase, words):
    result = versus(lab, LLAMA, "", 1, f"port --bug {bug}")
    assert result.first["module"].startswith(module), result.text
    assert result.first["phase"] == phase and words in result.text, result.text


def test_written_rules_load_the_references_weights_into_a_port(lab):
    rules = lab.new_path()
    assert versus(lab, LLAMA, "", 1, "port --interleaved", "--write-rules", rules).status == 0
    jobs = (lab.command(LLAMA, 1, flags) for flags in ("hf", "port --interleaved --own-weights"))
    result = lab.check(*(jobs := list(jobs)), "--rules", rules)
    assert result.status == 0 and "loaded the reference's starting weights" in result.text
    assert lab.check(*jobs).status == 2
    again = versus(lab, LLAMA, "", 1, "port", "--write-rules", rules)
    assert again.status == 2 and str(rules) in again.text, again.text


@pytest.mark.sample(4)
@pytest.mark.parametrize("common", ["--moe", "", "--bf16"])
def test_megatron_under_tp2_matches_hugging_face(lab, common):
    assert_every_weight_is_paired(versus(lab, PORT, common, 2, "megatron"))


@pytest.mark.sample(15)
@pytest.mark.parametrize(
    ("common", "bug", "module", "phase"),
    [
        ("--moe", "experts", "1.mlp", "setup"),
        ("", "gate-up", "1.mlp", "setup"),
        ("", "ungrouped", "1.self_attn", "setup"),
        ("", "transposed", "1.self_attn", "setup"),
        ("", "norms", "1.", "setup"),
        ("", "not-loaded", "1.mlp", "setup"),
        ("", "key-value", "0.self_attn", "forward"),
        ("", "theta", "0.self_attn", "forward"),
        ("", "rope-order", "0.self_attn", "forward"),
        ("", "epsilon", "1.post_attention_layernorm", "forward"),
        ("", "gelu", "1.mlp", "forward"),
        ("", "softmax-scale", "1.self_attn", "forward"),
        ("", "residual", "1", "forward"),
        ("--moe", "unnormalized", "0.mlp", "forward"),
    ],
)
def test_a_bug_of_a_megatron_port_is_placed(lab, common, bug, module, phase):
    result = versus(lab, PORT, common, 2, f"megatron --bug {bug}")
    assert result.first["module"].startswith(f"model.layers.{module}"), result.text
    assert result.first["phase"] == phase, result.text


@pytest.mark.sweep
def test_a_port_of_the_pretrained_gpt2_matches_but_not_with_the_exact_gelu(lab):
    def check(flags):
        return lab.check(
            lab.command(ATTACHED, 1, f"{GPT2} hf"), lab.command(ATTACHED, 1, f"{GPT2} port {flags}")
        )

    assert_every_weight_is_paired(check(""))
    wrong = check("--gelu none")
    assert wrong.first["module"].startswith("transformer.h.0.mlp"), wrong.text


FUSED = """
class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.c = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.a(x) * self.c(x)

class Fused(nn.Module):
    def __init__(self, two):
        super().__init__()
        self.w = nn.Parameter(torch.cat([two.a.weight, two.c.weight]).T.contiguous())
        self.b = nn.Parameter(torch.cat([two.a.bias, two.c.bias]))

    def forward(self, x):
        return torch.mul(*(x @ self.w + self.b).chunk(2, -1))

layers[0] = Fused(Two()) if sys.argv[1:] else Two()
optimizer = torch.optim.Adam(model.parameters())
with ttrace.trace(model, optimizer):
    train_step()
"""


def test_a_fused_bias_follows_its_matrix_whatever_its_name(lab, script):
    assert_every_weight_is_paired(lab.versus(script(FUSED), "", 1, "port", calibrate=False))
