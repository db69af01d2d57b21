"""Whatever lies in a trace's folder, ttrace reads the right thing or names the file."""

import json
import os
import resource
import shutil

import h5py
import numpy as np
import pytest
from harness import ROOT, ttrace

STORED = ROOT / "tests/cpp/data/format1"
STEP = "candidate/step1-rank1.h5"
FILES = [STEP, "candidate/run.json", "reference/calibration.json"]


@pytest.fixture
def pair(tmp_path):
    return shutil.copytree(STORED, tmp_path / "pair")


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    return ttrace(*arguments, preexec_fn=cap)


def compare(pair, *options):
    return capped("compare", pair / "reference", pair / "candidate", "--threads", 1, *options)


def refuse(path, *words):
    for result in (compare(path.parents[1]), capped("verify", path.parent)):
        assert result.status == 2, result.text
        assert all(word in result.text for word in (str(path), *words, "help:")), result.text


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("make", "word"),
    [
        (os.mkfifo, "pipe"),
        (os.mkdir, "folder"),
        (lambda path: path.touch(), "damaged"),
        (lambda path: path.symlink_to("absent"), "leads nowhere"),
        (lambda path: path.symlink_to(path.name), "leads nowhere"),
        (lambda path: path.symlink_to(STORED / path.parent.name / path.name), "outside"),
        (lambda path: path.write_text("version https://git-lfs"), "damaged"),
    ],
    ids=["pipe", "folder", "empty", "dangling link", "link to itself", "link out", "text"],
)
def test_something_else_in_place_of_a_file(pair, name, make, word):
    (pair / name).unlink()
    make(pair / name)
    refuse(pair / name, word)


def test_a_link_is_followed_to_the_folder_and_inside_it(pair):
    (pair / "candidate/blobs").mkdir()
    (pair / STEP).rename(pair / "candidate/blobs/0")
    (pair / STEP).symlink_to("blobs/0")
    (pair / "candidate").rename(pair / "elsewhere")
    (pair / "candidate").symlink_to("elsewhere")
    assert compare(pair).status == 0


@pytest.mark.parametrize("version", ["earliest", "v108", "latest"])
def test_another_hdf5_file(pair, version):
    with h5py.File(pair / STEP, "w", libver=(version, "latest")) as file:
        file.create_dataset("index", data=np.ones(99), compression="gzip")
    refuse(pair / STEP, "not a ttrace file")


@pytest.mark.parametrize("name", ["index", "tensors", "tensors/0"])
@pytest.mark.parametrize(
    ("kind", "words"),
    [("link", "HDF5 link"), ("storage", "another file"), ("virtual", "one piece")],
)
def test_hdf5_leads_to_no_other_file(pair, name, kind, words):
    """The other file is a pipe, so opening it would hang."""
    other = str(pair / "pipe")
    with h5py.File(pair / STEP, "r+", libver="v110") as file:
        del file[name]
        if kind == "link":
            file[name] = h5py.ExternalLink(other, name)
        elif kind == "storage":
            file.create_dataset(name, (8,), "f4", external=[(other, 0, 32)])
        else:
            layout = h5py.VirtualLayout((8,), "f4")
            layout[:] = h5py.VirtualSource(other, name, (8,))
            file.create_virtual_dataset(name, layout)
    os.mkfifo(other)
    refuse(pair / STEP, words)


def test_a_file_that_h5py_has_added_to_still_opens(pair):
    with h5py.File(pair / STEP, "r+") as file:
        for number in range(12):
            file[f"mine{number}"] = np.arange(5)
        file.attrs.update(note="text", numbers=[1.5, 2], count=7)
    assert compare(pair).status == 0
    with h5py.File(pair / STEP, "r+") as file:
        file.attrs.update(eighth=8, ninth=9)
    refuse(pair / STEP, "more attributes")


def test_a_cell_that_h5py_has_changed(pair):
    with h5py.File(pair / STEP, "r+") as file:
        file["index"][0] = file["index"][1]
    refuse(pair / STEP, "fails its checksum")


