"""`pip install git+…`, which builds in isolation and so never sees the user's torch."""

import pytest
from harness import ROOT


@pytest.mark.install
def test_an_install_from_git_builds_the_capture_code_on_first_use(environment):
    environment.install(f"git+{ROOT.as_uri()}")
    assert not list(environment.packages.glob("ttrace/**/_capture*.so"))

    output = environment.follow_the_tutorial()
    assert output.count("building the capture code") == 1
    assert len(list(environment.cache.glob("*/_capture.so"))) == 1

    code = "import ttrace; print(ttrace.open('ttrace-runs/1/reference').steps)"
    assert environment.run("python", "-c", code) == "(0, 1)\n"
