"""A leak is named, costs only the precision that it must, and is never taken for a bug."""

import linecache
import subprocess
from pathlib import Path

import pytest

JOB = Path(__file__).with_name("leaky_job.py")
KERNELS = """
#include <stdint.h>
#include <string.h>
static float widen(uint16_t h) { uint32_t b = (uint32_t)h << 16; float f; memcpy(&f, &b, 4); return f; }
static uint16_t narrow(float f) { uint32_t b; memcpy(&b, &f, 4); return (b + 0x7fff + (b >> 16 & 1)) >> 16; }
void scale(const uint16_t* x, uint16_t* y, int n, float a) { while (n--) y[n] = narrow(a * widen(x[n])); }
void add(const uint16_t* x, uint16_t* y, int n, float a) { while (n--) y[n] = narrow(widen(y[n]) + a * widen(x[n])); }
"""


@pytest.fixture(scope="module")
def leaky(versus, tmp_path_factory):
    library = tmp_path_factory.mktemp("kernels") / "kernels.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=KERNELS, text=True, check=True)
    return lambda flags, both="": versus(JOB, f"{library} {both}", 1, f"candidate {flags}")


def line_of(leak):
    file, _, number = leak["line"].rpartition(":")
    return linecache.getline(file, int(number))


@pytest.mark.parametrize(
    ("flag", "kind", "precision", "code", "first"),
    [
        ("kernel", "kernel", "bfloat16", "y.data_ptr()", "2:output"),
        ("optimizer", "kernel", "bfloat16", "p.data_ptr()", ":update"),
        ("bytes", "bytes", "bfloat16", "view(torch.uint8)", "2:output"),
        ("numbers", "numbers", "float32", "FloatTensor", "2:output"),
        ("numpy", "numpy", "float32", "norms.numpy()", ":gradient"),
        ("dlpack", "numpy", "float32", "from_dlpack", ":gradient"),
        ("pickle", "pickle", "float32", "pickle.dumps", ":gradient"),
    ],
)
def test_a_leak_matches_and_is_named(leaky, flag, kind, precision, code, first):
    result = leaky(flag)
    assert result.status == 0, result.text
    [leak] = (leak for leak in result.report["leaks"] if leak["kind"] == kind)
    assert (leak["run"], leak["precision"]) == ("candidate", precision)
    assert code in line_of(leak) and leak["line"] in result.text
    assert (
        f"{first} in step 0 on, the runs were judged at the precision of {precision}" in result.text
    )
    tensors = {t["tensor"]: t for t in result.report["tensors"] if t["step"] == 0}
    assert tensors["1:output"]["thresholds"]["error"] < 1e-10


def test_a_kernel_that_both_runs_have_is_one_note(leaky):
    result = leaky("", both="kernel")
    assert result.status == 0 and result.text.count("leak in both runs") == 1, result.text


def test_a_tiny_fault_before_a_leak_is_found(leaky):
    leaky("kernel tiny").blames("1", "forward", "scale")


def test_a_fault_in_the_kernel_itself_is_found(leaky):
    leaky("kernel gross").blames("2", "forward", "scale")


def test_pythons_floats_keep_their_digits(leaky):
    result = leaky("closed")
    assert result.status == 0 and result.report["leaks"] == [], result.text
    assert result.report["strength"]["error"] < 1e-10
