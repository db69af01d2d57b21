import shlex
import sys

import pytest
import torch
from harness import Lab

# NCCL refuses two ranks on one GPU of one host, so ranks that must share pose as separate hosts.
SHARING = 'export NCCL_HOSTID=$RANK NCCL_SOCKET_IFNAME=lo LOCAL_RANK=$((RANK % {})); exec "$@"'


class GpuLab(Lab):
    """Launches with torchrun, because a process that has been forked cannot count on CUDA."""

    def command(self, script, ranks=1, flags=""):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        if ranks > (gpus := torch.cuda.device_count()):
            launcher += ["--no-python", "sh", "-c", SHARING.format(gpus), "sh", sys.executable]
        return [sys.executable, *launcher, str(script), *shlex.split(flags), "--cuda"]


@pytest.fixture(scope="session")
def gpu_lab(tmp_path_factory):
    with GpuLab(tmp_path_factory.mktemp("gpu-lab")) as lab:
        yield lab


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
