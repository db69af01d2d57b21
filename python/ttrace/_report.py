"""The outcome of a comparison, as typed values. The fields are the keys of the JSON report."""

import dataclasses
import json
from typing import Any, Literal, get_args

Verdict = Literal["match", "diverged", "incomparable"]
Phase = Literal["setup", "forward", "backward", "gradients", "optimizer"]


@dataclasses.dataclass(frozen=True)
class Operation:
    """The first op of a blamed module whose result the reference does not have."""

    name: str
    line: str
    collectives: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Finding:
    """One root cause. `error` and `threshold` are values of `statistic`."""

    module: str
    phase: Phase
    step: int
    ranks: tuple[int, ...]
    cause: str
    error: float
    threshold: float
    statistic: Literal["error", "gain", "row"] | None
    factor: float | None
    tensor: str
    tensors: int
    evidence: tuple[str, ...]
    explanation: str
    op: Operation | None
    help: str


@dataclasses.dataclass(frozen=True)
class Problem:
    """Why two traces could not be compared."""

    summary: str
    evidence: tuple[str, ...]
    help: str


@dataclasses.dataclass(frozen=True)
class Skip:
    """A tensor of the reference that was not compared. Only an excused one allows a match."""

    step: int
    tensor: str
    reason: str
    excused: bool


@dataclasses.dataclass(frozen=True)
class Coverage:
    """Each of the reference's tensors is compared or skipped."""

    reference: int
    compared: int
    skipped: tuple[Skip, ...]


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Relative differences: of the whole, along the reference, and of the worst row."""

    error: float
    gain: float
    row: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A tensor of the reference that was compared."""

    step: int
    tensor: str
    module: str
    phase: Phase
    matches: bool
    measured: Statistics
    thresholds: Statistics
    layout: str


@dataclasses.dataclass(frozen=True)
class NoisyTensor:
    """A tensor whose round-off is too large for `Strength`'s figures to cover it."""

    step: int
    tensor: str


@dataclasses.dataclass(frozen=True)
class PhaseStrength:
    """The smallest error and scale fault that a typical tensor of a phase would have shown, in the
    step where they are widest."""

    phase: Phase
    step: int
    error: float
    scale: float


@dataclasses.dataclass(frozen=True)
class Allowance:
    """A way in which the candidate widened the thresholds of so many tensors, by up to `factor`."""

    kind: str
    tensors: int
    factor: float


@dataclasses.dataclass(frozen=True)
class Strength:
    """The smallest error and scale fault that would have shown in each tensor but the `noisy`
    ones. The `typical_` figures are the medians."""

    error: float
    scale: float
    typical_error: float
    typical_scale: float
    noisy: tuple[NoisyTensor, ...]
    phases: tuple[PhaseStrength, ...]


@dataclasses.dataclass(frozen=True)
class Leak:
    """A place where a run in exact mode computes with rounded values. `precision` is what is left."""

    run: Literal["reference", "candidate"]
    kind: str
    op: str
    line: str
    precision: str


@dataclasses.dataclass(frozen=True)
class Conversion:
    """A weight of a port, and what it is made of in the reference. A star stands for a layer."""

    candidate: str
    reference: str


@dataclasses.dataclass(frozen=True)
class LogProbabilities:
    """How the runs' log-probabilities of each next token differ. `kl` estimates their divergence."""

    tokens: int
    mean: float
    largest: float
    kl: float


@dataclasses.dataclass(frozen=True)
class Report:
    """True only for a match. `str(report)` is what `ttrace compare` prints."""

    verdict: Verdict
    findings: tuple[Finding, ...]
    problem: Problem | None
    waived: tuple[Finding, ...]
    notes: tuple[str, ...]
    calibration_runs: int
    isolated: bool
    strength: Strength = dataclasses.field(repr=False)
    coverage: Coverage = dataclasses.field(repr=False)
    tensors: tuple[Comparison, ...] = dataclasses.field(repr=False)
    allowances: tuple[Allowance, ...] = dataclasses.field(repr=False)
    exact: bool
    leaks: tuple[Leak, ...]
    sketched: bool
    mapping: tuple[Conversion, ...] = dataclasses.field(repr=False)
    log_probabilities: LogProbabilities | None
    step_offset: int
    compiled: tuple[str, ...]
    _json: str = dataclasses.field(repr=False, compare=False)
    _text: str = dataclasses.field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.verdict == "match"

    def __str__(self) -> str:
        return self._text

    def to_json(self) -> str:
        """What `--json` writes."""
        return self._json


def _convert(value: Any, kind: Any) -> Any:
    """Parsed JSON as a field's type. An object's is a dataclass `X`, `X | None` or `tuple[X, ...]`."""
    if isinstance(value, dict):
        kind = (get_args(kind) or [kind])[0]
        return kind(*(_convert(value[key], field) for key, field in kind.__annotations__.items()))
    return tuple(_convert(item, kind) for item in value) if isinstance(value, list) else value


def parse_report(rendered: tuple[bytes, bytes]) -> Report:
    """Takes one report as JSON and as text."""
    as_json, as_text = rendered[0].decode(), rendered[1].decode(errors="replace").rstrip("\n")
    return _convert(json.loads(as_json) | {"_json": as_json, "_text": as_text}, Report)
