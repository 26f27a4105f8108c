"""Sums, means and extremes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.axes import Axis, axes_of, count, kept, one_axis_or_flat, reduction_samples
from ferrax.kernels.portable.numerics import times
from ferrax.rules import rule


def _broadcast(g: Array, like: Any, axis: Axis, keepdims: bool) -> Array:
    return jnp.broadcast_to(kept(g, like, axis, keepdims), like.shape)


@rule(
    grads={"x": _broadcast},
    formula="g for every element",
    integers=True,
    validate=axes_of,
    samples=reduction_samples(),
)
def sum(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The sum over `axis`.

    y = x[0] + x[1] + ... + x[n - 1].

    Shapes: the result has the shape of `x` without the axes in `axis`, by default all of them.
    `keepdims` keeps those axes at size 1.

    >>> print(sum(jnp.array([[1.0, 2.0], [3.0, 4.0]]), axis=1))
    [3. 7.]
    """
    return jnp.sum(x, axis, keepdims=keepdims)


def _mean(x: Array, axis: Axis, keepdims: bool) -> Array:
    # The sum can overflow where the mean does not, but dividing first loses tiny values.
    plain = jnp.mean(x, axis, keepdims=keepdims)
    divided_first = jnp.sum(x / count(x, axis), axis, keepdims=keepdims)
    return jnp.where(jnp.isfinite(plain), plain, divided_first) if x.size else plain


@rule(
    grads={
        "x": lambda g, like, axis, keepdims: _broadcast(g, like, axis, keepdims) / count(like, axis)
    },
    value=_mean,
    formula="g / n for every element",
    validate=axes_of,
    samples=reduction_samples(),
)
def mean(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The mean over `axis`.

    y = sum(x) / n, for the n elements that are reduced.

    Shapes: the result has the shape of `x` without the axes in `axis`, by default all of them.
    `keepdims` keeps those axes at size 1.

    >>> print(mean(jnp.array([[1.0, 2.0], [3.0, 4.0]]), axis=1))
    [1.5 3.5]
    """
    return jnp.mean(x, axis, keepdims=keepdims)


def _cumsum_grad(g: Array, like: Any, axis: int | None) -> Array:
    return jax.lax.cumsum(g, 0 if axis is None else axis % g.ndim, reverse=True).reshape(like.shape)


@rule(
    grads={"x": _cumsum_grad},
    formula="the sum of g from each element to the end",
    integers=True,
    validate=one_axis_or_flat,
    samples=[{"x": (2, 3)}, {"x": (3, 3), "axis": 0}, {"x": (2, 5), "axis": -1}],
)
def cumsum(x: ArrayLike, axis: int | None = None) -> Array:
    """The running sum along `axis`, or along the flattened array.

    y[i] = x[0] + x[1] + ... + x[i].

    Shapes: the result has the shape of `x`, or is `(x.size,)` if `axis` is None.

    >>> print(cumsum(jnp.array([2.0, 3.0, 4.0])))
    [2. 5. 9.]
    """
    return jnp.cumsum(x, axis)


def _validate_not_empty(x: Array, axis: Axis) -> None:
    if count(x, axis) == 0:
        raise ValueError("an axis of size 0 has no extreme. Reduce over other axes.")


def _shared_by_ties(g: Array, x: Array, y: Array, axis: Axis, keepdims: bool) -> Array:
    g, y = (kept(v, x, axis, keepdims) for v in (g, y))
    ties = jnp.sum(x == y, axis, keepdims=True, dtype=g.dtype)
    others = jnp.where(jnp.isnan(y), times(g, jnp.where(jnp.isnan(y), jnp.nan, 0)), 0)
    return jnp.where(x == y, g / jnp.maximum(ties, 1), others)


@rule(
    grads={"x": _shared_by_ties},
    formula="g, shared equally among the largest elements",
    integers=True,
    validate=_validate_not_empty,
    samples=reduction_samples([1.0, 3.0, 3.0]),
)
def max(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The largest element over `axis`.

    y = max(x[0], ..., x[n - 1]). Tied elements share the gradient equally.

    Shapes: the result has the shape of `x` without the axes in `axis`, by default all of them.
    `keepdims` keeps those axes at size 1.

    >>> print(*jax.value_and_grad(max)(jnp.array([1.0, 3.0, 3.0])))
    3.0 [0.  0.5 0.5]
    """
    return jnp.max(x, axis, keepdims=keepdims)


@rule(
    grads={"x": _shared_by_ties},
    formula="g, shared equally among the smallest elements",
    integers=True,
    validate=_validate_not_empty,
    samples=reduction_samples([1.0, 3.0, 1.0]),
)
def min(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """The smallest element over `axis`.

    y = min(x[0], ..., x[n - 1]). Tied elements share the gradient equally.

    Shapes: the result has the shape of `x` without the axes in `axis`, by default all of them.
    `keepdims` keeps those axes at size 1.

    >>> print(*jax.value_and_grad(min)(jnp.array([1.0, 3.0, 1.0])))
    1.0 [0.5 0.  0.5]
    """
    return jnp.min(x, axis, keepdims=keepdims)
