"""Arithmetic that keeps its range: products that respect zero, and exact powers of two."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def times(weight: Array, slope: Array) -> Array:
    """`weight * slope`, but 0 where the weight is 0 and the slope is infinite or NaN.

    Masking wherever the weight is 0 would also erase the second derivative at a minimum.
    """
    return weight * jnp.where((weight == 0) & ~jnp.isfinite(slope), 0, slope)


def exponent(x: Array) -> Array:
    """The integer e with 2^(e-1) <= |x| < 2^e, and 0 for zero, infinity and NaN."""
    x, info = jnp.abs(jax.lax.stop_gradient(x)), jnp.finfo(x.dtype)
    biased = jax.lax.bitcast_convert_type(x, f"int{info.bits}") >> info.nmant
    return jnp.where((x > 0) & (x < jnp.inf), biased + info.minexp, 0).astype(jnp.int32)


def power_of_two(k: Array, dtype: jnp.dtype) -> Array:
    """2^k exactly, with k held to the range in which both 2^k and 2^-k are normal numbers."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(k, info.minexp, -info.minexp) + (1 - info.minexp)
    return jax.lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, dtype)


def scaled(x: Array, k: Array) -> Array:
    """`x * 2^k` exactly, for any integer k. Three factors span the whole range of a dtype."""
    third = k // 3
    for part in (third, third, k - 2 * third):
        x = x * power_of_two(part, x.dtype)
    return x


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Horner's rule, unrolled, with the highest power first."""
    total = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def decay(x: Array) -> Array:
    """exp(-|x|)."""
    x = -jnp.abs(x)
    if x.dtype != jnp.float32 or jax.typeof(x).weak_type:  # a bitcast would lose the weak type
        return jnp.exp(x)
    return jax.lax.platform_dependent(x, cpu=_exp_of_negative, default=jnp.exp)


# (exp(r) - 1 - r) / r^2, highest power first: minimax to 3e-9 of exp(r) for |r| <= log(2) / 2.
_EXP_POLYNOMIAL = (0.00138145598, 0.0083687357, 0.0416683899, 0.166665205, 0.499999934)
_LOG2_HIGH = 0.693359375  # 9 bits, so that its multiples are exact
_ROUNDER = 1.5 * 2**23  # in a sum with this, the last bit of a float32 is worth 1


def _exp_of_negative(x: Array) -> Array:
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
