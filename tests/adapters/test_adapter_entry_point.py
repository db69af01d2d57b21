"""Another package teaches ttrace its wrapper, through the entry-point group `ttrace.adapters`."""

import shutil

PACKAGE = """
from torch import nn
from ttrace.adapters import Adapter

class Engine(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)

class EngineAdapter(Adapter):
    def wrapped_module(self, module):
        return module.network if isinstance(module, Engine) else super().wrapped_module(module)
"""
JOB = """
if "--wrap" in sys.argv:
    import engine
    torch.distributed.init_process_group("gloo")
    model = engine.Engine(nn.parallel.DistributedDataParallel(model))
for _ in range(2):
    with ttrace.trace(model, optimizer):
        train_step()
"""


def test_a_wrapped_model_is_a_port_unless_it_has_its_adapter(lab, script, tmp_path):
    job = shutil.move(script(JOB), tmp_path)  # The script's folder is on its path.
    (tmp_path / "engine.py").write_text(PACKAGE)
    without = lab.versus(job, "", 2, "--wrap", calibrate=False)
    assert all(row["candidate"].startswith("network.") for row in without.report["mapping"])
    assert without.report["mapping"], without.text

    (installed := tmp_path / "engine-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: engine\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(
        "[ttrace.adapters]\nengine = engine:EngineAdapter\n"
    )
    result = lab.versus(job, "", 2, "--wrap", calibrate=False)
    result.matches()
    assert result.report["mapping"] == []
