"""A separate CMake project builds against the installed package, and the command checks it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT
from manual import snippets

from ttrace import cmake_prefix_path, compare
from ttrace import open as open_trace

EXAMPLE = ROOT / "examples/cpp"
MLP = "build/mlp/mlp"
VARIABLES = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
    "CMAKE_GENERATOR": "Ninja",
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}


def shell(command, folder, status=0):
    variables = os.environ | VARIABLES | {"CCACHE_BASEDIR": str(folder)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(["sh", "-ec", command], cwd=folder, env=variables, **options)
    assert done.returncode == status, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder in which the manual's commands have built and checked the example."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(EXAMPLE, folder / "examples/cpp")
    [commands] = snippets("reference/cpp.md", "sh")
    (folder / "output").write_text(shell(commands, folder))
    return folder


def test_two_ranks_match_one(project):
    assert "\nMATCH" in (project / "output").read_text()
    report = compare(project / "ttrace-runs/1/reference", project / "ttrace-runs/1/candidate")
    assert report.verdict == "match"
    assert report.coverage.compared == report.coverage.reference > 100


def test_the_trace_holds_what_the_model_computed(project):
    runs = project / "ttrace-runs/1"
    trace = open_trace(runs / "candidate", reference=runs / "reference")
    x, up, down, sent = (
        trace.tensor(f"first{name}").double().requires_grad_()
        for name in (":input(0)", ".up.weight:weight", ".down.weight:weight", ":output_grad")
    )
    activated = torch.nn.functional.gelu(x @ up.T)
    output = x + activated @ down.T
    output.backward(sent)
    expected = {".activated:output": activated, ":output": output, ".up.weight:gradient": up.grad}
    for name, values in expected.items():
        assert (trace.tensor(f"first{name}") - values).norm() < 1e-5 * values.norm(), name


def test_tracing_changes_no_loss(project):
    plain = shell(MLP, project).splitlines()
    traced = shell(f"ttrace record whole -- {MLP}", project).splitlines()
    assert "tracing is off" in plain[0]
    assert plain[1:] == traced[:3]
    assert len(plain) == 4


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_missing_reduction_is_found(project, phase):
    shell(f"ttrace record {phase} -- mpirun -n 2 {MLP} --no-{phase}-reduce", project)
    finding = compare(project / "ttrace-runs/1/reference", project / phase).findings[0]
    assert (finding.module, finding.phase, finding.cause) == ("second", phase, "missing-reduction")


def test_the_weights_of_the_reference_can_be_loaded(project):
    (project / "rules.yaml").write_text(
        "layouts: {'*.up.weight': slice(0), '*.down.weight': slice(1)}"
    )
    reference = project / "ttrace-runs/1/reference"
    options = f"--weights-from {reference} --rules rules.yaml"
    output = shell(f"ttrace record {options} loaded -- mpirun -n 2 {MLP} --own-seed", project)
    assert "step 2" not in output
    assert compare(reference, project / "loaded").verdict == "match"


def test_a_folder_that_no_command_prepared_is_refused(project):
    assert "no ttrace command has prepared" in shell(f"TTRACE_DIR=. {MLP}", project, status=1)


@pytest.mark.parametrize(("language", "file"), [("cpp", "mlp.cpp"), ("cmake", "CMakeLists.txt")])
def test_the_manual_quotes_the_example(language, file):
    lines = iter(line.strip() for line in (EXAMPLE / file).read_text().splitlines())
    [snippet] = snippets("reference/cpp.md", language)
    assert all(line.strip() in lines for line in snippet.splitlines())


def test_without_torch_cmake_says_what_to_set(tmp_path):
    where = f"-DCMAKE_PREFIX_PATH={cmake_prefix_path()} -DPython_EXECUTABLE=/bin/false"
    output = shell(f"cmake -S {EXAMPLE} -B . {where}", tmp_path, status=1)
    assert "Set Python_EXECUTABLE" in " ".join(output.split())


def configure_for_another_libtorch(folder):
    shutil.copytree(EXAMPLE, folder / "source")
    lists = folder / "source/CMakeLists.txt"
    ours = "find_package(ttrace"
    lists.write_text(lists.read_text().replace(ours, f"find_package(Torch REQUIRED)\n{ours}"))
    prefixes = f"{cmake_prefix_path()};{torch.utils.cmake_prefix_path}"
    shell(f"cmake -S source -B build '-DCMAKE_PREFIX_PATH={prefixes}'", folder)


def test_a_build_for_another_libtorch_has_every_source(tmp_path):
    configure_for_another_libtorch(tmp_path)
    [unit] = tmp_path.glob("build/CMakeFiles/ttrace_capture.dir/Unity/*.cxx")
    included = re.findall(r'/native/src/(.*)"', unit.read_text())
    sources = [
        f"{folder}/{path.relative_to(ROOT / folder / 'src')}"
        for folder in ("collect", "hooks")
        for path in (ROOT / folder).rglob("*.cpp")
    ]
    assert sorted(included) == sorted(sources)


@pytest.mark.install
def test_the_capture_code_is_compiled_for_another_libtorch(tmp_path):
    configure_for_another_libtorch(tmp_path)
    shell("cmake --build build", tmp_path)
    assert (tmp_path / "build/libttrace_capture.a").exists()
    check = "ttrace check --reference build/mlp --candidate 'mpirun -n 2 build/mlp'"
    assert "\nMATCH" in shell(check, tmp_path)
