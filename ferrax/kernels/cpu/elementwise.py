"""Float32 functions that are cheaper on a CPU than XLA's own."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.kernels.portable.numerics import polynomial

# (exp(r) - 1 - r) / r^2, highest power first: minimax to 3e-9 of exp(r) for |r| <= log(2) / 2.
_EXP_POLYNOMIAL = (0.00138145598, 0.0083687357, 0.0416683899, 0.166665205, 0.499999934)
_LOG2_HIGH = 0.693359375  # 9 bits, so that its multiples are exact
_ROUNDER = 1.5 * 2**23  # in a sum with this, the last bit of a float32 is worth 1


def exp_of_negative(x: Array) -> Array:
    """exp(x) for float32 x <= 0, as 2^k * exp(r), to 1 ULP.

    Accurate slopes need an exponential in the backward pass too. XLA's own covers all inputs at
    about twice the cost, and is written to memory if two results use it.
    """
    x = jnp.maximum(x, -88.0)
    k = jax.lax.bitcast_convert_type(x * math.log2(math.e) + _ROUNDER, jnp.int32)
    k = k - np.float32(_ROUNDER).view(np.int32)
    whole = k.astype(jnp.float32)
    r = (x - whole * _LOG2_HIGH) - whole * (math.log(2) - _LOG2_HIGH)
    series = polynomial(_EXP_POLYNOMIAL, r)
    return (1 + r * (1 + r * series)) * jax.lax.bitcast_convert_type((k + 127) << 23, jnp.float32)


_LAST = 14  # past this the tail is 0 in float32
# P(-|x|) * exp(x^2 / 2) / (1 - u) in u = |x| / (4 + |x|), highest power first: minimax to 2e-7.
_TAIL_POLYNOMIAL = (
    *(-0.0162314475, 0.0851010904, -0.144056082, 0.0226358697, 0.160288319),
    *(0.0778532177, -0.798563719, 1.30849123, -1.09576976, 0.5),
)


def normal_cdf(x: Array) -> Array:
    """XLA's erfc evaluates three polynomials, and cannot share its exponential with the density."""
    t = 1 / (4 + jnp.abs(x))
    u = jnp.minimum(jnp.abs(x), _LAST) * t  # a polynomial in t would magnify its rounding near 0
    tail = exp_of_negative(-jnp.abs(x * x / 2)) * (4 * t * polynomial(_TAIL_POLYNOMIAL, u))
    return jnp.where(x > 0, 1 - tail, tail)
