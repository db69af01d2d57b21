"""The finite difference, and the ranking of the ops that lose digits."""

import linecache

import pytest
from harness import JOBS, MEGATRON, TENSOR_PARALLEL

STEPS = """
for step in range(2):
    with ttrace.trace(model, optimizer):
        train_step()
"""
WRONG_TANH = """
class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0].tanh() ** 2) * {}

layers[1][1].forward = Tanh.apply
"""


def audit(lab, script, change):
    return lab.audit(lab.command(script(change + STEPS)), "--exact")


def test_a_right_backward_kernel_is_the_derivative(lab, script):
    result = audit(lab, script, WRONG_TANH.format(1))
    assert result.status == 0 and "derivative" in result.report["audit"]["held"], result.text
    assert result.report["audit"]["lost_digits"] == []


def test_a_backward_kernel_that_is_off_by_1e_5_is_named(lab, script):
    audit(lab, script, WRONG_TANH.format(1 + 1e-5)).blames(
        "layers.1.1", "backward", "wrong-derivative"
    )


def test_the_one_wrong_weight_is_named(lab, script):
    result = audit(lab, script, "layers[1][0].bias.register_hook(lambda g: g * 1.0001)")
    result.blames("layers.1.0", "gradients", "wrong-derivative")
    assert result.first["tensor"] == "layers.1.0.bias:gradient"


def test_a_factor_on_all_gradients_is_found(lab, script):
    result = audit(lab, script, "for p in model.parameters(): p.register_hook(lambda g: g * 1.01)")
    assert result.first["factor"] == pytest.approx(1.01), result.text


def test_a_factor_on_a_group_of_weights_names_both_groups(lab, script):
    change = """
layers.extend(nn.Linear(16, 16) for _ in range(3))
optimizer = torch.optim.Adam(model.parameters())
for p in layers[3:].parameters():
    p.register_hook(lambda g: g * 2)
"""
    result = audit(lab, script, change)
    assert result.first["module"] == "layers.4", result.text
    assert "2 such modules are scaled by 2.000 against those of others" in result.text, result.text


def test_a_gradient_that_is_rounded_on_its_way_is_found(lab, script):
    result = audit(lab, script, "model.head.weight.register_hook(lambda g: g.bfloat16().float())")
    result.blames("head", "gradients", "low-precision")


def test_a_bf16_sharding_is_clean(lab):
    result = lab.audit(lab.command(TENSOR_PARALLEL, 2, "--bf16"), "--exact")
    assert result.status == 0 and "derivative" in result.report["audit"]["held"], result.text


BF16 = """
model.bfloat16()

def train_step():
    optimizer.zero_grad()
    model(torch.randn(8, 16).bfloat16()).float().square().mean().backward()
    optimizer.step()

def extra(module, inputs, x):
{}

layers[1].register_forward_hook(extra)
"""
LONG_SUM = """
    total = torch.zeros(16, dtype=torch.bfloat16)
    for term in torch.rand(4096, 16).bfloat16():
        total = total + term  # This line.
    return x * total / 2048
"""
ROPE = """
    positions = torch.arange(8192, 8200).bfloat16()
    frequencies = (10000 ** -torch.linspace(0, 1, 16)).bfloat16()
    return x * torch.outer(positions, frequencies).cos()  # This line.
"""


@pytest.mark.parametrize("code", [LONG_SUM, ROPE], ids=["sum", "rope"])
def test_the_op_that_loses_most_digits_comes_first(lab, script, code):
    job = lab.command(script(BF16.format(code) + STEPS))
    result = lab.audit(job, "--exact", "--steps", "0:1")
    first = result.report["audit"]["lost_digits"][0]
    file, _, line = first["line"].rpartition(":")
    assert "This line" in linecache.getline(file, int(line)), result.text
    assert (first["module"], first["dtype"]) == ("layers.1", "bfloat16")


def test_a_backward_op_belongs_to_the_innermost_module(lab, script):
    result = audit(lab, script, "layers[1][0].bias.data += 6")  # The tanh saturates.
    first = result.report["audit"]["lost_digits"][0]
    assert (first["op"], first["module"]) == ("aten::tanh_backward", "layers.1.1"), result.text


