"""The accuracy bounds that the docs promise, against mpmath and under jit."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from exact import FUNCTIONS, allowance, evaluate, inputs, ulps

from ferrax import ops

every_function = pytest.mark.parametrize("name", FUNCTIONS)


def slopes(op, *arrays, argnums=0):
    return jax.jit(jax.vmap(jax.grad(op, argnums)))(*arrays)


@every_function
def test_the_closed_forms_are_the_derivatives(name):
    exact = FUNCTIONS[name]
    with mp.workprec(300):
        for x in map(mp.mpf, [-9.5, -2.25, -0.5, 0.125, 1.75, 4.5, 9.5]):
            if exact.above < x < exact.below:
                assert mp.almosteq(mp.diff(exact.value, x), exact.slope(x), 1e-15, 1e-70)


@pytest.mark.sampled
@every_function
def test_float32_is_within_8_ulp(name):
    exact = FUNCTIONS[name]
    x = inputs(exact, np.float32, 3000)
    for fn, got in [(exact.slope, slopes(exact.op, x)), (exact.value, jax.jit(exact.op)(x))]:
        want = evaluate(fn, x)
        allowed = allowance(fn, want, x) if exact.ill_conditioned else 0
        assert ulps(got, want, np.float32, allowed).max() <= 8


@pytest.mark.sampled
@every_function
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_half_precision_is_within_1_ulp(name, dtype, stride):
    exact = FUNCTIONS[name]
    x = inputs(exact, dtype, 0)[::stride]
    assert ulps(slopes(exact.op, x), evaluate(exact.slope, x), dtype).max() <= 1


@pytest.mark.sampled
@every_function
def test_second_derivatives_at_zero_and_in_the_tails(name):
    exact = FUNCTIONS[name]
    x = np.array([-40, -20, -9, -4, -0.25, -1e-10, 0, 1e-10, 0.25, 4, 9, 20, 40], np.float32)
    smooth_at_zero = not getattr(exact.op, "func", exact.op).rule.kinks
    x = x[(exact.above < x) & (x < exact.below)]
    x = x[((x != 0) | (smooth_at_zero and name not in ("celu", "reciprocal")))]

    def curvature(x):
        with mp.workprec(400):
            return mp.diff(exact.slope, x, h=mp.mpf(2) ** -100)

    want = evaluate(curvature, x)
    allowed = allowance(curvature, want, x)
    both = jax.jit(jax.vmap(lambda x: (jax.hessian(exact.op)(x), jax.grad(jax.grad(exact.op))(x))))
    for got in both(x):
        # A product of two factors, each within 8 ULP.
        assert ulps(got, want, np.float32, allowed).max() <= 16
        assert np.abs(got[np.abs(want) < 1e-40]).max(initial=0) < 1e-35


def spread(seed, low, high, signed=True):
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], 2000) if signed else 1
    return (signs * 10 ** rng.uniform(low, high, 2000)).astype(np.float32)


def share(a, b):
    return 1 / (1 + mp.exp(b - a))


def binary_share(a, b):
    return 1 / (1 + 2 ** (b - a))


def celu_alpha(x, alpha):
    u = min(x, 0) / alpha
    with mp.workprec(400):
        return mp.expm1(u) - u * mp.exp(u)


WIDE = (spread(0, -35, 38), spread(1, -35, 38))
BASES = (spread(2, -35, 38, signed=False), spread(3, -3, 0.7))
NEAR_ONE = (spread(4, -0.3, 0.3, signed=False), spread(5, -1, 2.3))
SMALL = (spread(6, -8, 1.9), spread(7, -1, 1, signed=False))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("op", "argnum", "slope", "arrays", "ill_conditioned"),
    [
        (ops.div, 0, lambda a, b: 1 / b, WIDE, False),
        (ops.div, 1, lambda a, b: -a / b**2, WIDE, False),
        (ops.pow, 0, lambda x, p: p * x ** (p - 1), BASES, True),
        (ops.pow, 0, lambda x, p: p * x ** (p - 1), NEAR_ONE, True),
        (ops.pow, 1, lambda x, p: x**p * mp.log(x), BASES, True),
        (ops.logaddexp, 0, share, (spread(8, -3, 1.9), spread(9, -3, 1.9)), False),
        (ops.logaddexp2, 0, binary_share, (spread(8, -3, 2.1), spread(9, -3, 2.1)), False),
        (ops.elu, 1, lambda x, alpha: mp.expm1(min(x, 0)), SMALL, False),
        (ops.celu, 0, lambda x, alpha: mp.exp(min(x, 0) / alpha), SMALL, True),
        (ops.celu, 1, celu_alpha, SMALL, True),
    ],
)
def test_two_argument_ops_are_within_8_ulp(op, argnum, slope, arrays, ill_conditioned):
    want = evaluate(slope, *arrays)
    allowed = allowance(slope, want, *arrays) if ill_conditioned else 0
    assert ulps(slopes(op, *arrays, argnums=argnum), want, np.float32, allowed).max() <= 8


def test_the_cpu_exponential_stays_out_of_other_platforms():
    def program(platform):
        slope = jax.jit(jax.grad(ops.sigmoid))
        return jax.export.export(slope, platforms=[platform])(jnp.float32(1)).mlir_module()

    assert "bitcast_convert" in program("cpu")
    assert "bitcast_convert" not in program("cuda") + program("tpu")
