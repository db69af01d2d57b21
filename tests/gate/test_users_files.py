"""A command replaces only what ttrace wrote, or what it was plainly told to."""

import shutil

import pytest
from gating import ALL_REPORTS, refuses
from harness import ROOT, ttrace

STORED = ROOT / "tests/cpp/data/format1"
TRACES = (STORED / "reference", STORED / "candidate")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "beside_a_trace"),
    [
        *(
            (name, beside)
            for name in ("calibration.json", "plan.h5", "run.json", "incomplete-rankings.txt")
            for beside in (False, True)
        ),
        ("step0-rank0.h5", False),
        ("plan.h5.part", False),
    ],
)
def test_overwrite_removes_nothing_if_a_file_is_the_users(tmp_path, name, beside_a_trace):
    if beside_a_trace:
        shutil.copytree(TRACES[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    refuses(ttrace("record", "--overwrite", tmp_path, "--", "true"), f"{name} is in the way")
    assert contents(tmp_path) == before


def test_overwrite_replaces_a_damaged_trace_and_leaves_the_jobs_own_files(tmp_path):
    shutil.copytree(TRACES[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "step0-rank0.h5").write_text("cut short")
    result = ttrace("record", "--overwrite", tmp_path, "--", "touch", tmp_path / "plan.h5")
    refuses(result, "wrote no trace")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plan.h5", "run.json"]


def test_calibration_leaves_a_trace_that_lies_in_its_way(lab, script, tmp_path):
    shutil.copytree(TRACES[0], tmp_path / "jittered")
    before = contents(tmp_path / "jittered")
    command = lab.command(script("with ttrace.trace(model): train_step()"))
    refuses(ttrace("record", "--calibrate", tmp_path, "--", *command), "holds another trace")
    assert contents(tmp_path / "jittered") == before


FAULTY_CALLS = ["compare a {}", "compare a b {} --threads", "check --reference true {}", "check {}"]


@pytest.mark.parametrize("call", FAULTY_CALLS)
def test_a_faulty_call_replaces_no_other_file(tmp_path, call):
    for name in ALL_REPORTS[1::2]:
        (tmp_path / name).write_text("print('mine')")
    before = contents(tmp_path)
    result = ttrace(*call.format(" ".join(ALL_REPORTS)).split(), cwd=tmp_path)
    refuses(result, "r.json holds no report")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("call", FAULTY_CALLS)
def test_a_faulty_call_leaves_no_earlier_verdict(tmp_path, call):
    assert ttrace("compare", *TRACES, *ALL_REPORTS, cwd=tmp_path).status == 0
    passed = contents(tmp_path)
    refuses(ttrace(*call.format(" ".join(ALL_REPORTS)).split(), cwd=tmp_path))
    assert [path.name for path, text in passed.items() if path.read_bytes() == text] == []


@pytest.mark.parametrize(
    "call",
    [
        "check --json ttrace.yaml",
        "check --config ttrace.yaml --html link",
        "check --junit rules.yaml",
        "check --markdown train.py",
        "check --reference true --candidate true --rules rules.yaml --json ./rules.yaml",
        "compare trace trace --rules rules.yaml --json rules.yaml",
        "compare trace trace --json trace/run.json",
    ],
)
def test_a_report_replaces_no_file_that_the_command_reads(tmp_path, call):
    shutil.copytree(TRACES[0], tmp_path / "trace")
    (tmp_path / "ttrace.yaml").write_text(
        "{reference: {command: 'true', depends-on: train.py}, rules: rules.yaml, candidates: {a: b}}"
    )
    (tmp_path / "link").symlink_to("ttrace.yaml")
    (tmp_path / "rules.yaml").write_text("ignore: [head]")
    (tmp_path / "train.py").write_text("pass")
    before = contents(tmp_path)
    refuses(ttrace(*call.split(), cwd=tmp_path), "which this command reads")
    assert contents(tmp_path) == before


def test_overwrite_clears_what_a_killed_recording_left(tmp_path):
    (tmp_path / "plan.h5.part").write_bytes(b"\x89HDF\r\n\x1a\n")
    (tmp_path / "calibration.json").touch()
    refuses(ttrace("record", "--overwrite", tmp_path, "--", "true"), "wrote no trace")
    assert not {"plan.h5.part", "calibration.json"} & {path.name for path in tmp_path.iterdir()}