CANCELS = """
def variance(x):
    return (x + {0}).square().mean(-1, keepdim=True) - (x + {0}).mean(-1, keepdim=True).square()

layers[1][1].register_forward_hook(lambda _, inputs, x: x * variance(x))
"""
IN_DTYPE = """
model.to(torch.{0})
model.register_forward_pre_hook(lambda _, x: x[0].to(torch.{0}))
"""


@pytest.mark.parametrize(("mean", "dtype"), [(2000, "float32"), (100, "bfloat16"), (100, "double")])
def test_a_cancellation_is_no_wrong_derivative(lab, script, mean, dtype):
    result = audit(lab, script, CANCELS.format(mean) + IN_DTYPE.format(dtype))
    assert result.status == 0 and "most in module layers.1.1" in result.text, result.text


def test_a_cancellation_hides_no_wrong_derivative(lab, script):
    cancels = CANCELS.format(100)
    audit(lab, script, cancels + WRONG_TANH.format(1.01)).blames("layers.1.1", "backward")
    before = "layers[0][0].bias.register_hook(lambda g: g * 1.0001)"
    audit(lab, script, cancels + before).blames("layers.0.0", "gradients")
    logged = CANCELS.format(2000).replace("x * variance(x)", "print(variance(x))")
    audit(lab, script, logged + WRONG_TANH.format(1 + 1e-5)).blames("layers.1.1", "backward")


CENTRE = """
class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        centred = x - self.mean
        self.mean = x.detach().mean(0)
        return centred

layers[0].append(Centre())
"""


def test_a_buffer_that_follows_the_weights_hides_no_other_modules_fault(lab, script):
    assert audit(lab, script, CENTRE).status == 0
    late = "1.001 if optimizer.state else 1"
    result = audit(lab, script, CENTRE + WRONG_TANH.format(f"({late})"))
    result.blames("layers.1.1", "backward")
    assert result.first["step"] == 1


@pytest.mark.parametrize(
    ("job", "ranks", "flags"),
    [
        (JOBS / "hugging_face.py", 1, "--ragged --micro 2"),  # It returns its loss and its logits.
        (MEGATRON, 2, "--layers 2 --bias --pp 2 --global-batch 4"),  # It frees its loss.
    ],
    ids=["hugging-face", "megatron"],
)
def test_a_framework_is_clean(lab, job, ranks, flags):
    result = lab.audit(lab.command(job, ranks, flags), "--exact", "--steps", "0:1")
    assert result.status == 0 and "derivative" in result.report["audit"]["held"], result.text


FP8 = """
for layer in layers:
    layer[0].register_forward_pre_hook(lambda _, x: x[0].to(torch.float8_e4m3fn).float())
"""


def test_fp8_excuses_no_large_fault(lab, script):
    audit(lab, script, FP8 + WRONG_TANH.format(2)).blames("layers.1.1", "backward")


def test_a_waived_estimate_hides_no_other_fault(lab, script):
    estimate = "model.head.weight.register_hook(torch.sign)\n"
    rules = lab.rules("waive: {module: head, cause: wrong-derivative, reason: sign SGD}")
    right, wrong = (
        lab.audit(lab.command(script(estimate + WRONG_TANH.format(f) + STEPS)), "--exact", *rules)
        for f in (1, 1.5)
    )
    assert right.status == 0, right.text
    wrong.blames("layers.1.1", "backward")


LOGS_THE_NORM = """
for p in model.parameters():
    p.register_hook(lambda g: g * 3)
optimizer.register_step_pre_hook(lambda *_: print(model.head.weight.grad.norm()))
"""


def test_neither_a_watch_nor_a_logged_norm_hides_a_fault(lab, script):
    watch = "ttrace.watch(model, optimizer, every=1)\n"
    audit(lab, script, watch + WRONG_TANH.format(1.5)).blames("layers.1.1", "backward")
    assert audit(lab, script, LOGS_THE_NORM).first["factor"] == pytest.approx(3)
