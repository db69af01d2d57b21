"""`ttrace check` with a ttrace.yaml: one table, its limits, and the reference that it keeps."""

import os
import re
import shutil
import sys
import xml.etree.ElementTree as ET

import pytest
from gating import refuses, reports, verdicts
from harness import ttrace


def test_each_candidate_gets_its_own_verdict_and_the_worst_is_the_status(project):
    project.write("""
        reference: ONE
        candidates:
          crash: echo out of memory; exit 3
          wrong: TWO --bug spot
          right: TWO
          silent: echo nothing to do
    """)
    result = project.check()
    assert result.status == 2
    assert re.findall(r"^(MATCH|DIVERGED|INCOMPARABLE) +(\w+)  ", result.text, re.M) == [
        ("INCOMPARABLE", "crash"),
        ("DIVERGED", "wrong"),
        ("MATCH", "right"),
        ("INCOMPARABLE", "silent"),
    ]
    for line in ("status 3", "| out of memory", "wrote no trace", "| nothing to do"):
        assert line in result.text
    assert "\x1b" not in result.text
    assert "\r" not in result.text
    assert [(f["candidate"], f["module"]) for f in result.report["findings"]] == [("wrong", "act")]
    assert reports(result)["wrong"]["isolated"]
    assert reports(result)["right"]["calibration_runs"] == 4
    # The reference, four candidates, one calibration for all, and narrowing down one of them.
    assert result.report["jobs"] == 1 + 4 + 4 + (2 + 1 + 1)

    suite = ET.parse(project.folder / "r.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["4", "1", "2"]
    assert [case[0].tag for case in suite] == ["error", "failure", "system-out", "error"]

    quick = ("--no-calibrate", "--no-narrow")
    assert project.check("wrong", "right", *quick).status == 1
    assert verdicts(project.check("r*", *quick)) == {"right": "match"}
    refuses(project.check("rihgt"), "did you mean 'right'?")


def test_a_reference_that_fails_stops_the_check(project):
    project.write("""
        reference: echo no such model; false
        candidates: {a: touch ran}
    """)
    result = project.check()
    refuses(result, "reference.log", "| no such model")
    assert verdicts(result) == {"a": "incomparable"}
    assert not (project.folder / "ran").exists()
    assert ET.parse(project.folder / "r.xml").getroot().get("errors") == "2"


def test_candidates_in_different_formats_each_get_their_calibration(project):
    project.write("""
        reference: ONE
        narrow: false
        calibrate: true
        candidates:
          half: TWO --bf16
          full: TWO
          half-again: TWO --bf16
    """)
    result = project.check()
    assert result.status == 0, result.text
    assert result.report["jobs"] == 1 + 3 + 2 * 4
    half, full, again = reports(result).values()
    assert half["calibration_runs"] == full["calibration_runs"] == 4
    assert full["strength"]["error"] < half["strength"]["error"] / 100
    assert again == half


def test_the_cap_on_jobs_gives_up_detail_before_any_verdict(project):
    project.write("""
        reference: echo >>launched; ONE
        candidates:
          wrong: echo >>launched; TWO --bug spot
          right: echo >>launched; TWO
    """)
    launched = project.folder / "launched"
    refuses(project.check("--max-jobs", "2"), "max-jobs")
    assert not launched.exists()
    for cap, expected, runs in ((3, 3, 0), (7, 7, 4)):
        launched.write_text("")
        result = project.check("--max-jobs", cap)
        assert verdicts(result) == {"wrong": "diverged", "right": "match"}
        assert len(launched.read_text()) == result.report["jobs"] == expected
        assert reports(result)["right"]["calibration_runs"] == runs
        assert ("no room for 4 calibration runs" in result.text) == (runs == 0)
    assert "no room to isolate" in result.text


def test_a_hung_candidate_does_not_keep_the_next_from_running(project):
    project.write("""
        reference: ONE
        calibrate: false
        candidates:
          hangs: {command: sleep 600, timeout: 100ms}
          right: TWO
    """)
    result = project.check()
    refuses(result, "did not finish within 0.1s")
    assert verdicts(result) == {"hangs": "incomparable", "right": "match"}


def test_the_total_time_limits_a_job_too(project):
    project.write("{reference: sleep 600, candidates: {a: 'true'}, total-timeout: 0.5s}")
    refuses(project.check(), "total time of 0.5s", "total-timeout")


KEPT = """
    reference:
      command: ONE --name act$SUFFIX
      depends-on: [train.py, model, "configs/**/*.json"]
      versions: cat versions.txt
    calibrate: false
    candidates: {a: 'true'}
"""


@pytest.fixture
def kept(project):
    """A project whose first check has kept its reference."""
    for name in ("train.py", "model/layers.py", "configs/small/a.json", "versions.txt"):
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name).write_text("one")
    project.write(KEPT)
    assert reused(project.check()) is None
    return project


def reused(result):
    assert result.report["problem"] is None, result.text
    return result.report["reference"]["reused_from"]


