"""Powers and roots.

The gradient formulas recompute y from x, and XLA merges that with the forward pass. Where the
cotangent is 0, a second derivative can then replace x and so avoid a pole. It could not do so with
a saved y, which has already been evaluated at the pole.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.portable import accurate
from ferrax.kernels.portable.numerics import times
from ferrax.rules import rule
from ferrax.rules.arrays import is_float

_POSITIVE = {"x": (0, math.inf)}


@rule(grads={"x": lambda g, x: 2 * (g * x)}, formula="2 * g * x", elementwise=True, integers=True)
def square(x: ArrayLike) -> Array:
    """x^2.

    Shapes: the result has the shape of `x`.

    >>> print(square(jnp.array([-3.0, 2.0])))
    [9. 4.]
    """
    return jnp.square(x)


def _sqrt_grad(g: Array, x: Array) -> Array:
    return g / (2 * jnp.abs(sqrt(x)))  # without abs, x = -0 would give the slope -inf


@rule(
    grads={"x": _sqrt_grad},
    formula="g / (2 * y)",
    elementwise=True,
    domain=_POSITIVE,
)
def sqrt(x: ArrayLike) -> Array:
    """The square root. The slope at 0 is infinite, but a zero cotangent still gives 0.

    y = x^(1/2).

    Shapes: the result has the shape of `x`.

    >>> print(sqrt(9.0), jax.grad(sqrt)(0.0), jax.grad(lambda x: 0 * sqrt(x))(0.0))
    3.0 inf 0.0
    """
    return jnp.sqrt(x)


def _rsqrt_grad(g: Array, x: Array) -> Array:
    return (g * (-rsqrt(x) / 2)) / x


@rule(
    grads={"x": _rsqrt_grad},
    formula="-g * y / (2 * x)",
    elementwise=True,
    domain=_POSITIVE,
)
def rsqrt(x: ArrayLike) -> Array:
    """1 / sqrt(x).

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(rsqrt(jnp.array([4.0, 16.0])), precision=3))
    [0.5  0.25]
    """
    return jax.lax.rsqrt(x)


def _reciprocal_grad(g: Array, x: Array) -> Array:
    return -(g * reciprocal(x)) * reciprocal(x)


@rule(
    grads={"x": _reciprocal_grad},
    formula="-g * y^2",
    elementwise=True,
)
def reciprocal(x: ArrayLike) -> Array:
    """1 / x.

    Shapes: the result has the shape of `x`.

    >>> print(reciprocal(jnp.array([2.0, -4.0])))
    [ 0.5  -0.25]
    """
    return jnp.reciprocal(x)


def _validate_power(x: ArrayLike, p: ArrayLike) -> None:
    both_integers = not (is_float(x) or is_float(p))
    if both_integers and not isinstance(p, jax.core.Tracer) and np.any(np.less(p, 0)):
        raise TypeError("integers cannot be raised to negative powers. Make x or p a float.")


def _base_slope(x: Array, p: Array) -> Array:
    """p * x^(p - 1), corrected for the rounding error of p - 1, which log(x) magnifies."""
    whole = jnp.round(p)
    lost = (p - whole) - ((p - 1) - (whole - 1))
    error = jax.lax.stop_gradient(jnp.where(lost == 0, 0, lost * accurate.log(jnp.abs(x))))
    power = pow(x, p - 1)
    slope = times(p, power) * (1 + jnp.where(jnp.abs(error) < 1, error, 0))
    overflows = jnp.isinf(power) & (x != 0) & (jnp.abs(p) < 1)  # p * power may still be finite
    return jnp.where(overflows, p * pow(x, p) / jnp.where(overflows, x, 1), slope)


def _exponent_slope(x: Array, p: Array, y: Array) -> Array:
    """y * log(x), which tends to 0 wherever y does."""
    flat = ((x == 0) & (p >= 0)) | (jnp.isinf(x) & (p < 0))
    return y * accurate.log(jnp.where(flat, 1, x))


@rule(
    grads={
        "x": lambda g, x, p: g * _base_slope(x, p),
        "p": lambda g, x, p, y: g * _exponent_slope(x, p, y),
    },
    value=lambda x, p: accurate.power(x, p),
    formula="x: g * p * x^(p - 1), and 0 if p is 0; p: g * y * log(x), and 0 if x is 0",
    elementwise=True,
    integers=True,
    validate=_validate_power,
    domain=_POSITIVE,
    samples=[{"x": [-2.0, 0.0, 3.0], "p": 3}, {"x": [0.0, 2.0], "p": 0}],
)
def pow(x: ArrayLike, p: ArrayLike) -> Array:
    """x^p.

    Shapes: `x` and `p` broadcast to the shape of the result.

    >>> print(pow(jnp.array([-2.0, 3.0]), 3))
    [-8. 27.]
    """
    return jnp.power(x, p)
