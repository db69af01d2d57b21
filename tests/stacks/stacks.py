"""Starts the jobs of a framework that `make stacks` has installed, with ttrace attached."""

import dataclasses
import os
from pathlib import Path

import pytest
from harness import MEGATRON, ROOT, Lab

HERE = Path(__file__).parent
INSTALLED = ROOT / "build/stacks"


@dataclasses.dataclass
class Stack:
    job: str
    imports: str
    packages: str = "common"  # Folders of `make stacks`.

    def lab(self, folder):
        paths = [HERE / "jobs", HERE / "on_cpu", MEGATRON.parent, ROOT / "tests/api"]
        paths += [INSTALLED / name for name in self.packages.split()]
        assert paths[-1].is_dir(), "run `make stacks` first"
        variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "DS_ACCELERATOR": "cpu"}
        return Lab(folder, self.imports.split(), variables)

    def command(self, lab, ranks, flags):
        return lab.command(ROOT / "tests/api/attached.py", ranks, f"{HERE}/jobs/{self.job} {flags}")


class Bench:
    """One stack's warm server."""

    def __init__(self, stack, lab):
        self.stack, self.lab = stack, lab

    def check(self, common, ranks, flags, *options, reference=""):
        """Checks `ranks` ranks with `common` and `flags` against one with `common` and `reference`."""
        one = self.stack.command(self.lab, 1, f"{common} {reference}")
        many = self.stack.command(self.lab, ranks, f"{common} {flags}")
        result = self.lab.check(one, many, "--no-narrow", *options)
        if result.status == 0:  # A job that matches must pass an audit too.
            audited = self.lab.audit(self.lab.runs / "candidate", *options)
            assert audited.status == 0, audited.text
        return result

    def differentiate(self, ranks, flags):
        """An audit with the finite difference."""
        return self.lab.audit(self.stack.command(self.lab, ranks, flags), "--exact", "--no-narrow")


def bench_of(stack):
    @pytest.fixture(scope="module")
    def bench(tmp_path_factory):
        with stack.lab(tmp_path_factory.mktemp("stack")) as lab:
            yield Bench(stack, lab)

    return bench


def sampled(*cases):
    """CI runs the first case, and `make test-stacks` all."""
    return [cases[0], *(pytest.param(*case, marks=pytest.mark.sweep) for case in cases[1:])]


MEGATRON_ON_CPU = """--distributed-backend gloo --no-masked-softmax-fusion --no-persist-layer-norm
    --no-rope-fusion --num-workers 0 --mock-data --tokenizer-type NullTokenizer"""
GPT = f"""{MEGATRON_ON_CPU} --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 8 --train-iters 30
    --lr 1e-3 --lr-warmup-iters 4 --eval-iters 1 --eval-interval 2"""
TP = "--tensor-model-parallel-size 2"
