"""What other launchers, and DTensor's rarer placements, do differently."""

import os
import subprocess
import sys


def test_the_folder_crosses_deepspeeds_launcher(tmp_path):
    """It hands other nodes only the variables that begin with NCCL, PYTHON and a few more."""
    (tmp_path / "deepspeed").write_text("""
import os, subprocess, sys
forwarded = {key: value for key, value in os.environ.items() if key.startswith("PYTHON")}
subprocess.run([sys.executable, "-c", "import os; print(os.environ['TTRACE_DIR'])"], env=forwarded)
""")
    variables = {**os.environ, "TTRACE_DIR": "/shared/run"}
    output = subprocess.check_output([sys.executable, tmp_path / "deepspeed"], env=variables)
    assert output == b"/shared/run\n"


def test_nodes_may_have_restarted_unequally_often(lab, script):
    job = script("""
        os.environ.update(GROUP_WORLD_SIZE="2", TORCHELASTIC_RESTART_COUNT=os.environ["RANK"])
        torch.distributed.init_process_group("gloo")
        for _ in range(2):
            with ttrace.trace(model, optimizer):
                train_step()
    """)
    assert lab.versus(job, "", 2, "", calibrate=False).status == 0


def test_a_partial_maximum_is_not_taken_for_a_sum(lab, script):
    job = script("""
        from torch.distributed.tensor import DTensor, Partial, init_device_mesh
        mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
        placements = [Partial("max")] if mesh.size() > 1 else None
        top = DTensor.from_local(torch.ones(4), mesh, placements)
        def tap(*_):
            ttrace.tap("top", top)
        model.head.register_forward_pre_hook(tap)
        with ttrace.trace(model, optimizer):
            train_step()
    """)
    report = lab.versus(job, "", 2, "", calibrate=False).report
    assert report["findings"] == []
    assert {skip["tensor"].partition(":")[0] for skip in report["coverage"]["skipped"]} == {
        "head.top"
    }
