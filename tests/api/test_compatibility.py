"""What the first release promised. Add to these tests and their data; change and remove nothing."""

import dataclasses
import inspect
import json
import pkgutil
import re

import numpy as np
import pytest
from harness import ROOT
from harness import ttrace as run

import ttrace
import ttrace.adapters
import ttrace.pytest_plugin

# A reference with its calibration, and a candidate on two tensor-parallel ranks and in two
# microbatches. The model is Embedding(12, 8), Linear(8, 12), GELU and Linear(12, 8), under Adam.
STORED = ROOT / "tests/cpp/data/format1"


def parameters(function):
    """`0:name` may be given at that position, and `name=` may be left out."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return [
        (f"{at}:" if p.kind is not p.KEYWORD_ONLY else "")
        + p.name
        + "=" * (p.default is not p.empty)
        for at, p in enumerate(found)
    ]


def public(names):
    return [name for name in names if not name.startswith("_") or name == "__call__"]


def python_surface():
    modules = public(module.name for module in pkgutil.iter_modules(ttrace.__path__))
    yield "python ttrace", sorted({*public(vars(ttrace)), *modules})
    yield "python ttrace.pytest_plugin", ttrace.pytest_plugin.__all__
    modules = public(module.name for module in pkgutil.iter_modules(ttrace.adapters.__path__))
    yield "python ttrace.adapters", sorted({*public(vars(ttrace.adapters)), *modules})
    values = {name: getattr(ttrace, name) for name in public(vars(ttrace))}
    values |= {f"adapters.{n}": getattr(ttrace.adapters, n) for n in ttrace.adapters.__all__}
    samples = {"Trace": ttrace.open(STORED / "reference"), "MatchError": ttrace.MatchError(None)}
    for name, value in (values | {"pytest_plugin.Check": ttrace.pytest_plugin.Check}).items():
        if inspect.isfunction(value):
            yield f"python ttrace.{name}()", parameters(value)
        elif inspect.isclass(value):
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            members = [
                *(field.name for field in fields),
                *getattr(samples.get(name), "__dict__", ()),
            ]
            yield f"python ttrace.{name}", list(dict.fromkeys(public([*members, *vars(value)])))
            if name in (
                "adapters.LocalTensor",
                "adapters.OptimizerShard",
                "adapters.StoredParameter",
            ):  # Adapters make these.
                yield f"python ttrace.{name}()", parameters(value)
            for method in public(vars(value)):
                function = getattr(value, method)
                if inspect.isfunction(function) or inspect.ismethod(function):
                    yield f"python ttrace.{name}.{method}()", parameters(function)


def command_surface(*command):
    text = run(*command, "--help").text
    options = re.findall(r"^  (?:-\w,)?(--[\w-]+)", text, re.M)
    sections = dict(re.findall(r"^(\w+):\n((?: .*\n)+)", text, re.M))
    arguments, commands = (
        re.findall(r"^  (\w+)", sections.get(title, ""), re.M)
        for title in ("Positionals", "Subcommands")
    )
    numbered = [f"{at}:{name}" for at, name in enumerate(arguments)]
    yield " ".join(["command ttrace", *command]), commands + numbered + options
    for name in commands:
        yield from command_surface(name)


def json_surface(name, schema):
    """The gate's tests hold every report to this schema, and admit no key beyond it."""
    words = [*schema.get("properties", ()), *schema.get("enum", ()), *schema.get("examples", ())]
    yield f"json {name}", [word for word in words if word is not None]
    for key, inner in schema.get("properties", {}).items():
        yield from json_surface(f"{name}.{key}", inner.get("items", inner))


def yaml_surface(folder):
    """A key that is like no other is refused with the list of all."""
    files = {
        "rules": "?: 1",
        "rules waive": "waive: {?: 1}",
        "ttrace.yaml": "?: 1",
        "ttrace.yaml reference": "reference: {?: 1}",
        "ttrace.yaml candidates": "{reference: a, candidates: [{?: 1}]}",
    }
    for name, text in files.items():
        (path := folder / "file.yaml").write_text(text.replace("?", "0000"))
        command = ("show", STORED, "--rules") if name.startswith("rules") else ("check", "--config")
        keys = re.search(r"help: use (.*)", run(*command, path).text)[1]
        yield f"yaml {name}", re.split(", | or ", keys)


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    lines = [*python_surface(), *command_surface(), *yaml_surface(tmp_path_factory.mktemp("yaml"))]
    schema = json.loads((ROOT / "docs/report.schema.json").read_text())
    for name, definition in schema["$defs"].items():
        lines += json_surface(name, definition)
    return [(owner, word) for owner, words in lines for word in words]


@pytest.fixture(scope="module")
def listed():
    lines = (ROOT / "docs/public-names.txt").read_text().splitlines()
    pairs = [line.split(" | ") for line in lines if line and not line.startswith("#")]
    return [(owner, word) for owner, words in pairs for word in words.split()]


def test_no_public_name_goes_away(offered, listed):
    assert [name for name in listed if name not in offered] == []


def test_every_public_name_is_listed(offered, listed):
    assert [name for name in offered if name not in listed] == []


@pytest.mark.parametrize("name", ["reference", "candidate"])
def test_a_trace_of_format_1_is_whole(name):
    result = run("verify", STORED / name)
    assert result.status == 0 and "step 0, 1" in result.text, result.text


def test_traces_of_format_1_match_with_their_calibration():
    report = ttrace.assert_match(STORED / "reference", STORED / "candidate")
    assert (report.coverage.compared, report.coverage.skipped) == (84, ())
    assert report.calibration_runs == 4
    assert any("format 1" in note and "settings and formula" in note for note in report.notes)


def test_traces_of_format_1_give_their_values():
    """The shards of the first linear layer, joined, still compute its output."""
    trace = ttrace.open(STORED / "candidate", reference=STORED / "reference")
    x, y, weight, bias = (
        trace.numpy(name, step=1).astype(np.float64)
        for name in ("1:input(input)", "1:output", "1.weight:weight", "1.bias:weight")
    )
    assert y.shape == (4, 3, 12) and np.abs(y).max() > 0.5
    np.testing.assert_allclose(x @ weight.T + bias, y, atol=1e-6)
