"""Exponentials, logarithms and other transcendental functions."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax.ops.activations import sigmoid
from ferrax.rules import rule

_POSITIVE = {"x": (0, math.inf)}


@rule(grads={"x": lambda g, y: g * y}, formula="g * y", elementwise=True)
def exp(x: ArrayLike) -> Array:
    """The exponential.

    y = e^x.

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(exp(jnp.array([0.0, 1.0])), precision=3))
    [1.    2.718]
    """
    return jnp.exp(x)


@rule(grads={"x": lambda g, x: g / x}, formula="g / x", elementwise=True, domain=_POSITIVE)
def log(x: ArrayLike) -> Array:
    """The natural logarithm.

    y = ln(x), which is -inf at 0 and NaN below it.

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(log(jnp.array([1.0, 2.0])), precision=3))
    [0.    0.693]
    """
    return jnp.log(x)


# y + 1 would cancel in the left tail.
@rule(grads={"x": lambda g, x: g * jnp.exp(x)}, formula="g * exp(x)", elementwise=True)
def expm1(x: ArrayLike) -> Array:
    """exp(x) - 1, accurate near 0.

    Shapes: the result has the shape of `x`.

    >>> print(f"{expm1(1e-10):.3e}")
    1.000e-10
    """
    return jnp.expm1(x)


@rule(
    grads={"x": lambda g, x: g / (1 + x)},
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
    return 2 / math.sqrt(math.pi) * jnp.exp(-x * x)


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


def _logaddexp_slope(a: Array, b: Array) -> Array:
    """exp(a) / (exp(a) + exp(b)): 0 if a is -inf, and a half if both are +inf."""
    gap = jnp.where(jnp.isinf(a) & (a == b), jnp.minimum(a, 0), a - b)
    # The exponential magnifies the rounding error of a - b. Knuth's two-sum recovers that error,
    # and the second factor of the result corrects for it to first order.
    part = gap - a
    rounding_error = jax.lax.stop_gradient((a - (gap - part)) - (b + part))
    correction = jnp.where(jnp.abs(rounding_error) < 1, rounding_error, 0)
    return sigmoid(gap) * (1 + correction * sigmoid(-gap))


@rule(
    grads={
        "a": lambda g, a, b: g * _logaddexp_slope(a, b),
        "b": lambda g, a, b: g * _logaddexp_slope(b, a),
    },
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
