"""Runs a script with `against=` added to its two lines, and saves each rank's last report.

live_script.py REFERENCE REPORTS SCRIPT FLAG...    writes REPORTS/<rank>.json
"""

import contextlib
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ttrace

REFERENCE, REPORTS = sys.argv[1:3]
_trace = ttrace.trace


@contextlib.contextmanager
def _checked(*arguments: Any, **options: Any) -> Iterator[None]:
    with _trace(*arguments, against=REFERENCE, **options) as check:
        yield
    Path(REPORTS, f"{os.environ.get('RANK', '0')}.json").write_text(check.report.to_json())


ttrace.trace = _checked
Path(REPORTS).mkdir(exist_ok=True)
del sys.argv[:3]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
