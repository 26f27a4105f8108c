"""Float32 functions that are built from arithmetic and a given exponential, to a few ULP."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.kernels.portable.numerics import polynomial, scaled

_Function = Callable[[Array], Array]

LOG2_HIGH = 0.693359375  # 9 bits of log(2), so that its multiples are exact
LOG2_LOW = -2.1219444005469057e-4  # the rest of it


def expm1(x: Array, exp: _Function) -> Array:
    taylor = x + x * x * polynomial([1 / math.factorial(n) for n in range(11, 1, -1)], x)
    return jnp.copysign(jnp.where(jnp.abs(x) < 1, taylor, exp(x) - 1), x)  # for -0


def tanh(x: Array, exp: _Function) -> Array:
    e = expm1(2 * jnp.minimum(jnp.abs(x), 20), exp)
    return jnp.copysign(jnp.where(jnp.abs(x) > 20, 1, jnp.minimum(e / (e + 2), 1)), x)


def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, jnp.int32)


def _from_bits(bits: Array) -> Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _split(x: Array) -> tuple[Array, Array]:
    """Returns `(f, k)` with x = (1 + f) * 2^k exactly, and 1 + f from sqrt(1 / 2) to sqrt(2)."""
    k = (_bits(x) - np.float32(math.sqrt(0.5)).view(np.int32)) >> 23
    return _from_bits(_bits(x) - (k << 23)) - 1, k.astype(jnp.float32)


def _log1p_near_zero(f: Array) -> Array:
    """2 * atanh(s) with s = f / (2 + f), for f from -1 / 2 to 1.

    The first term, 2 * s, is written as f - s * f, so that the division's error counts for less.
    """
    s = f / (2 + f)
    return f - s * (f - s * s * polynomial([2 / n for n in range(15, 1, -2)], s * s))


def _log(x: Array, f: Array, k: Array) -> Array:
    """log(x), for x = (1 + f) * 2^k."""
    value = k * LOG2_HIGH + (k * LOG2_LOW + _log1p_near_zero(f))
    limit = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), value, limit)


def log(x: Array) -> Array:
    return _log(x, *_split(x))


def log1p(x: Array) -> Array:
    is_near, (f, k) = (x > -0.5) & (x < 1), _split(1 + x)  # where rounding 1 + x would lose digits
    return jnp.copysign(_log(1 + x, jnp.where(is_near, x, f), jnp.where(is_near, 0, k)), x)


def _positive_power(x: Array, p: Array, exp: _Function) -> Array:
    """2^(p * k) * (1 + f)^p. The product p * k is kept exact, as the result magnifies its error."""
    f, k = _split(x)
    fraction = _log1p_near_zero(f) / math.log(2)
    size = p * (k + fraction)
    high = _from_bits(_bits(p) & -(2**12))
    whole = jnp.round(jnp.clip(size, -200, 200))
    rest = (high * k - whole) + ((p - high) * k + p * fraction)
    value = scaled(exp(rest * math.log(2)), whole.astype(jnp.int32))
    is_extreme = (jnp.abs(size) > 200) | (x == 0) | (x == jnp.inf)
    return jnp.where(is_extreme, jnp.where((x > 1) == (p > 0), jnp.inf, 0), value)


def power(x: Array, p: Array, exp: _Function) -> Array:
    """x^p, with the special cases of C's `pow`."""
    y = jnp.where(jnp.abs(x) == 1, 1, _positive_power(jnp.abs(x), p, exp))
    is_whole = p == jnp.floor(p)
    y = jnp.where(jnp.signbit(x) & is_whole & (p / 2 != jnp.floor(p / 2)), -y, y)
    is_undefined = jnp.isnan(x) | jnp.isnan(p) | ((x < 0) & jnp.isfinite(x) & ~is_whole)
    return jnp.where((p == 0) | (x == 1), 1, jnp.where(is_undefined, jnp.nan, y))


_LAST = 14  # past this the tail is 0 in float32
# P(-|x|) * exp(x^2 / 2) / (1 - u) in u = |x| / (4 + |x|), highest power first: minimax to 2e-7.
_TAIL_POLYNOMIAL = (
    *(-0.0162314475, 0.0851010904, -0.144056082, 0.0226358697, 0.160288319),
    *(0.0778532177, -0.798563719, 1.30849123, -1.09576976, 0.5),
)


def normal_cdf(x: Array, exp: _Function) -> Array:
    t = 1 / (4 + jnp.abs(x))
    u = jnp.minimum(jnp.abs(x), _LAST) * t  # a polynomial in t would magnify its rounding near 0
    tail = exp(-jnp.abs(x * x / 2)) * (4 * t * polynomial(_TAIL_POLYNOMIAL, u))
    return jnp.where(x > 0, 1 - tail, tail)
