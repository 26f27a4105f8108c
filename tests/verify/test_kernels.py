"""Compiled kernels are run as they are: a fault is wrong, and honest rounding is not."""

import itertools
import json

import flash
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import custom, normal
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import pallas as pl

import ferrax as fx
from ferrax.verify.report._places import Tiling, describe

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
X = normal(16, 8, dtype=jnp.bfloat16)


def check_attention(fault, dtype=jnp.bfloat16, **options):
    return fx.check(
        flash.attention(fault, block=16),
        reference=flash.reference,
        examples=lambda tokens: flash.example(tokens, dtype, features=16),
        **options,
    )


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(jnp.bfloat16, marks=slow),
        pytest.param(jnp.float16, marks=exhaustive),
        pytest.param(jnp.float32, marks=exhaustive),
    ],
)
def test_honest_rounding_passes_and_is_reported_beside_the_references(dtype):
    report = check_attention(None, dtype, sizes=[40])
    assert report.verdict == "pass", report
    epsilon = float(jnp.finfo(dtype).eps)
    assert [e.name for e in report.errors] == ["output", *(f"gradient of {x}" for x in "qkv")]
    for each in report.errors:
        assert epsilon / 20 < each.error < 4 * epsilon
        assert epsilon / 20 < each.reference_error < 4 * epsilon
        assert each.tolerance < 8 * epsilon + 2e-4
    assert json.loads(report.to_json())["errors"][0]["dtype"] == jnp.dtype(dtype).name


CLUES = {
    "dq lacks the scale": "a constant factor of about ",
    "dk is 10% too large": "a constant factor of about 1.",
    "the backward grid drops a partial block": "32 to 39 of axis 0 (the last, partial block of 16)",
    "dq skips the last block of keys": "of axis 0 (the last, partial block of 16)",
    "the backward pass is not causal": "is not that of the reference",
    "the maximum is not subtracted": "an overflow",
    "delta is left out": "is not that of the reference",
    "a fully masked row divides by 0": "indices 0, 39 of axis 0",
}
TIERS = {"the backward grid drops a partial block": [], "dq lacks the scale": [slow]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [pytest.param(f, marks=TIERS.get(f, [exhaustive])) for f in flash.FAULTS]
)
def test_each_fault_in_attention_is_found_and_placed(fault, capsys):
    report = check_attention(fault, sizes=[40])
    assert report.verdict == "wrong", report
    assert CLUES[fault] in str(report)
    exec(report.findings[0].reproduce, {"jax": jax, "report": report})
    printed = float(capsys.readouterr().out)
    assert printed == pytest.approx(report.findings[0].got, rel=2**-7, nan_ok=True)


def in_blocks(fn, *arrays, count=pl.cdiv, interpret=True):
    """`fn` of each 8 rows in float32, rounded once. Like a real kernel, it takes one dtype."""
    assert all(x.dtype == jnp.bfloat16 for x in arrays)

    def kernel(*refs):
        refs[-1][...] = fn(*(ref[...].astype(jnp.float32) for ref in refs[:-1])).astype(X.dtype)

    like = jax.ShapeDtypeStruct(arrays[0].shape, X.dtype)
    spec = pl.BlockSpec((8, like.shape[1]), lambda i: (i, 0))
    options = {"in_specs": [spec] * len(arrays), "out_specs": spec, "interpret": interpret}
    return pl.pallas_call(kernel, like, grid=(count(like.shape[0], 8),), **options)(*arrays)


def kernel_of(value, gradient, **backward_options):
    return custom(
        lambda x: in_blocks(value, x),
        lambda g, y, x: in_blocks(gradient, g, x, **backward_options),
    )


def sine(**options):
    return kernel_of(jnp.sin, lambda g, x: g * jnp.cos(x), **options)


def rows(n):
    return normal(n, 8, dtype=jnp.bfloat16)


