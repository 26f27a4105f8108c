"""Float32 functions that are cheaper on a CPU than XLA's own."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.kernels.portable import series
from ferrax.kernels.portable.numerics import polynomial

# (exp(r) - 1 - r) / r^2, highest power first: minimax to 3e-9 of exp(r) for |r| <= log(2) / 2.
_EXP_POLYNOMIAL = (0.00138145598, 0.0083687357, 0.0416683899, 0.166665205, 0.499999934)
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
    r = (x - whole * series.LOG2_HIGH) - whole * series.LOG2_LOW
    rest = polynomial(_EXP_POLYNOMIAL, r)
    return (1 + r * (1 + r * rest)) * jax.lax.bitcast_convert_type((k + 127) << 23, jnp.float32)


def normal_cdf(x: Array) -> Array:
    """XLA's erfc evaluates three polynomials, and cannot share its exponential with the density."""
    return series.normal_cdf(x, exp_of_negative)
