"""Compares hashes of the weights between ranks, every so many steps."""

import collections
import contextlib
import functools
import hashlib
import math
import re
import sys
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from ttrace._capture.hook import uncompiled
from ttrace._capture.model import Model, Weight
from ttrace._distributed.world import world
from ttrace._errors import error, notice
from ttrace._native import capture
from ttrace._session import exact

_LANES = 509  # A prime, so that changes in one column of a matrix fall into different sums.


class _Part(NamedTuple):
    """What one rank has of a weight."""

    name: str
    place: tuple[object, ...]  # Equal on ranks that may hold the same elements.
    is_declared: bool  # The framework says that those ranks do.
    is_constant: bool


def _digest(values: torch.Tensor) -> bytes:
    """Any one flipped bit changes it. Only a few sums of the bytes leave the device."""
    data = values.detach().contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) // (8 * _LANES) * 8 * _LANES
    sums = data[:whole].view(torch.int64).view(-1, _LANES).sum(0)
    return hashlib.blake2b(
        bytes(torch.cat([sums.view(torch.uint8), data[whole:]]).tolist()), digest_size=8
    ).digest()


def _gathered(value: Any) -> list[Any]:
    everyones = [value] * world()[1]
    if len(everyones) > 1:
        dist.all_gather_object(everyones, value)
    return everyones


class ReplicaWatch:
    """Where no framework says which ranks are replicas, they are those that begin equal."""

    def __init__(self, model: Any, optimizer: Any, every: int, *, raises: bool) -> None:
        self.finding: str | None = None
        self._model, self._every, self._raises = Model(model), every, raises
        self._steps = self._last_check = 0
        self._replicas: list[tuple[str, list[tuple[int, int]]]] | None = None  # Ranks and indices.
        self._hooks = contextlib.ExitStack()
        before = uncompiled(self._before_step)
        if isinstance(optimizer, torch.optim.Optimizer) and hasattr(
            optimizer, "_optimizer_step_pre_hooks"
        ):
            self._hooks.enter_context(optimizer.register_step_pre_hook(lambda *_: before()))
            return
        step = optimizer.step

        @functools.wraps(step)
        def watched_step(*args: Any, **kwargs: Any) -> Any:
            before()
            return step(*args, **kwargs)

        self._hooks.enter_context(patch.object(optimizer, "step", watched_step))

    def remove(self) -> None:
        """Ends the watch."""
        self._hooks.close()

    def _before_step(self) -> None:
        step, self._steps = self._steps, self._steps + 1
        if step % self._every or self.finding is not None or self._replicas == []:
            return
        if exact.is_on():  # Reading their bytes would cost the twins their digits.
            return
        weights = [w for w in self._model.parameters if w.stored[0] is not None]
        digests = _gathered([_digest(weight.local.values) for weight in weights])
        if self._replicas is None:
            self._replicas = _find_replicas(_gathered([self._part(w) for w in weights]), digests)
            if not self._replicas:
                notice(
                    "the watch has nothing to compare: no weight has replicas, or they start apart"
                )
        parted = [
            (name, holders)
            for name, holders in self._replicas
            if len({digests[rank][index] for rank, index in holders}) > 1
        ]
        if parted:
            self._report(step, parted, digests)
        self._last_check = step

    def _part(self, weight: Weight) -> _Part:
        adapter, local = self._model.adapter, weight.local
        axes = re.findall(r"\[(\d+)/(\d+)\]=(\w+)", f"{local.placement} {weight.placement}")
        cuts = tuple(index for index, _, split in axes if split != "replicated")
        groups = adapter.mesh_axes(self._model.traced)
        roles = {name: adapter.role("axis", name) for name in groups}
        sizes = [groups[name].size() for name, role in roles.items() if role != "expert"]
        by_hand = (
            adapter.role("module", weight.owner) == "expert" and "expert" not in roles.values()
        )
        in_mesh = world()[1] in (math.prod(sizes), math.prod(int(size) for _, size, _ in axes))
        constant = local.values.numel() < 2 or bool(
            (local.values == local.values.flatten()[0]).all()
        )
        place = (cuts, tuple(local.values.shape), weight.stored[1])
        return _Part(weight.name, place, in_mesh and not by_hand, constant)

    def _report(self, step: int, parted: list[Any], digests: list[list[bytes]]) -> None:
        name, holders = parted[0]
        by_digest = collections.defaultdict(list)
        for rank, index in holders:
            by_digest[digests[rank][index]].append(rank)
        most, *others = sorted(by_digest.values(), key=len, reverse=True)
        odd = capture.describe_ranks([rank for ranks in others for rank in ranks])
        more = len({other for other, _ in parted}) - 1
        problem = error(
            f"the replicas of {name} have parted by step {step}",
            f"it differs between {odd} and {capture.describe_ranks(most)}"
            + (f", and so do {more} more weights" if more else ""),
            f"all replicas agreed in step {self._last_check}" if step else "they start apart",
            advice="run `ttrace audit` on this job; if that is clean, suspect the hardware of those ranks",
        )
        self.finding = str(problem)
        if self._raises:
            raise problem
        if world()[0] == 0:
            print(f"ttrace: {problem}", file=sys.stderr, flush=True)


def _find_replicas(parts: list[list[_Part]], digests: list[list[bytes]]) -> list[Any]:
    sets = collections.defaultdict(list)
    for rank, own in enumerate(parts):
        model = tuple(digests[rank])
        for index, (name, place, is_declared, constant) in enumerate(own):
            # A constant, such as a zero bias, is equal on the ranks that shard it too.
            origin = None if is_declared else model if constant else digests[rank][index]
            sets[name, origin, place].append((rank, index))
    return [(key[0], holders) for key, holders in sets.items() if len(holders) > 1]
