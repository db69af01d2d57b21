"""Jobs that are unlike a language model's: none raises a false alarm, and none hides a bug."""

from pathlib import Path

import pytest
from harness import JOBS, TENSOR_PARALLEL

JOB = Path(__file__).with_name("unusual_job.py")


WEAK_BRANCH = f"""
    sys.path.insert(0, "{TENSOR_PARALLEL.parent}")
    from tensor_parallel import RANKS, Reduce, sharded_linear

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.before = nn.Sequential(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)))
            self.up, self.down = sharded_linear(64, 64, 0), sharded_linear(64, 64, 1)

        def forward(self, x):
            x = self.before(x)
            hidden = self.up(Reduce.apply(x, False, "bug" not in sys.argv)).tanh()
            return x + 0.03 * Reduce.apply(self.down(hidden), True, False)

    if RANKS > 1:
        torch.distributed.init_process_group("gloo")
    dtype = torch.float32 if "fp32" in sys.argv else torch.bfloat16
    model = nn.Sequential(nn.Linear(16, 64), Block(), nn.Linear(64, 64)).to(dtype)
    with ttrace.trace(model):
        model(torch.randn(32, 16).to(dtype)).float().square().mean().backward()
"""


def check(lab, kind, bug=""):
    flags = f"--kind={kind}"
    candidate = lab.command(JOB, 2, f"{flags} --bug={bug}")
    return lab.check(lab.command(JOB, 1, flags), candidate, "--no-calibrate", "--no-narrow")


@pytest.mark.parametrize("kind", ["", "zero", "flat", "contrastive", "routing", "dropout"])
@pytest.mark.sample(2)
def test_a_correct_one_matches_although_its_first_input_repeats(lab, kind):
    check(lab, kind).matches()


@pytest.mark.parametrize(
    ("kind", "bug", "module", "phase"),
    [
        ("routing", "worst-experts", "", "forward"),
        ("dropout", "high-rate", "middle", "forward"),
        ("dropout", "no-rate", "middle", "forward"),
        ("flat", "no-gather", "first", "optimizer"),
        ("", "average-on-rank-0", "average", "setup"),
        ("", "decay", "average", "setup"),
    ],
)
def test_a_bug_is_found(lab, kind, bug, module, phase):
    check(lab, kind, bug).blames(module, phase)


def test_replicas_that_part_by_less_than_the_round_off_are_a_finding(lab, script):
    path = script(WEAK_BRANCH)
    lab.versus(path, "", 2, "", calibrate=False).matches()
    lab.versus(path, "", 2, "bug", calibrate=False).blames("1", "backward", "missing-reduction")


def test_isolation_blames_the_parent_for_a_gradient_that_its_nested_children_all_get(lab, script):
    path = script(WEAK_BRANCH)
    result = lab.check(
        lab.command(path, 1, "fp32"), lab.command(path, 2, "fp32 bug"), "--no-calibrate"
    )
    assert result.report["isolated"] and len(result.report["findings"]) == 1, result.text
    result.blames("1", "backward", "missing-reduction")


def test_a_dropped_attention_mask_is_a_finding_and_no_other_data(lab):
    result = lab.versus(
        JOBS / "hugging_face.py", "--ragged --pad left", 1, "--bug no-mask", calibrate=False
    )
    assert result.first["phase"] == "forward", result.text


def test_a_coarser_format_than_the_references_is_noted(lab):
    result = lab.versus(TENSOR_PARALLEL, "", 2, "--bf16", calibrate=False)
    result.matches()
    assert "the candidate rounds to bfloat16" in result.text


FUSED_DROPOUT = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            rates = [float(rate) for rate in sys.argv[1:3]]
            self.attention = nn.MultiheadAttention(16, 2, rates[0])
            self.memory = nn.LSTM(16, 16, 2, dropout=rates[1])
            self.dropout = nn.Dropout(0.2)

        def forward(self, x):
            x = self.attention(x, x, x, need_weights="eager" in sys.argv)[0]
            return self.memory(self.dropout(x))[0]

    model, x = Model(), torch.randn(24, 4, 16)
    torch.manual_seed(os.getpid())
    with ttrace.trace(model):
        model(x).square().mean().backward()
"""


@pytest.mark.parametrize(
    ("rates", "module"),
    [
        ("0.1 0.1 eager", None),
        ("0.3 0.1 eager", "attention"),
        ("0.9 0.1", "attention"),
        ("0.1 0", "memory"),
    ],
)
def test_dropout_inside_one_op_must_have_the_references_rate(lab, script, rates, module):
    commands = (lab.command(script(FUSED_DROPOUT), 1, flags) for flags in ("0.1 0.1", rates))
    result = lab.check(*commands, "--no-calibrate", "--no-narrow", "--steps", "0:1")
    if module is None:
        result.matches()
    else:
        result.blames(module, "forward")


def test_a_waived_rate_of_dropout_does_not_hide_another(lab, script):
    commands = (lab.command(script(FUSED_DROPOUT), 1, flags) for flags in ("0.1 0.1", "0.2 0.5"))
    rules = lab.rules("waive: [{module: attention, reason: on purpose}]")
    result = lab.check(*commands, "--no-calibrate", "--no-narrow", "--steps", "0:1", *rules)
    result.blames("memory", "forward")
    assert len(result.report["waived"]) == 1 and "matched nothing" not in result.text


SHARING_STAGES = """
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.shared = (nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            for layer in (self.first, self.second)[rank::ranks]:
                x = self.shared(layer(x).tanh())
            return x

    model = Model()
    model.shared.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        x = torch.randn(8, 16, requires_grad=rank == 1)
        with ttrace.trace(model, optimizer):
            optimizer.zero_grad()
            if rank == 1:
                dist.recv(x.detach(), 0)
            y = model(x)
            if rank < ranks - 1:
                dist.send(y.detach(), 1)
                dist.recv(gradient := torch.empty_like(y), 1)
                y.backward(gradient)
            else:
                y.square().mean().backward()
            if rank == 1:
                dist.send(x.grad, 0)
            optimizer.step()
    dist.barrier()
"""


def test_stages_that_share_a_module_and_hold_the_whole_model_are_not_taken_for_replicas(
    lab, script
):
    lab.versus(script(SHARING_STAGES), "", 2, "", calibrate=False).matches()


def test_a_recomputation_is_checked_in_a_module_that_the_reference_lacks(lab, script):
    path = script("""
        from torch.utils.checkpoint import checkpoint

        class Drifting(nn.Module):
            calls = 0

            def forward(self, x):
                self.calls += 1
                return x * self.calls

        drifting = model.layers[0][1].drifting = Drifting()
        if "recompute" in sys.argv:
            model.layers[0][1].forward = lambda x: checkpoint(
                lambda x: drifting(x).tanh(), x, use_reentrant=True
            )
        with ttrace.trace(model, optimizer):
            train_step()
    """)
    result = lab.versus(path, "", 1, "recompute", calibrate=False)
    result.blames("layers.0.1.drifting", "backward", "recompute-differs")
