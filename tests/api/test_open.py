"""`ttrace.open` against the tensors themselves, and against one rank's files read by h5py."""

import json

import h5py
import numpy as np
import pytest
import torch
from harness import JOBS, MEGATRON, TENSOR_PARALLEL
from torch import nn

import ttrace


def stored(folder, step=0):
    """A one-rank trace's floating-point tensors in float64, by name and microbatch."""
    found = {}
    with h5py.File(folder / f"step{step}-rank0.h5") as file:
        calls = file["calls"][()]
        for row in file["index"][()]:
            module, role, path = (row[key].decode() for key in ("module", "role", "path"))
            if row["call_row"] < 0:
                name, microbatch = (
                    f"{'.'.join(filter(None, (module, path))) or '<model>'}:{role}",
                    0,
                )
            else:
                _, _, call, microbatch, *_ = calls[row["call_row"]]
                name = f"{module or '<model>'}{f'#{call}' if call else ''}:{role}"
                name += f"({path})" if path else ""
            if b"float" in row["dtype"]:
                dataset = file["tensors"][str(row["dataset"])]
                size = dataset.id.get_type().get_size()
                start = (row["offset"] - dataset.id.get_offset()) // size
                values = dataset.astype("float64")[()].reshape(-1)[start:][: row["end"]]
                found[name, int(microbatch)] = values.reshape(json.loads(row["shape"]))
    return found


def relative_error(ours, expected):
    assert ours.shape == expected.shape
    return np.linalg.norm(ours.astype("float64") - expected) / (np.linalg.norm(expected) + 1e-7)


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool],
    ids=str,
)
@pytest.mark.parametrize("shape", [(3, 5), (), (0, 2)], ids=str)
def test_values_come_back_bit_for_bit(tmp_path, dtype, shape):
    values = (torch.randn(shape, dtype=torch.float64) * 9).to(dtype)
    values = values + (2**62 + 1) if dtype == torch.int64 else values
    model = nn.Linear(2, 2)
    with ttrace.trace(model, path=tmp_path):
        model(torch.ones(1, 2))
        ttrace.tap("values", values)

    trace = ttrace.open(tmp_path)
    torch.testing.assert_close(trace.tensor("values:output"), values, rtol=0, atol=0)
    expected = (values.float() if dtype == torch.bfloat16 else values).numpy()
    np.testing.assert_array_equal(trace.numpy("values:output"), expected, strict=True)


def test_fp8_comes_as_float32(tmp_path):
    model, values = nn.Identity(), torch.tensor([[448, -0.5, 2**-9]]).to(torch.float8_e4m3fn)
    with ttrace.trace(model, path=tmp_path):
        model(values)
    assert ttrace.open(tmp_path).tensor("<model>:output").tolist() == [[448, -0.5, 2**-9]]


@pytest.mark.parametrize(
    ("script", "common", "ranks", "flags", "factor"),
    [
        (TENSOR_PARALLEL, "", 2, "", 1),
        (JOBS / "convolutions.py", "", 4, "--tp 2", 2),
        (MEGATRON, "--style llama --layers 1 --global-batch 4", 2, "--tp 2 --sp", 1),
    ],
    ids=["fused slices and partial sums", "split batch", "microbatches"],
)
def test_every_tensor_of_a_sharded_run_is_that_of_one_rank(
    lab, script, common, ranks, flags, factor
):
    reference = lab.reference(script, common, calibrate=False)
    candidate = lab.reference(script, f"{common} {flags}", ranks, calibrate=False)
    trace = ttrace.open(candidate, reference=reference)
    expected = stored(reference, 1)
    skipped = {skip.tensor for skip in ttrace.compare(reference, candidate).coverage.skipped}
    expected = {key: values for key, values in expected.items() if key[0] not in skipped}
    assert len(expected) > 100
    assert trace.microbatches() == 1 + max(microbatch for _, microbatch in expected)
    for (name, microbatch), values in expected.items():
        ours = trace.numpy(name, step=1, microbatch=microbatch)
        scale = factor if ":input_grad" in name or ":output_grad" in name else 1
        assert relative_error(ours / scale, values) < (0.02 if ":update" in name else 1e-3), name


def test_declared_layouts_need_no_reference(lab):
    common = "--style llama --layers 1 --global-batch 4"
    expected = stored(lab.reference(MEGATRON, common, calibrate=False))
    trace = ttrace.open(lab.record(MEGATRON, 4, f"{common} --tp 2 --dist-opt", ["--steps", "0:1"]))
    for role, most in (("weight", 0), ("gradient", 1e-5)):
        names = trace.names(f"*:{role}")
        assert sorted(names) == sorted(name for name, _ in expected if name.endswith(f":{role}"))
        assert max(relative_error(trace.numpy(name), expected[name, 0]) for name in names) <= most
    with pytest.raises(ttrace.TraceError, match=r"(?s)2 microbatches.*microbatch="):
        trace.numpy("decoder:output")
    for microbatch in range(2):
        ours = trace.numpy("decoder:output", microbatch=microbatch)
        assert relative_error(ours, expected["decoder:output", microbatch]) < 1e-5


def test_a_shard_is_never_passed_off_as_the_whole(lab):
    whole = stored(lab.reference(TENSOR_PARALLEL, calibrate=False))[
        "blocks.0.down.weight:weight", 0
    ]
    trace = ttrace.open(lab.reference(TENSOR_PARALLEL, "", 2, calibrate=False))
    with pytest.raises(ttrace.TraceError, match=r"(?s)2 different copies.*reference="):
        trace.numpy("blocks.0.down.weight:weight")
    shards = [trace.numpy("blocks.0.down.weight:weight", replica=rank) for rank in range(2)]
    np.testing.assert_array_equal(np.concatenate(shards, axis=1), whole)

    norms = ttrace.open(lab.reference(JOBS / "convolutions.py", "--tp 2", 4, calibrate=False))
    with pytest.raises(ttrace.TraceError, match=r"cannot tell whether 1\.norm\.bias:weight"):
        norms.numpy("1.norm.bias:weight")


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("head.weight:grad", {}, "the nearest are head.weight:gradient"),
        ("head:output", {"step": 7}, "lacks step 7"),
        ("head:output", {"microbatch": -1}, "no microbatch -1"),
        ("head:output", {"replica": 1}, "no replica 1"),
    ],
)
def test_a_bad_request_says_what_there_is(lab, name, options, words):
    trace = ttrace.open(lab.reference(TENSOR_PARALLEL, calibrate=False))
    with pytest.raises(ttrace.TraceError, match=f"(?s){words}.*help:"):
        trace.tensor(name, **options)


def test_damaged_values_are_not_handed_out(tmp_path):
    model = nn.Identity()
    with ttrace.trace(model, path=tmp_path):
        model(torch.full((4, 4), 1234.5))
    file = tmp_path / "step0-rank0.h5"
    file.write_bytes(file.read_bytes().replace(np.float32(1234.5).tobytes(), bytes(4), 1))
    with pytest.raises(ttrace.TraceError, match="checksum"):
        ttrace.open(tmp_path).tensor("<model>:output")
