"""The promises of docs/accuracy.md, for the programs that XLA's GPU passes make of the ops.

Each program holds many ops, which is quicker to compile. Cotangents are arguments, as XLA would
fold a constant one into the formula.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import FUNCTIONS, NUDGE, allowance, evaluate, inputs, ulps
from hlo import compiled_for
from ops.test_edge_cases import CASES, KINKS, LIMITS
from support import OPS, assert_each_close, in_float64, wide

_EXHAUSTIVE = pytest.mark.exhaustive
_SPECIAL = [-np.inf, np.inf, np.nan, -3, -1, -0.0, 0, 1, 3, 6]
_BOUNDS = {jnp.float32: 8, jnp.bfloat16: 1, jnp.float16: 1}  # in ULP


def with_slopes(op, g, *xs):
    y, pullback = jax.vjp(op, *xs)
    return y, *pullback(g)


def on_gpu(gpu, functions, arguments):
    """The value and the slopes of each function, and its gradients for a cotangent of 0."""

    def run(cotangents, arguments):
        return {n: with_slopes(fn, cotangents[n], *arguments[n]) for n, fn in functions.items()}

    ones = {name: np.ones_like(xs[0]) for name, xs in arguments.items()}
    program = compiled_for(gpu, run, ones, arguments)
    return wide(program(ones, arguments)), wide(
        program(jax.tree.map(np.zeros_like, ones), arguments)
    )


@functools.cache
def ordinary(name, dtype):
    x = inputs(FUNCTIONS[name], dtype, 450)
    return x if dtype == jnp.float32 else x[::151]


@pytest.fixture(
    scope="module",
    params=[
        ("h100", jnp.float32),
        pytest.param(("t4", jnp.float16), marks=_EXHAUSTIVE),
        pytest.param(("t4", jnp.float32), marks=_EXHAUSTIVE),
        pytest.param(("h100", jnp.bfloat16), marks=_EXHAUSTIVE),
    ],
    ids=lambda case: f"{case[0]}-{case[1].__name__}",
)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def one_argument(target):
    gpu, dtype = target
    special = np.array(_SPECIAL, dtype)
    arguments = {name: [np.concatenate([special, ordinary(name, dtype)])] for name in FUNCTIONS}
    return on_gpu(gpu, {name: exact.op for name, exact in FUNCTIONS.items()}, arguments)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_slopes_against_mpmath(name, target, one_argument):
    exact, dtype = FUNCTIONS[name], target[1]
    x = ordinary(name, dtype)
    for fn, got in zip((exact.value, exact.slope), one_argument[0][name], strict=True):
        want = evaluate(fn, x)
        allowed = allowance(fn, want, x) if exact.ill_conditioned and dtype == jnp.float32 else 0
        assert ulps(got[len(_SPECIAL) :], want, dtype, allowed).max() <= _BOUNDS[dtype]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_infinities_nan_kinks_and_zeros(name, target, one_argument):
    exact, dtype = FUNCTIONS[name], target[1]
    pairs = np.stack(one_argument[0][name], 1)  # the value and the slope for each input
    assert np.isnan(pairs[2]).tolist() == [True, name != "neg"]
    if name in LIMITS:
        assert_each_close(pairs[:2].ravel(), LIMITS[name], dtype=dtype)
    else:  # mpmath has the other limits, and NaN where there is none
        ends = np.array([exact.above, exact.below])
        want = [evaluate(fn, ends[np.isinf(ends)]) for fn in (exact.value, exact.slope)]
        np.testing.assert_array_equal(pairs[:2][np.isinf(ends)].T, want)
    kinks = {x: (value, slope) for kinked, x, value, slope in KINKS if kinked == name}
    for x, got in zip(_SPECIAL, pairs, strict=False):
        if x in kinks:
            assert_each_close(got, kinks[x], dtype=dtype)
        elif x == 0 and exact.above < 0 and name != "reciprocal":
            nearby = np.array([1e-30])  # some closed forms are 0 / 0 at 0
            want = [evaluate(fn, nearby)[0].round(20) for fn in (exact.value, exact.slope)]
            assert_each_close(got, want, dtype=dtype)
    masked = one_argument[1][name][1]
    np.testing.assert_array_equal(np.delete(masked, 2), 0)


# For each op: plain JAX, and for each argument the powers of 10 that it spans and whether it is
# ever negative.
_ANY, _MODERATE, _POSITIVE = (-18, 18, True), (-3, 1.9, True), (-3, 3, False)
_SEVERAL = {
    "add": (jnp.add, _ANY, _ANY),
    "add_scalar": (jnp.add, _ANY, _ANY),
    "sub": (jnp.subtract, _ANY, _ANY),
    "mul": (jnp.multiply, _ANY, _ANY),
    "mul_scalar": (jnp.multiply, _ANY, _ANY),
    "div": (jnp.divide, (-35, 38, True), (-35, 38, True)),
    "pow": (jnp.power, (-35, 38, False), (-3, 0.7, True)),
    "arctan2": (jnp.arctan2, (-35, 38, True), (-35, 38, True)),
    "logaddexp": (jnp.logaddexp, _MODERATE, _MODERATE),
    "logaddexp2": (jnp.logaddexp2, _MODERATE, _MODERATE),
    "gated_activation": (lambda gate, x: jax.nn.silu(gate) * x, _MODERATE, _MODERATE),
    "prelu": (lambda x, a: jnp.where(x > 0, x, a * x), _ANY, _MODERATE),
    "maximum": (jnp.maximum, _ANY, _ANY),
    "minimum": (jnp.minimum, _ANY, _ANY),
    "clip": (jnp.clip, _MODERATE, _MODERATE, _MODERATE),
    # These have no derivative to compare with, so each reference has the gradient that is meant.
    "straight_through": (lambda x, y: _passing(x, y, 1), _ANY, _ANY),
    "scale_gradient": (lambda x, scale: _passing(x, x, scale), _ANY, _MODERATE),
    "reverse_gradient": (lambda x, scale: _passing(x, x, -scale), _ANY, _MODERATE),
    "clip_gradient": (lambda x, limit: _passing(x, x, jnp.minimum(limit, 1)), _ANY, _POSITIVE),
}
_ILL_CONDITIONED = ("pow", "gated_activation")  # in their first argument


def _passing(x, value, slope):
    fixed = jax.lax.stop_gradient
    return fixed(value) + fixed(slope) * (x - fixed(x))


def spread(name, dtype):
    rng, info = np.random.default_rng(0), jnp.finfo(dtype)
    smallest, largest = np.log10([float(info.tiny), float(info.max)])
    return [
        (
            10 ** rng.uniform(max(low, smallest), min(high, largest), 500)
            * rng.choice([1, 1 - 2 * signed], 500)
        ).astype(dtype)
        for low, high, signed in _SEVERAL[name][1:]
    ]


def test_no_elementwise_op_is_left_out():
    assert {name for name, op in OPS.items() if op.rule.elementwise} <= {*FUNCTIONS, *_SEVERAL}


@pytest.fixture(scope="module")
def several_arguments(target):
    gpu, dtype = target
    arguments = {name: spread(name, dtype) for name in _SEVERAL}

    def plain(arguments, factor):
        return {
            name: with_slopes(_SEVERAL[name][0], jnp.ones_like(x), x * factor, *others)
            for name, (x, *others) in arguments.items()
        }

    factors = np.array([1, 1 + NUDGE, 1 - NUDGE])
    want = in_float64(jax.vmap(plain, (None, 0)), arguments, factors)
    return *on_gpu(gpu, {name: OPS[name] for name in _SEVERAL}, arguments), want


@pytest.mark.parametrize("name", _SEVERAL)
def test_slopes_of_several_arguments_against_float64(name, target, several_arguments):
    (_, *slopes), (_, *masked), (_, *wanted) = (found[name] for found in several_arguments)
    for got, (want, *nudged) in zip(slopes, wanted, strict=True):
        allowed = abs(nudged - want).max(0) if name in _ILL_CONDITIONED else 0
        assert ulps(got, want, target[1], allowed).max() <= _BOUNDS[target[1]]
    np.testing.assert_array_equal(masked, 0)


@pytest.fixture(scope="module", params=["h100", "t4"])
def edge_cases(request):
    arguments = {name: np.array(x, np.float32) for name, (_, x, _) in CASES.items()}

    def run(arguments):
        return {name: CASES[name][0](x) for name, x in arguments.items()}

    return compiled_for(request.param, run, arguments)(arguments)


@_EXHAUSTIVE
@pytest.mark.parametrize("name", CASES)
def test_the_edge_cases_of_reductions_and_second_derivatives(name, edge_cases):
    assert_each_close(edge_cases[name], CASES[name][2])


def test_the_slope_that_autodiff_gives_is_caught():
    x = ordinary("tanh", jnp.float32)
    (_, slopes) = on_gpu("h100", {"tanh": jnp.tanh}, {"tanh": [x]})[0]["tanh"]
    assert ulps(slopes, evaluate(FUNCTIONS["tanh"].slope, x), np.float32).max() > 1e6
