import textwrap

import pytest

PRELUDE = """
import copy, os, sys
import torch, ttrace
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CANDIDATE = "candidate" in sys.argv
has = sys.argv.__contains__
if RANKS > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)

def data(step, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(step))

def mlp(width=64):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

def train(model, optimizer, steps=2, dtype=torch.float32, after=lambda: None, before=lambda: None):
    '''The candidate accumulates, and so rounds differently.'''
    for step in range(steps):
        parts = data(step, 32, 64).to(dtype).chunk(2 if CANDIDATE else 1)
        with ttrace.trace(model, optimizer):
            optimizer.zero_grad()
            for x in parts:
                (F.mse_loss(model(x).float(), x.float().roll(1, 1)) / len(parts)).backward()
            before()
            optimizer.step()
            after()
"""


class Job:
    """A script whose candidate gets the argument `candidate`, and any others that a test gives."""

    def __init__(self, lab, body):
        self.lab, self.path = lab, lab.new_path().with_suffix(".py")
        self.path.write_text(PRELUDE + textwrap.dedent(body))

    def check(self, flags="", *options, both="", ranks=1):
        reference = self.lab.command(self.path, 1, both)
        candidate = self.lab.command(self.path, ranks, f"candidate {both} {flags}")
        return self.lab.check(reference, candidate, *options)

    def compare(self, flags="", *options, both="", ranks=1, steps="0:2"):
        """Without a calibration or any further run."""
        reference = self.lab.record(self.path, 1, both, ["--steps", steps])
        candidate = self.lab.record(
            self.path, ranks, f"candidate {both} {flags}", ["--steps", steps]
        )
        return self.lab.compare(reference, candidate, *options)


@pytest.fixture
def job(lab):
    return lambda body: Job(lab, body)
