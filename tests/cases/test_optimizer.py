"""The optimizer's settings, its formula, and the state that outlasts a step."""

import pytest

SETTINGS = """
    model = mlp().bfloat16()
    wrong = {k: eval(v) for k, _, v in (a.partition("=") for a in sys.argv) if v}
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 1e-4} | wrong)
    gamma = lambda step: 0.5 if has("last-lr") and step == 2 else 1
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, gamma)

    def before():
        if has("by-hand"):
            norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            assert norm < 100
        elif not has("unclipped"):
            nn.utils.clip_grad_norm_(model.parameters(), 200 if has("limit") else 100)
        if has("count") and optimizer.state:
            optimizer.state[model[2].bias]["step"] += 1

    train(model, optimizer, dtype=torch.bfloat16, before=before, after=scheduler.step)
"""

# With autocast, Adam's signs flip between the runs, and hide a small change to the update.
FORMULA = """
    class Own(torch.optim.Optimizer):
        '''AdamW or SGD with momentum, by hand.'''

        @torch.no_grad()
        def step(self):
            group = self.param_groups[0]
            for p in group["params"]:
                s, lr = self.state[p], group["lr"] * (1.002 if has("long-step") else 1)
                if has("sgd"):
                    m = s.setdefault("momentum_buffer", torch.zeros_like(p))
                    m.mul_(0.899 if has("momentum") else 0.9).add_(p.grad + 0.01 * p)
                    p -= lr * m
                    continue
                s["step"] = t = s.get("step", 0) + 1
                m = s.setdefault("exp_avg", torch.zeros_like(p))
                v = s.setdefault("exp_avg_sq", torch.zeros_like(p))
                m.mul_(0.899 if has("momentum") else 0.9).add_(0.1 * p.grad)
                v.mul_(0.999).add_(0.001 * p.grad**2)
                p *= 1 - (0 if has("no-decay") else lr * 0.01)
                p -= lr * m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8)

    class Autocast(nn.Sequential):
        @torch.autocast("cpu", torch.bfloat16)
        def forward(self, x):
            return super().forward(x)

    model = Autocast(mlp())
    kind = torch.optim.SGD if has("sgd") else torch.optim.AdamW
    options = {"momentum": 0.9} if has("sgd") else {"betas": (0.9, 0.999), "eps": 1e-8}
    options |= {"lr": 0.1 if has("sgd") else 1e-3, "weight_decay": 0.01}
    own = CANDIDATE != has("swapped")
    train(model, Own(model.parameters(), options) if own else kind(model.parameters(), **options))
"""

LASTING = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.average = mlp(), nn.Linear(64, 64).requires_grad_(False)
            self.register_buffer("table", torch.rand(64))
            self.register_buffer("mask", torch.ones(64))
            self.register_buffer("steps", torch.tensor(0))

        def forward(self, x):
            return self.net(x * self.mask.to(x.dtype)) * self.table.to(x.dtype)

    model = Model()
    model.net.bfloat16()
    for name in ("table", "mask", "steps"):
        if has(name):
            setattr(model, name, getattr(model, name).bfloat16())
    if has("average"):
        model.average.bfloat16()
    optimizer = torch.optim.AdamW(model.net.parameters(), 1e-2)

    @torch.no_grad()
    def after():
        last = model.steps.item() == 1
        model.steps += 2 if last and has("skips") else 1
        weight = model.average.weight
        weight.lerp_(model.net[0].weight.to(weight.dtype), 0.9 if last and has("decay") else 0.1)
        if last and has("clamps"):
            model.net[2].weight.clamp_(-0.05, 0.05)

    train(model, optimizer, dtype=torch.bfloat16, after=after)
