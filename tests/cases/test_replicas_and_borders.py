"""Replicas against each other, what leaves the model, dropout's place, and true causes."""

import re

import pytest

LOSS = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            y = self.net(x)
            if has("one-element") and RANK == 1:  # As a kernel with atomics does.
                y = y.clone()
                y[0, 0] = torch.nextafter(y[0, 0], y.new_tensor(9))
            if has("noise") and RANK == 1:
                y = y * (1 + 0.008 * data(1, *y.shape)).bfloat16()
            tokens = y.chunk(RANKS)[RANK] if has("own-tokens") else y
            loss = (tokens.float() + 1).square().mean()
            return y, loss * (float(sys.argv[-1]) if has("times") and RANK == 1 else 1)

    model = Model().bfloat16()
    with ttrace.trace(model), torch.no_grad():
        model(data(0, 32, 64).bfloat16())
"""

RESULTS = """
    class Slotted:
        __slots__ = ("values",)

    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * (2 if has("fault") else 1)
            slotted, cycle = Slotted(), argparse.Namespace(model=self, lock=threading.Lock())
            slotted.values, cycle.values, cycle.again = y, [y], cycle
            kinds = {"slots": slotted, "cycle": cycle, "numpy": y.numpy(), "float": y.sum().item()}
            return (kinds | {"closure": lambda: y})[sys.argv[-1]]

    import argparse, threading
    sys.argv.sort(key=["slots", "cycle", "numpy", "float", "closure"].__contains__)
    model = Model(64, 64)
    with ttrace.trace(model), torch.no_grad():
        model(data(0, 8, 64))
"""

FUSED_LOSS = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.head = mlp(), nn.Linear(64, 64)

        def forward(self, x):
            h = self.net(x)
            logits = F.linear(h, self.head.weight, self.head.bias) if CANDIDATE else self.head(h)
            return F.cross_entropy(logits.roll(int(has("fault")), 0).float(), torch.arange(32))

    model = Model().bfloat16()
    with ttrace.trace(model), torch.set_grad_enabled(has("trains")):
        loss = model(data(0, 32, 64).bfloat16())
        if has("trains"):
            loss.backward()
"""

DROPOUT = """
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.dropout = mlp(), 0.1

        def forward(self, x):
            y = self.net(x)
            return F.dropout(y, self.dropout) if has("inside") else y

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.drop = Inner(), nn.Dropout(0.1)

        def forward(self, x):
            y = self.inner(x)
            if has("after-sum"):
                return F.dropout(x + y, 0.1)
            if has("flat"):
                return F.dropout((x + y).flatten(), 0.1).view_as(x)
            if not has("inside"):
                y = self.drop(y) if has("module") else F.dropout(y, 0.1)
            return x + (self.drop(y) if has("twice") else y)

    model = nn.Sequential(Block())
    torch.manual_seed(CANDIDATE)
    train(model, torch.optim.SGD(model.parameters(), 0.1))
"""

CAUSES = """
    class Gate(nn.Module):
        def forward(self, x):
            y = 3 + 0.7 * x  # Far from 0, where a constant looks much like a factor.
            return y + 0.25 if has("constant") else y * 1.08 if has("factor") else y

    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x).mean() + has("loss")

    model = Model(nn.Linear(64, 64), Gate()).bfloat16()
    with ttrace.trace(model), torch.no_grad():
        model(data(0, 32, 64).bfloat16())
"""


@pytest.mark.parametrize("flags", ["", "one-element", "own-tokens"])
def test_replicas_may_differ_as_kernels_do_and_losses_by_their_tokens(job, flags):
    result = job(LOSS).compare(flags, ranks=2)
    assert result.status == 0, result.text


@pytest.mark.parametrize("flags", ["times 1.005", "times 1.06", "noise"])
def test_replicas_that_each_come_near_the_reference_must_still_agree(job, flags):
    result = job(LOSS).compare(flags, ranks=2)
    result.blames("", "forward", "replicas-disagree")
    assert ("times" in flags) == (" in the reference" in result.text), result.text


@pytest.mark.parametrize("kind", ["slots", "cycle", "numpy", "float"])
def test_any_object_that_the_model_returns_is_compared(job, kind):
    assert job(RESULTS).compare(both=kind).status == 0
    job(RESULTS).compare("fault", both=kind).blames("", "forward")


def test_what_stays_opaque_is_not_compared(job):
    result = job(RESULTS).compare("fault", both="closure")
    assert result.status == 2 and "it is a function, which ttrace cannot" in result.text, (
        result.text
    )


def test_a_scalar_loss_excuses_nothing_but_the_gradients_do(job):
    result = job(FUSED_LOSS).compare("fault")
    assert result.status == 2 and "head:input" in result.text, result.text
    assert job(FUSED_LOSS).compare(both="trains").status == 0
    assert job(FUSED_LOSS).compare("fault", both="trains").status == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [("after-sum", "another place"), ("twice", "applied twice"), ("flat", "another place")],
)
def test_dropout_that_is_moved_or_doubled_is_found(job, flags, words):
    result = job(DROPOUT).check(flags, "--no-calibrate")
    result.blames("0", "forward", "dropout")
    assert words in result.text, result.text


@pytest.mark.parametrize("flags", ["", "module", "inside"])
def test_the_same_dropout_in_another_module_matches(job, flags):
    result = job(DROPOUT).check(flags, "--no-calibrate")
    assert result.status == 0, result.text


def test_a_constant_is_told_from_a_factor_and_a_scalar_shows_both_values(job):
    constant = job(CAUSES).compare("constant")
    constant.blames("1", "forward", "offset")
    assert "the reference plus 0.2" in constant.text, constant.text
    job(CAUSES).compare("factor").blames("1", "forward", "scale")
    loss = job(CAUSES).compare("loss")
    loss.blames("", "forward", "unexplained")
    theirs, ours = re.search(r"it is (\S+), and (\S+) in the reference", loss.text).groups()
    assert (float(theirs), float(ours)) == pytest.approx((4, 3), abs=0.05)


def test_a_fault_that_needs_dropout_on_counts_where_the_masks_are_the_same(job):
    unscaled = job("""
        class Block(nn.Linear):
            def forward(self, x):
                y = F.dropout(super().forward(x), self.dropout)
                return y * (1 - self.dropout) if has("fault") else y

        model = Block(64, 64)
        model.dropout = 0.1
        with ttrace.trace(model):
            model(data(0, 32, 64)).sum().backward()
    """)
    unscaled.check("fault", "--no-calibrate").blames("", "forward", "scale")
