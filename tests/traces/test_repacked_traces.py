"""A trace that went through `h5repack` reads as before, or the error says how to get it back."""

import json
import re
import shutil
import subprocess

import h5py
import pytest
from harness import ROOT, TENSOR_PARALLEL, ttrace
from read_with_h5py import read

STEP = "candidate/step1-rank1.h5"


@pytest.fixture
def pair(tmp_path):
    return shutil.copytree(ROOT / "tests/cpp/data/format1", tmp_path / "pair")


def repack(path, *options):
    subprocess.run(["h5repack", *options, path, path.with_suffix(".new")], check=True)
    path.with_suffix(".new").replace(path)


def results(pair):
    """What `compare` and `show` say of a pair that `verify` finds whole."""
    path = pair / "report.json"
    status = ttrace("compare", pair / "reference", pair / "candidate", "--json", path).status
    assert ttrace("verify", pair / "reference").status == 0
    assert ttrace("verify", pair / "candidate").status == 0
    listing = ttrace("show", pair / "candidate").text.splitlines()[1:]  # Without the files' size.
    return status, json.loads(path.read_text()), listing


@pytest.mark.parametrize("options", [[], ["--latest"]], ids=["default", "latest"])
def test_the_stored_pair_compares_as_before_with_its_calibration(pair, options):
    before = results(pair)
    for path in pair.glob("*/*.h5"):
        repack(path, *options)
    assert results(pair) == before
    (pair / "reference/calibration.json").unlink()
    assert results(pair) != before


def test_a_bug_is_found_as_before(lab, tmp_path):
    shutil.copytree(lab.record(TENSOR_PARALLEL, 1, "", ["--calibrate"]), tmp_path / "reference")
    buggy = lab.record(TENSOR_PARALLEL, 2, "--bug missing-backward-reduce")
    shutil.copytree(buggy, tmp_path / "candidate")
    before = results(tmp_path)
    for path in tmp_path.glob("*/*.h5"):
        repack(path)
    assert before[0] == 1 and results(tmp_path) == before


def test_a_group_whose_tree_has_several_levels(pair):
    before = results(pair)
    with h5py.File(pair / STEP, "r+") as file:
        for number in range(len(file["tensors"]), 1000):
            file["tensors"].create_dataset(str(number), (0,), "f4")
    repack(pair / STEP)
    assert (pair / STEP).read_bytes().count(b"TREE") > 3
    assert results(pair) == before


@pytest.mark.parametrize("link", [h5py.SoftLink("/facts"), h5py.ExternalLink("other.h5", "index")])
def test_links_are_still_not_followed(pair, link):
    repack(pair / STEP)
    with h5py.File(pair / STEP, "r+") as file:
        del file["index"]
        file["index"] = link
    result = ttrace("verify", pair / "candidate")
    assert result.status == 2 and "HDF5 link" in result.text, result.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-m 1 -f GZIP=1", "compressed"),
        ("-f index:GZIP=1", "compressed"),
        ("-l index:CHUNK=4", "chunked"),
        ("-l CONTI", "without checksums"),
    ],
)
def test_other_options_are_named_and_the_advice_undoes_them(pair, options, cause):
    before = results(pair)
    repack(pair / STEP, *options.split())
    result = ttrace("compare", pair / "reference", pair / "candidate")
    assert result.status == 2 and cause in result.text and STEP in result.text, result.text
    repack(pair / STEP, *re.search(r"`h5repack (.*) IN OUT`", result.text)[1].split())
    assert results(pair) == before


def test_the_manuals_reader_finds_the_same_values(pair):
    original = shutil.copyfile(pair / STEP, pair / "original.h5")
    repack(pair / STEP)
    with h5py.File(original) as file:
        rows = [row for row in file["index"][()] if row["call_row"] < 0]
    assert rows
    for row in rows:
        key = [row[column].decode() for column in ("module", "role", "path")]
        assert read(pair / STEP, *key).tobytes() == read(original, *key).tobytes()
