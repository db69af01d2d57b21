"""Audits the mutants whose gradients are not the derivative of their loss. Each must be found.

The oracle is plain autograd in float64: from the same weights, the step's gradients with the fault
and without it, for the faults that leave the forward pass and the loss as they are.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from checker import JOB, SUPPORT, fork_server
from draw import draw_mutant
from groups import ThreadGroup
from mutant import Mutant
from oracle import ROUND_OFF
from training import Trainer

from ttrace._build import installed

LIMIT = 1e-5
HELD_OUT = 202_000  # No rule of the audit was tuned on the 1,000 seeds from here.


def spares_the_loss(mutant: Mutant) -> bool:
    """Whether the fault is in the backward pass or after it, and before the optimizer."""
    later = mutant.backward or mutant.family == "gradients" or mutant.kind.startswith("gradient-")
    return (later or mutant.kind == "backward-reduce") and mutant.kind != "loss-scale"


def _error_on_rank(trainer: Trainer) -> float:
    def gradients(step: int) -> list[torch.Tensor]:
        before = [None if p.grad is None else p.grad.clone() for p in trainer.parameters]
        trainer.fault.step = step
        trainer.compute_gradients()
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in trainer.parameters]
        for parameter, gradient in zip(trainer.parameters, before, strict=True):
            parameter.grad = gradient
        return found

    errors = [0.0]
    for step in range(trainer.setup.steps.stop):
        trainer.prepare(step)
        if step in trainer.setup.steps:
            for right, given in zip(gradients(-1), gradients(step), strict=True):
                if right.norm() > ROUND_OFF * math.sqrt(right.numel()):
                    errors.append(((given - right).norm() / right.norm()).item())
        trainer.step()
    return max(errors)


def gradient_error(mutant: Mutant) -> float:
    """The largest relative error of one parameter's gradient in the traced steps."""
    slots: dict[int, torch.Tensor] = {}
    barrier = threading.Barrier(mutant.setup.ranks, timeout=60)
    groups = [ThreadGroup(rank, slots, barrier) for rank in range(mutant.setup.ranks)]
    with ThreadPoolExecutor(len(groups)) as threads:
        trainers = [Trainer(mutant.setup, mutant, group, exact=True) for group in groups]
        return max(threads.map(_error_on_rank, trainers))


def audit(address: str, mutant: Mutant, role: str) -> int:
    """The exit status for the mutant, or for its setup's correct job."""
    number = mutant.seed if role == "mutant" else mutant.setup.number
    job = [sys.executable, "-IS", SUPPORT / "warm_client.py", address, mutant.setup.ranks, JOB]
    with tempfile.TemporaryDirectory() as folder:
        options = ["--exact", "--no-narrow", "--steps", mutant.setup.window, "--dir", folder]
        command = [installed("bin/ttrace"), "audit", *options, "--", *job, role, number]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != int(role == "mutant"):
        print(f"{role} {number}: [{mutant.setup}] {mutant}\n{done.stdout}", flush=True)
    return done.returncode


def main() -> int:
    """Fails if one is missed, or if a correct job is not clean."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=HELD_OUT)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1, help="how many audits run at a time")
    a = parser.parse_args()
    torch.set_num_threads(1)
    drawn = map(draw_mutant, range(a.first_seed, a.first_seed + a.count))
    mutants = [m for m in drawn if spares_the_loss(m) and gradient_error(m) > LIMIT]
    setups = {mutant.setup: mutant for mutant in mutants}.values()
    with fork_server() as address, ThreadPoolExecutor(a.jobs) as pool:
        alarms = sum(map(bool, pool.map(lambda m: audit(address, m, "correct"), setups)))
        found = list(pool.map(lambda m: audit(address, m, "mutant"), mutants)).count(1)
    print(f"Found: {found} of {len(mutants)}. Alarms: {alarms} of {len(setups)} correct jobs.")
    return int(alarms > 0 or found < len(mutants))


if __name__ == "__main__":
    sys.exit(main())
