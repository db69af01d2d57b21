"""How much a mutant changes, by plain PyTorch: the candidate in float64, with and without it.

A tensor is all of its ranks' and microbatches' pieces, laid end to end.
"""

import collections
import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from groups import ThreadGroup
from mutant import Mutant
from setups import Setup
from torch import Tensor
from training import Trainer

ROUND_OFF = 1e-12  # A tensor whose RMS is below this is zero but for round-off.
Pieces = dict[tuple[str, int, int], Tensor]  # By name, rank and call.


def _record_rank(trainer: Trainer) -> Pieces:
    pieces: Pieces = {}
    calls: collections.Counter[str] = collections.Counter()
    model, steps = trainer.model, trainer.setup.steps

    def keep(what: str, tensor: Tensor | None) -> None:
        if tensor is not None and trainer.fault.step in steps:
            name = f"step {trainer.fault.step} {what}"
            pieces[name, trainer.rank, calls[name]] = tensor.detach().to(torch.float64, copy=True)
            calls[name] += 1

    def keep_call(name: str, _module: Any, _args: Any, output: Tensor) -> None:
        keep(f"output of {name}", output)
        if output.requires_grad:
            output.register_hook(functools.partial(keep, f"output gradient of {name}"))

    for name, module in model.named_modules():
        module.register_forward_hook(functools.partial(keep_call, name or "the model"))
    for step in range(steps.stop):
        trainer.prepare(step)
        starts = {name: p.detach().double().clone() for name, p in model.named_parameters()}
        trainer.step()
        for name, parameter in model.named_parameters():
            keep(f"gradient of {name}", parameter.grad)
            keep(f"update of {name}", parameter.detach() - starts[name])
        for name, buffer in model.named_buffers():
            keep(f"buffer {name}", buffer)
    return pieces


def _record(setup: Setup, mutant: Mutant | None, exact: bool) -> Pieces:
    slots: dict[int, Tensor] = {}
    barrier = threading.Barrier(setup.ranks, timeout=60)

    def run(rank: int) -> Pieces:
        torch.set_num_threads(1)
        return _record_rank(Trainer(setup, mutant, ThreadGroup(rank, slots, barrier), exact))

    with ThreadPoolExecutor(setup.ranks) as threads:
        ranks = list(threads.map(run, range(setup.ranks)))
    return {key: piece for pieces in ranks for key, piece in pieces.items()}


@functools.lru_cache(maxsize=4)
def _correct(setup: Setup, exact: bool) -> Pieces:
    return _record(setup, None, exact)


def largest_change(mutant: Mutant, exact: bool = True) -> tuple[float, str]:
    """The largest relative L2 change and its tensor; in the setup's own dtypes unless `exact`.

    A piece that the mutant lacks counts as zeros, and one that is not finite as an infinite change.
    """
    mutated = _record(mutant.setup, mutant, exact)
    sums: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0, 0])
    for key, right in _correct(mutant.setup, exact).items():
        total = sums[key[0]]
        total[0] += (right - mutated.get(key, 0)).square().sum().item()
        total[1] += right.square().sum().item()
        total[2] += right.numel()
    changes = {
        name: math.sqrt(difference / square) if math.isfinite(difference) else math.inf
        for name, (difference, square, count) in sums.items()
        if square > count * ROUND_OFF**2
    }
    name = max(changes, key=changes.__getitem__)
    return changes[name], name if changes[name] else "every tensor"
