"""Exponentials, logarithms and other transcendental functions."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.portable import accurate
from ferrax.kernels.portable.numerics import polynomial
from ferrax.kernels.portable.series import LOG2_HIGH, LOG2_LOW
from ferrax.ops.activations import sigmoid
from ferrax.rules import rule

_POSITIVE = {"x": (0, math.inf)}


@rule(grads={"x": lambda g, y: g * y}, value=accurate.exp, formula="g * y", elementwise=True)
def exp(x: ArrayLike) -> Array:
    """The exponential.

    y = e^x.

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(exp(jnp.array([0.0, 1.0])), precision=3))
    [1.    2.718]
    """
    return jnp.exp(x)


@rule(
    grads={"x": lambda g, x: accurate.divide(g, x)},
    value=lambda x: accurate.log(x),
    formula="g / x",
    elementwise=True,
    domain=_POSITIVE,
)
def log(x: ArrayLike) -> Array:
    """The natural logarithm.

    y = ln(x), which is -inf at 0 and NaN below it.

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(log(jnp.array([1.0, 2.0])), precision=3))
    [0.    0.693]
    """
    return jnp.log(x)


# y + 1 would cancel in the left tail.
@rule(
    grads={"x": lambda g, x: g * accurate.exp(x)},
    value=lambda x: accurate.expm1(x),
    formula="g * exp(x)",
    elementwise=True,
)
def expm1(x: ArrayLike) -> Array:
    """exp(x) - 1, accurate near 0.

    Shapes: the result has the shape of `x`.

    >>> print(f"{expm1(1e-10):.3e}")
    1.000e-10
    """
    return jnp.expm1(x)


@rule(
    grads={"x": lambda g, x: accurate.divide(g, 1 + x)},
    value=lambda x: accurate.log1p(x),
    formula="g / (1 + x)",
    elementwise=True,
    domain={"x": (-1, math.inf)},
)
def log1p(x: ArrayLike) -> Array:
    """log(1 + x), accurate near 0.

    Shapes: the result has the shape of `x`.

    >>> print(f"{log1p(1e-10):.3e}")
    1.000e-10
    """
    return jnp.log1p(x)


@rule(grads={"x": lambda g, x: g * jnp.cos(x)}, formula="g * cos(x)", elementwise=True)
def sin(x: ArrayLike) -> Array:
    """The sine.

    y = sin(x), with x in radians.

    Shapes: the result has the shape of `x`.

    >>> print(f"{sin(math.pi / 6):.4f}")
    0.5000
    """
    return jnp.sin(x)


@rule(grads={"x": lambda g, x: -g * jnp.sin(x)}, formula="-g * sin(x)", elementwise=True)
def cos(x: ArrayLike) -> Array:
    """The cosine.

    y = cos(x), with x in radians.

    Shapes: the result has the shape of `x`.

    >>> print(f"{cos(math.pi / 3):.4f}")
    0.5000
    """
    return jnp.cos(x)


def _erf_slope(x: Array) -> Array:
    x = jnp.clip(x, -100, 100)  # otherwise the second derivative is inf * 0 at infinity
    return 2 / math.sqrt(math.pi) * accurate.exp(-x * x)


@rule(
    grads={"x": lambda g, x: g * _erf_slope(x)},
    formula="g * 2 / sqrt(pi) * exp(-x^2)",
    elementwise=True,
)
def erf(x: ArrayLike) -> Array:
    """The error function.

    y = 2 / sqrt(pi) times the integral of exp(-t^2) from 0 to x.

    Shapes: the result has the shape of `x`.

    >>> print(f"{erf(1.0):.4f}")
    0.8427
    """
    return jax.lax.erf(x)


def _logaddexp(a: Array, b: Array) -> Array:
    excess = accurate.log1p(accurate.exp(-jnp.abs(a - b)))
    return jnp.where(jnp.isnan(a - b), a + b, jnp.maximum(a, b) + excess)


def _gap(a: Array, b: Array) -> tuple[Array, Array]:
    """a - b and its rounding error, by Knuth's two-sum. Two of +inf tie, and two of -inf lose."""
    gap = jnp.where(jnp.isinf(a) & (a == b), jnp.minimum(a, 0), a - b)
    part = gap - a
    rounding_error = jax.lax.stop_gradient((a - (gap - part)) - (b + part))
    return gap, jnp.where(jnp.abs(rounding_error) < 1, rounding_error, 0)


def _logaddexp_slope(a: Array, b: Array) -> Array:
    """exp(a) / (exp(a) + exp(b)). The exponential magnifies the rounding error of a - b, so the
    second factor corrects for it to first order."""
    gap, error = _gap(a, b)
    return sigmoid(gap) * (1 + error * sigmoid(-gap))


