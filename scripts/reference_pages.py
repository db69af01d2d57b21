"""Writes the manual's pages on the command line and on Python, from --help and the docstrings."""

import dataclasses
import inspect
import re
import subprocess
import textwrap
from pathlib import Path
from typing import Any

import ttrace
from ttrace._build import installed
from ttrace.pytest_plugin import Check

FOLDER = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- `make docs` generates this page. -->\n"


def _help(*command: str) -> str:
    return subprocess.check_output([installed("bin/ttrace"), *command, "--help"], text=True)


def command_line() -> str:
    """An option that an earlier command has described is only named."""
    top = _help()
    page = [f"{NOTICE}# Command line\n\n{top.strip().splitlines()[-1]}"]
    page.append("Reports go to standard output, and progress to standard error.")
    described = set()
    for name in re.findall(r"^  (\w+)  ", top.partition("Subcommands:")[2], re.M):
        text = re.sub(r"\n {10,}", "  ", _help(name))
        summary, usage = text.splitlines()[:2]
        page += [f"## ttrace {name}", f"{summary}: `{usage.removeprefix('Usage: ')}`"]
        entries = re.findall(r"^  ((?:--[\w-]+|[A-Z]+)(?: \S+)*) {2,}(.*)", text, re.M)
        rows, shared = ["| Argument | Meaning |\n|---|---|"], []
        for spelling, meaning in entries:
            spelling = re.sub(r" (Excludes:|Needs:|REQUIRED|\.\.\.).*", "", spelling)
            if spelling.startswith("--") and (spelling, meaning) in described:
                shared.append(f"`{spelling.split()[0]}`")
            else:
                rows.append(f"| `{spelling}` | {meaning.replace('<model>', '`<model>`')} |")
            described.add((spelling, meaning))
        page.append("\n".join(rows))
        page += [f"As above: {', '.join(shared)}."] * bool(shared)
    return "\n\n".join(page) + "\n"


def _docstring(value: Any) -> str:
    """Its sections of arguments and errors become lists."""
    prose, *sections = re.split(r"\n\n(Args|Raises):\n", inspect.getdoc(value) or "")
    items = []
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        for item in re.split(r"\n(?=\S)", textwrap.dedent(body)):
            name, _, meaning = " ".join(item.split()).partition(": ")
            items.append(f"- {'Raises ' * (title == 'Raises')}`{name}`: {meaning}")
    return "\n\n".join(filter(None, [prose, "\n".join(items)]))


def _function(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    call = inspect.Signature([parameter for parameter in bare if parameter.name != "self"])
    return f"`{name}{call}`\n\n{_docstring(function)}"


def python() -> str:
    """Functions, then the objects that they return."""
    values = {name: getattr(ttrace, name) for name in sorted([*ttrace.__all__, "open"])}
    page = [f"{NOTICE}# Python API"]
    for name, value in values.items():
        if inspect.isfunction(value):
            page += [f"## ttrace.{name}", _function(name, value)]
    page += ["## The ttrace_check fixture", _function("ttrace_check", Check.__call__)]
    fields = ["| Class | Fields |\n|---|---|"]
    for name, value in values.items():
        if dataclasses.is_dataclass(value):
            names = (f"`{f.name}`" for f in dataclasses.fields(value) if f.name[0] != "_")
            fields.append(f"| `{name}` | {', '.join(names)} |")
        elif inspect.isclass(value):
            page += [f"## ttrace.{name}", _docstring(value)]
            for key, member in vars(value).items():
                if inspect.isfunction(member) and key[0] != "_":
                    page.append(_function(key, member))
                elif isinstance(member, property) and key[0] != "_":
                    page.append(f"`{key}`: {_docstring(member)}")
    page += ["## ttrace.Report", _docstring(ttrace.Report), "\n".join(fields)]
    return "\n\n".join(page) + "\n"


PAGES = {"cli.md": command_line, "python.md": python}

if __name__ == "__main__":
    for file, write in PAGES.items():
        (FOLDER / file).write_text(write())
