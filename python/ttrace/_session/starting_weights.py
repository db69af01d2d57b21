"""Gives a model the reference's starting weights."""

from pathlib import Path
from typing import Any

import torch

from ttrace._capture.model import Model, Weight
from ttrace._distributed.world import world
from ttrace._errors import error
from ttrace._native import capture


@torch.no_grad()
def load_weights(model: Model, optimizer: Any, folder: Path) -> None:
    """From the plan in the run's folder."""
    plan = capture.Plan(folder)
    for weight in model.parameters:
        stored, flat_range = weight.stored
        local = model.adapter.local_tensor(stored)
        if (
            local.values.data_ptr() != model.adapter.local_tensor(stored).values.data_ptr()
        ):  # A copy.
            raise error(
                f"cannot load the reference's values into {weight.name}, which is quantized",
                advice="keep the parameters in BF16 for the check, or load one checkpoint in both runs",
            )
        placement = f"{local.placement} {weight.placement}".strip()
        values = local.values if flat_range is None else local.values.new_empty(weight.shape)
        if (whole := plan.shape_of_weight(weight.name)) is None:
            continue
        plan.load(
            weight.name, values, placement or _likely_placement(model, weight, whole), *world()
        )
        if flat_range is not None:
            local.values.copy_(values.view(-1)[slice(*flat_range)])
    model.adapter.reload_master_weights(optimizer)


def _likely_placement(model: Model, weight: Weight, whole: list[int]) -> str:
    """For a shard that declares nothing: a plain slice along the one dim that is shorter by the
    tensor-parallel size. If it is cut otherwise, the comparison then shows that."""
    cut = [
        dim for dim, (size, own) in enumerate(zip(whole, weight.shape, strict=False)) if size != own
    ]
    for axis, group in model.adapter.mesh_axes(model.traced).items() if len(cut) == 1 else ():
        is_tensor_axis = model.adapter.role("axis", axis) == "tensor"
        if is_tensor_axis and whole[cut[0]] == group.size() * weight.shape[cut[0]]:
            return f"{axis}[{group.rank()}/{group.size()}]=slice({cut[0]})"
    return ""