@slow
def test_the_default_sizes_leave_a_partial_block():
    rule = sine(count=lambda n, block: n // block)
    assert fx.check(rule, X, reference=jnp.sin, quick=True).verdict == "pass"
    (finding,) = fx.check(rule, reference=jnp.sin, examples=rows, quick=True).findings
    assert finding.message.startswith("at size 129, ")
    assert finding.where.startswith("index 128 of axis 0 (the last, partial block of 8)")


def test_a_size_that_is_refused_is_a_warning_unless_all_are():
    def count(n, block):
        if n % block:
            raise ValueError("whole blocks only")
        return n // block

    options = {"reference": jnp.sin, "examples": rows, "quick": True}
    report = fx.check(sine(count=count), sizes=[9, 16], **options)
    assert report.verdict == "pass"
    assert report.warnings == ("it refuses size 9 (ValueError: whole blocks only)",)
    with pytest.raises(ValueError, match="whole blocks only"):
        fx.check(sine(count=count), sizes=[9], **options)


def row_max(x):
    return jnp.broadcast_to(x.max(1, keepdims=True), x.shape)


def max_gradient(share):
    def gradient(g, x):
        top = x == row_max(x)
        return top * g.sum(1, keepdims=True) / share(top.sum(1, keepdims=True))

    return gradient


def relu(x):
    return jnp.maximum(x, 0)


def clip(x):
    return jnp.clip(x, -5, 5)


@pytest.mark.parametrize(
    ("value", "gradient", "verdict"),
    [
        pytest.param(relu, lambda g, x: g * (x > 0), "pass", marks=slow),
        pytest.param(relu, lambda g, x: g * jnp.where(x == 0, 2, x > 0), "wrong", marks=slow),
        pytest.param(clip, lambda g, x: g * (abs(x) <= 5), "pass", marks=exhaustive),
        pytest.param(clip, lambda g, x: g, "wrong", marks=slow),
        pytest.param(row_max, max_gradient(lambda n: n), "pass", marks=exhaustive),
        pytest.param(row_max, max_gradient(lambda n: 1), "wrong", marks=slow),
    ],
)
def test_a_kernel_may_take_any_subgradient_at_a_kink_and_nothing_else(value, gradient, verdict):
    report = fx.check(kernel_of(value, gradient), X, reference=value)
    assert report.verdict == verdict, report


@slow
def test_a_wrong_value_is_wrong_unless_the_kernel_quantizes():
    doubled = kernel_of(lambda x: 2 * x, lambda g, x: g)
    assert fx.check(doubled, X, reference=lambda x: x, quick=True).verdict == "wrong"
    rounded = kernel_of(jnp.round, lambda g, x: g)
    assert fx.check(rounded, X, reference=lambda x: x, quick=True).verdict == "pass"


@pytest.mark.parametrize(("error", "verdict"), [(1, "wrong"), (2**-7, "pass")])
def test_a_race_shows_in_a_second_run(error, verdict):
    runs = itertools.count()

    def racy(gradient):
        gradient = np.array(gradient)
        gradient[3] *= 1 + error * (next(runs) % 2)
        return gradient

    def backward(g, y, x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(racy, like, g * jnp.cos(x))

    report = fx.check(custom(jnp.sin, backward), X, reference=jnp.sin, quick=True)
    assert report.verdict == verdict, report
    clue = "index 3 of axis 0" if verdict == "wrong" else "from run to run, but only by rounding"
    assert clue in str(report)
    assert ("a race" in str(report)) == (verdict == "wrong")


@slow
def test_what_cannot_be_confirmed_is_inconclusive():
    assert "Pass the same function in plain JAX" in str(fx.check(sine(), X, quick=True))
    with jax.default_device(jax.devices("cpu")[0]):
        report = fx.check(sine(interpret=False), X, reference=jnp.sin)
    assert report.verdict == "inconclusive"
    assert "cannot be run on this" in report.findings[0].message
    # Here one rounding of the input moves the sine by a whole period.
    report = fx.check(sine(), 1000 * X, reference=jnp.sin, quick=True)
    assert "could not be confirmed" in report.findings[0].message


@given(st.sampled_from([8, 64]), st.integers(2, 9), st.integers(0, 8), st.integers(0, 7))
def test_errors_in_one_block_are_placed_in_it(block, count, position, missing):
    length, position = count * block - missing, position % count
    bad = np.zeros((3, length), bool)
    bad[:, position * block : (position + 1) * block] = True
    text = describe(bad, [Tiling(count * block, block), Tiling(7, 2)])
    if bad.mean() <= 0.8:
        assert (
            "of axis 1 (" + ("the last" if position == count - 1 else f"block {position},") in text
        )
        assert ("partial" in text) == (position == count - 1 and missing > 0)
    assert text.endswith(f": {bad.sum():,} of {bad.size:,} elements")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"examples": [(X,)]}, TypeError, "a function from a size"),
        ({"sizes": [8]}, ValueError, "Add examples="),
        ({"examples": rows, "sizes": 8}, ValueError, "positive integers"),
        ({"examples": rows, "sizes": [0]}, ValueError, "positive integers"),
    ],
)
def test_mistakes_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        fx.check(jnp.sin, X, **options)
