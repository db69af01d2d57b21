"""The `ttrace_check` fixture. pytest finds it by itself."""

import os
import select
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ttrace._api.compare import MatchError
from ttrace._api.steps import step_range
from ttrace._errors import error
from ttrace._report import Report, parse_report

if TYPE_CHECKING:
    from ttrace._api.ranks import Launch

__all__ = ["Check", "ttrace_check"]

# The job that `ttrace check` starts. It has this process launch the ranks, which is much quicker.
_JOB = """\
cd "$(dirname "$0")"
echo "$1 $TTRACE_DIR" > request
read -r status < reply
cat ranks.log
exit "$status"
"""


class Check:
    """The type of the `ttrace_check` fixture."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __call__(
        self,
        function: Callable[[], object],
        ranks: int,
        *,
        backend: str = "gloo",
        steps: str | None = None,
        rules: str | os.PathLike[str] | None = None,
        false_alarm_rate: float | None = None,
        calibrate: bool = True,
        timeout: float = 600,
    ) -> Report:
        """Does what `ttrace check` does, with `function` on 1 rank as the reference and on `ranks`
        as the candidate. Each run has new processes, whose default process group is ready.

        Args:
            function: Builds a model and trains it, with or without `ttrace.trace`. It must be
                defined at the top of a module; bind arguments with `functools.partial`.
            ranks: How many ranks the candidate has.
            backend: The process group's.
            steps: Which steps to trace, as "A:B"; the first two by default. The function's
                processes end after them, so the rest of it never runs.
            rules: As for `compare`.
            false_alarm_rate: As for `compare`.
            calibrate: Whether to calibrate the reference, which takes four more runs of it.
            timeout: How many seconds one run may take.

        Raises:
            MatchError: The two diverged, or could not be compared.
            TraceError: An argument is malformed.
        """
        __tracebackhide__ = True
        from ttrace._api.ranks import Launch
        from ttrace._api.sending import Sent

        if not isinstance(ranks, int) or ranks < 1:
            raise error(f"cannot run on {ranks!r} ranks", advice="pass a number from 1 on")
        folder = Path(tempfile.mkdtemp(prefix="ttrace-", dir=self._folder))
        launch = Launch(Sent(function), backend, timeout, folder / "ranks.log")
        (folder / "job").write_text(_JOB)
        job = shlex.join(["sh", str(folder / "job")])
        options = {
            "reference": f"{job} 1",
            "candidate": f"{job} {ranks}",
            "dir": folder,
            "json": folder / "report.json",
            "steps": step_range(steps),
            "timeout": "none",  # The launch has its own.
            "rules": None if rules is None else os.fspath(rules),
            "false-alarm-rate": false_alarm_rate,
        }
        arguments = [f"--{key}={value}" for key, value in options.items() if value is not None]
        report = _run_check(
            [*arguments, *([] if calibrate else ["--no-calibrate"])], launch, folder
        )
        if not report:
            raise MatchError(report)
        return report


@pytest.fixture
def ttrace_check(tmp_path: Path) -> Check:
    """`ttrace_check(function, ranks)` asserts that a function trains alike on 1 and on N ranks."""
    return Check(tmp_path)


def _run_check(arguments: list[str], launch: "Launch", folder: Path) -> Report:
    for name in ("request", "reply"):
        os.mkfifo(folder / name)
    # Opened both ways, a pipe neither blocks nor ends while the job is not there.
    with (
        open(folder / "request", "r+b", buffering=0) as requests,
        open(folder / "reply", "r+b", buffering=0) as replies,
        open(folder / "report.txt", "w") as text,
        subprocess.Popen(
            [sys.executable, "-m", "ttrace", "check", *arguments], stdout=text
        ) as check,
    ):
        try:
            while check.poll() is None:
                if select.select([requests], [], [], 0.05)[0]:
                    ranks, _, trace = os.fsdecode(requests.readline()[:-1]).partition(" ")
                    replies.write(b"0\n" if launch.run(int(ranks), trace) else b"1\n")
        finally:
            check.terminate()
    if not (folder / "report.json").exists():
        raise error(
            f"`ttrace check` ended with status {check.returncode} and no report",
            advice="see the captured standard error",
        )
    return parse_report(
        ((folder / "report.json").read_bytes(), (folder / "report.txt").read_bytes())
    )
