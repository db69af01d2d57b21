"""Proves, without ttrace, that the layouts of train_architecture.py compute the same gradients.

same_gradients.py --model NAME [--padded] [--seed N]
"""

import math
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[2] / "examples/pytorch"))

import job
import torch
from tiny_models import ARCHITECTURES
from tiny_training import Batch, build

# Even in float64, many models compute their norms, softmax or loss in float32.
TOLERANCE = 1e-4
# A gradient that is zero but for round-off, as a key's bias has, is held against this much of all.
FLOOR = 1e-3


def differences(a: Namespace, dtype: torch.dtype) -> dict[str, float]:
    """The relative error of each gradient in each layout, against the whole batch at once."""
    model = build(a.model, torch.float32).to(dtype)
    if any("experts" in key for key in ARCHITECTURES[a.model].config):
        model.set_experts_implementation("eager")  # The grouped product has no float64.
    batch = Batch(model, a.padded, job.generator(a, 0))

    def gradients(*parts: range, **options: Any) -> dict[str, torch.Tensor]:
        model.zero_grad()
        for rows in parts:
            batch.backward(model, rows, **options)
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    whole, halves = gradients(batch.rows), (batch.rows[0::2], batch.rows[1::2])
    layouts = {
        "accumulation": gradients(batch.rows, micro=2),
        "the rows of two ranks": gradients(*halves),
        "the rows of two ranks, at one length": gradients(*halves, same_length=True),
    }
    if ARCHITECTURES[a.model].sdpa:
        model.set_attn_implementation("eager")
        assert model.config._attn_implementation == "eager"
        layouts["eager attention"] = gradients(batch.rows)
    assert all(found.keys() == whole.keys() for found in layouts.values())
    floor = FLOOR * torch.nn.utils.get_total_norm(whole.values())
    return {
        f"{name} under {layout}": float((found[name] - gradient).norm() / (gradient.norm() + floor))
        for layout, found in layouts.items()
        for name, gradient in whole.items()
    }


a = job.start("padded", model="llama")
# A float64 mask overflows in a float32 softmax, which gives NaN where a whole row is masked.
for dtype in (torch.float64, torch.float32):
    errors = differences(a, dtype)
    if all(map(math.isfinite, errors.values())):
        break
worst = max(errors, key=errors.__getitem__)
print(f"In {dtype}, the largest error is {errors[worst]:.1e}, of {worst}")
assert all(error < TOLERANCE for error in errors.values()), "the gradients differ"
