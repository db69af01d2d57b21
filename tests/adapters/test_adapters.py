"""The roles that adapters put into a trace, and what a broken adapter leads to."""

import shutil

import h5py
import pytest
from harness import MEGATRON, ttrace

ADAM = {"role:state:exp_avg": "first_moment", "role:state:exp_avg_sq": "second_moment"}


def roles(folder, rank):
    with h5py.File(folder / f"step0-rank{rank}.h5") as file:
        facts = {row["key"].decode(): row["value"].decode() for row in file["facts"][()]}
    return {key: value for key, value in facts.items() if key.startswith(("role", "batch_axis"))}


def test_a_megatron_trace_stores_its_axes_and_its_outermost_experts(lab):
    folder = lab.record(MEGATRON, 2, "--style llama --bf16 --experts 4 --layers 2 --ep 2")
    for rank in range(2):
        assert roles(folder, rank) == ADAM | {
            "roles": "1",
            "batch_axis": "dp",
            "role:axis:dp": "data",
            "role:axis:tp": "tensor",
            "role:axis:cp": "context",
            "role:axis:ep": "expert",
            "role:axis:pp": "pipeline",
            "role:module:decoder.layers.0.mlp.experts": "expert",
            "role:module:decoder.layers.1.mlp.experts": "expert",
            "role:type:Dropout": "dropout",
            "role:weight:weight": "weight",
            "role:input:labels": "labels",
            "role:input:attention_mask": "attention_mask",
            "role:input:position_ids": "positions",
        }


def test_a_ddp_trace_stores_roles_only_where_they_apply_and_no_batch_axis(lab, script):
    job = script("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.shared_expert = nn.Sequential(nn.Linear(4, 4), nn.Dropout1d(0.0))
                self.in_proj_bias = nn.Parameter(torch.ones(4))
                self.gain = nn.Parameter(torch.ones(4))
                for name in ("amax_history", "input_scale", "table"):
                    self.register_buffer(name, torch.ones(1))

            def forward(self, x, batch):
                x = ttrace.tap("expert_scores", ttrace.tap("scores", x * self.gain))
                return self.shared_expert(x + self.in_proj_bias)

        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(Model())
        optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
        for x in torch.randn(2, 3, 4):
            with ttrace.trace(model, optimizer):
                model(x, {"attention_mask": x > 0, "ids": x.long()}).sum().backward()
                optimizer.step()
    """)
    assert roles(lab.record(job, 2), 1) == ADAM | {
        "roles": "1",
        "role:axis:ddp": "data",
        "role:module:shared_expert": "expert",
        "role:module:expert_scores": "expert",
        "role:weight:weight": "weight",
        "role:weight:bias": "bias",
        "role:weight:in_proj_bias": "bias",
        "role:buffer:amax_history": "scale",
        "role:buffer:input_scale": "scale",
        "role:input:attention_mask": "attention_mask",
    }


@pytest.mark.parametrize(
    ("target", "on_error", "reason"),
    [
        ("absent:Adapter", "raise", "ModuleNotFoundError: No module named 'absent'"),
        ("json:JSONDecoder", "raise", "not a subclass of ttrace.adapters.Adapter"),
        ("json:Absent", "continue", "has no attribute 'Absent'"),
    ],
)
def test_a_broken_entry_point_is_named_and_its_trace_never_passes(
    lab, script, tmp_path, target, on_error, reason
):
    body = f"""
        with ttrace.trace(model, optimizer, path=sys.argv[1], on_error="{on_error}"):
            train_step()
    """
    job, trace = shutil.move(script(body), tmp_path), tmp_path / "trace"
    (installed := tmp_path / "engine-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: engine\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(f"[ttrace.adapters]\nmine = {target}\n")
    result = lab.run(job, 1, str(trace))
    assert (result.status == 0) == (on_error == "continue"), result.text
    for words in (f"adapter 'mine = {target}'", reason, "help: repair or uninstall engine"):
        assert words in result.text
    assert ttrace("compare", trace, trace).status == 2


def test_a_misspelt_role_is_refused(lab, script, tmp_path):
    body = """
        with ttrace.trace(model, optimizer, path=sys.argv[1]):
            train_step()
    """
    job, trace = shutil.move(script(body), tmp_path), tmp_path / "trace"
    (tmp_path / "engine.py").write_text(
        "from ttrace.adapters import Adapter\n"
        "class Mine(Adapter):\n"
        "    def role(self, kind, name): return 'experts' if name == 'head' else None\n"
    )
    (installed := tmp_path / "engine-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: engine\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[ttrace.adapters]\nmine = engine:Mine\n")
    result = lab.run(job, 1, str(trace))
    assert result.status != 0 and "the module 'head' the unknown role 'experts'" in result.text
    assert ttrace("compare", trace, trace).status == 2
