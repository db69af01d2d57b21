import collections
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
sys.path[:0] = [
    str(ROOT / folder) for folder in ("tests/support", "examples", "benchmarks/accuracy")
]
pytest.register_assert_rewrite("harness")

PRELUDE = """
import collections, os, sys
import torch, ttrace
from torch import nn

torch.manual_seed(0)
layers = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2)))
model = nn.Sequential(collections.OrderedDict(layers=layers, head=nn.Linear(16, 4)))
optimizer = torch.optim.Adam(model.parameters())

def train_step():
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    from harness import Lab

    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sample(n)`, all but every n-th case become part of the sweep."""
    seen = collections.Counter()
    for item in items:
        if mark := item.get_closest_marker("sample"):
            if seen[item.function] % mark.args[0]:
                item.add_marker(pytest.mark.sweep)
            seen[item.function] += 1


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A skipped test fails, unless it needs a GPU."""
    report = yield
    if report.skipped and item.get_closest_marker("gpu") is None:
        report.outcome = "failed"
    return report


@pytest.fixture
def script(lab):
    """Writes a script that has a small `model`, its `optimizer` and a `train_step()`."""

    def write(body):
        path = lab.new_path().with_suffix(".py")
        path.write_text(PRELUDE + textwrap.dedent(body))
        return path

    return write