@rule(
    grads={
        "a": lambda g, a, b: g * _logaddexp_slope(a, b),
        "b": lambda g, a, b: g * _logaddexp_slope(b, a),
    },
    value=_logaddexp,
    formula="a: g * sigmoid(a - b); b: g * sigmoid(b - a)",
    elementwise=True,
)
def logaddexp(a: ArrayLike, b: ArrayLike) -> Array:
    """log(exp(a) + exp(b)).

    Shapes: `a` and `b` broadcast to the shape of the result.

    >>> print(f"{logaddexp(1000.0, 1000.0):.2f}")
    1000.69
    """
    return jnp.logaddexp(a, b)


def _logaddexp2(a: Array, b: Array) -> Array:
    excess = accurate.log1p(accurate.exp2(-jnp.abs(a - b))) * (1 / math.log(2))
    return jnp.where(jnp.isnan(a - b), a + b, jnp.maximum(a, b) + excess)


def _logaddexp2_slope(a: Array, b: Array) -> Array:
    """sigmoid(log(2) * (a - b)), with that product as an exact part and a small rest."""
    gap, error = _gap(a, b)
    whole = jnp.round(jnp.clip(jax.lax.stop_gradient(gap), -2000, 2000))
    rest = whole * LOG2_LOW + ((gap - whole) + error) * math.log(2)
    return _logaddexp_slope(whole * LOG2_HIGH, -rest)


@rule(
    grads={
        "a": lambda g, a, b: g * _logaddexp2_slope(a, b),
        "b": lambda g, a, b: g * _logaddexp2_slope(b, a),
    },
    value=_logaddexp2,
    formula="a: g * sigmoid(log(2) * (a - b)); b: g * sigmoid(log(2) * (b - a))",
    elementwise=True,
)
def logaddexp2(a: ArrayLike, b: ArrayLike) -> Array:
    """log2(2^a + 2^b).

    Shapes: `a` and `b` broadcast to the shape of the result.

    >>> print(f"{logaddexp2(1000.0, 1000.0):.2f}")
    1001.00
    """
    return jnp.logaddexp2(a, b)


# The Taylor series of sinc'(x) / x in x^2. These terms reach float64's precision for |x| < 1 / 2.
_SINC_SERIES = [
    (-1) ** k * 2 * k * math.pi ** (2 * k) / math.factorial(2 * k + 1) for k in range(11, 0, -1)
]


def _angle(x: Array) -> Array:
    """pi * x less its whole turns, which are taken out first, while that is exact."""
    return math.pi * jnp.where(jnp.isinf(x), 0, x - 2 * jnp.round(x / 2))


def _sinc(x: Array) -> Array:
    is_small = jnp.abs(x) < 0.5
    large = jnp.where(is_small, 1, x)
    return jnp.where(is_small, jnp.sinc(x), jnp.sin(_angle(large)) / (math.pi * large))


def _sinc_slope(x: Array) -> Array:
    is_small = jnp.abs(x) < 0.5  # where the closed form would cancel
    small, large = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    closed_form = (jnp.cos(_angle(large)) - _sinc(large)) / large
    return jnp.where(is_small, small * polynomial(_SINC_SERIES, small * small), closed_form)


@rule(
    grads={"x": lambda g, x: g * _sinc_slope(x)},
    value=_sinc,
    formula="g * (cos(pi * x) - y) / x, and its series near 0",
    elementwise=True,
)
def sinc(x: ArrayLike) -> Array:
    """sin(pi * x) / (pi * x), and 1 at 0.

    Shapes: the result has the shape of `x`.

    >>> print(f"{sinc(0.5):.4f}")
    0.6366
    """
    return jnp.sinc(x)


def _bessel(order: int, x: Array) -> Array:
    """I0(x) or I1(x). Below 8, JAX's approximations are off by a dozen roundings, and the Taylor
    series reaches float64's precision in 23 terms."""
    is_small = jnp.abs(x) < 8
    small, large = jnp.where(is_small, x, 0), jnp.clip(jnp.where(is_small, 8, x), -2000, 2000)
    terms = [1 / (4**k * math.factorial(k) * math.factorial(k + order)) for k in range(23)]
    series = polynomial(terms[::-1], small * small) * (small / 2 if order else 1)
    root = accurate.exp(jnp.abs(large) / 2)  # exp(|x|) would overflow before the result does
    scaled = (jax.lax.bessel_i1e if order else jax.lax.bessel_i0e)(large)
    return jnp.where(is_small, series, scaled * root * root)


@rule(
    grads={"x": lambda g, x: g * _bessel(1, x)},
    value=lambda x: _bessel(0, x),
    formula="g * I1(x)",
    elementwise=True,
)
def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 0.

    y = the sum over k of (x / 2)^(2k) / k!^2.

    Shapes: the result has the shape of `x`.

    >>> print(f"{i0(1.0):.4f}")
    1.2661
    """
    return jnp.i0(x)
