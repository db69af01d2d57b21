"""Runs every block of the tutorial, the guides and the README, and checks the output shown."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import MEGATRON, ROOT, TENSOR_PARALLEL
from manual import blocks, follow, outline

from ttrace._build import installed

RUNNER = Path(__file__).with_name("as_started.py")
GUIDES = {f"guides/{path.name}" for path in (ROOT / "docs/guides").iterdir()}


@pytest.fixture
def shell(lab, tmp_path):
    """Its launchers fork ranks from the warm server. tests/packaging uses the real ones."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    programs = tmp_path / "bin"
    programs.mkdir()
    plain, megatron = (shlex.join(lab.command(script)[:-2]) for script in (RUNNER, MEGATRON))
    launchers = {
        "python": f'exec {plain} 1 {RUNNER} "$@"',
        "torchrun": 'test "$1 $2" = "--standalone --nproc-per-node" && n=$3 && shift 3 || exit 1\n'
        f'case $1 in */megatron/*) exec {megatron} $n "$@";; *) exec {plain} $n {RUNNER} "$@";; esac',
    }
    for name, body in launchers.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    (programs / "ttrace").symlink_to(installed("bin/ttrace"))
    path = f"{programs}:{Path(sys.executable).parent}:{os.defpath}"
    variables = {**os.environ, "PATH": path, "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}

    def run(script):
        command = ["bash", "-ec", script]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        found_a_bug = "DIVERGED" in done.stdout or "FAULTY" in done.stdout
        assert done.returncode == int(found_a_bug), done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    "page", ["tutorial.md", *sorted(GUIDES - {"guides/ci.md", "guides/python.md"})]
)
def test_a_page_gives_the_output_that_it_shows(shell, tmp_path, page):
    outputs, _ = follow(page, tmp_path, shell)
    assert outputs


def test_the_workflow_reuses_the_gates_reference(shell, tmp_path):
    (_, workflow), _ = follow("guides/ci.md", tmp_path, shell)
    assert "3 jobs ran, the reference was reused" in workflow
    assert "| buggy |" in (tmp_path / "summary.md").read_text()


def test_the_python_snippets_run_in_order(shell, tmp_path):
    """test_fixture.py runs the last one."""
    _, program = follow("guides/python.md", tmp_path, shell)
    (tmp_path / "all.py").write_text(program)
    assert "\nMATCH" in "\n" + shell("rm -r runs; python all.py")


def test_the_readme_shows_a_real_report(shell, tmp_path):
    """Its make targets build and run the tests themselves."""
    command, output = (text for _, text in blocks("../README.md") if not text.startswith("make "))
    printed = outline(shell(command).replace(f"{tmp_path}/", ""))
    assert [line for line in outline(output) if line not in printed] == []


def test_the_rules_of_the_reference_can_be_read(lab):
    (_, rules), (_, weights) = blocks("reference/rules.md")
    trace = lab.reference(TENSOR_PARALLEL, calibrate=False)
    result = lab.compare(trace, trace, *lab.rules(rules))
    assert (result.status, result.text.count("matched nothing")) == (0, 4), result.text

    port = ROOT / "examples/pytorch/llama_port.py"
    traces = (lab.reference(port, flags, calibrate=False) for flags in ("hf", "port --interleaved"))
    result = lab.compare(*traces, *lab.rules(weights))
    assert result.status == 0 and "matched nothing" not in result.text, result.text
