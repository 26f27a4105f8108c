"""Variance, standard deviation and norm.

Each row is first scaled by a power of two, called `unit`, that brings its largest magnitude near 1.
Its squares then neither overflow nor underflow.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.axes import Axis, axes_of, count, dropped, kept, reduction_samples
from ferrax.kernels.portable.moments import frame_of
from ferrax.kernels.portable.numerics import exponent, scaled, times, unit_for
from ferrax.rules import rule
from ferrax.rules.contexts import in_rewritten_code


def _degrees_of_freedom(x: Array, axis: Axis, ddof: int) -> float:
    """n - ddof, or NaN if that is not positive, as in `jnp.var`."""
    return count(x, axis) - ddof if count(x, axis) > ddof else jnp.nan


def _scaled_deviations(x: Array, axis: Axis) -> tuple[Array, Array]:
    """Returns `(x - mean) * unit` and `unit`."""
    frame = frame_of(x, axis)
    return frame.center(x), frame.unit


def _sum_of_squares(u: Array, axis: Axis) -> Array:
    return jnp.sum(jnp.square(u), axis, keepdims=True)


def _direction(u: Array, axis: Axis) -> Array:
    """u / |u|, and 0 at the origin. In rewritten code it is NaN there, as in JAX."""
    squares = _sum_of_squares(u, axis)
    at_origin = jnp.nan if in_rewritten_code.value else 0
    return jnp.where(squares == 0, at_origin, u / jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _var(x: Array, axis: Axis, keepdims: bool, ddof: int) -> Array:
    u, unit = _scaled_deviations(x, axis)
    k = 1 - exponent(unit)  # 1 / unit is 2^k, whose square may overflow or underflow
    return dropped(
        scaled(_sum_of_squares(u, axis) / _degrees_of_freedom(x, axis, ddof), 2 * k), axis, keepdims
    )


def _var_grad(g: Array, x: Array, axis: Axis, keepdims: bool, ddof: int) -> Array:
    u, unit = _scaled_deviations(x, axis)
    return times(kept(g, x, axis, keepdims), u * (2 / _degrees_of_freedom(x, axis, ddof))) / unit


@rule(
    grads={"x": _var_grad},
    value=_var,
    formula="2 * g * (x - mean) / (n - ddof)",
    validate=axes_of,
    samples=[*reduction_samples([1e4, 1e4 + 1, 1e4 + 3], [1.0, 1.0]), {"x": (5,), "ddof": 1}],
)
def var(x: ArrayLike, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Array:
    """The variance over `axis`: the sum of squared deviations over n - ddof.

    y = sum((x - mean(x))^2) / (n - ddof).

    Shapes: the result has the shape of `x` without the axes in `axis`, by default all of them.
    `keepdims` keeps those axes at size 1.

    >>> x = jnp.array([1.0, 5.0])
    >>> print(var(x), var(x, ddof=1))
    4.0 8.0
    """
    return jnp.var(x, axis, ddof=ddof, keepdims=keepdims)


def _std(x: Array, axis: Axis, keepdims: bool, ddof: int) -> Array:
    u, unit = _scaled_deviations(x, axis)
    return dropped(
        jnp.sqrt(_sum_of_squares(u, axis) / _degrees_of_freedom(x, axis, ddof)) / unit,
        axis,
        keepdims,
    )


def _std_grad(g: Array, x: Array, axis: Axis, keepdims: bool, ddof: int) -> Array:
    slope = (
        _direction(_scaled_deviations(x, axis)[0], axis) / _degrees_of_freedom(x, axis, ddof) ** 0.5
    )
    return times(kept(g, x, axis, keepdims), slope)


@rule(
    grads={"x": _std_grad},
    value=_std,
    formula="g * (x - mean) / ((n - ddof) * y), and 0 where y is 0",
    validate=axes_of,
    samples=[*reduction_samples([1e4, 1e4 + 1, 1e4 + 3], [1.0, 1.0]), {"x": (5,), "ddof": 1}],
)
def std(x: ArrayLike, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Array:
    """The standard deviation over `axis`. Where all elements are equal, the gradient is 0.

    y = sqrt(sum((x - mean(x))^2) / (n - ddof)).

    Shapes: the result has the shape of `x` without the axes in `axis`, by default all of them.
    `keepdims` keeps those axes at size 1.

    >>> print(std(jnp.array([1.0, 5.0])))
    2.0
    """
    return jnp.std(x, axis, ddof=ddof, keepdims=keepdims)


def _max_abs_and_scale(x: Array, axis: Axis) -> tuple[Array, Array]:
    """The largest magnitude in each row, and the power of two that brings it near 1."""
    peak = jnp.max(jnp.abs(jax.lax.stop_gradient(x)), axis, keepdims=True, initial=0)
    return peak, unit_for(exponent(peak), x.dtype)


def _norm(x: Array, axis: Axis, keepdims: bool) -> Array:
    _, unit = _max_abs_and_scale(x, axis)
    return dropped(jnp.sqrt(_sum_of_squares(x * unit, axis)) / unit, axis, keepdims)


def _norm_grad(g: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    peak, unit = _max_abs_and_scale(x, axis)
    u = jnp.where(jnp.isinf(peak), jnp.where(jnp.isinf(x), jnp.sign(x), 0), x * unit)
    return times(kept(g, x, axis, keepdims), _direction(u, axis))


@rule(
    grads={"x": _norm_grad},
    value=_norm,
    formula="g * x / y, and 0 at the origin",
    validate=axes_of,
    samples=reduction_samples([0.0, 0.0], [3e-30, 4e-30], [3e30, 4e30]),
)
def norm(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The Euclidean norm over `axis`. At the origin the gradient is 0.

    y = sqrt(sum(x^2)).

    Shapes: the result has the shape of `x` without the axes in `axis`, by default all of them.
    `keepdims` keeps those axes at size 1.

    >>> print(norm(jnp.array([3.0, 4.0])), jax.grad(norm)(jnp.zeros(2)))
    5.0 [0. 0.]
    """
    return jnp.sqrt(jnp.sum(jnp.square(x), axis, keepdims=keepdims))
