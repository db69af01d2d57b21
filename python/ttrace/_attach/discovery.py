"""Finds the model that a script trains, from its optimizers and the first module that it calls."""

import dataclasses
import gc
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import nn

from ttrace.adapters import _megatron, _pytorch


@dataclasses.dataclass
class Training:
    """What the script would pass to `ttrace.trace`."""

    chunks: list[nn.Module]
    optimizer: Any

    def __post_init__(self) -> None:
        self._members = {id(module) for chunk in self.chunks for module in chunk.modules()}

    def has(self, module: nn.Module) -> bool:
        """Whether the module is part of the model."""
        return id(module) in self._members


def held_by(optimizers: Iterable[Any]) -> dict[int, None]:
    """The ids of the parameters that these torch optimizers train, in their order."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return {id(p): None for group in groups for p in group["params"] if p.requires_grad}


def find_training(called: nn.Module | None, optimizers: list[Any]) -> Training | None:
    """None unless `called` is trained. Without it, this goes by the optimizers alone."""
    if called is not None and _megatron.is_data_parallel(called):
        chunks = _megatron_chunks(called)
        if (optimizer := _megatron_optimizer(chunks)) is not None:
            return Training(chunks, optimizer)
    held = held_by(optimizers)
    if not held or (called is not None and not _share(called, held)):
        return None
    chunks = _pipeline_chunks(called) or _holders(called, held, optimizers)
    if not chunks:
        return None
    inside = {key for chunk in chunks for key in _share(chunk, held)}
    return Training(chunks, next(o for o in optimizers if not inside.isdisjoint(held_by([o]))))


def _share(module: nn.Module, held: dict[int, None]) -> set[int]:
    return held.keys() & map(id, module.parameters())


def _instances(module: str, name: str) -> list[Any]:
    """All live objects of a class. `isinstance` would wake up proxies and lazy modules."""
    kind = getattr(sys.modules.get(module), name, None)
    if kind is None:
        return []
    gc.collect()
    everything = gc.get_objects()
    kinds = {other for other in set(map(type, everything)) if kind in other.__mro__}
    return [value for value in everything if type(value) in kinds]


def _megatron_chunks(called: nn.Module) -> list[nn.Module]:
    """Only the interleaved schedule has several, and it has them in its argument `model`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("megatron.core.pipeline_parallel"):
            model = frame.f_locals.get("model")
            if isinstance(model, list) and any(chunk is called for chunk in model):
                return list(model)
        frame = frame.f_back
    return [called]


def _megatron_optimizer(chunks: list[nn.Module]) -> Any:
    """The outermost one, whose `step` the training loop calls."""
    found = _instances("megatron.core.optimizer.optimizer", "MegatronOptimizer")
    inner = {id(member) for outer in found for member in getattr(outer, "chained_optimizers", ())}
    outermost = [optimizer for optimizer in found if id(optimizer) not in inner]
    if len(outermost) == 1:  # It may own nothing on this rank.
        return outermost[0]
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
    return next((o for o in outermost if any(_megatron.owned(o, p) for p in parameters)), None)


def _pipeline_chunks(called: nn.Module | None) -> list[nn.Module]:
    if _pytorch.pipeline_stage()[0] is None:
        return []
    stages = _instances("torch.distributed.pipelining.stage", "_PipelineStageBase")
    chunks = [stage.submod for stage in sorted(stages, key=lambda stage: stage.stage_index)]
    return chunks if any(chunk is called for chunk in chunks) else []


def _holders(
    called: nn.Module | None, held: dict[int, None], optimizers: list[Any]
) -> list[nn.Module]:
    """`called` if it holds all that is trained, and otherwise the outermost modules that do."""
    if called is not None and len(_share(called, held)) == len(held):
        return [called]
    modules = [module for module in _instances("torch.nn", "Module") if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}
    shares = [(top, _share(top, held)) for top in modules if id(top) not in children]
    places = {key: place for place, key in enumerate(held)}
    left = set(held)
    chosen: dict[int, nn.Module] = {}
    for top, share in sorted(shares, key=lambda pair: -len(pair[1])):
        if share & left:
            chosen[min(places[key] for key in share & left)] = top
            left -= share
    tops = [chosen[place] for place in sorted(chosen)]
    if chosen and left:  # Parameters in no module, such as a temperature, get one.
        tops.append(nn.Module())
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        loose = (p for group in groups for p in group["params"] if id(p) in left)
        tops[-1]._parameters.update((str(i), p) for i, p in enumerate(loose))
    # As chunks, separate models would be taken for the stages of a pipeline.
    return [nn.ModuleList(tops)] if len(tops) > 1 else tops
