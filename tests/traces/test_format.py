"""h5py reads a real trace by following docs/reference/format.md alone."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import read_with_h5py
import torch
from torch import nn

import ttrace

PAGE = (Path(__file__).parents[2] / "docs/reference/format.md").read_text()


@pytest.fixture(scope="module")
def read():
    return read_with_h5py.read


def assert_same(values, tensor):
    tensor = tensor.detach()
    if tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        tensor = tensor.float()
    np.testing.assert_array_equal(values, tensor.numpy(), strict=True)


def passed_through(folder, tensor):
    model = nn.Identity()
    with ttrace.trace(model, path=folder):
        model(tensor)
    return folder / "step0-rank0.h5"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_training_step_reads_back_exactly(read, tmp_path, dtype):
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    microbatches = []
    with ttrace.trace(model, optimizer, path=tmp_path):
        for _ in range(2):
            x = torch.randn(4, 5).to(dtype).requires_grad_()
            y = model(x)
            y.retain_grad()
            y.square().mean().backward()
            microbatches.append((x, y))
        optimizer.step()

    file = tmp_path / "step0-rank0.h5"
    for number, (x, y) in enumerate(microbatches):
        assert_same(read(file, "0", "input", "input", microbatch=number), x)
        assert_same(read(file, "0", "input_grad", "input", microbatch=number), x.grad)
        assert_same(read(file, "2", "output", microbatch=number), y)
        assert_same(read(file, "", "output_grad", microbatch=number), y.grad)
    for name, weight in model.named_parameters():
        module, path = name.split(".")
        momentum = optimizer.state[weight]["momentum_buffer"]
        assert_same(read(file, module, "weight", path), before[name])
        assert_same(read(file, module, "gradient", path), weight.grad)
        assert_same(read(file, module, "state", f"{path}.momentum_buffer"), momentum)
        assert_same(read(file, module, "update", path), weight.float() - before[name].float())
        assert_same(read(file, module, "master", path), weight)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_every_bit_pattern_of_a_small_float_reads_back(read, tmp_path, dtype):
    dtype = getattr(torch, dtype)
    bits = torch.int16 if dtype.itemsize == 2 else torch.int8
    patterns = torch.arange(256**dtype.itemsize).to(bits).view(dtype).reshape(16, -1)
    assert_same(read(passed_through(tmp_path, patterns), "", "output"), patterns)


@pytest.mark.parametrize("dtype", ["int64", "int32", "int16", "int8", "uint8"])
def test_the_extremes_of_integers_read_back(read, tmp_path, dtype):
    dtype = getattr(torch, dtype)
    tensor = torch.tensor([torch.iinfo(dtype).min, 1, torch.iinfo(dtype).max], dtype=dtype)
    assert_same(read(passed_through(tmp_path, tensor), "", "output"), tensor)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([[True, False], [False, False]]),
        torch.tensor(1 / 3, dtype=torch.float64),
        torch.tensor(-2.5, dtype=torch.bfloat16),
        torch.zeros(0, 3, dtype=torch.bfloat16),
        torch.arange(6.0).reshape(2, 3).T,
        torch.arange(30000.0).reshape(3, -1),
    ],
    ids=["bool", "scalar", "bfloat16 scalar", "empty", "transposed", "large"],
)
def test_masks_and_unusual_shapes_read_back(read, tmp_path, tensor):
    assert_same(read(passed_through(tmp_path, tensor), "", "output"), tensor)


def test_a_tensor_without_values_says_why(read, tmp_path):
    file = passed_through(tmp_path, torch.zeros(3, device="meta"))
    with pytest.raises(ValueError, match="meta device"):
        read(file, "", "output")


def test_values_can_be_mapped_from_their_offset(tmp_path):
    tensor = torch.arange(12.0)
    file = passed_through(tmp_path, tensor)
    with h5py.File(file) as f:
        offset = f["index"][0]["offset"]
    assert offset % 64 == 0
    assert_same(np.fromfile(file, "<f4", count=12, offset=offset), tensor)


def test_the_page_names_all_that_a_file_holds(tmp_path):
    with h5py.File(passed_through(tmp_path, torch.ones(2))) as f:
        names = [*f, *f.attrs]
        for table in set(f) - {"tensors"}:
            names += f[table].dtype.names
        names += [key.decode().split(":")[0] for key in f["facts"]["key"]]
    assert [name for name in names if not re.search(f"`{name}[`:]", PAGE)] == []
