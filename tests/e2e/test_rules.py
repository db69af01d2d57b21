"""Rules files, and capturing less."""

from harness import JOBS, ttrace

STEP = """
    with ttrace.trace(model, optimizer, {}):
        train_step()
"""


def test_a_rename_joins_two_implementations(lab, script):
    reference = lab.record(script(STEP.format("")))
    renamed = lab.record(
        script(
            """
    model = nn.Sequential(collections.OrderedDict(blocks=model.layers, out=model.head))
    """
            + STEP.format("")
        )
    )
    assert lab.compare(reference, renamed).report["mapping"]
    rules = lab.rules(
        "rename:\n  blocks.*: layers.*\n  blocks: layers\n  out: head\n  gone: lost\n"
    )
    result = lab.compare(reference, renamed, *rules)
    result.matches()
    assert result.report["mapping"] == []
    assert [note for note in result.report["notes"] if "matched nothing" in note] == [
        f"the rule on line 5 of {rules[1]} matched nothing"
    ]


def test_a_layout_rule_overrides_inference_and_lets_weights_load(lab):
    script = JOBS / "convolutions.py"
    reference = lab.reference(script, "--bf16")
    candidate = lab.record(script, 2, "--bf16 --tp 2")
    wrong = lab.rules("layouts:\n  1.widen.weight: slice(0, 1:1)\n")
    lab.compare(reference, candidate, *wrong).blames("1.widen", "setup")

    right = lab.rules("""layouts:
      '*.widen.weight': slice(0)
      '*.widen.bias': slice(0)
      '*.norm.*': slice(0)
      '*.narrow.weight': slice(1)
    """)
    loaded = lab.record(script, 2, "--bf16 --tp 2", ["--weights-from", reference, *right])
    lab.compare(reference, loaded, *right).matches()
    assert "(rule)" in ttrace("show", loaded, "1.narrow.weight", *right).text


def test_what_is_ignored_is_listed_and_excused(lab):
    script = JOBS / "convolutions.py"
    reference = lab.reference(script, "--bf16 --steps 1")
    candidate = lab.record(script, 1, "--bf16 --steps 1 --bug doubled-gradient")
    result = lab.compare(reference, candidate, *lab.rules("ignore: [2.narrow.weight]"))
    assert result.status == 0, result.text
    skipped = result.report["coverage"]["skipped"]
    assert "2.narrow.weight:gradient" in [skip["tensor"] for skip in skipped]


def test_patterns_and_levels_limit_what_is_captured(lab, script):
    def captured(options):
        folder = lab.record(script(STEP.format(options)))
        result = lab.compare(folder, folder)
        result.matches()
        return {tensor["tensor"] for tensor in result.report["tensors"]}, result.text

    layers, _ = captured('level="layers"')
    assert {"layers.1:output", "layers.1.0.weight:gradient"} <= layers
    assert "layers.1.0:output" not in layers

    some, text = captured('include=["layers", "nothing"], exclude="layers.0"')
    assert {name.split(":")[0][:8] for name in some} == {"<model>", "layers", "layers.1"}
    assert "the include pattern 'nothing' matched nothing" in text
