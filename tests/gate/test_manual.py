"""Runs every block of the pages about the gate, the reports, the command line, layouts and rules.

A `yaml` block that starts with a file's name is saved as that file. A `text` block must be in the
output of the block before it, figures and spacing aside.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from gating import TINY
from harness import MEGATRON, ROOT, TENSOR_PARALLEL, ttrace

from ttrace._build import installed

COMMANDS = ["check", "record", "compare", "show", "verify"]


def page(name):
    return (ROOT / "docs" / name).read_text()


def outline(text):
    lines = re.sub(r"(?<![\w.])-?\d[\d.,]*(e[-+]\d+)?", "N", text).splitlines()
    return [" ".join(line.split()) for line in lines if line.strip()]


@pytest.fixture
def shell(lab, tmp_path):
    """Runs a script beside train.py. Its launchers fork ranks from the warm server."""
    shutil.copy(TENSOR_PARALLEL, tmp_path / "train.py")
    programs = tmp_path / "bin"
    programs.mkdir()
    plain, megatron = (shlex.join(lab.command(script)[:-2]) for script in ("train.py", MEGATRON))
    launchers = {
        "python": f'exec {plain} 1 "$@"',
        "torchrun": 'test "$1" = --standalone && shift\n'
        'test "$1" = --nproc-per-node && shift || exit 1\n'
        f'case $2 in */megatron/*) exec {megatron} "$@";; *) exec {plain} "$@";; esac',
    }
    for name, body in launchers.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    (programs / "ttrace").symlink_to(installed("bin/ttrace"))
    path = f"{programs}:{Path(sys.executable).parent}:{os.defpath}"
    variables = {**os.environ, "PATH": path, "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        diverged = "DIVERGED" in done.stdout
        assert done.returncode == int(diverged), done.stdout + done.stderr
        return done.stdout

    return run


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.M | re.S)


def follow(name, shell, folder):
    """Returns what each block that ran printed."""
    outputs = []
    for language, block in blocks(page(name)):
        if language == "text":
            assert [line for line in outline(block) if line not in outline(outputs[-1])] == []
        elif language == "sh":
            outputs.append(shell("bash", "-ec", block))
        elif language == "python":
            outputs.append(shell(sys.executable, "-c", block))
        elif block.startswith("# ttrace.yaml\n"):
            (folder / "ttrace.yaml").write_text(block)
        else:
            assert block.startswith("# .github/workflows/")
            steps = yaml.safe_load(block)["jobs"]["gate"]["steps"]
            outputs += [shell("bash", "-ec", step["run"]) for step in steps if "run" in step]
    return outputs


def test_ci(shell, tmp_path):
    _, workflow = follow("ci.md", shell, tmp_path)
    assert "3 jobs ran, the reference was reused" in workflow
    assert "| buggy |" in (tmp_path / "summary.md").read_text()


def test_reports(shell, tmp_path):
    assert follow("reports.md", shell, tmp_path)[0].count("DIVERGED") == 1


def test_cli(shell, tmp_path):
    assert "DIVERGED" not in "".join(follow("cli.md", shell, tmp_path))


def test_readme(shell, lab, script, tmp_path):
    """All but its make targets, which build and run the tests themselves."""
    shown = [block for _, block in blocks((ROOT / "README.md").read_text())]
    two_lines, command, output = (block for block in shown if not block.startswith("make "))
    assert (lab.record(script(two_lines)) / "step0-rank0.h5").exists()

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = shell("bash", "-ec", command).replace(f"{tmp_path}/", "")
    assert [line for line in outline(output) if line not in outline(printed)] == []


def test_guide(shell, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert follow("guide.md", shell, tmp_path)[-1].startswith("MATCH")


def test_exact(shell, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert follow("exact.md", shell, tmp_path)[0].startswith("MATCH")


def test_sketches(shell, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert follow("sketches.md", shell, tmp_path)[-1].startswith("MATCH")


def test_layouts(shell, lab, tmp_path):
    shutil.copy(TINY, tmp_path / "train.py")
    shutil.copytree(lab.reference(TINY, calibrate=False), tmp_path / "runs/reference")
    follow("layouts.md", shell, tmp_path)
    compared = shell("ttrace", "compare", "runs/reference", "runs/candidate")
    assert "loaded the reference's starting weights" in compared


def test_rules(lab):
    ((_, rules),) = blocks(page("rules.md"))
    trace = lab.reference(TINY, calibrate=False)
    result = lab.compare(trace, trace, *lab.rules(rules))
    assert (result.status, result.text.count("matched nothing")) == (0, 5), result.text


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_the_manual_has_every_option_and_example_of_the_help(command):
    result = ttrace(*command.split(), "--help")
    assert result.status == 0
    examples = re.findall(r"^  (ttrace .*)", result.text, re.M)
    assert examples
    assert [line for line in examples if line not in page("cli.md").splitlines()] == []
    options = set(re.findall(r"^  (--[\w-]+)", result.text, re.M))
    section = page("cli.md").split("\n## ")[["", *COMMANDS].index(command)]
    assert options - set(re.findall(r"--[\w-]+", section)) == set()
