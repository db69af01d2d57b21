"""However a job or the check ends, no process is left, and the log says what happened."""

import contextlib
import os
import pty
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from gating import TINY, read_json, refuses
from harness import ttrace

from ttrace._build import installed

# Each rank notes its process id and hangs. A stubborn one survives all but SIGKILL.
RANK = "sh -c 'echo ${$} >>ranks; exec sleep 600'"  # torchrun would turn $$ into $.
STUBBORN = "sh -c 'trap \"\" TERM INT HUP; echo $$ >>ranks; exec sleep 600'"
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 2"
LAUNCHERS = {
    "torchrun": f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node 2 "
    f"--no-python {RANK}",
    "mpirun": f"{MPIRUN} {RANK}",
    "orphans in their own sessions": f"(setsid {RANK} &); setsid {RANK}",
}


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ranks(folder):
    path = folder / "ranks"
    return path.read_text().split() if path.exists() else []


def running(folder):
    assert ranks(folder)
    return [rank for rank in ranks(folder) if Path("/proc", rank).exists()]


@contextlib.contextmanager
def started(folder, count, *arguments, **options):
    """The program once `count` ranks are up, in a group of its own as a shell would start it."""
    with subprocess.Popen(
        ["env", "--default-signal=INT,HUP", installed("bin/ttrace"), *arguments],
        cwd=folder,
        start_new_session=True,
        **options,
    ) as process:
        try:
            eventually(lambda: len(ranks(folder)) == count or process.poll() is not None)
            assert len(running(folder)) == count
            yield process
        finally:
            process.kill()


def check(command):
    return "check", "--reference", command, "--candidate", "true", "--json", "r.json"


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ctrl_c_leaves_no_rank_and_no_earlier_verdict(tmp_path, launcher):
    (tmp_path / "r.json").write_text('{"verdict": "match"}')
    with started(tmp_path, 2, *check(LAUNCHERS[launcher])) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == -signal.SIGINT
    assert running(tmp_path) == []
    assert read_json(tmp_path / "r.json")["verdict"] == "incomparable"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_rank_outlives_a_check_that_is_killed(tmp_path, number):
    with started(tmp_path, 1, *check(f"setsid {RANK}; true")) as process:
        os.killpg(process.pid, number)
        assert process.wait() == -number
    eventually(lambda: running(tmp_path) == [])


def test_a_rank_that_ignores_sigterm_is_killed(tmp_path):
    with started(tmp_path, 1, *check(f"setsid {STUBBORN}; true")) as process:
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert running(tmp_path) == []


def test_record_lets_the_launcher_handle_a_signal_and_then_clears_up(tmp_path):
    script = f"trap 'touch saved; exit 1' TERM; setsid {RANK} & wait"
    with started(tmp_path, 1, "record", "trace", "--", "sh", "-c", script) as process:
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert (tmp_path / "saved").exists()
    assert running(tmp_path) == []


def test_a_process_that_is_not_the_jobs_is_left_alone(tmp_path):
    program = shlex.join([str(installed("bin/ttrace")), *check("false")])
    script = f"sleep 600 >/dev/null 2>&1 & echo $! >ranks; exec {program}"
    assert subprocess.run(["sh", "-c", script], cwd=tmp_path).returncode == 2
    (bystander,) = running(tmp_path)
    state = Path("/proc", bystander, "stat").read_text().split()[2]
    os.kill(int(bystander), signal.SIGKILL)
    assert state != "Z"


def test_a_launcher_that_does_not_wait_for_its_ranks(tmp_path):
    command = f"setsid {RANK} & until test -s ranks; do sleep 0.01; done"
    refuses(ttrace(*check(command), cwd=tmp_path), "wrote no trace", "waits for its ranks")
    assert running(tmp_path) == []


def test_a_hang_shows_the_log_as_it_was_before_the_job_was_stopped(tmp_path):
    command = "trap 'seq 100; exit' TERM; echo in the all-reduce; sleep 600 & wait"
    result = ttrace(*check(command), "--timeout", "2s", cwd=tmp_path)
    refuses(result, "did not finish within 2s", "| in the all-reduce\nhelp:")


def test_record_has_a_time_limit_too(tmp_path):
    result = ttrace("record", "--timeout", "0.1s", tmp_path, "--", "sleep", "600")
    refuses(result, "did not finish within 0.1s")


def test_a_crash_shows_the_exception_that_the_launcher_buried(tmp_path):
    (tmp_path / "train.py").write_text("def step():\n    raise ValueError('7 heads')\nstep()\n")
    noise = r"seq 100; printf '10%%\r100%%\n\033[31mfailed\033[0m \377\n'; kill -SEGV $$"
    command = f"{sys.executable} -IS train.py 2>&1 | sed 's/^/[rank1]: /'; {noise}"
    result = ttrace(*check(command), cwd=tmp_path)
    refuses(result, "signal 11", "line 2, in step\n", "| [rank1]: ValueError: 7 heads")
    assert "| 100\n  | 100%\n  | failed \\xff\n" in result.text


def test_a_rank_that_dies_without_a_word_is_missed(project):
    lose = f"{project.job(2)} && rm $TTRACE_DIR/step1-rank0.h5 && echo all went well"
    result = project.check("--reference", project.job(), "--candidate", lose)
    refuses(result, "missing rank 0", "| all went well")


def test_ranks_of_mpirun_are_traced(project):
    candidate = f"{MPIRUN} {sys.executable} {TINY}"
    result = project.check("--reference", project.job(), "--candidate", candidate, "--no-calibrate")
    result.matches()
    assert (project.folder / "ttrace-runs/1/candidate/step1-rank1.h5").exists()
    assert (project.folder / "ttrace-runs/1/candidate.log").exists()


def test_a_terminal_gets_one_line_of_progress_with_the_jobs_last_output(tmp_path):
    ours, theirs = pty.openpty()
    command = "echo $$ >ranks; echo loss 2.5; until test -e seen; do sleep 0.01; done; false"
    terminal = {"stdout": theirs, "stderr": theirs, "env": {"PATH": os.defpath, "TERM": "xterm"}}
    shown = b""
    with started(tmp_path, 1, *check(command), **terminal) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # That is how a terminal says that it was closed.
            while chunk := os.read(ours, 4096):
                shown += chunk
                if b"| loss 2.5" in shown:
                    (tmp_path / "seen").touch()
        assert process.wait() == 2
    os.close(ours)
    progress, report = shown.decode().rsplit("\r\x1b[K", 1)
    assert "recording ttrace-runs/1/reference (" in progress
    assert "\n" not in progress
    assert report.startswith("\x1b[1;33mINCOMPARABLE")


def test_a_ranks_last_words_are_shown_in_place_of_torchruns(tmp_path):
    launcher = f"{sys.executable} -m torch.distributed.run --standalone"
    job = f"{launcher} --no-python sh -c 'echo no such flag >&2; exit 2'"
    result = ttrace("check", "--dir", tmp_path, "--reference", job, "--candidate", job)
    assert result.status == 2 and "| no such flag" in result.text, result.text
    assert "ChildFailedError" not in result.text
