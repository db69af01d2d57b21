"""`ttrace audit` on one run, with each invariant broken in turn."""

import pytest
from harness import TENSOR_PARALLEL
from zoo import ZOO

LOOP = """
import torch.distributed as dist
rank = int(os.environ["RANK"])
if os.environ["WORLD_SIZE"] != "1":
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
seed, zero, scale = rank, True, 1
def before_step(): pass
{}
torch.manual_seed(seed)
for step in range(2):
    with ttrace.trace(model, optimizer):
        if zero:
            optimizer.zero_grad()
        dtype = next(model.parameters()).dtype
        (model(torch.randn(8, 16).to(dtype)).float().square().mean() * scale).backward()
        before_step()
        optimizer.step()
"""


def audit(lab, script, ranks, change, *options):
    return lab.audit(lab.command(script(LOOP.format(change)), ranks), *options)


def test_a_clean_audit_lists_what_held_and_claims_no_match(lab, script):
    result = audit(lab, script, 2, "")
    assert result.status == 0 and "\nCLEAN" in result.text, result.text
    assert "MATCH" not in result.text and "cannot see a wrong forward pass" in result.text
    assert result.text.count("(job ") == 1
    held = {"replicas", "samples", "training", "zero-gradients", "update-formula"}
    assert held <= set(result.report["audit"]["held"])
    assert "derivative" not in result.report["audit"]["held"]
    assert lab.audit(lab.runs / "audited").report["audit"] == result.report["audit"]


@pytest.mark.parametrize(
    ("ranks", "change", "invariant", "module", "cause"),
    [
        (2, "seed = 0", "samples", "", "samples"),
        (2, "layers[1][0].weight.data += rank * 1e-3", "replicas", "layers.1.0", "replicas-disagree"),
        (2, "def before_step(): layers[1][0].bias.grad *= 1 + rank", "replicas", "layers.1.0", "missing-reduction"),
        (2, "optimizer.param_groups[0]['lr'] *= 1 + rank", "replicas", "layers.0.0", "replicas-disagree"),
        (1, "zero = False", "zero-gradients", "layers.0.0", "stale"),
        (1, "optimizer = torch.optim.Adam(layers.parameters())", "training", "head", "never-ran"),
        (1, "layers[0].register_forward_hook(lambda m, x, y: y.detach())", "training", "layers.0.0", "never-ran"),
        (1, "optimizer.param_groups[0]['params'].append(model.head.bias)", "", "head", "update-rule"),
        (1, "model.bfloat16(); optimizer.param_groups[0]['lr'] = 1e-6", "training", "", "low-precision"),
        (1, "model.half(); scale = 1e-7", "range", "", "zeros"),
        (1, "layers[1].register_forward_hook(lambda m, x, y: y.log())", "range", "layers.1", "non-finite"),
    ],
)  # fmt: skip
def test_a_broken_invariant_is_found(lab, script, ranks, change, invariant, module, cause):
    result = audit(lab, script, ranks, change)
    assert (result.first["module"], result.first["cause"]) == (module, cause), result.text
    assert "\nFAULTY" in result.text
    assert not invariant or result.report["audit"]["broken"] == [invariant]


def test_a_finding_can_be_waived(lab, script):
    rules = lab.rules("waive: {cause: samples, reason: a test of overfitting}")
    result = audit(lab, script, 2, "seed = 0", *rules)
    assert result.status == 0 and result.report["waived"][0]["cause"] == "samples", result.text


def test_check_finds_a_bug_that_both_runs_share(lab, script):
    job = lab.command(script(LOOP.format("zero = False")))
    result = lab.check(job, job, "--no-narrow")
    assert result.first["cause"] == "stale" and "has this fault too" in result.text, result.text


def test_a_job_that_fails_is_not_clean(lab):
    assert lab.audit(["false"]).status == 2
    assert lab.audit(lab.new_path()).status == 2


def test_hand_written_tensor_parallelism_is_clean_until_a_reduction_is_dropped(lab):
    assert lab.audit(lab.command(TENSOR_PARALLEL, 2)).status == 0
    job = lab.command(TENSOR_PARALLEL, 2, "--bug missing-backward-reduce")
    lab.audit(job).blames("blocks.1.mlp_norm", "gradients", "missing-reduction")


@pytest.mark.sample(4)
@pytest.mark.parametrize("number", [12, 7, 25, 26, 31, 27, 32, 33, 34])
def test_a_bug_of_the_zoo_is_found(lab, number):
    bug = ZOO[number]
    result = lab.audit(lab.command(bug.script, bug.ranks, f"{bug.model} {bug.layout} {bug.bug}"))
    assert result.status == 1, result.text


FSDP2 = """
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
model = fully_shard(model.module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.{}))
optimizer = torch.optim.Adam(model.parameters())
def before_step():
    for p in model.parameters():
        p.grad.copy_(p.grad.to(torch.{}))
"""


def test_a_sum_in_16_bits_is_a_finding_only_if_fp32_was_asked_for(lab, script):
    def run(*dtypes):
        wide = "model.module.layers.extend([nn.Linear(16, 64), nn.Linear(64, 16)])"
        return audit(lab, script, 2, wide + FSDP2.format(*dtypes))

    assert run("float32", "float32").status == run("bfloat16", "bfloat16").status == 0
    run("float32", "bfloat16").blames("", "gradients", "low-precision")


UNUSED_LAST_LAYER = """
class Tower(nn.Sequential):
    def forward(self, x):
        return (hidden := self[0](x)), self[1](hidden)

model.layers = Tower(*layers)
model.head.register_forward_pre_hook(lambda module, inputs: inputs[0][0])
"""


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (UNUSED_LAST_LAYER, "layers.1.0.weight and 1 more got no gradient"),
        ("model.bfloat16(); optimizer.param_groups[0]['lr'] = 1e-4", "do not move"),
    ],
    ids=["unused-layer", "no-master-weights"],
)
def test_a_common_choice_gets_only_a_note(lab, script, change, note):
    result = audit(lab, script, 1, change)
    assert result.status == 0 and note in result.text, result.text


TWO_LOSSES = """
critic = torch.optim.Adam(model.head.parameters())
optimizer = torch.optim.Adam(layers.parameters())
for step in range(2):
    with ttrace.trace(model):
        critic.zero_grad()
        model.head(layers(torch.randn(8, 16)).detach()).square().mean().backward()
        critic.step()
        optimizer.zero_grad()
        model.head(layers(torch.randn(8, 16))).mean().backward()
        optimizer.step()
"""


def test_optimizers_that_take_turns_are_clean(lab, script):
    result = lab.audit(lab.command(script(TWO_LOSSES)), "--exact")
    assert result.status == 0 and "as in a GAN" in result.text, result.text
    assert "derivative" not in result.report["audit"]["held"]


def test_gradients_with_other_strides_are_tested_too(lab, script):
    transposed = "model.head.weight.data = model.head.weight.data.T.contiguous().T"
    change = f"{transposed}; zero = False; layers.requires_grad_(False); model.head.bias = None"
    assert audit(lab, script, 1, change).first["cause"] == "stale"
