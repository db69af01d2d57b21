"""The reference pages are complete and up to date. `make docs` checks the links."""

import re
import runpy

import pytest
from harness import ROOT, ttrace

DOCS = ROOT / "docs"
PAGES = runpy.run_path(str(ROOT / "scripts/reference_pages.py"))["PAGES"]


@pytest.mark.parametrize("page", PAGES)
def test_a_generated_page_is_up_to_date(page):
    assert (DOCS / "reference" / page).read_text() == PAGES[page](), "run `make docs`"


@pytest.mark.parametrize("command", ["check", "record", "compare", "audit", "show", "verify"])
def test_the_page_on_the_command_line_has_every_option(command):
    text = ttrace(command, "--help").text
    assert f"\n  ttrace {command} " in text  # An example.
    section = (DOCS / "reference/cli.md").read_text().split(f"## ttrace {command}")[1]
    options = set(re.findall(r"^  (--[\w-]+)", text, re.M))
    assert options - set(re.findall(r"`(--[\w-]+)", section.split("\n## ")[0])) == set()


def test_the_links_outside_the_site_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("[a-z]*/README.md")):
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
