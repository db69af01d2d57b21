"""Loss scaling, and failures inside hooks."""

import pytest
import torch
from torch import nn

import ttrace
from ttrace._capture import tree


def train(folder, dtype=torch.float32, scale=1.0, by_hand=1.0, on_error="raise", **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=scale != 1)
    for x in torch.randn(2, 16, 32):
        with ttrace.trace(model, optimizer, path=folder, on_error=on_error):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                y = model(x)
            scaler.scale(by_hand * (y.float() - x).square().mean()).backward()
            for parameter in model.parameters():
                parameter.grad /= by_hand
            scaler.step(optimizer)
            scaler.update()
    return model


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{"scale": 256.0, "fused": True}, {"scale": 3000.0}], ids=str)
def test_a_scalers_scale_is_divided_out_whichever_optimizer_unscales(tmp_path, dtype, options):
    train(tmp_path / "a", dtype, scale=65536.0)
    train(tmp_path / "b", dtype, **options)
    ttrace.assert_match(tmp_path / "a", tmp_path / "b")
    ttrace.assert_match(tmp_path / "b", tmp_path / "a")


def test_a_scale_by_hand_is_found_however_much_smaller_it_is(tmp_path):
    train(tmp_path / "a", torch.float16, by_hand=2.0**18)
    train(tmp_path / "b", torch.float16, by_hand=2.0**3)
    ttrace.assert_match(tmp_path / "a", tmp_path / "b")


def test_a_failure_inside_a_hook_does_not_interrupt_the_step(tmp_path, monkeypatch):
    expected = train(tmp_path / "a")
    monkeypatch.setattr(tree, "tensors", lambda _: 1 / 0)
    model = train(tmp_path / "b", on_error="continue")
    assert all(map(torch.equal, model.parameters(), expected.parameters()))
    assert ttrace.compare(tmp_path / "a", tmp_path / "b").verdict == "incomparable"
    with pytest.raises(ttrace.TraceError, match="ZeroDivisionError"):
        train(tmp_path / "c")
