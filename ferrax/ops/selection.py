"""Ops that select one of their arguments or its negative: abs, maximum, minimum and clip."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax.rules import rule

_TIES = [{"a": [1.0, 0.0, -2.0], "b": [1.0, 0.0, 3.0]}]


@rule(
    grads={"x": lambda g, x: jnp.where(x > 0, g, jnp.where(x < 0, -g, 0))},
    formula="g * sign(x)",
    elementwise=True,
    integers=True,
    kinks={"x": [0]},
)
def abs(x: ArrayLike) -> Array:
    """|x|. The slope at 0 is 0.

    Shapes: the result has the shape of `x`.

    >>> print(abs(jnp.array([-2.0, 0.0, 3.0])))
    [2. 0. 3.]
    """
    return jnp.abs(x)


def _if_larger(g: Array, a: Array, b: Array) -> Array:
    return jnp.where(a > b, g, jnp.where(a == b, g / 2, 0))


@rule(
    grads={"a": lambda g, a, b: _if_larger(g, a, b), "b": lambda g, a, b: _if_larger(g, b, a)},
    formula="g for the larger, and half each at a tie",
    elementwise=True,
    integers=True,
    samples=_TIES,
)
def maximum(a: ArrayLike, b: ArrayLike) -> Array:
    """The larger of a and b.

    y = a if a > b, else b. A NaN in either gives NaN.

    Shapes: `a` and `b` broadcast to the shape of the result.

    >>> print(maximum(jnp.array([1.0, 5.0]), 2.0))
    [2. 5.]
    """
    return jnp.maximum(a, b)


@rule(
    grads={"a": lambda g, a, b: _if_larger(g, b, a), "b": lambda g, a, b: _if_larger(g, a, b)},
    formula="g for the smaller, and half each at a tie",
    elementwise=True,
    integers=True,
    samples=_TIES,
)
def minimum(a: ArrayLike, b: ArrayLike) -> Array:
    """The smaller of a and b.

    y = a if a < b, else b. A NaN in either gives NaN.

    Shapes: `a` and `b` broadcast to the shape of the result.

    >>> print(minimum(jnp.array([1.0, 5.0]), 2.0))
    [1. 2.]
    """
    return jnp.minimum(a, b)


def _where_clipped(x: Array, min: Array | None, max: Array | None) -> tuple[Array, Array]:
    """Masks of where the result is `min` and where it is `max`. If min > max, it is `max`."""
    lower = -jnp.inf if min is None else min
    above = jnp.maximum(x, lower) > (jnp.inf if max is None else max)
    return (x < lower) & ~above, above


@rule(
    grads={
        "x": lambda g, x, min, max: jnp.where(jnp.logical_or(*_where_clipped(x, min, max)), 0, g),
        "min": lambda g, x, min, max: jnp.where(_where_clipped(x, min, max)[0], g, 0),
        "max": lambda g, x, min, max: jnp.where(_where_clipped(x, min, max)[1], g, 0),
    },
    formula="x: g if min <= x <= max, else 0; a bound: g where x is past it",
    elementwise=True,
    integers=True,
    samples=[{"x": [-2.0, -1.0, 0.0, 1.0, 2.0], "min": -1.0, "max": 1.0}, {"x": (6,), "max": 0.5}],
)
def clip(x: ArrayLike, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """x limited to the range from `min` to `max`. The slope is 1 on the bounds.

    y = minimum(maximum(x, min), max). A bound of None is not applied.

    Shapes: `x`, `min` and `max` broadcast to the shape of the result.

    >>> print(clip(jnp.array([-2.0, 0.5, 3.0]), 0.0, 1.0))
    [0.  0.5 1. ]
    """
    return jnp.clip(x, min, max)
