"""How large a step will be, and whether it will fit into the trace's folder."""

import shutil
from pathlib import Path
from typing import Any

from ttrace._capture.model import Weight
from ttrace._distributed.world import world
from ttrace._errors import error, notice
from ttrace._native import capture

_TENSORS_PER_TRAINED_WEIGHT = 6  # A value, a gradient, an update, a master copy and two moments.


def _whole_bytes(weight: Weight, run: Any) -> int:
    local, trained = weight.local.values, weight.tensor.requires_grad
    size = 8 if run.exact else 4 if trained else local.element_size()
    return int(size * local.numel() * (_TENSORS_PER_TRAINED_WEIGHT if trained else 1))


def _stored_bytes(weight: Weight, run: Any, step: int) -> int:
    """Sketches are too small to count."""
    if run.sketching != capture.Sketching.always or weight.owner in run.whole:
        return _whole_bytes(weight, run)
    return int(weight.local.values.nbytes) if run.keeps_weights and step == 0 else 0


def sketch_if_large(run: Any, weights: list[Weight]) -> None:
    """Decides by the parameters. The tracer does the same once the activations grow large."""
    if run.sketching != capture.Sketching.if_large:
        return
    if world()[1] * sum(_whole_bytes(w, run) for w in weights) > capture.LARGE_STEP_BYTES:
        run.sketching = capture.Sketching.always


def check(folder: Path, step: int, weights: list[Weight], run: Any) -> None:
    """Activations cannot be sized before they exist, so only a later step knows them."""
    rank, world_size = world()
    earlier = Path(capture.step_path(folder, max(step - 1, 0), rank))
    like_earlier = earlier.exists() and not (run.keeps_weights and step == 1)
    sizes = (_stored_bytes(weight, run, step) for weight in weights)
    needed = world_size * (earlier.stat().st_size if like_earlier else sum(sizes))
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise error(
            f"step {step} would not fit into {folder}",
            f"it needs about {needed / 1e9:.2f} GB, and {free / 1e9:.2f} GB are free",
            advice='record it with --sketch, or capture less with level="layers", include= or '
            "exclude=",
        )
    if needed > capture.LARGE_STEP_BYTES and not earlier.exists():
        notice(f"this step takes about {needed / 1e9:.1f} GB, plus its activations")
