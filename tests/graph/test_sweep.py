"""Under `fx.grad`, each function of `jax.numpy` and `jax.nn` has the gradient that mpmath gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_each_close, quick_jit
from sweep import CASES, MOST_ULP, errors

import ferrax as fx

INF = np.inf


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_no_function_loses_its_digits(name):
    (error,) = errors(CASES[name], [fx], quick_jit)
    assert error.max() <= MOST_ULP


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fn", "x", "want"),
    [
        (lambda x: jnp.logaddexp(jnp.logaddexp(x[0], x[1]), x[2]), [-INF, -INF, 1], [0, 0, 1]),
        (lambda x: jnp.logaddexp2(jnp.logaddexp2(x[0], x[1]), x[2]), [-INF, -INF, 1], [0, 0, 1]),
        (lambda x: jnp.logaddexp.reduce(x), [-INF, -INF, 1], [0, 0, 1]),
        (jnp.linalg.norm, [3e19, 4e19], [0.6, 0.8]),
        (lambda x: jnp.linalg.norm(x) ** 2, [0, 0], [0, 0]),
        (jnp.prod, [1e20, 1e20, 1e-10, 1e-10], [1, 1, 1e30, 1e30]),
        (lambda x: jax.nn.softplus(x).sum(), [-INF, INF], [0, 1]),
        (lambda x: jnp.sinc(x).sum(), [0, INF], [0, 0]),
        (lambda x: jnp.arctan2(x[0], x[1]), [INF, 1], [0, 0]),
    ],
)
def test_extremes(fn, x, want):
    assert_each_close(quick_jit(fx.grad(fn))(np.float32(x)), want)


def test_a_norm_has_no_slope_at_the_origin_as_in_jax():
    assert np.isnan(quick_jit(fx.grad(jnp.linalg.norm))(np.zeros(2, np.float32))).all()
