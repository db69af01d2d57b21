"""What the candidate may widen, and that a bug at that very place still fails."""

import pytest

KINK = """
    class Spoil(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            if has("token"):
                return gradient.index_fill(0, torch.tensor([3]), 0)
            return gradient * (1.1 if has("scale") else 1)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(64, 512), nn.Linear(512, 64)

        def forward(self, x):
            h = self.up(x)
            h = (h.float() + 0.004 * data(0, 1, 512) * CANDIDATE * h.float().abs().mean()).bfloat16()
            return self.down(Spoil.apply(h).relu())

    model = nn.Sequential(Block()).bfloat16()
    with ttrace.trace(model):
        (model(data(1, 256, 64).bfloat16()) * data(2, 256, 64)).sum().backward()
"""

DTYPES = """
    class Layer(nn.Linear):
        def forward(self, x):
            odd = self is model[2]
            if odd and has("logged"):
                self.mean = x.detach().bfloat16().float().mean().item()
            if odd and has("rounded"):
                x = x.bfloat16().float()
            if has("fp8") or (odd and has("one-fp8")):
                x = x + (x.to(torch.float8_e4m3fn).float() - x).detach()
            with torch.autocast("cpu", torch.bfloat16, enabled=has("all") or (odd and has("one"))):
                y = super().forward(x)
            y = y * (1 + float(sys.argv[-1]) if odd and has("times") else 1)
            return y if has("all") else y.float()

    model = nn.Sequential(*(Layer(64, 64) for _ in range(6)))
    with ttrace.trace(model), torch.no_grad():
        model(data(0, 32, 64))
"""

DEEP = """
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mlp = nn.LayerNorm(64), mlp()

        def forward(self, x):
            y = x + self.mlp(self.norm(x))
            if has("noise") and self is model[30]:
                y = y + (0.07 * y.detach().std() * data(7, *y.shape)).bfloat16()
            return y

    model = nn.Sequential(*(Layer() for _ in range(40))).bfloat16()
    train(model, torch.optim.SGD(model.parameters(), 0.01), steps=1, dtype=torch.bfloat16)
"""

DRIFT = """
    class Model(nn.Sequential):
        def forward(self, x):
            late = optimizer.state and optimizer.state[self[0].bias]["step"] >= 21
            return super().forward(x) * (1.02 if late and has("fault") else 1)

    model = Model(*mlp())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    def before():
        if has("drifts") and optimizer.state and optimizer.state[model[0].bias]["step"] < 20:
            model[0].weight.grad += 1e-3 * data(5, 64, 64)

    train(model, optimizer, steps=22, before=before)
"""


def allowances(result):
    return {allowance["kind"]: allowance["factor"] for allowance in result.report["allowances"]}


def test_data_parallel_ranks_do_not_widen_an_activations_threshold(job):
    replicated = job("""
        model = mlp().bfloat16()
        with ttrace.trace(model), torch.no_grad():
            model(data(0, 32, 64).bfloat16().chunk(RANKS)[RANK])
    """)
    alone, four = (replicated.compare(ranks=ranks).report["tensors"][-1] for ranks in (1, 4))
    assert four["thresholds"]["error"] == pytest.approx(alone["thresholds"]["error"])


def test_a_kink_is_allowed_for_and_listed(job):
    result = job(KINK).compare()
    assert result.status == 0 and allowances(result)["kinks"] > 2, result.text
    assert "allowed more for" in result.text


@pytest.mark.parametrize("fault", ["token", "scale"])
def test_a_fault_at_a_kink_fails(job, fault):
    job(KINK).compare(fault).blames("0", "backward")


def test_a_cast_counts_only_if_its_result_reaches_the_model(job):
    job(DTYPES).compare("times 1e-4", both="logged").blames("2", "forward", "scale")
    assert job(DTYPES).compare("times 1e-4", both="rounded").status == 0
    job(DTYPES).compare("times 0.03", both="rounded").blames("2", "forward", "scale")


@pytest.mark.parametrize(("whole", "part", "size"), [("all", "one", 0.05), ("fp8", "one-fp8", 0.3)])
def test_a_coarser_dtype_counts_only_for_the_whole_model(job, whole, part, size):
    result = job(DTYPES).compare(whole)
    assert result.status == 0 and "dtype" in allowances(result), result.text
    job(DTYPES).compare(f"{whole} times {size}").blames("2", "forward", "scale")
    job(DTYPES).compare(part).blames("2", "forward")


def test_check_isolates_a_deep_model_before_it_says_match(job):
    deep = job(DEEP)
    plain = deep.compare("noise")
    assert plain.status == 0 and plain.report["strength"]["typical_error"] > 0.1, plain.text
    deep.check("noise", "--no-calibrate").blames("30", "forward")
    twin = deep.check("", "--no-calibrate")
    assert twin.status == 0 and twin.report["isolated"], twin.text
    assert max(phase["error"] for phase in twin.report["strength"]["phases"]) < 0.06


def test_drift_before_a_late_window_gives_no_match_and_check_takes_the_way_out(job):
    late = job(DRIFT)
    plain = late.compare("drifts fault", steps="20:22")
    assert plain.status == 2 and "--isolate" in plain.report["problem"]["help"], plain.text
    assert allowances(plain)["drift"] > 100
    found = late.check("drifts fault", "--steps", "20:22")
    found.blames("", "forward", "scale")
    assert found.first["step"] == 21
    twin = late.check("drifts", "--steps", "20:22")
    assert twin.status == 0, twin.text
    restarted = [
        t for t in twin.report["tensors"] if t["tensor"].endswith(("exp_avg:state", ":weight"))
    ]
    assert len(restarted) == 16 and max(t["measured"]["error"] for t in restarted) < 1e-5


def test_drift_within_the_window_cannot_buy_a_match(job):
    steep = job("""
        class Model(nn.Sequential):
            def forward(self, x):
                return super().forward(x) * (1.1 if optimizer.state and has("fault") else 1)

        model = Model(*mlp()).bfloat16()
        nn.init.zeros_(model[2].weight)  # As in LoRA. Adam's flipped signs are then all its error.
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        if CANDIDATE:
            model[2].weight.register_hook(lambda g: g + 0.008 * g.std() * data(3, 64, 64).bfloat16())
        train(model, optimizer, dtype=torch.bfloat16)
    """)
    plain = steep.compare("fault")
    assert plain.status == 2 and "too weak" in plain.text, plain.text
    steep.check("fault").blames("", "forward", "scale")
    assert steep.check().status == 0


def test_neither_an_argmax_that_differs_nor_an_unused_copy_widens_anything(job):
    unused = job("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = mlp()
                self.copy = copy.deepcopy(self.net).requires_grad_(False)

            def forward(self, x):
                y = self.net(x)
                (y.detach() * (-1 if has("argmax") else 1)).argmax(-1)
                return y

        model = Model()
        if has("copy"):
            model.copy.bfloat16()
        with ttrace.trace(model):
            (model(data(0, 32, 64)).square().mean() * (1.002 if CANDIDATE else 1)).backward()
    """)
    for flags in ("argmax", "copy"):
        unused.compare(flags).blames("", "backward", "scale")
