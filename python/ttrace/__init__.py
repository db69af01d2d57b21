"""Checks a sharded training step against a trusted one, and names the place where they part.

PYTEST_DONT_REWRITE: under TTRACE_DIR, this package is imported before pytest could rewrite it.
"""

from ttrace._api.calibrate import calibrate
from ttrace._api.cmake import cmake_prefix_path
from ttrace._api.compare import MatchError, assert_match, compare
from ttrace._api.reading import Trace
from ttrace._api.reading import open as open  # Not in __all__, where it would hide the built-in.
from ttrace._api.same import assert_same
from ttrace._api.trace import LiveCheck, trace
from ttrace._api.watch import Watch, watch
from ttrace._capture.tap import tap
from ttrace._errors import TraceError
from ttrace._report import (
    Allowance,
    Comparison,
    Conversion,
    Coverage,
    Finding,
    Leak,
    LogProbabilities,
    NoisyTensor,
    Operation,
    PhaseStrength,
    Problem,
    Report,
    Skip,
    Statistics,
    Strength,
)

__all__ = [
    "Allowance",
    "Comparison",
    "Conversion",
    "Coverage",
    "Finding",
    "Leak",
    "LiveCheck",
    "LogProbabilities",
    "MatchError",
    "NoisyTensor",
    "Operation",
    "PhaseStrength",
    "Problem",
    "Report",
    "Skip",
    "Statistics",
    "Strength",
    "Trace",
    "TraceError",
    "Watch",
    "assert_match",
    "assert_same",
    "calibrate",
    "cmake_prefix_path",
    "compare",
    "tap",
    "trace",
    "watch",
]
