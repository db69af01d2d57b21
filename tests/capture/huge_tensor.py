"""A tensor of over 2^31 elements. It needs 5 GB of disk, so only `make test-huge` runs this."""

import shutil

import torch
from torch import nn

import ttrace


class Huge(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = values

    def forward(self, x):
        return x + 1, self.values


def test_it_matches_itself_and_a_fault_in_its_last_element_is_found(tmp_path):
    values = torch.arange(251, dtype=torch.uint8).repeat(2**31 // 251 + 1000)
    model = Huge(values)

    def record(name):
        with ttrace.trace(model, path=tmp_path / name):
            model(torch.ones(2, 3))
        return tmp_path / name

    try:
        reference = record("reference")
        report = ttrace.compare(reference, record("twin"))
        assert report and "<model>:output(1)" in [t.tensor for t in report.tensors], str(report)
        shutil.rmtree(tmp_path / "twin")
        values[-1] += 1
        [finding] = ttrace.compare(reference, record("faulty")).findings
        assert (finding.tensor, finding.phase) == ("<model>:output(1)", "forward")
    finally:
        shutil.rmtree(tmp_path)
