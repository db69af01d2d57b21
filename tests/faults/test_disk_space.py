"""The estimate by which a step is refused before it fills the disk."""

import shutil

import pytest
import torch
from torch import nn

import ttrace


def test_frozen_parameters_count_at_their_own_size(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 2))
    usage = shutil.disk_usage(tmp_path)._replace(free=2 * model[0].weight.nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    def record(name):
        with ttrace.trace(model, path=tmp_path / name):
            model(torch.ones(1, 512)).sum().backward()

    with pytest.raises(ttrace.TraceError, match="would not fit"):
        record("trained")
    model[0].requires_grad_(False)
    record("frozen")
    assert (tmp_path / "frozen/step0-rank0.h5").stat().st_size < usage.free
