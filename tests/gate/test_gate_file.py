"""ttrace.yaml as people type it means the same, or is refused with its line."""

import pytest
from gating import TINY, refuses

# The reference fails at once, and the report still lists what was read.
PLAIN = """\
reference:
  command: echo reference; false
  depends-on: [ttrace.yaml]
  versions: echo 1
max-jobs: 10
candidates:
  tp2:
    command: train --tp 2
    timeout: 10m
  Größe 4: train --tp 4
"""

SAME = {
    "byte order mark": b"\xef\xbb\xbf" + PLAIN.encode(),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "UTF-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without its mark, and CR": PLAIN.replace("\n", "\r").encode("utf-16-be"),
    "joined files": ("\ufeff" + PLAIN.replace("candidates", "\ufeffcandidates")).encode(),
    "mixed line ends": PLAIN.replace("\n", "\r", 2).replace("\n", "\r\r\n", 2),
    "comment in Latin-1": PLAIN.encode() + "# größe".encode("latin-1"),
    "no last line end": PLAIN.rstrip(),
    "document marks": f"---\n{PLAIN}...\n",
    "tabs after values": PLAIN.replace(": ", ":\t").replace("\n", " \t\n") + "\t\n\t# done\n",
    "no-break spaces": PLAIN.replace(" ", "\xa0"),
    "letter case": PLAIN.replace("reference:", "Reference:").replace("command", "COMMAND"),
    "underscores and spaces": PLAIN.replace("s-on", "s_on").replace("max-jobs", "Max Jobs"),
    "quotes": PLAIN.replace("10\n", "'10'\n").replace("tp2", '"tp2"'),
    "folded command": PLAIN.replace("train --tp 2", ">\n      train\n      --tp 2"),
    "literal command": PLAIN.replace("train --tp 2", "|\n      train --tp 2"),
    "list command": PLAIN.replace("train --tp 2", "[train, --tp, 2]"),
    "merge key": PLAIN.replace("command: train", "<<: {command: train").replace("p 2", "p 2}"),
    "list of candidates": PLAIN.split("  tp2")[0]
    + "- {name: tp2, command: train --tp 2}\n- {name: Größe 4, command: train --tp 4}\n",
}


