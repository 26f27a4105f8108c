"""The standard normal density and distribution function, for the exact GELU."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable.numerics import decay, polynomial
from ferrax.rules import rule

_LAST = 14  # past this the tail is 0 in float32
# P(-|x|) * exp(x^2 / 2) / (1 - u) in u = |x| / (4 + |x|), highest power first: minimax to 2e-7.
_TAIL_POLYNOMIAL = (
    *(-0.0162314475, 0.0851010904, -0.144056082, 0.0226358697, 0.160288319),
    *(0.0778532177, -0.798563719, 1.30849123, -1.09576976, 0.5),
)


@rule(grads={"x": lambda g, x, y: -g * x * y}, elementwise=True)
def _normal_density(x: Array) -> Array:
    return decay(x * x / 2) / math.sqrt(2 * math.pi)


def _from_erfc(x: Array) -> Array:
    return jax.lax.erfc(-x * math.sqrt(0.5)) / 2


def _from_one_polynomial(x: Array) -> Array:
    """XLA's erfc evaluates three polynomials, and cannot share its exponential with the density."""
    t = 1 / (4 + jnp.abs(x))
    u = jnp.minimum(jnp.abs(x), _LAST) * t  # a polynomial in t would magnify its rounding near 0
    tail = decay(x * x / 2) * (4 * t * polynomial(_TAIL_POLYNOMIAL, u))
    return jnp.where(x > 0, 1 - tail, tail)


def _cdf_value(x: Array) -> Array:
    if x.dtype != jnp.float32 or jax.typeof(x).weak_type:
        return _from_erfc(x)
    return jax.lax.platform_dependent(x, cpu=_from_one_polynomial, default=_from_erfc)


@rule(grads={"x": lambda g, x: g * _normal_density(x)}, value=_cdf_value, elementwise=True)
def _normal_cdf(x: Array) -> Array:
    return _from_erfc(x)