def test_a_reference_is_reused_only_while_all_that_it_depends_on_is_unchanged(kept):
    def records_again(why, *options, **popen):
        result = kept.check(*options, **popen)
        assert reused(result) is None
        assert why in result.text

    for name in ("notes.txt", "configs/notes.txt", "model/__pycache__/layers.pyc"):
        (kept.folder / name).parent.mkdir(exist_ok=True)
        (kept.folder / name).write_text("not declared")
    os.utime(kept.folder / "train.py", (0, 0))
    assert reused(kept.check()) == "ttrace-runs/1/reference"

    for name, why in (
        ("train.py", "the file train.py changed"),
        ("model/extra.py", "the file model/extra.py is new"),
        ("configs/small/a.json", "the file configs/small/a.json changed"),
        ("versions.txt", "the output of `versions` changed"),
    ):
        (kept.folder / name).write_text("two")
        records_again(why)
    (kept.folder / "model/layers.py").unlink()
    records_again("the file model/layers.py is gone")
    records_again("recording ttrace-runs", "--no-reuse")
    records_again("the variable SUFFIX changed", env={**os.environ, "SUFFIX": "secret"})
    assert all("secret" not in key.read_text() for key in kept.folder.glob("*/*/reference.key"))
    records_again("not reusing", "--steps", "0:1")
    kept.write(KEPT.replace("--name", "--bf16 --name"))
    records_again("not reusing")
    kept.write(KEPT)
    assert reused(kept.check()) is not None


def test_a_reference_whose_files_change_under_it_is_not_kept(kept):
    kept.write(KEPT.replace("ONE", "echo edited >train.py; ONE"))
    assert "not kept: since the check began, the file train.py changed" in kept.check().text
    (kept.folder / "train.py").write_text("one")
    assert reused(kept.check()) is None


@pytest.mark.parametrize("harm", ["flip", "lose a step", "lose the folder"])
def test_a_damaged_reference_is_recorded_again(kept, harm):
    path = kept.folder / "ttrace-runs/1/reference/step1-rank0.h5"
    if harm == "flip":
        data = path.read_bytes()
        path.write_bytes(data[:2048] + bytes(byte ^ 1 for byte in data[2048:]))
    elif harm == "lose a step":
        path.unlink()
    else:
        shutil.rmtree(path.parent)
    result = kept.check()
    assert reused(result) is None
    assert "it is damaged" in result.text


def test_another_run_in_a_kept_references_folder_is_not_reused(kept):
    folder = kept.folder / "ttrace-runs/1/reference"
    other = kept.job(1, "--bug gradients")
    assert ttrace("record", "--overwrite", folder, "--", "sh", "-c", other).status == 0
    result = kept.check()
    assert reused(result) is None
    assert "no longer holds the run that was kept" in result.text


def test_a_new_library_in_the_environment_is_noticed(project, monkeypatch):
    project.write("{reference: {command: ONE, depends-on: ttrace.yaml}, candidates: {a: 'true'}}")
    about = project.folder / "site/kernels-1.0.dist-info/METADATA"
    about.parent.mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "site"))
    monkeypatch.setenv("TTRACE_PYTHON", sys.executable)
    for version, was_reused in (("1.0", False), ("1.0", True), ("1.1", False)):
        about.write_text(f"Name: kernels\nVersion: {version}\n")
        result = project.check()
        assert (reused(result) is not None) == was_reused
    assert "the library kernels changed" in result.text

    # This Python now claims another torch than the job reports, so its list says nothing.
    about.write_text("Name: torch\nVersion: 0.0.1\n")
    assert "the reference is not kept: it ran with torch" in project.check().text
    assert not (project.folder / "ttrace-runs/4/reference.key").exists()


def test_nothing_is_reused_without_declared_files(project):
    project.write("{reference: ONE, candidates: {a: 'true'}}")
    assert [reused(project.check()) for _ in range(2)] == [None, None]
    refuses(project.check("--depends-on", "trian.py"), "'trian.py'", "names no file")


def test_a_reused_reference_brings_its_calibration_and_outlives_its_first_folder(project):
    project.write("""
        reference: {command: ONE --dropout 0.5, depends-on: ttrace.yaml, versions: echo 1}
        candidates: {a: TWO --dropout 0.5}
        calibrate: true
    """)
    first = project.check()
    assert (first.status, first.report["jobs"]) == (0, 2 + 2 + 4), first.text
    for number in (1, 2):
        again = project.check()
        assert reused(again) == f"ttrace-runs/{number}/reference"
        assert (again.report["jobs"], reports(again)) == (2, reports(first))
        shutil.rmtree(project.folder / f"ttrace-runs/{number}")


def test_the_report_says_that_dropout_was_off_even_if_no_mask_was_audited(lab, script):
    path = script("""
        def attend(_module, _inputs, x):
            return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

        model.layers.register_forward_hook(attend)
        batch = torch.randn(2, 8, 16)
        torch.manual_seed(int(sys.argv[1]))
        with ttrace.trace(model):
            model(batch).square().mean().backward()
    """)
    result = lab.check(lab.command(path, 1, "1"), lab.command(path, 1, "2"), "--no-calibrate")
    assert result.status == 0, result.text
    assert any("dropout turned off" in note for note in result.report["notes"])
    assert "no mask could be audited" in result.text
