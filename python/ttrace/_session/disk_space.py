"""Whether a step will fit into the trace's folder."""

import shutil
from pathlib import Path

from ttrace._capture.model import Weight
from ttrace._distributed.world import world
from ttrace._errors import error, notice
from ttrace._native import capture

_TENSORS_PER_TRAINED_WEIGHT = 6  # A value, a gradient, an update, a master copy and two moments.


def _stored_bytes(weight: Weight, exact: bool) -> int:
    local, trained = weight.local.values, weight.tensor.requires_grad
    size = 8 if exact else 4 if trained else local.element_size()
    return int(size * local.numel() * (_TENSORS_PER_TRAINED_WEIGHT if trained else 1))


def check(folder: Path, step: int, weights: list[Weight], *, exact: bool) -> None:
    """Activations cannot be sized before they exist, so only a later step knows them."""
    rank, world_size = world()
    earlier = Path(capture.step_path(folder, max(step - 1, 0), rank))
    sizes = (_stored_bytes(weight, exact) for weight in weights)
    own = earlier.stat().st_size if earlier.exists() else sum(sizes)
    needed = world_size * own
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise error(
            f"step {step} would not fit into {folder}",
            f"it needs about {needed / 1e9:.2f} GB, and {free / 1e9:.2f} GB are free",
            advice='capture less with level="layers", include= or exclude=, or use fewer layers',
        )
    if needed > 1e9 and not earlier.exists():
        notice(f"each step takes about {needed / 1e9:.1f} GB, plus its activations")
