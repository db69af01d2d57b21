"""Finds the dropout rates that modules and their configurations hold."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

_RATE = re.compile(r"dropout|pdrop|drop_(prob|rate|path)|stochastic_depth")


def dropout_rates(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """The owner and the attribute of each rate above 0."""
    is_dropout = isinstance(module, nn.modules.dropout._DropoutNd)
    for owner in (module, getattr(module, "config", None)):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            is_rate = _RATE.search(name) or (is_dropout and name == "p")
            if is_rate and isinstance(value, float) and value > 0:
                yield owner, name
