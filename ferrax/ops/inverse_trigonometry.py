"""Inverse circular and hyperbolic functions.

1 - x^2 would cancel near 1, so it is factored. x^2 + 1 would overflow long before its root does.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.portable import accurate
from ferrax.kernels.portable.numerics import exponent, power_of_two
from ferrax.rules import rule

_WITHIN_ONE = {"x": (-1, 1)}


def _arcsin_slope(x: Array) -> Array:
    # Near 0 it is the derivative of the factored form that would cancel.
    return jax.lax.rsqrt(jnp.where(jnp.abs(x) < 0.5, 1 - x * x, (1 - x) * (1 + x)))


@rule(
    grads={"x": lambda g, x: g * _arcsin_slope(x)},
    formula="g / sqrt((1 - x) * (1 + x))",
    elementwise=True,
    domain=_WITHIN_ONE,
)
def arcsin(x: ArrayLike) -> Array:
    """The angle from -pi / 2 to pi / 2 whose sine is x.

    Shapes: the result has the shape of `x`.

    >>> print(f"{arcsin(0.5):.4f}")
    0.5236
    """
    return jnp.arcsin(x)


@rule(
    grads={"x": lambda g, x: -g * _arcsin_slope(x)},
    formula="-g / sqrt((1 - x) * (1 + x))",
    elementwise=True,
    domain=_WITHIN_ONE,
)
def arccos(x: ArrayLike) -> Array:
    """The angle from 0 to pi whose cosine is x.

    Shapes: the result has the shape of `x`.

    >>> print(f"{arccos(0.5):.4f}")
    1.0472
    """
    return jnp.arccos(x)


def _arcsinh_slope(x: Array) -> Array:
    is_large = jnp.abs(x) > 2.0**30  # where the 1 is below the rounding error, even in float64
    small, large = jnp.where(is_large, 0, x), jnp.where(is_large, x, 1)
    return jnp.where(is_large, accurate.divide(1, jnp.abs(large)), jax.lax.rsqrt(1 + small * small))


@rule(
    grads={"x": lambda g, x: g * _arcsinh_slope(x)}, formula="g / sqrt(1 + x^2)", elementwise=True
)
def arcsinh(x: ArrayLike) -> Array:
    """log(x + sqrt(x^2 + 1)), the inverse of sinh.

    Shapes: the result has the shape of `x`.

    >>> print(f"{jax.grad(arcsinh)(1e30):.2e}")
    1.00e-30
    """
    return jnp.arcsinh(x)


@rule(
    grads={"x": lambda g, x: g * (jax.lax.rsqrt(x - 1) * jax.lax.rsqrt(x + 1))},
    formula="g / (sqrt(x - 1) * sqrt(x + 1))",
    elementwise=True,
    domain={"x": (1, math.inf)},
)
def arccosh(x: ArrayLike) -> Array:
    """log(x + sqrt(x^2 - 1)), the inverse of cosh for x >= 1.

    Shapes: the result has the shape of `x`.

    >>> print(f"{arccosh(2.0):.4f}")
    1.3170
    """
    return jnp.arccosh(x)


def _over_squared_length(a: Array, b: Array) -> Array:
    """a / (a^2 + b^2), and 0 at infinity."""
    largest = jnp.maximum(jnp.abs(a), jnp.abs(b))
    unit, is_far = power_of_two(-exponent(largest), a.dtype), largest == jnp.inf
    a, b = jnp.where(is_far, 0, a * unit), jnp.where(is_far, 1, b * unit)
    return a / (a * a + b * b) * unit


@rule(
    grads={
        "a": lambda g, a, b: g * _over_squared_length(b, a),
        "b": lambda g, a, b: -g * _over_squared_length(a, b),
    },
    formula="a: g * b / (a^2 + b^2); b: -g * a / (a^2 + b^2)",
    elementwise=True,
    kinks={"a": [0]},
    samples=[{"a": [3e-30, 3e30, 1.0], "b": [4e-30, 4e30, -2.0]}],
)
def arctan2(a: ArrayLike, b: ArrayLike) -> Array:
    """The angle from -pi to pi of the point (b, a). At the origin the gradient is NaN.

    Shapes: `a` and `b` broadcast to the shape of the result.

    >>> print(f"{arctan2(1.0, -1.0):.4f}")
    2.3562
    """
    return jnp.arctan2(a, b)
