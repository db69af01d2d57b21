"""The wheel that `make wheel` builds, in the hands of a user with the same torch or another."""

import shlex
import zipfile
from pathlib import Path

import pytest
import torch

TORCH = Path(torch.__file__).parent
RECORD = ("ttrace", "record", "unused", "--", "echo", "the job started")
LOAD = ("python", "-c", "import ttrace._native")


def other_torch(folder, version="2.99.0"):
    """The variables under which Python finds this torch with another version number."""
    (folder / "torch").mkdir()
    for entry in TORCH.iterdir():
        if entry.name not in ("version.py", "__pycache__"):
            (folder / "torch" / entry.name).symlink_to(entry)
    text = (TORCH / "version.py").read_text()
    (folder / "torch/version.py").write_text(text.replace(str(torch.__version__), version))
    return {"PYTHONPATH": folder, "TTRACE_CACHE": folder / "cache"}


def compiler(folder, script):
    """A value for CXX that runs a shell script on the compiler's arguments."""
    (folder / "compiler.sh").write_text(script)
    return shlex.join(["sh", str(folder / "compiler.sh")])


def test_runs_the_tutorial_without_a_compiler(wheel_user):
    wheel_user.follow_the_tutorial(CXX="false")
    assert not wheel_user.cache.exists()

    code = (
        "import ttrace; print(ttrace.compare('ttrace-runs/2/reference', 'ttrace-runs/2/candidate'))"
    )
    assert wheel_user.run("python", "-c", code).startswith("MATCH")


def test_bundles_its_own_libraries_but_none_of_torch(wheel, wheel_user):
    names = [Path(name).name for name in zipfile.ZipFile(wheel).namelist()]
    assert not [n for n in names if n.startswith(("libtorch", "libc10")) and ".so" in n]

    loaded = wheel_user.run("ldd", wheel_user.packages / "ttrace/bin/ttrace").splitlines()
    for library in ("libttrace", "libhdf5", "libhwy", "libfmt", "libyaml-cpp"):
        [line] = [line for line in loaded if line.strip().startswith(library)]
        assert str(wheel_user.packages) in line


@pytest.mark.sweep
def test_another_torch_gets_one_build_however_many_ask(wheel_user, tmp_path):
    calls = tmp_path / "calls"
    counting = compiler(tmp_path, f'echo call >> {calls}; exec c++ "$@"')
    variables = {**other_torch(tmp_path), "CXX": counting}

    ranks = [wheel_user.start(*LOAD, **variables) for _ in range(2)]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert "".join(outputs).count("building the capture code for torch-2.99.0") == 1

    wheel_user.check_example(**variables)
    assert calls.read_text() == "call\n"


@pytest.mark.parametrize(
    ("version", "cxx", "expected"),
    [
        ("2.99.0", "no-such-compiler", "install a C++20 compiler"),
        ("2.99.0", "false", "does not compile against torch-2.99.0"),
        ("2.5.1", "c++", "install torch 2.7 or newer"),
    ],
)
def test_a_build_that_cannot_be_made_stops_the_job_with_advice(
    wheel_user, tmp_path, version, cxx, expected
):
    output = wheel_user.run(*RECORD, status=2, CXX=cxx, **other_torch(tmp_path, version))
    assert expected in output
    assert "Traceback" not in output
    assert "the job started" not in output
    assert not list(tmp_path.glob("cache/*/*.so"))


def test_a_build_that_does_not_fit_its_torch_says_what_to_do(wheel_user, tmp_path):
    source = 'void absent(); extern "C" void PyInit__capture() { absent(); }'
    script = f"""while [ "$1" != -o ]; do shift; done
        echo '{source}' | c++ -x c++ -shared -fPIC -o "$2" -"""
    variables = {**other_torch(tmp_path), "CXX": compiler(tmp_path, script)}
    output = wheel_user.run(*LOAD, status=1, **variables)
    assert "does not load beside torch 2.99.0" in output
    assert f"help: remove {tmp_path / 'cache'}" in output
