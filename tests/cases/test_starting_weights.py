"""The candidate's own initialization, ties, and shards that the framework does not know of."""

import pytest
from harness import MEGATRON

RULES = "layouts: {up.weight: slice(0), down.weight: slice(1)}"

SHARDED = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(RANK if has("replicas") else CANDIDATE)
            self.embed = nn.Linear(64, 64, bias=False)
            self.norm = nn.LayerNorm(64)
            torch.manual_seed(5 if has("shards") else 10 * RANKS + RANK)
            self.up = nn.Linear(64, 128 // RANKS, bias=False)
            self.down = nn.Linear(128 // RANKS, 64, bias=False)
            if not has("fan-in"):
                nn.init.uniform_(self.down.weight, -(128**-0.5), 128**-0.5)
            if has("gain"):
                nn.init.zeros_(self.norm.weight)

        def forward(self, x):
            y = self.down(self.up(self.norm(self.embed(x))).tanh())
            if RANKS > 1:
                dist.all_reduce(y)
            return y

    model = Model()
    for step in range(2):
        with ttrace.trace(model), torch.no_grad():
            model(data(step, 8, 64))
"""

TIES = """
    model = mlp()
    if has("tied") != CANDIDATE:
        model[2].weight = model[0].weight
    else:
        model[2].weight.data.copy_(model[0].weight)
    with ttrace.trace(model), torch.no_grad():
        model(data(0, 8, 64))
"""

UNFLAGGED = """
import runpy, sys
sys.path.insert(0, sys.argv[1].rpartition("/")[0])
import cpu_shim
from megatron.core.tensor_parallel import ColumnParallelLinear as Linear

def unflagged(self, *args, build=Linear.__init__, **kwargs):
    build(self, *args, **kwargs)
    if self.bias is not None:
        built.append(self.bias)

def trace(*args, start=__import__("ttrace").trace, **kwargs):
    built[0].tensor_model_parallel = False
    return start(*args, **kwargs)

built, Linear.__init__, sys.modules["ttrace"].trace = [], unflagged, trace
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_weights_from_another_random_stream_are_checked_and_then_replaced(job, lab):
    result = job(SHARDED).check("", "--no-calibrate", *lab.rules(RULES), ranks=2)
    assert result.status == 0 and "replicas and shards were checked" in result.text, result.text


@pytest.mark.parametrize(
    ("flags", "module", "cause"),
    [
        ("replicas", "embed", "replicas-disagree"),
        ("shards", "up", "repeated-shard"),
        ("fan-in", "down", "initialization"),
        ("gain", "norm", "initialization"),
    ],
)
def test_a_wrong_initialization_is_found_before_it_is_replaced(job, lab, flags, module, cause):
    result = job(SHARDED).check(flags, *lab.rules(RULES), ranks=2)
    result.blames(module, "setup", cause)
    assert len(result.report["findings"]) == 1, result.text


def test_a_waived_initialization_is_replaced(job, lab):
    rules = lab.rules(RULES + "\nwaive: [{cause: initialization, reason: on purpose}]")
    result = job(SHARDED).check("fan-in", "--no-calibrate", *rules, ranks=2)
    assert result.status == 0 and "WAIVED  step 0, setup: down.weight" in result.text, result.text


@pytest.mark.parametrize(("both", "cause"), [("tied", "untied"), ("", "tied")])
def test_a_tie_in_one_run_only_is_found_even_while_the_values_are_equal(job, both, cause):
    result = job(TIES).compare(both=both)
    result.blames("2", "setup", cause)
    assert len(result.report["findings"]) == 1, result.text


def test_a_shard_that_megatron_takes_for_a_replica_is_found(lab):
    script, model = lab.new_path().with_suffix(".py"), "--style gpt2 --layers 2 --steps 1"
    script.write_text(UNFLAGGED)
    candidate = lab.record(script, 2, f"{MEGATRON} {model} --tp 2")
    result = lab.compare(lab.reference(MEGATRON, model, calibrate=False), candidate)
    result.blames("decoder.layers.0.self_attention.linear_qkv", "setup", "undeclared-shard")
