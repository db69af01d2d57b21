"""The C++ folders follow the diagram in docs/how-it-works/architecture.md."""

import collections
import graphlib
import itertools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOP = ["libttrace", "thresholds", "compare", "report", "check", "cli", "collect", "hooks", "python"]


def read_diagram():
    """Each folder, with the folders that have an arrow to it."""
    text = re.search(
        r"```mermaid\n(.*?)```", (ROOT / "docs/how-it-works/architecture.md").read_text(), re.S
    )[1]
    folders = dict(re.findall(r'(\w+)\["([\w/]+)', text))
    before = {folder: set() for folder in folders.values()}
    for line in re.sub(r"\[.*?\]", "", text).splitlines():
        for source, target in itertools.pairwise(map(str.strip, line.split("-->"))):
            before[folders[target]].add(folders[source])
    return before


BEFORE = read_diagram()
SOURCES = {
    path.relative_to(ROOT): path.read_text()
    for top in TOP
    for path in (ROOT / top).rglob("*")
    if path.suffix in (".cpp", ".h", ".py")
}
CPP = {path: text for path, text in SOURCES.items() if path.suffix != ".py"}


def folder_of(path):
    return next(str(parent) for parent in path.parents if str(parent) in BEFORE)


def upstream(folder):
    return {folder}.union(*map(upstream, BEFORE[folder]))


def includes_against_the_arrows(sources):
    headers = collections.defaultdict(set)
    for path in sources:
        for start in range(len(path.parts)):
            headers["/".join(path.parts[start:])].add(folder_of(path))
    return [
        (str(path), name)
        for path, text in sources.items()
        for name in re.findall(r'#include ["<](.+)[">]', text)
        if ".." in name or (name in headers and not headers[name] & upstream(folder_of(path)))
    ]


def test_the_diagram_has_no_cycle():
    assert len(list(graphlib.TopologicalSorter(BEFORE).static_order())) == len(BEFORE)


def test_the_diagram_has_every_folder_and_no_other():
    targets = {
        str(src.parent.relative_to(ROOT)) for top in TOP for src in (ROOT / top).rglob("src")
    }
    assert set(BEFORE) == targets


def test_no_include_goes_against_the_arrows():
    assert includes_against_the_arrows(CPP) == []


@pytest.mark.parametrize(
    ("path", "header"),
    [
        ("compare/graph/src/run_graph.cpp", "pair/samples.h"),
        ("compare/checks/src/check.cpp", "diagnose/diagnose.h"),
        ("compare/pair/src/samples.cpp", "../../judge/src/parameters.h"),
        ("compare/src/compare.cpp", "ttrace/render.h"),
        ("libttrace/tensor/src/id.cpp", "ttrace/trace.h"),
    ],
)
def test_an_include_against_the_arrows_is_found(path, header):
    edited = CPP | {Path(path): f'#include "{header}"\n{CPP[Path(path)]}'}
    assert includes_against_the_arrows(edited) == [(path, header)]


def test_no_folder_has_over_15_source_files():
    others = [
        path for top in ("tests", "benchmarks", "examples") for path in (ROOT / top).rglob("*")
    ]
    paths = [*SOURCES, *(path for path in others if path.suffix in (".cpp", ".h", ".py"))]
    counts = collections.Counter(path.parent for path in paths)
    assert {folder: count for folder, count in counts.items() if count > 15} == {}


def test_no_state_is_thread_local():
    pattern = r"\bthread_local\b|threading\.local"
    assert [path for path, text in SOURCES.items() if re.search(pattern, text)] == []
