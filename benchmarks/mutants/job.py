"""The script that ttrace runs: a setup's reference, its correct candidate, or a mutant."""

import argparse
import dataclasses

import torch
from draw import draw_mutant
from groups import GlooGroup
from setups import draw_setup
from training import Trainer

import ttrace


def main() -> None:
    """Trains to the end of the setup's window."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["reference", "correct", "mutant"])
    parser.add_argument("number", type=int, help="the mutant's seed, or else the setup's number")
    a = parser.parse_args()
    torch.set_num_threads(1)
    mutant = draw_mutant(a.number) if a.role == "mutant" else None
    setup = mutant.setup if mutant else draw_setup(a.number)
    if a.role == "reference":
        setup = dataclasses.replace(setup, layout="single")
    trainer = Trainer(setup, mutant, GlooGroup(setup.ranks))
    for step in range(setup.steps.stop):
        trainer.prepare(step)
        with ttrace.trace(trainer.model, trainer.updater and trainer.updater.optimizer):
            trainer.step()
    if setup.ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
