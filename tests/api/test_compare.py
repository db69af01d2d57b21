"""`ttrace.compare` and `ttrace.assert_match` say what the command does."""

import dataclasses
import json
import pickle
import subprocess
import sys

import pytest
from harness import TENSOR_PARALLEL

import ttrace
from ttrace._report import parse_report


@pytest.fixture(scope="module")
def traces(lab):
    runs = [(1, ""), (2, ""), (2, "--bug missing-forward-reduce")]
    return [lab.reference(TENSOR_PARALLEL, flags, ranks, calibrate=False) for ranks, flags in runs]


def agrees(ours, theirs):
    """Whether every field of the typed report has the JSON's value."""
    if dataclasses.is_dataclass(ours):
        names = [field.name for field in dataclasses.fields(ours) if field.name[0] != "_"]
        assert theirs.get("audit") is None  # Only `ttrace audit` fills it.
        assert set(names) == set(theirs) - {"format", "audit"}
        return all(agrees(getattr(ours, name), theirs[name]) for name in names)
    if isinstance(ours, tuple):
        return len(ours) == len(theirs) and all(map(agrees, ours, theirs))
    return ours == theirs


@pytest.mark.parametrize("verdict", ["match", "diverged", "incomparable"])
def test_the_report_is_that_of_the_command(lab, traces, tmp_path, verdict):
    candidate = {"match": traces[1], "diverged": traces[2], "incomparable": tmp_path}[verdict]
    report, command = ttrace.compare(traces[0], candidate), lab.compare(traces[0], candidate)
    assert report.verdict == verdict
    assert bool(report) == (verdict == "match")
    assert agrees(report, command.report)
    assert json.loads(report.to_json()) == command.report
    assert str(report) == command.text.rstrip()


def test_a_noisy_tensor_has_the_fields_of_the_json(tmp_path):
    keys = json.loads(ttrace.compare(tmp_path, tmp_path).to_json())
    keys["strength"]["noisy"] = [{"step": 1, "tensor": "head:output"}]
    [noisy] = parse_report((json.dumps(keys).encode(), b"")).strength.noisy
    assert (noisy.step, noisy.tensor) == (1, "head:output")


def test_only_a_match_passes(traces, tmp_path):
    assert ttrace.assert_match(traces[0], str(traces[1])).coverage.compared > 100
    with pytest.raises(AssertionError, match=r"^DIVERGED") as caught:
        ttrace.assert_match(traces[0], traces[2])
    [finding] = pickle.loads(pickle.dumps(caught.value)).report.findings
    assert (finding.module, finding.cause) == ("blocks.1", "missing-reduction")
    with pytest.raises(ttrace.MatchError, match="cannot open the trace"):
        ttrace.assert_match(traces[0], tmp_path / "absent")


def test_the_options_take_effect(traces, tmp_path):
    (tmp_path / "rules.yaml").write_text("ignore: [head]")
    usual = ttrace.compare(*traces[:2])
    chosen = ttrace.compare(*traces[:2], steps="1:2", rules=tmp_path / "rules.yaml")
    assert {tensor.step for tensor in chosen.tensors} == {1}
    assert {skip.tensor.partition(":")[0] for skip in chosen.coverage.skipped} >= {"head"}
    assert ttrace.compare(*traces[:2], false_alarm_rate=1e-12).strength.error > usual.strength.error


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": "b"}, "not a range of steps"),
        ({"steps": 1}, "not a range of steps"),
        ({"false_alarm_rate": 1}, "not a false-alarm rate"),
        ({"rules": "absent.yaml"}, "cannot read absent.yaml"),
    ],
)
def test_a_bad_option_raises(traces, options, words):
    with pytest.raises(ttrace.TraceError, match=f"(?s){words}.*help:"):
        ttrace.compare(*traces[:2], **options)


def test_comparing_and_reading_need_no_torch(traces):
    code = """if True:
        import sys, ttrace
        sys.modules["torch"] = None
        print(ttrace.compare(*sys.argv[1:]).verdict)
        print(ttrace.open(sys.argv[1]).numpy("head.weight:gradient").shape)
    """
    output = subprocess.check_output([sys.executable, "-c", code, *traces[:2]], text=True)
    assert output == "match\n(96, 64)\n"
