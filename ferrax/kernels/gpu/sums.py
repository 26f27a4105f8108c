"""Reductions that find several results in one pass. A CPU would add their terms one by one, and
lose digits.

For want of shared memory, XLA fuses at most two sums over leading axes, such as batch normalization
takes, and it often leaves even two apart.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.kernels.portable.numerics import with_tangents_of

_LARGE = 2.0**48  # the sum of 2^31 squares below this fits a float32
_MEAN_UNIT = 2.0**-34  # in this unit, so does the sum of 2^32 deviations of any size


def _reduce_pair(
    pair: Sequence[Array], axes: tuple[int, ...], add_second: Callable[[Array, Array], Array]
) -> list[Array]:
    def add(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        return [a[0] + b[0], add_second(a[1], b[1])]

    sums = jax.lax.reduce(list(pair), [np.zeros((), v.dtype) for v in pair], add, axes)
    return [jnp.expand_dims(v, axes) for v in sums]


def two_sums(a: Array, b: Array, axes: tuple[int, ...]) -> list[Array]:
    """The sums of two arrays over `axes`, which stay at size 1."""
    return with_tangents_of(
        lambda *pair: [jnp.sum(v, axes, keepdims=True) for v in pair],
        lambda *pair: _reduce_pair(pair, axes, jnp.add),
    )(a, b)


def deviation_sums(x: Array, pivot: Array, axes: tuple[int, ...], small: float) -> list[Array]:
    """The sums of d^2, (d * small)^2, d and d * small, for d = x - pivot in float32.

    Both sums of squares travel in one number. If that is negative, a deviation was large, and it
    is minus the second sum. The first is then returned as infinite.
    """

    def add_squares(a: Array, b: Array) -> Array:
        low, high = jnp.minimum(a, b), jnp.maximum(a, b)
        return jnp.where((low < 0) & (high > 0), low - _shrunk(high, small), a + b)

    # Where XLA sees both factors, it takes a constant one out of a difference or a square.
    one = jnp.where(jnp.isnan(pivot), jnp.nan, 1)
    shrunk = x * (one * _MEAN_UNIT) - pivot * (one * _MEAN_UNIT)
    is_large = jnp.abs(shrunk) > _LARGE * _MEAN_UNIT
    squares = jnp.square(shrunk * jnp.where(is_large, small / _MEAN_UNIT, 1 / _MEAN_UNIT))
    first, second = _reduce_pair(
        [shrunk, jnp.where(is_large, -squares, squares)], axes, add_squares
    )
    return [
        jnp.where(second < 0, jnp.inf, second),
        jnp.where(second < 0, -second, _shrunk(second, small)),
        first / _MEAN_UNIT,
        first * (small / _MEAN_UNIT),
    ]


def _shrunk(squares: Array, small: float) -> Array:
    """`squares * small^2`. That factor is 0 in float32, so its halves must not meet."""
    return jnp.abs(squares * small) * small


def peak_and_sum(x: Array, counted: Array | bool, *beside: Array) -> tuple[Array, ...]:
    """Each row's maximum, the sum of exp(x - maximum) over its counted entries, and the entry of
    each array `beside` at that maximum.

    Partial sums are rescaled whenever their maxima meet, so the row is read only once.
    """

    def merge(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        scale = jnp.exp(jnp.where(a[0] == b[0], 0, -jnp.abs(a[0] - b[0])))  # infinities may tie
        first = (a[0] > b[0]) | jnp.isnan(a[0])
        total = jnp.where(first, a[1] + scale * b[1], b[1] + scale * a[1])
        others = (jnp.where(first, u, v) for u, v in zip(a[2:], b[2:], strict=True))
        return [jnp.maximum(a[0], b[0]), total, *others]

    operands = [x, (counted & (x != -jnp.inf)).astype(x.dtype), *beside]
    nothing = [np.array(-np.inf, x.dtype), *(np.zeros((), v.dtype) for v in operands[1:])]
    return tuple(jax.lax.reduce(operands, nothing, merge, (x.ndim - 1,)))
