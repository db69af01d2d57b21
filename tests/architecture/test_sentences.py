"""Each `Evidence` in the C++ code has its words in report/, with the same fields."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
TABLE = (ROOT / "report/src/sentences.cpp").read_text()
TEXT = r'"(?:[^"\\]|\\.)*"'


def sentences():
    """The fields that each kind's words use."""
    shared = dict(re.findall(rf"string_view (k\w+) =\s*({TEXT})", TABLE))
    entries = re.findall(rf'^    \{{"([\w-]+)",((?:\s*(?:{TEXT}|k\w+),?)+)\}},', TABLE, re.M)
    assert len(entries) == len(dict(entries)) == len(re.findall(r'^    \{"', TABLE, re.M))
    for kind, words in entries:
        words = re.sub(r"\bk[A-Z]\w+", lambda name: shared[name[0]], words)
        yield kind, {name.removesuffix("_id") for name in re.findall(r"\{(\w+)", words)}


def uses():
    """The kind and the fields of each `Evidence{...}`, without those nested in it."""
    for top in ("compare", "check", "cli", "python/src", "report"):
        for path in (*(ROOT / top).rglob("*.cpp"), *(ROOT / top).rglob("src/*.h")):
            text = path.read_text()
            for start in re.finditer(r'Evidence(?: \w+)?\{\s*"([\w-]+)"', text):
                fields, depth = set(), 1
                for brace in re.finditer(r'\{(?:\s*"(\w+)",)?|\}', text[start.end() :]):
                    depth += -1 if brace[0] == "}" else 1
                    if depth == 0:
                        break
                    if depth == 3 and brace[1]:
                        fields.add(brace[1])
                yield start[1], fields


def test_every_evidence_has_words_for_its_fields():
    known = dict(sentences())
    assert [(kind, fields) for kind, fields in uses() if known.get(kind) != fields] == []


def test_every_sentence_is_used():
    assert set(dict(sentences())) == set(dict(uses()))
