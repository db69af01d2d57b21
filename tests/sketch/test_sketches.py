"""What a sketch stores, and what comparing sketches finds."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from harness import JOBS, MEGATRON, ttrace

import ttrace as api

JOB = Path(__file__).with_name("wide_job.py")
SKETCH = ["--sketch"]
DOWN = "layers.1.down"
PATTERN = np.array([1.30, -0.61, 0.82, -1.16, -0.93, 1.07, 0.70, -1.19]) + 1 / 32


@pytest.fixture(scope="module")
def whole(lab):
    return lab.record(JOB)


@pytest.fixture(scope="module")
def sketched(lab):
    return lab.record(JOB, 1, "", SKETCH)


def stored_numbers(folder, module, role):
    """As docs/reference/format.md describes them."""
    path = folder / "step0-rank0.h5"
    with h5py.File(path) as file:
        index = file["index"][()]
    row = index[(index["module"] == module.encode()) & (index["role"] == role.encode())][0]
    _, width, samples = map(int, row["sketch"].split())
    *rows, length = json.loads(row["shape"])
    counts = np.cumsum([np.prod(rows) * width, length // 8, 8, 1, 1])
    numbers = np.fromfile(path, "<f4", counts[-1], offset=row["offset"] + 4 * samples)
    return width, *np.split(numbers, counts[:-1])


@pytest.mark.parametrize(
    ("module", "role", "name", "width"),
    [
        (DOWN, "output", f"{DOWN}:output", 1),
        (DOWN, "gradient", f"{DOWN}.weight:gradient", 8),
        ("layers.0.up", "update", "layers.0.up.weight:update", 1),
    ],
)
def test_a_sketch_holds_what_the_manual_says(whole, sketched, module, role, name, width):
    values = api.open(whole).numpy(name).astype(np.float64)
    blocks = values.reshape(-1, values.shape[-1] // 8, 8)
    stored_width, rows, columns, fold, total, norm = stored_numbers(sketched, module, role)
    assert stored_width == width
    expected = blocks.sum(1) @ PATTERN if width == 1 else blocks.sum(1).ravel()
    signs = 1 if role == "output" else np.resize([1, -1], (len(blocks), 1, 1))
    assert total == pytest.approx(values.sum(), rel=1e-6)
    for stored, wanted in (
        (rows, expected),
        (columns, (signs * blocks).sum(0) @ PATTERN),
        (fold, (signs * blocks).sum((0, 1))),
    ):
        assert np.linalg.norm(stored - wanted) < 1e-6 * np.linalg.norm(wanted)
    # An update is the difference of two sketches, and has only an estimate of its norm.
    assert norm == pytest.approx(np.linalg.norm(values), rel=0.5 if role == "update" else 1e-6)


def test_it_is_far_smaller_and_whole_on_disk(whole, sketched):
    sizes = [(folder / "step1-rank0.h5").stat().st_size for folder in (whole, sketched)]
    assert sizes[0] > 20 * sizes[1]
    assert ttrace("verify", sketched).status == 0


def test_a_whole_trace_and_a_sketched_one_compare(lab, whole, sketched):
    for result in (lab.compare(whole, sketched), lab.compare(sketched, lab.record(JOB, 2))):
        result.matches()
        assert result.report["sketched"]


def test_fused_shards_match_and_get_their_layout(lab, sketched):
    result = lab.compare(sketched, lab.record(JOB, 2, "--sketch"))
    result.matches()
    layouts = {tensor["tensor"]: tensor["layout"] for tensor in result.report["tensors"]}
    assert layouts["layers.0.up:output"].startswith("slice(2,1:1)")
    assert layouts[f"{DOWN}.weight:gradient"].startswith("slice(1)")


def test_a_vocabulary_may_be_cut_at_any_column(lab):
    flags = "--sketch --classes 2051 --rows 16"
    lab.compare(lab.record(JOB, 1, flags), lab.record(JOB, 2, flags)).matches()


@pytest.mark.parametrize(
    ("fault", "module", "phase"),
    [
        ("swapped-outputs", "layers.1.up", "forward"),
        ("swapped-gradients", DOWN, "gradients"),
        ("one-row", DOWN, "gradients"),
        ("offset", DOWN, "gradients"),
        ("stale", DOWN, "optimizer"),
    ],
)
def test_sketches_alone_place_a_fault(lab, sketched, fault, module, phase):
    lab.compare(sketched, lab.record(JOB, 2, f"--fault {fault}", SKETCH)).blames(module, phase)


def test_swapped_shards_show_through_the_round_off_of_bf16(lab):
    flags = "--bf16 --sketch --width 64"
    reference = lab.record(JOB, 1, flags, ["--steps", "0:1"])
    lab.compare(reference, lab.record(JOB, 2, flags)).matches()
    swapped = lab.record(JOB, 2, f"{flags} --fault swapped-gradients")
    lab.compare(reference, swapped).blames(DOWN, "gradients")


def test_swapped_shards_show_where_a_gradients_rows_add_up_to_zero(lab):
    reference = lab.record(JOB, 1, "--sketch --centred", ["--steps", "0:1"])
    swapped = lab.record(JOB, 2, "--sketch --centred --fault swapped-gradients")
    lab.compare(reference, swapped).blames(DOWN, "gradients")


def test_sketches_that_do_not_line_up_are_no_finding_and_check_looks_past_them(lab):
    flags = "--sketch --width 320 --hidden 65 --rows 8"  # Shards of 33 and 32 columns.
    result = lab.compare(lab.record(JOB, 1, flags), lab.record(JOB, 2, flags))
    assert result.status == 2 and "cover other columns" in result.text, result.text
    assert lab.check(lab.command(JOB, 1, flags), lab.command(JOB, 2, flags)).status == 0


def test_a_live_check_takes_sketches(lab, sketched):
    lab.live(sketched, JOB, 2, "--sketch").matches()
    lab.live(sketched, JOB, 2, "--sketch --fault one-row").blames(DOWN, "gradients")


@pytest.mark.parametrize(
    ("script", "model", "layout"),
    [
        (MEGATRON, "--style llama --bf16 --layers 2", "--dist-opt --overlap"),
        (MEGATRON, "--style llama --experts 4 --layers 1 --seq 256 --steps 1", "--ep 2"),
        (JOBS / "hugging_face.py", "--model llama", "--fsdp"),
    ],
    ids=["flat-ranges", "experts", "fsdp"],
)
def test_a_layout_matches(lab, script, model, layout):
    reference = lab.record(script, 1, model, SKETCH)
    lab.compare(reference, lab.record(script, 2, f"{model} {layout}", SKETCH)).matches()


def test_what_needs_whole_tensors_says_how_to_get_them(lab, sketched):
    with pytest.raises(api.TraceError, match="--whole"):
        api.open(sketched).tensor(f"{DOWN}:output")
    assert "(sketch)" in ttrace("show", sketched, f"{DOWN}:output").text
    for option, advice in (("--weights-from", "--keep-weights"), ("--isolate", "without --sketch")):
        result = ttrace("record", option, sketched, lab.new_path(), "--", *lab.command(JOB))
        assert result.status == 2 and advice in result.text, result.text


def test_named_modules_stay_whole(lab, whole):
    mixed = api.open(lab.record(JOB, 1, "", [*SKETCH, "--whole", "layers", "--keep-weights"]))
    for name in (f"{DOWN}:output", "head.weight:weight"):
        assert mixed.tensor(name).equal(api.open(whole).tensor(name))
    result = ttrace(
        "record", *SKETCH, "--whole", "layer.1", lab.new_path(), "--", *lab.command(JOB)
    )
    assert result.status == 2 and "did you mean 'layers.1'" in result.text, result.text


def test_a_huge_calibration_of_junk_is_refused_unparsed(lab):
    trace = lab.record(JOB, 1, "--sketch --rows 4")
    (trace / "calibration.json").write_text("[" + "[1]," * 5_000_000 + "1]")
    result = lab.compare(trace, trace)
    assert result.status == 2 and "fails its checksum" in result.text, result.text
