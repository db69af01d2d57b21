"""Context-parallel attention for the CPU, in place of TransformerEngine's."""

from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region


def positions(length: int, rank: int) -> torch.Tensor:
    """The token positions of a rank: piece `rank` and its mirror, out of twice as many as ranks."""
    pieces = torch.arange(length).chunk(2 * mpu.get_context_parallel_world_size())
    return torch.cat([pieces[rank], pieces[-1 - rank]])


def split(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """This rank's tokens, their positions and their labels."""
    mine = positions(rows.shape[1] - 1, mpu.get_context_parallel_rank())
    return rows[:, mine], mine.expand(len(rows), -1).to(rows.device), rows[:, mine + 1]


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, visible: torch.Tensor
) -> torch.Tensor:
    """This rank's queries against all keys."""
    heads_first = (t.permute(1, 2, 0, 3) for t in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, attn_mask=visible.to(query.device), enable_gqa=True
    )
    return out.permute(2, 0, 1, 3).flatten(2)


class Attention(torch.nn.Module):
    """Gathers keys and values, and masks by position. Causal, without dropout."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Takes [local sequence, batch, heads, head size]."""
        group = mpu.get_context_parallel_group()
        key, value = (
            gather_from_sequence_parallel_region(t.contiguous(), group=group) for t in (key, value)
        )
        held = [positions(len(key), rank) for rank in range(group.size())]
        return attend(query, key, value, held[group.rank()][:, None] >= torch.cat(held))
