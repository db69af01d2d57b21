"""What only a GPU does: TF32, fused kernels, and a generator of its own."""

import contextlib

import pytest
import torch
from torch import nn

import ttrace

pytestmark = pytest.mark.gpu


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.LSTM(64, 64, batch_first=True)

    def forward(self, x):
        return self.cells(x)[0]


MODELS = {
    "linear": lambda: nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)),
    "convolution": lambda: nn.Sequential(nn.Conv1d(64, 64, 3), nn.GELU(), nn.Conv1d(64, 64, 3)),
    "recurrent": Recurrent,
    "attention": lambda: nn.TransformerEncoderLayer(64, 2, 128, 0.0, "gelu", batch_first=True),
}


def train(folder, kind, device="cuda", factor=1.0, scaler=None, **options):
    torch.manual_seed(0)
    model = MODELS[kind]().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    for x, target in torch.randn(2, 2, 16, 64, 64).to(device):
        with ttrace.trace(model, optimizer, path=folder):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16, enabled=scaler.is_enabled()):
                y = model(x)
            loss = (y.float() - target[..., : y.shape[-1]]).square().mean()
            scaler.scale(factor * loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return folder


@contextlib.contextmanager
def tf32_products():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def rounds_to_tf32(report):
    return any("rounds to tensorfloat32" in note for note in report.notes)


@pytest.mark.parametrize(
    ("kind", "tf32"),
    [("linear", False), ("attention", False), ("convolution", True), ("recurrent", True)],
)
def test_a_gpu_matches_a_cpu_and_gets_tf32s_limits_only_where_cudnn_uses_it(tmp_path, kind, tf32):
    report = ttrace.assert_match(train(tmp_path / "a", kind, "cpu"), train(tmp_path / "b", kind))
    assert rounds_to_tf32(report) == tf32


@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_without_tf32_a_fault_below_its_round_off_is_found(tmp_path, kind):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        traces = train(tmp_path / "a", kind), train(tmp_path / "b", kind, factor=1.0001)
    assert ttrace.compare(*traces).findings[0].cause == "scale"


def test_tf32_products_match_once_they_are_turned_on(tmp_path):
    reference = train(tmp_path / "a", "linear")
    with tf32_products():
        assert rounds_to_tf32(ttrace.assert_match(reference, train(tmp_path / "b", "linear")))


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_each_kind_of_optimizer_matches_under_a_gradient_scaler(tmp_path, options):
    reference = train(tmp_path / "a", "attention", scaler=torch.amp.GradScaler(), foreach=False)
    scaler = torch.amp.GradScaler(init_scale=4096)
    ttrace.assert_match(reference, train(tmp_path / "b", "attention", scaler=scaler, **options))


def test_calibration_leaves_the_model_and_the_devices_generator_as_they_were(tmp_path):
    model = MODELS["attention"]().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(_number):
        optimizer.zero_grad()
        x, target = torch.randn(2, 16, 64, 64, device="cuda")
        (model(x) - target).square().mean().backward()
        optimizer.step()

    ttrace.calibrate(step, model, optimizer, path=tmp_path / "a")
    for number in range(2):
        with ttrace.trace(model, optimizer, path=tmp_path / "b"):
            step(number)
    assert ttrace.assert_match(tmp_path / "a", tmp_path / "b").calibration_runs == 4


def test_capturing_a_cuda_graph_is_refused_and_the_graph_is_whole(tmp_path):
    model, x = MODELS["linear"]().cuda(), torch.randn(8, 64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = model(x)
        with (
            pytest.raises(ttrace.TraceError, match="CUDA graph"),
            ttrace.trace(model, path=tmp_path),
            torch.cuda.graph(graph),
        ):
            y = model(x)
    graph.replay()
    torch.testing.assert_close(y, expected)


def test_recomputing_on_the_devices_thread_records_what_the_cpu_does(tmp_path):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(64, 64)
            self.rest = nn.Sequential(nn.Identity(), *MODELS["linear"]())

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.rest, self.first(x), use_reentrant=False)

    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model = Checkpointed().to(device)
        with ttrace.trace(model, path=tmp_path / device):
            model(torch.randn(16, 64).to(device)).square().mean().backward()
    report = ttrace.assert_match(tmp_path / "cpu", tmp_path / "cuda")
    assert report.coverage.skipped == ()
    assert not any("only the candidate" in note for note in report.notes)