"""


@pytest.mark.parametrize(
    ("flags", "module", "words"),
    [
        ("lr=1.001e-4", "0", "lr is 0.0001001, and 0.0001 in"),
        ("betas=0.9,0.9991", "0", "beta2 is 0.9991, and 0.999 in"),
        ("eps=1e-9", "0", "eps is 1e-09, and 1e-08 in"),
        ("weight_decay=0", "0", "weight_decay is 0, and 0.01 in"),
        ("maximize=True", "0", "maximize is 1, and 0 in"),
        ("limit", "0", "max_grad_norm is 200, and 100 in"),
        ("unclipped", "0", "max_grad_norm is inf, and 100 in"),
        ("count", "2", "step is 3, and 2 in"),
        ("last-lr", "0", "leaves the learning rate at 5e-05, and the reference's at 0.0001"),
    ],
)
def test_a_setting_that_round_off_hides_is_named(job, flags, module, words):
    result = job(SETTINGS).compare(flags)
    result.blames(module, "optimizer", "scale" if flags.startswith("lr=") else "hyperparameter")
    assert len(result.report["findings"]) == 1 and words in result.text, result.text


@pytest.mark.parametrize(
    "flags", ["", "foreach=True", "fused=True", "by-hand", "lr=torch.tensor(1e-4)"]
)
def test_other_ways_to_the_same_settings_match(job, flags):
    result = job(SETTINGS).compare(flags)
    assert result.status == 0, result.text


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_an_optimizer_by_hand_matches_and_is_held_far_below_the_round_off(job, kind):
    result = job(FORMULA).compare(both=kind)
    assert result.status == 0, result.text
    bounds = {phase["phase"]: phase["error"] for phase in result.report["strength"]["phases"]}
    assert list(bounds) == ["forward", "backward", "gradients", "optimizer"]
    assert bounds["optimizer"] < 1e-3 < bounds["gradients"]


@pytest.mark.parametrize(
    ("both", "flags", "words"),
    [
        ("adamw", "no-decay", "candidate's update is not what AdamW"),
        ("adamw", "long-step", "candidate's update is not what AdamW"),
        ("adamw", "momentum", "candidate's optimizer state is not what AdamW"),
        ("sgd", "long-step", "candidate's update is not what SGD"),
        ("swapped no-decay", "", "reference's update is not what AdamW"),
    ],
)
def test_an_update_that_leaves_its_formula_is_found(job, both, flags, words):
    result = job(FORMULA).compare(flags, both=both)
    result.blames("0.0", "optimizer", "update-rule")
    assert len(result.report["findings"]) == 1 and words in result.text, result.text


@pytest.mark.parametrize(
    ("flags", "module", "cause", "words"),
    [
        ("table", "", "low-precision", "bfloat16, and float32 in"),
        ("steps", "", "low-precision", "bfloat16, and int64 in"),
        ("average", "average", "low-precision", "bfloat16, and float32 in"),
        ("skips", "", "unexplained", "it is 3, and 2 in the reference"),
        ("decay", "average", "unexplained", "at the end of the step"),
        ("clamps", "net.2", "update-rule", "other values than the optimizer left"),
    ],
)
def test_what_outlasts_the_last_step_is_compared(job, flags, module, cause, words):
    result = job(LASTING).compare(flags)
    assert (result.first["module"], result.first["cause"]) == (module, cause), result.text
    assert words in result.text, result.text


def test_a_coarser_dtype_that_loses_nothing_or_is_waived_matches(job, lab):
    assert job(LASTING).compare("mask").status == 0
    waiver = lab.rules("waive: [{cause: low-precision, reason: to save memory}]")
    assert job(LASTING).compare("table", *waiver).status == 0


def test_a_model_that_is_cast_as_a_whole_may_keep_its_state_in_that_dtype(job):
    result = job("""
        dtype = torch.bfloat16 if CANDIDATE else torch.float32
        model = mlp().to(dtype)
        train(model, torch.optim.AdamW(model.parameters(), 1e-3), dtype=dtype)
    """).compare()
    assert result.status == 0 and "taken as intended" in result.text, result.text
    assert "dtype" in [allowance["kind"] for allowance in result.report["allowances"]]


@pytest.mark.parametrize("kind", ["SGD", "RAdam", "Adafactor"])
def test_updates_that_16_bits_round_away_in_both_runs_match(job, kind):
    result = job(f"""
        model = mlp().bfloat16()
        train(model, torch.optim.{kind}(model.parameters(), 1e-3), dtype=torch.bfloat16)
    """).compare()
    assert result.status == 0, result.text


BY_HAND = """
    model = mlp().bfloat16()
    dtype = torch.bfloat16 if has("coarse") else torch.float32
    masters = [p.detach().to(dtype, copy=True) for p in model.parameters()]
    groups = [{"params": masters[1::2], "weight_decay": 0.01 * has("decay")}, {"params": masters[::2]}]
    optimizer = torch.optim.AdamW(groups, 1e-3)

    def before():
        for p, master in zip(model.parameters(), masters):
            master.grad = p.grad.to(dtype)

    def after():
        for p, master in zip(model.parameters(), masters):
            p.data.copy_(master)

    optimizer.zero_grad = model.zero_grad
    train(model, optimizer, dtype=torch.bfloat16, before=before, after=after)