def test_a_newer_format(pair):
    with h5py.File(pair / STEP, "r+") as file:
        file.attrs["ttrace_format"] = 3
    refuse(pair / STEP, "format 3", "upgrade")


@pytest.mark.parametrize("name", FILES[1:])
def test_json_that_is_newer_changed_nested_or_huge(pair, name):
    path = pair / name
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"format": 2}))
    refuse(path, "format 2", "upgrade")
    path.write_text(json.dumps(content).replace("[0, ", "[1, ", 1))
    refuse(path, "fails its checksum")
    path.write_text("[" * 1_000_000)
    refuse(path, "limit")
    os.truncate(path, 1 << 40)
    refuse(path, "limit")


def test_a_huge_world(pair):
    for path in pair.glob("candidate/*.h5"):
        with h5py.File(path, "r+") as file:
            file.attrs["world_size"] = 1_000_000
    assert "missing ranks 2-999999" in compare(pair).text
    with h5py.File(pair / "candidate/step0-rank0.h5", "r+") as file:
        file.attrs["world_size"] = 2_000_000_000
    refuse(pair / "candidate/step0-rank0.h5", "past the limit")


def test_a_huge_table(pair):
    with h5py.File(pair / STEP, "r+", libver="v108") as file:
        dtype = file["index"].dtype
        del file["index"]
        file.create_dataset("index", (2_000_000_000,), dtype)
    refuse(pair / STEP, "past the limit")


@pytest.mark.parametrize("text", ["[" * 1_000_000, "a" * 2_000_000, ","], ids=len)
def test_rules_that_would_fill_the_memory(pair, text):
    (pair / "rules.yaml").write_text(text)
    result = compare(pair, "--rules", pair / "rules.yaml")
    assert result.status == 2 and "line 1:" in result.text, result.text


def test_verify_names_every_damaged_file_and_what_is_whole(pair):
    assert ttrace("verify", pair / "reference").text.startswith("WHOLE  step 0, 1 on 1 rank")
    for rank in (0, 1):
        os.truncate(pair / f"candidate/step1-rank{rank}.h5", 9000)
    result = ttrace("verify", pair / "candidate")
    assert result.status == 2
    for words in ("2 problems", "step1-rank0.h5", "step1-rank1.h5", "step 0 are whole"):
        assert words in result.text


@pytest.mark.parametrize("step", [0, 1])
def test_verify_misses_no_step_that_the_trace_is_known_to_have_had(pair, step):
    (pair / f"reference/step{step}-rank0.h5").unlink()
    result = ttrace("verify", pair / "reference")
    assert result.status == 2 and f"step{step}-rank0.h5" in result.text


def test_a_trace_may_be_moved_as_people_move_files(pair, tmp_path):
    """Without its times or permissions, through a checkout with CRLF, and among other files."""
    before = compare(pair)
    moved = shutil.copytree(pair, tmp_path / "mes données 'v2' 名前", copy_function=shutil.copyfile)
    for number, path in enumerate(sorted(moved.glob("*/*"), reverse=True)):
        if path.suffix == ".json":
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
        os.utime(path, (number, number))
        path.chmod(0o444)
        for stray in (f"._{path.name}", f"{path.name}.bak", f"{path.stem} (1){path.suffix}"):
            path.with_name(stray).write_text("not ours")
    os.mkfifo(moved / "candidate/log")
    after = compare(moved)
    assert (after.status, after.text) == (0, before.text)
    assert ttrace("verify", moved / "candidate").status == 0


def test_a_job_may_be_recorded_into_a_path_with_spaces_and_accents(lab, script, tmp_path):
    command = lab.command(script("with ttrace.trace(model, optimizer):\n    train_step()"))
    folder = tmp_path / "größe 'à' 名前"
    assert ttrace("record", folder, "--", *command).status == 0
    lab.compare(folder, folder).matches()
    assert "ends after step 0" in ttrace("verify", folder).text
