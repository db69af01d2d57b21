"""Capture from a device. Each test runs on the CPU too, so its own code is checked everywhere."""

import contextlib

import pytest
import torch
from torch import nn

import ttrace

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def train(device, folder=None, dtype=torch.float32, factor=1.0, sketch=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 608), nn.GELU(), nn.Linear(608, 608), nn.LayerNorm(608))
    model.to(device, dtype)
    model[2].weight.register_hook(lambda gradient: factor * gradient)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        x, target = (torch.randn(32, width).to(device, dtype) for width in (64, 608))
        traced = folder and ttrace.trace(model, optimizer, path=folder, sketch=sketch)
        with traced or contextlib.nullcontext():
            optimizer.zero_grad()
            (model(x) - target).square().mean().backward()
            optimizer.step()
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_traced_run_is_an_untraced_one_and_its_trace_holds_it(device, dtype, tmp_path):
    plain, traced = train(device, dtype=dtype), train(device, tmp_path, dtype)
    trace = ttrace.open(tmp_path)
    for (name, ours), theirs in zip(traced.named_parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours, theirs) and torch.equal(ours.grad, theirs.grad)
        weight, gradient, update, master = (
            trace.tensor(f"{name}:{role}", step=1)
            for role in ("weight", "gradient", "update", "master")
        )
        assert torch.equal(gradient, ours.grad.cpu()) and torch.equal(master, ours.cpu())
        assert torch.equal(update, master.float() - weight.float())


@pytest.mark.parametrize("sketch", [False, True])
def test_a_fault_in_a_gradient_is_found(device, tmp_path, sketch):
    for name, factor in {"reference": 1, "twin": 1, "faulty": 1.1}.items():
        train(device, tmp_path / name, factor=factor, sketch=sketch and name != "reference")
    ttrace.assert_match(tmp_path / "reference", tmp_path / "twin")
    [finding] = ttrace.compare(tmp_path / "reference", tmp_path / "faulty").findings
    assert (finding.module, finding.phase, finding.cause) == ("2", "gradients", "scale")


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[:, 1::2, 3:],
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x.flatten()[::2],
        lambda x: x[0, 0, 0],
        lambda x: x[:0],
    ],
    ids=["contiguous", "permuted", "sliced", "expanded", "flat", "0-dim", "empty"],
)
def test_a_tensor_of_many_pieces_is_stored_whatever_its_strides(device, view, tmp_path):
    model, x = nn.Identity(), view(torch.randn(3, 701, 403, device=device))
    with ttrace.trace(model, path=tmp_path):
        model(x)
    assert torch.equal(ttrace.open(tmp_path).tensor("<model>:output"), x.cpu())


def test_a_tensor_is_stored_as_its_own_stream_made_it(device, tmp_path):
    model, x = nn.Identity(), torch.ones(512, 512, device=device)
    streams = torch.get_device_module(device)
    streams.synchronize()
    with ttrace.trace(model, path=tmp_path), streams.stream(streams.Stream()):
        for _ in range(20):  # A device is still busy with these when the hook runs.
            x = x @ x / 512
        model(x).zero_()
    assert ttrace.open(tmp_path).tensor("<model>:output").eq(1).all()


@pytest.mark.parametrize("width", [64, 1031])
def test_libtorchs_ops_make_the_sketch_of_the_whole_tensor(device, width, tmp_path):
    """A strided tensor takes the ops on a CPU too, and `compare` sums the whole one itself."""
    model, x = nn.Identity(), torch.randn(width, 300, 2, device=device).permute(2, 1, 0)
    x[0, 0, 0] = -torch.inf
    for name in ("whole", "sketch"):
        with ttrace.trace(model, path=tmp_path / name, sketch=name == "sketch"):
            model(x)
    report = ttrace.assert_match(tmp_path / "whole", tmp_path / "sketch")
    assert report.sketched and all(tensor.measured.error == 0 for tensor in report.tensors)