def read(project, text):
    (project.folder / "ttrace.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return project.check()


def commands(result):
    return {entry["name"]: entry["command"] for entry in result.report["candidates"]}


@pytest.mark.parametrize("form", SAME)
def test_another_spelling_means_the_same(project, form):
    result = read(project, SAME[form])
    assert result.report["reference"]["command"] == "echo reference; false", result.text
    assert commands(result) == {"tp2": "train --tp 2", "Größe 4": "train --tp 4"}


def test_a_matrix_gives_every_combination(project):
    result = read(
        project,
        "reference: 'false'\ncandidates:\n  tp{tp}-pp{pp}:\n    command: run {tp} {pp} ${tp}\n"
        "    matrix: {tp: [1, 2], pp: [2, 4]}\n",
    )
    expected = {f"tp{tp}-pp{pp}": f"run {tp} {pp} ${{tp}}" for tp in (1, 2) for pp in (2, 4)}
    assert commands(result) == expected


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("  versions", "\tversions", 4, "indented with a tab"),
        ("reference:", "```yaml\nreference:", 1, "Markdown fence"),
        ("depends-on", "depend-on", 3, "did you mean 'depends-on'?"),
        ("candidates", "candidate", 6, "did you mean 'candidates'?"),
        ("max-jobs: 10", "max-jobs: 10\nMax_Jobs: 3", 6, "stands twice"),
        ("max-jobs: 10", "max-jobs: 0", 5, "not a number of jobs"),
        ("max-jobs: 10", "max-jobs: 2.5", 5, "not a number of jobs"),
        ("max-jobs: 10", "max-jobs:", 5, "has no value"),
        ("max-jobs: 10", "steps: 3", 5, "0:3"),
        ("max-jobs: 10", "calibrate: maybe", 5, "neither true nor false"),
        ("max-jobs: 10", "false-alarm-rate: 0,1%", 5, "not a false-alarm rate"),
        ("max-jobs: 10", "rules: absent.yaml", 5, "No such file"),
        ("max-jobs: 10", "dir: &a [*a]", 5, "without end"),
        ("10m", "10", 9, "give its unit"),
        ("10m", "1:30", 9, "not a time limit"),
        ("10m", "-5s", 9, "not a time limit"),
        ("10m", "10 months", 9, "not a time limit"),
        ("    command: train --tp 2\n", "", 7, "'command' is missing"),
        ("train --tp 2", "train \\\n      --tp 2", 8, "backslash"),
        ("train --tp 2", "!train --tp 2", 8, "tag"),
        ("train --tp 2", "echo step: 1", 8, "quotes"),
        ("train --tp 2", "! grep nan log", 8, "tag"),
        ("train --tp 2", '"train --tp 2', 8, "never closed"),
        ("train --tp 2", "“train --tp 2”", 8, "typographic quote"),
        ("timeout: 10m", "matrix: {pp: [1, 2]}", 9, "the command has no {pp}"),
        ("2\n    timeout: 10m", "{n}\n    matrix:\n      n: 2, 4", 10, "'2, 4' is one value"),
        ("2\n    timeout: 10m", "{n}\n    matrix:\n      n: 2 4", 10, "as in [2, 4]"),
        ("2\n    timeout: 10m", "{n}\n    matrix: {n: 2, 4}", 9, "in brackets"),
        ("2\n    timeout: 10m", "{n}\n    matrix: {n: [1, 2]}", 7, "two candidates are named"),
        ("Größe 4", "tp2", 10, "stands twice"),
        ("Größe 4", "../up", 10, "cannot name a candidate"),
        (PLAIN[PLAIN.index("  tp2") :], "", 6, "no candidates"),
        (PLAIN, "", 1, "'reference' is missing"),
    ],
)
def test_a_mistake_is_refused_with_its_line_before_any_job(project, old, new, line, words):
    refuses(read(project, PLAIN.replace(old, new)), "ttrace.yaml", f"line {line}:", words)
    assert not (project.folder / "ttrace-runs").exists()


@pytest.mark.parametrize(
    "typed", ["0.18s", "180 ms", "0.003 Minutes", "5e-5h", "0m 0.18sec", "0:00:00.18"]
)
def test_a_duration_may_have_any_unit(project, typed):
    project.write(f"reference: sleep 600\ncandidates: {{a: b}}\ntimeout: {typed}")
    refuses(project.check(), "did not finish within 0.18s")


def test_a_path_may_begin_at_home(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder / "home"))
    assert read(project, PLAIN + "dir: ~/runs").report["folder"].endswith("/home/runs/1")


def test_an_option_overrides_the_file(project):
    project.write("{reference: {command: sleep 600, timeout: none}, candidates: {a: b}}")
    refuses(project.check("--timeout", "50ms"), "did not finish within 0.05s")


def test_a_rate_may_be_a_percentage(lab):
    trace = lab.reference(TINY, calibrate=False)
    rates = ("1e-3", "0.1%", "0.1 %", ".001", "1E-9")
    *same, rarer = (
        lab.compare(trace, trace, "--false-alarm-rate", rate).report["strength"]["error"]
        for rate in rates
    )
    assert same == [same[0]] * 4
    assert rarer > same[0]


def test_without_a_file_the_error_says_what_to_do(project):
    refuses(project.check(), "has no ttrace.yaml", "--config")
    refuses(project.check("--config", "absent.yaml"), "absent.yaml")
    refuses(project.check("--reference", "true"), "go together")
    refuses(project.check("--reference", "python", "train.py", "--candidate", "b"), "in quotes")


def test_a_quote_that_is_never_closed_is_found_in_utf_16_too(project):
    text = PLAIN.replace("train --tp 2", '"train --tp 2').replace("\n", "\r\n")
    refuses(read(project, text.encode("utf-16")), "ttrace.yaml", "line 8:", "never closed")