"""


def test_masters_that_a_script_keeps_by_hand_have_their_settings_and_dtypes_checked(job):
    assert job(BY_HAND).compare().status == 0
    job(BY_HAND).compare("coarse").blames("0", "optimizer", "low-precision")
    job(BY_HAND).compare("decay").blames("0", "optimizer", "hyperparameter")


def test_one_last_digit_that_only_one_run_moves_matches_and_a_whole_update_does_not(job):
    rounded_away = job("""
        model = nn.Sequential(mlp(), nn.LayerNorm(64)).bfloat16()

        class Sign(torch.optim.Optimizer):
            def step(self):
                moved = 64 if has("all") else int(CANDIDATE)
                model[1].weight.data[:moved] -= 2**-5 if has("all") else 2**-8
                model[0][0].weight.data -= 0.01

        train(model, Sign(model.parameters(), {}), steps=1, dtype=torch.bfloat16)
    """)
    assert rounded_away.compare().status == 0
    rounded_away.compare("all").blames("1", "optimizer")


CLIPPED = """
if sys.argv[1:]:
    layers[1][0].weight.register_hook(lambda gradient: 1.01 * gradient)
with ttrace.trace(model, optimizer):
    model(torch.randn(8, 16)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
"""


def test_clipping_does_not_spread_the_blame_for_a_small_factor(lab, script):
    lab.versus(script(CLIPPED), "", 1, "bug", False).blames("layers.1.0", "gradients", "scale")


# Each rank takes the norm of its own gradients, as under DDP.
CLIPPED_BY_EACH_RANK = """
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def before():
        if has("gradient") and RANK == 1:
            model[2].weight.grad += 0.003 * data(0, 64, 64)
        if has("lost") and RANK == 1:
            model[2].weight.grad = None
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        norm *= 1.1 if has("norm") and RANK == 1 else 1
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, norm)

    train(model, optimizer, before=before)
"""


@pytest.mark.parametrize("mode", [[], ["--exact"], ["--sketch"]], ids=["plain", "exact", "sketch"])
def test_clipping_does_not_spread_the_blame_for_one_ranks_gradient(job, mode):
    result = job(CLIPPED_BY_EACH_RANK).check("gradient", *mode, ranks=2)
    result.blames("2", "gradients", "replicas-disagree")
    assert len(result.report["findings"]) == 1 and "0.weight" not in result.text, result.text


def test_clipping_does_not_spread_the_blame_for_a_gradient_that_one_rank_lacks(job):
    result = job(CLIPPED_BY_EACH_RANK).compare("lost", ranks=2)
    result.blames("2", "gradients")
    assert len(result.report["findings"]) == 1, result.text


def test_the_live_check_also_blames_one_ranks_gradient(job, lab):
    path = job(CLIPPED_BY_EACH_RANK).path
    lab.live(lab.record(path), path, 2, "candidate gradient").blames("2", "gradients")


def test_a_wrong_norm_on_one_rank_is_still_found(job):
    clipped = job(CLIPPED_BY_EACH_RANK)
    clipped.compare(ranks=2).matches()
    assert clipped.compare("norm", ranks=2).first["cause"] == "replicas-disagree"
