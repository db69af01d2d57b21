"""What the frameworks share that step many parameters as one flat tensor."""

from typing import Any

from torch import Tensor

from ttrace.adapters._base import OptimizerShard


def groups_by_id(optimizer: Any) -> dict[int, dict[str, Any]]:
    """The parameter group of each tensor that a torch optimizer holds right now."""
    return {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}


def flat_shard(
    optimizer: Any, group: dict[str, Any], flat: Tensor, offset: int, flat_range: tuple[int, int]
) -> OptimizerShard | None:
    """The shard of a parameter whose elements in `flat_range` lie at `offset` in `flat`."""
    if flat_range[0] >= flat_range[1]:
        return None

    def part(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.shape != flat.shape:
            return value
        return value.detach().view(-1).narrow(0, offset, flat_range[1] - flat_range[0])

    return OptimizerShard(
        master=part(flat),
        state=lambda: {key: part(value) for key, value in optimizer.state.get(flat, {}).items()},
        flat_range=flat_range,
        settings=group.copy,
        gradient=lambda: part(flat.grad),
    )
