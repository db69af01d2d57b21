"""The `ttrace_check` fixture. pytest finds it by itself."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest

from ttrace._api.compare import MatchError
from ttrace._api.steps import step_range
from ttrace._errors import error
from ttrace._report import Report, parse_report

__all__ = ["Check", "ttrace_check"]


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
        exact: bool = False,
        sketch: bool | None = None,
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
            exact: Whether both runs compute on float64 twins, as with `--exact`.
            sketch: Whether both runs store sketches. By default they do if a step is large.

        Raises:
            MatchError: The two diverged, or could not be compared.
            TraceError: An argument is malformed.
        """
        __tracebackhide__ = True
        from ttrace import _build, _core
        from ttrace._api.pickled_function import PickledFunction
        from ttrace._api.ranks import Launch

        if not isinstance(ranks, int) or ranks < 1:
            raise error(f"cannot run on {ranks!r} ranks", advice="pass a number from 1 on")
        folder = Path(tempfile.mkdtemp(prefix="ttrace-", dir=self._folder))
        pickled = PickledFunction(function)
        reference, candidate = "the function on 1 rank", f"the function on {ranks} ranks"

        def run(command: str, trace: Path, log: Path) -> bool:
            launch = Launch(pickled, backend, timeout, log.absolute())
            return launch.run(1 if command == reference else ranks, str(trace.absolute()))

        options = {  # By their keys in ttrace.yaml.
            "dir": folder,
            "steps": step_range(steps),
            "rules": None if rules is None else os.fspath(rules),
            "false-alarm-rate": false_alarm_rate,
            "calibrate": bool(calibrate),
            "exact": bool(exact),
            "sketch": None if sketch is None else bool(sketch),
        }
        settings = {key: os.fsencode(str(v)) for key, v in options.items() if v is not None}
        _build.library()  # Builds the capture code if need be, so that no rank has to.
        progress = functools.partial(print, "ttrace:", file=sys.stderr)
        as_json, as_text = _core.check(reference, candidate, settings, run, progress)
        (folder / "report.json").write_bytes(as_json)
        (folder / "report.txt").write_bytes(as_text)
        report = parse_report((as_json, as_text))
        if not report:
            raise MatchError(report)
        return report


@pytest.fixture
def ttrace_check(tmp_path: Path) -> Check:
    """`ttrace_check(function, ranks)` asserts that a function trains alike on 1 and on N ranks."""
    return Check(tmp_path)
