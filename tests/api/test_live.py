"""The live check of a job without torch.distributed, in this process."""

import pytest
import torch
from torch import nn

import ttrace
from ttrace._session.host_memory import free_bytes


class Net(nn.Module):
    def __init__(self, factor=1):
        super().__init__()
        torch.manual_seed(0)
        self.factor = factor
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(ttrace.tap("features", self.layers(x) * self.factor))


def train(model, blocks=2, **options):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(blocks):
        with ttrace.trace(model, optimizer, **options) as check:
            optimizer.zero_grad()
            batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
            model(batch).square().mean().backward()
            optimizer.step()
    return check


@pytest.fixture
def reference(tmp_path):
    train(Net(), path=tmp_path / "reference")
    return tmp_path / "reference"


def test_each_model_gets_the_report_that_compare_gives(reference, tmp_path, capsys):
    for factor, word in ((1, "MATCH"), (2, "DIVERGED")):
        check = train(Net(factor), 3, against=reference)
        train(Net(factor), path=tmp_path / word)
        assert check.done and check.report == ttrace.compare(reference, tmp_path / word)
        assert capsys.readouterr().out.count(word) == 1
    assert "features" in check.report.findings[0].tensor


def test_a_divergence_stays_although_a_later_step_is_damaged(reference):
    path = reference / "step1-rank0.h5"
    path.write_bytes(path.read_bytes()[:-100])
    report = train(Net(2), against=reference, on_error="continue").report
    assert report.verdict == "diverged" and "later step" in report.notes[-1]


def test_a_check_cannot_pass_for_its_report(reference):
    check = train(Net(2), against=reference)
    with pytest.raises(TypeError, match=r"check\.report.*is not None"):
        assert check


def test_one_script_records_with_the_options_of_its_live_check(tmp_path, capsys):
    (rules := tmp_path / "rules.yaml").write_text("ignore: [head]")
    options = {"rules": rules, "false_alarm_rate": 1e-6}
    assert train(Net(), path=tmp_path / "reference", against=None, **options) is None
    assert train(Net(), against=tmp_path / "reference", **options).report
    train(Net(), path=tmp_path / "other", false_alarm_rate=7, on_error="continue")
    assert "not a false-alarm rate" in capsys.readouterr().err


def test_blocks_outside_the_steps_are_not_hooked(reference):
    model = Net()
    check = train(model, against=reference)
    with ttrace.trace(model, against=reference) as later:
        assert not model._forward_hooks
    assert later is check and check.report


def test_steps_rate_and_rules_are_those_of_compare(reference, tmp_path):
    (rules := tmp_path / "rules.yaml").write_text("ignore: [head]")
    options = {"steps": "1:2", "false_alarm_rate": 1e-6, "rules": rules}
    check = train(Net(), against=reference, exclude="head", **options)
    train(Net(), path=tmp_path / "candidate", exclude="head")
    assert check.report and {tensor.step for tensor in check.report.tensors} == {1}
    assert check.report == ttrace.compare(reference, tmp_path / "candidate", **options)


@pytest.mark.parametrize("less", [{"level": "layers"}, {"include": "layers"}])
def test_capturing_less_matches_only_a_reference_that_did_too(reference, tmp_path, less):
    train(Net(), path=tmp_path / "less", **less)
    assert train(Net(), against=tmp_path / "less", **less).report
    live = train(Net(), against=reference, **less).report
    assert live == ttrace.compare(reference, tmp_path / "less")


def test_the_argument_takes_precedence_over_the_variable(reference, tmp_path, monkeypatch):
    monkeypatch.setenv("TTRACE_DIR", str(tmp_path / "handed"))
    assert train(Net(), against=reference).report
    assert not (tmp_path / "handed").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"path": "trace"}, "writes no trace"),
        ({"against": ""}, "needs a reference"),
        ({"against": "nowhere"}, "cannot open the trace"),
        ({"steps": "5:6"}, "none of the chosen steps"),
        ({"steps": 1}, "for step 1 alone"),
        ({"steps": "1", "against": None}, "for step 1 alone"),
        ({"rules": "absent.yaml", "against": None}, "cannot read absent.yaml"),
        ({"false_alarm_rate": 2, "against": None}, "not a false-alarm rate"),
        ({"false_alarm_rate": 2}, "not a false-alarm rate"),
        ({"on_error": "ignore"}, "no value of on_error"),
        ({"timeout": 0}, "no timeout"),
    ],
)
def test_a_bad_call_is_refused_before_the_step(reference, options, words):
    with (
        pytest.raises(ttrace.TraceError, match=words),
        ttrace.trace(Net(), **{"against": reference} | options),
    ):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("group", "files", "free"),
    [
        ("0::/job/task", {"job/task/memory.max": "max"}, 9216),
        (
            "0::/job/task",
            {
                "job/memory.max": 5000,
                "job/memory.current": 4000,
                "job/memory.stat": "active_file 20\ninactive_file 300",
            },
            1320,
        ),
        (
            "4:memory:/not/mounted",
            {
                "memory/memory.limit_in_bytes": 700,
                "memory/memory.usage_in_bytes": 600,
                "memory/memory.stat": "total_active_file 1\ntotal_inactive_file 2",
            },
            103,
        ),
    ],
)
def test_free_memory_is_the_least_that_the_machine_and_its_cgroups_allow(
    tmp_path, group, files, free
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 9 kB", "proc/self/cgroup": group}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert free_bytes(tmp_path) == free
