"""The Python package's imports run one way, and only its adapters know of Megatron."""

import ast
import graphlib
import subprocess
import sys

import pytest
from harness import ROOT

# A package may import those after it.
LAYERS = [
    *(
        "__init__",
        "__main__",
        "pytest_plugin",
        "_api",
        "_kernels",
        "_attach",
        "_session",
        "_capture",
    ),
    *(
        "_distributed",
        "adapters",
        "_native",
        "_build",
        "_report",
        "_core",
        "_introspect",
        "_errors",
    ),
]
SOURCES = ["libttrace", "thresholds", "compare", "report", "check", "cli", "collect", "hooks"]


def read_package():
    """Each module's text by its dotted name within the package, such as `_build.__init__`."""
    package = ROOT / "python/ttrace"
    files = [*package.rglob("*.py"), *package.rglob("*.pyi")]
    return {".".join(f.relative_to(package).with_suffix("").parts): f.read_text() for f in files}


def imports(importer, modules):
    """Those inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(modules[importer])):
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        prefix = [node.module] if getattr(node, "module", None) else []
        if level := getattr(node, "level", 0):
            prefix = ["ttrace", *importer.split(".")[:-level], *prefix]
        for alias in node.names:
            top, *parts = ".".join([*prefix, alias.name]).split(".")
            if top == "ttrace":
                names = [parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]]
                yield next(name for name in map(".".join, names) if name in modules)


def violations(modules):
    graph = {name: set(imports(name, modules)) for name in modules}
    layer = {name: LAYERS.index(name.partition(".")[0]) for name in modules}
    found = [f"{a} imports {b}" for a in graph for b in graph[a] if layer[b] < layer[a]]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as cycle:
        found.append(f"cycle: {', '.join(sorted(set(cycle.args[1])))}")
    return found


def test_no_import_runs_against_the_layers_or_in_a_cycle():
    assert violations(read_package()) == []


@pytest.mark.parametrize(
    ("module", "line", "violation"),
    [
        ("_capture.tree", "import ttrace._session.policy", "imports _session.policy"),
        ("_capture.tree", "def f():\n from ttrace._api import steps", "imports _api.steps"),
        ("adapters._base", "if TYPE_CHECKING:\n from .._capture.tap import tap", "_capture.tap"),
        ("_build.__init__", "from ttrace import TraceError", "imports __init__"),
        ("_capture.model", "from . import selection", "cycle: _capture.model, _capture."),
    ],
)
def test_a_bad_import_is_found(module, line, violation):
    modules = read_package()
    modules[module] += f"{line}\n"
    assert violation in violations(modules)[0]


def test_importing_ttrace_imports_no_torch_and_starts_no_thread():
    code = (
        "import os, sys, ttrace; print('torch' in sys.modules, len(os.listdir('/proc/self/task')))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False 1\n"


def test_only_the_adapters_and_the_reader_of_format_1_name_megatron():
    files = [path for folder in (*SOURCES, "python") for path in (ROOT / folder).rglob("*")]
    naming = {
        str(path.relative_to(ROOT))
        for path in files
        if path.is_file()
        and "__pycache__" not in path.parts
        and not (path.name == "run_info.cpp" and path.is_relative_to(ROOT / "libttrace"))
        and b"megatron" in path.read_bytes().lower()
    }
    assert "python/ttrace/adapters/_megatron.py" in naming
    assert [name for name in naming if not name.startswith("python/ttrace/adapters/")] == []
