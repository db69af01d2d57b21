"""Pairs of kernels for `ttrace.assert_same`. Run it to count its mistakes and `assert_close`'s."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional as F

import ttrace

Tensor = torch.Tensor
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ROWS, SQUARE, HEADS, LONG = (32, 256), (256, 256), (2, 2, 64, 32), (8, 4096)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float = 32**-0.5, reach: int = 1) -> Tensor:
    future = torch.ones(64, 64, dtype=torch.bool).triu(reach)
    return (q @ k.mT * scale).masked_fill(future, -math.inf).softmax(-1) @ v


def rms_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def layer_norm(x: Tensor, correction: int = 0) -> Tensor:
    wide = x.float()
    deviation = (wide.var(-1, correction=correction, keepdim=True) + 1e-5).sqrt()
    return ((wide - wide.mean(-1, keepdim=True)) / deviation).to(x.dtype)


def rope(x: Tensor) -> Tensor:
    angles = torch.arange(64)[:, None] * 1e4 ** -(torch.arange(16) / 16)
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def complex_rope(x: Tensor) -> Tensor:
    angles = torch.arange(64)[:, None] * 1e4 ** -(torch.arange(16) / 16)
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


def online_softmax(x: Tensor, rescales: bool = True) -> Tensor:
    top, total = torch.full((len(x), 1), -1e30), 0.0
    for tile in x.float().chunk(4, -1):
        new = torch.maximum(top, tile.detach().amax(-1, keepdim=True))
        total = total * ((top - new).exp() if rescales else 1) + (tile - new).exp().sum(-1, True)
        top = new
    return ((x.float() - top).exp() / total).to(x.dtype)


def split_k(a: Tensor, b: Tensor, parts: int = 4) -> Tensor:
    pairs = zip(a.float().chunk(4, 1)[:parts], b.float().chunk(4), strict=False)
    return sum(x @ y for x, y in pairs).to(a.dtype)


def running_sum(x: Tensor) -> Tensor:
    total = torch.zeros(len(x), dtype=torch.bfloat16)
    for column in x.view(len(x), -1, 4).sum(-1).unbind(-1):
        total = total + column.bfloat16()
    return total.to(x.dtype)


def cross_entropy(x: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(x, torch.arange(len(x)), reduction="none", label_smoothing=smoothing)


def with_backward(forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Any:
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Tensor) -> Tensor:
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> Tensor:
            return backward(context.saved_tensors[0].float(), gradient.float()).to(gradient.dtype)

    return Function.apply


def silu_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def without_last_tile(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    out[:-1] = F.silu(x[:-1])
    return out


def cached() -> Any:
    results: dict[Any, Tensor] = {}
    return with_backward(lambda x: results.setdefault(x.shape, F.silu(x)).clone(), silu_gradient)


def in_fp32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *xs: function(*(x.float() for x in xs)).to(xs[0].dtype)


def correct_pairs() -> dict[str, tuple[Any, ...]]:
    """By name: the reference, the candidate, and the shapes of the inputs."""
    return {
        "online softmax": (softmax, online_softmax, ROWS),
        "softmax by logsumexp": (
            softmax,
            in_fp32(lambda x: (x - x.logsumexp(-1, True)).exp()),
            ROWS,
        ),
        "log-softmax": (lambda x: x.softmax(-1).log(), lambda x: x.log_softmax(-1), ROWS),
        "fused attention": (
            attention,
            lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
            *[HEADS] * 3,
        ),
        "attention in FP32": (attention, in_fp32(attention), *[HEADS] * 3),
        "RMS norm": (rms_norm, lambda x: F.rms_norm(x, (256,), eps=1e-6), ROWS),
        "layer norm": (lambda x: F.layer_norm(x, (256,)), layer_norm, ROWS),
        "group norm": (layer_norm, lambda x: F.group_norm(x[:, None], 1)[:, 0], ROWS),
        "split-K matmul": (torch.matmul, split_k, ROWS, SQUARE),
        "transposed matmul": (torch.matmul, lambda a, b: (b.T @ a.T).T, ROWS, SQUARE),
        "reassociated matmuls": (
            lambda a, b: a @ b @ b / 16,
            lambda a, b: a @ (b @ b / 16),
            ROWS,
            SQUARE,
        ),
        "convolution by unfold": (
            F.conv1d,
            lambda x, w: torch.einsum("bclk,ock->bol", x.unfold(2, 3, 1), w),
            (4, 16, 64),
            (8, 16, 3),
        ),
        "SwiGLU": (
            lambda g, u: F.silu(g) * u,
            in_fp32(lambda g, u: g * g.sigmoid() * u),
            ROWS,
            ROWS,
        ),
        "GELU by erf": (F.gelu, lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2, ROWS),
        "hand-written backward": (F.silu, with_backward(F.silu, silu_gradient), ROWS),
        "complex RoPE": (rope, complex_rope, HEADS),
        "cross entropy": (cross_entropy, in_fp32(lambda x: x.logsumexp(-1) - x.diagonal()), ROWS),
        "tiled sum": (
            lambda x: x.sum(-1),
            in_fp32(lambda x: x.view(8, 64, 64).sum(1).sum(1)),
            LONG,
        ),
        "one-pass variance": (
            lambda x: x.var(-1, correction=0),
            in_fp32(lambda x: x.square().mean(-1) - x.mean(-1).square()),
            ROWS,
        ),
        "cumulative sum by matmul": (
            lambda x: x.cumsum(-1),
            lambda x: x @ x.new_ones(SQUARE).triu(),
            ROWS,
        ),
    }


def wrong_pairs() -> dict[str, tuple[Any, ...]]:
    """The same, with a candidate that is wrong."""
    return {
        "softmax without rescaling": (softmax, lambda x: online_softmax(x, False), ROWS),
        "softmax along the other dim": (softmax, lambda x: x.softmax(0), SQUARE),
        "attention's scale": (attention, lambda *x: attention(*x, scale=33**-0.5), *[HEADS] * 3),
        "mask off by one": (attention, lambda *x: attention(*x, reach=2), *[HEADS] * 3),
        "norm's epsilon": (lambda x: rms_norm(x / 32), lambda x: rms_norm(x / 32, 1e-5), ROWS),
        "unbiased variance": (layer_norm, lambda x: layer_norm(x, 1), (128, 64)),
        "norm without the mean": (layer_norm, rms_norm, ROWS),
        "matmul drops a tile": (torch.matmul, lambda a, b: split_k(a, b, 3), ROWS, SQUARE),
        "matmul through FP8": (
            torch.matmul,
            lambda a, b: a @ (b + (b.to(torch.float8_e4m3fn).to(b.dtype) - b).detach()),
            ROWS,
            SQUARE,
        ),
        "sum kept in BF16": (lambda x: x.sum(-1), running_sum, LONG),
        "GELU by sigmoid": (F.gelu, lambda x: x * (1.702 * x).sigmoid(), ROWS),
        "RoPE's sign": (rope, lambda x: rope(x.flip(-1)).flip(-1), HEADS),
        "label smoothing": (cross_entropy, lambda x: cross_entropy(x, 0.02), ROWS),
        "one wrong row": (
            F.silu,
            lambda x: F.silu(x) * (1 + (torch.arange(32)[:, None] == 7) / 8).to(x.dtype),
            ROWS,
        ),
        "backward lacks a term": (
            F.silu,
            with_backward(F.silu, lambda x, g: g * x.sigmoid()),
            ROWS,
        ),
        "backward 2% too large": (
            F.silu,
            with_backward(F.silu, lambda x, g: 1.02 * silu_gradient(x, g)),
            ROWS,
        ),
        "tiny results are zero": (lambda x: F.silu(x) / 2**12 / 64, lambda x: x * 0, ROWS),
        "writes to its input": (
            F.silu,
            with_backward(lambda x: F.silu(x.data, inplace=True).clone(), silu_gradient),
            ROWS,
        ),
        "leaves output unwritten": (F.silu, without_last_tile, ROWS),
        "returns a cached result": (F.silu, cached(), ROWS),
    }


def inputs_of(
    shapes: list[tuple[int, ...]], dtype: torch.dtype, seed: int = 0
) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)


def assert_close(reference: Any, candidate: Any, inputs: tuple[Tensor, ...]) -> None:
    """The usual test: outputs and gradients, at torch's default tolerances."""

    def results(function: Any) -> list[Tensor]:
        leaves = [x.clone().requires_grad_() for x in inputs]
        output = function(*leaves)
        return [
            output,
            *torch.autograd.grad(output, leaves, *inputs_of([output.shape], output.dtype, 99)),
        ]

    torch.testing.assert_close(results(candidate), results(reference))


def rejected(check: Any, pairs: dict[str, Any], dtype: torch.dtype, seed: int = 0) -> Iterator[str]:
    for name, (reference, candidate, *shapes) in pairs.items():
        try:
            check(reference, candidate, inputs_of(shapes, dtype, seed))
        except AssertionError:
            yield name


if __name__ == "__main__":
    for check in (ttrace.assert_same, assert_close):
        for dtype in DTYPES:
            alarms = list(rejected(check, correct_pairs(), dtype))
            missed = sorted(wrong_pairs().keys() - set(rejected(check, wrong_pairs(), dtype)))
            print(
                f"{check.__name__} in {dtype}: {len(alarms)} false alarms {alarms}, {len(missed)} missed {missed}"
            )
