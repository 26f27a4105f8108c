"""A layer of experts, compiled for an H100 and not run. These tests need the extra."""

import pytest
from experts_on_gpu import LAYERS, explained, flops_over_active

import ferrax as fx


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("Qwen3-30B-A3B", 1531),
        pytest.param("Mixtral 8x7B", 1023, marks=pytest.mark.exhaustive),
        pytest.param("8 of 64, width 1024", 8192, marks=pytest.mark.exhaustive),
    ],
)
def test_the_flops_follow_the_active_experts(name, tokens):
    with fx.target("h100"):
        report = explained(LAYERS[name], tokens)
    # A loop that counted once would fall below the lower bound.
    assert 1 <= flops_over_active(report, LAYERS[name], tokens) <= 1.3
    assert set(report.flops_by_dtype) == {"bfloat16"}


@pytest.mark.exhaustive
def test_a_decoded_token_reads_only_its_own_experts():
    layer = LAYERS["Qwen3-30B-A3B"]
    with fx.target("h100"):
        report = explained(layer, 1, trains=False)
    assert 1 <= report.moved_bytes / layer.active_bytes(1) <= 1.3
