"""Every format is read back with a parser that its readers use."""

import json
import shlex
import statistics
import xml.etree.ElementTree as ET
from html.parser import HTMLParser

import cmarkgfm
import jsonschema
import pytest
from cmarkgfm.cmark import Options
from gating import ALL_REPORTS, HOSTILE, SCHEMA, SHOWN, TINY, read_json, refuses
from harness import ROOT, ttrace


class Rendered(HTMLParser):
    """Markdown as GitHub's parser reads it, with raw HTML let through."""

    def __init__(self, markdown):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(cmarkgfm.github_flavored_markdown_to_html(markdown, Options.CMARK_OPT_UNSAFE))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def compare(lab, tmp_path):
    def run(flags, *options):
        traces = (lab.reference(TINY, calibrate=False), lab.reference(TINY, flags, 2, False))
        result = ttrace("compare", *traces, *ALL_REPORTS, *options, cwd=tmp_path)
        result.report = read_json(tmp_path / "r.json")
        return result

    return run


@pytest.mark.parametrize(
    ("flags", "options", "verdict", "element"),
    [
        ("", (), "match", "system-out"),
        ("--bug nan", (), "diverged", "failure"),
        ("", ("--steps", "5:6"), "incomparable", "error"),
    ],
)
def test_all_formats_give_the_verdict_of_the_text(
    compare, tmp_path, flags, options, verdict, element
):
    result = compare(flags, *options)
    assert result.text.startswith(verdict.upper())
    assert result.report["verdict"] == verdict
    assert ET.parse(tmp_path / "r.xml").find(f"testsuite/testcase/{element}").text == result.text
    assert result.text in Rendered((tmp_path / "r.md").read_text()).texts
    assert f"<title>ttrace: {verdict.upper()}</title>" in (tmp_path / "r.html").read_text()


def test_the_strength_is_the_median_and_the_widest_threshold(compare):
    result = compare("")
    passes = [tensor for tensor in result.report["tensors"] if tensor["phase"] != "setup"]
    errors = [tensor["thresholds"]["error"] for tensor in passes]
    scales = [min(tensor["thresholds"][key] for key in ("error", "gain")) for tensor in passes]
    strength = result.report["strength"]
    for key, values in (("error", errors), ("scale", scales)):
        assert strength[key] == pytest.approx(max(values))
        assert strength[f"typical_{key}"] == pytest.approx(statistics.median_high(values))
    assert [phase["phase"] for phase in strength["phases"]] == ["forward", "backward", "gradients"]
    for phase in strength["phases"]:
        own = [t for t in passes if (t["phase"], t["step"]) == (phase["phase"], phase["step"])]
        assert phase["error"] == pytest.approx(
            statistics.median_high(t["thresholds"]["error"] for t in own)
        )
        assert f"{phase['phase']}: a scale error of {100 * phase['scale']:.2g}% or" in result.text


def test_a_waived_finding_is_in_the_report(compare, lab):
    result = compare("--bug spot", *lab.rules("waive: {module: act, cause: Localized, reason: ok}"))
    assert [(f["module"], f["explanation"]) for f in result.report["waived"]] == [("act", "ok")]
    typo = compare("", *lab.rules("waive:\n  cause: missing_reductoin\n  reason: ok"))
    refuses(typo, "line 2", "did you mean 'missing-reduction'?")


def test_hostile_names_stay_text(project):
    def check(name, candidate):
        flags = f"--name {shlex.quote(name)}"
        candidates = {candidate: project.job(2, f"{flags} --bug spot")}
        gate = {"reference": project.job(1, flags), "candidates": candidates}
        (project.folder / "ttrace.yaml").write_text(json.dumps(gate, ensure_ascii=False))
        result = project.check("--no-calibrate", "--no-narrow")
        return result, Rendered((project.folder / "r.md").read_text())

    candidate = "<b>a|b \"q\" 'é' `c` *d* &amp;"
    _, harmless = check("plain", "plain")
    result, markdown = check(HOSTILE, candidate)
    headline = f"step 0, forward: {SHOWN}"

    assert (result.first["module"], result.first["candidate"]) == (HOSTILE, candidate)
    assert f"\nDIVERGED  {headline}\n" in result.text
    assert "\x1b" not in result.text

    case = ET.parse(project.folder / "r.xml").find("testsuite/testcase")
    assert (case.get("name"), [child.tag for child in case.iter()][1:]) == (candidate, ["failure"])
    assert case[0].get("message").startswith(headline)

    assert markdown.tags == harmless.tags
    assert markdown.texts.count(candidate) == 2
    assert f"{headline} (localized)" in markdown.texts
    assert any(text.startswith(f"DIVERGED  {headline}\n") for text in markdown.texts)

    traces = [project.folder / "ttrace-runs/2" / name for name in ("reference", "candidates")]
    ttrace(
        "compare", traces[0], traces[1] / candidate / "candidate", *ALL_REPORTS, cwd=project.folder
    )
    alone = Rendered((project.folder / "r.md").read_text())
    assert alone.tags == ["h3", "p", "br", "pre", "code"]
    assert f"In {headline}" in alone.texts
    assert f" {SHOWN}:output " in ttrace("show", traces[0]).text


def test_markdown_fits_into_a_comment(project):
    project.write("""
        reference: ONE
        candidates:
          c{n}: {command: "seq -f %0399g 30; exit {n}", matrix: {n: [1, 2, 3, 4, 5, 6, 7, 8, 9]}}
    """)
    assert len(project.check().text) > 65_536
    markdown = (project.folder / "r.md").read_text()
    assert len(markdown) < 65_536
    assert Rendered(markdown).tags.count("tr") == 1 + 9


def test_a_report_that_cannot_be_written_shows_before_any_job(tmp_path):
    (tmp_path / "r.json").write_text('{"verdict": "match"}')
    check = ("check", "--reference", "touch ran", "--candidate", "true", "--json", "r.json")
    refuses(ttrace(*check, "--html", "absent/r.html", cwd=tmp_path), "cannot write absent/r.html")
    assert read_json(tmp_path / "r.json")["verdict"] == "incomparable"
    refuses(ttrace(*check, "--junit", "./r.json", cwd=tmp_path), "two reports")
    assert not (tmp_path / "ran").exists()


def test_the_schema_rejects_a_wrong_report(compare):
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    report = compare("--bug spot").report
    jsonschema.validate(report | {"a_later_key": 1}, SCHEMA)
    for wrong in ({"verdict": "fine"}, {"findings": [{"module": "act"}]}, {"candidates": []}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(report | wrong, SCHEMA)


@pytest.mark.parametrize("field", ["phase", "cause"])
def test_the_schema_and_the_manual_list_every_phase_and_cause(lab, field):
    refusal = ttrace("compare", "a", "b", *lab.rules(f"waive: {{{field}: '?'}}")).text
    known = refusal.split("help: use ")[1].replace(" or ", ", ").strip().split(", ")
    parts = SCHEMA["$defs"]
    listed = {"phase": parts["phase"]["enum"], "cause": parts["finding"]["properties"]["cause"]}
    assert known == (listed["cause"]["examples"] if field == "cause" else listed["phase"])
    manual = (ROOT / "docs/guides/findings.md").read_text()
    assert [word for word in known if f"`{word}`" not in manual] == []
