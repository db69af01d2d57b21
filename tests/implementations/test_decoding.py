"""A forward pass over whole sequences against decoding with a cache. No script calls ttrace."""

import pytest
from harness import ATTACHED, JOBS


def check(lab, reference, candidate):
    script = JOBS / "decoding.py"
    jobs = (lab.command(ATTACHED, 1, f"{script} {flags}") for flags in (reference, candidate))
    return lab.check(*jobs, "--forward-only", "--no-narrow")


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("full", "decode"),
        ("decode", "full"),
        ("decode", "decode --prompt 2"),
        ("full --padded", "generate --padded"),
        ("full --padded --attention eager", "decode --padded --attention eager"),
    ],
)
def test_decoding_matches_the_whole_sequence(lab, reference, candidate):
    result = check(lab, reference, candidate)
    assert result.status == 0, result.text
    assert result.report["log_probabilities"]["largest"] < 1e-5


def test_wrong_positions_are_named_with_their_effect(lab):
    result = check(lab, "full", "decode --bug positions")
    assert "position_ids" in result.first["tensor"] and "1 too small" in result.text, result.text
    effect = result.report["log_probabilities"]
    assert effect["tokens"] == 2 * 9 and effect["largest"] > 1e-5


def test_a_mask_that_forgets_the_padding_is_found(lab):
    result = check(lab, "full --padded", "decode --padded --bug mask")
    result.blames("model.layers.0.self_attn", "forward", "localized")


def test_a_decoder_that_stops_early_is_no_match(lab):
    assert check(lab, "full", "decode --length 7").status != 0


def test_a_second_model_is_refused(lab, script):
    job = lab.command(ATTACHED, 1, str(script("nn.Linear(4, 4)(model(torch.randn(8, 16)))")))
    result = lab.check(job, job, "--forward-only")
    assert result.status == 2 and "two separate models" in result.text, result.text
