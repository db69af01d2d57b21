"""Follows a page of the manual, as a reader would.

A `python` or `yaml` block that starts with a file's name is saved as that file. The lines of a
`text` block must be in the output of the block before it, in order, measured figures aside.
"""

import re

import yaml
from harness import ROOT


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", (ROOT / "docs" / page).read_text())


def snippets(page, language):
    return [body for kind, body in blocks(page) if kind == language]


def outline(text):
    """Counts stay. Figures with a point or an exponent depend on the CPU."""
    text = re.sub(r"(?<![\w.])-?\d+(\.\d+(e[-+]\d+)?|e[-+]\d+)", "N", text)
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def follow(page, folder, shell):
    """`shell` runs a command in the folder, and returns its output. This returns all outputs."""
    outputs, program, last = [], "", ""
    for language, block in blocks(page):
        named = re.match(r"# (\S+\.(py|yaml|yml))\n", block)
        if language == "text":
            if last == "python":
                (folder / "snippets.py").write_text(program)
                outputs.append(shell("python snippets.py"))
            printed = iter(outline(outputs[-1].replace(f"{folder}/", "")))
            assert [line for line in outline(block) if line not in printed] == [], outputs[-1]
        elif language == "sh":
            outputs.append(shell(block))
        elif named and named[1].startswith(".github/"):
            steps = yaml.safe_load(block)["jobs"]["gate"]["steps"]
            outputs += [shell(step["run"]) for step in steps if "run" in step]
        elif named:
            (folder / named[1]).write_text(block)
        elif language == "python":
            program += block
        else:
            assert language == "console"  # Installing, which tests/packaging does.
        last = language
    return outputs, program
