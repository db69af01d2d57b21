"""Finds the installed adapters, and combines those that apply."""

import functools
from importlib import metadata
from typing import Any

from ttrace._errors import error
from ttrace.adapters._base import Adapter
from ttrace.adapters._deepspeed import DeepSpeedAdapter
from ttrace.adapters._fsdp1 import FSDP1Adapter
from ttrace.adapters._megatron import MegatronAdapter
from ttrace.adapters._megatron_fsdp import MegatronFSDPAdapter
from ttrace.adapters._megatron_optimizer import MegatronOptimizerAdapter
from ttrace.adapters._pytorch import PyTorchAdapter
from ttrace.adapters._trainers import HuggingFaceAdapter, LightningAdapter, TorchtitanAdapter
from ttrace.adapters._transformer_engine import TransformerEngineAdapter

_BUILT_IN = (
    HuggingFaceAdapter,
    LightningAdapter,
    TorchtitanAdapter,
    TransformerEngineAdapter,
    MegatronFSDPAdapter,
    MegatronOptimizerAdapter,
    MegatronAdapter,
    DeepSpeedAdapter,
    FSDP1Adapter,
    PyTorchAdapter,
)


def current_adapter() -> Adapter:
    """Answers for all the frameworks that this process uses."""
    return _combined(*(kind for kind in _installed() if kind.applies()))


@functools.cache
def _combined(*kinds: type) -> Adapter:
    return type("CombinedAdapter", kinds, {})()


@functools.cache
def _installed() -> list[Any]:
    """In the order in which they are asked. A subclass must come before its base."""
    entries = sorted(metadata.entry_points(group="ttrace.adapters"), key=lambda entry: entry.name)
    kinds = dict.fromkeys([*map(_load, entries), *_BUILT_IN])
    return sorted(kinds, key=lambda kind: -sum(issubclass(base, Adapter) for base in kind.__mro__))


def _load(entry: metadata.EntryPoint) -> type[Adapter]:
    try:
        kind = entry.load()
        if not (isinstance(kind, type) and issubclass(kind, Adapter)):
            raise TypeError("it is not a subclass of ttrace.adapters.Adapter")
    except Exception as failure:
        raise error(
            f"cannot load the ttrace adapter '{entry.name} = {entry.value}'",
            f"{type(failure).__name__}: {failure}",
            advice=f"repair or uninstall {entry.dist.name if entry.dist else 'its package'}",
        ) from failure
    return kind
