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
    pair: Sequence[Array], axes: tuple[int, ...], add: Callable[..., list[Array]]
) -> list[Array]:
    sums = jax.lax.reduce(list(pair), [np.zeros((), v.dtype) for v in pair], add, axes)
    return [jnp.expand_dims(v, axes) for v in sums]


def two_sums(a: Array, b: Array, axes: tuple[int, ...]) -> list[Array]:
    """The sums of two arrays over `axes`, which stay at size 1."""
    return with_tangents_of(
        lambda *pair: [jnp.sum(v, axes, keepdims=True) for v in pair],
        lambda *pair: _reduce_pair(pair, axes, lambda a, b: [a[0] + b[0], a[1] + b[1]]),
    )(a, b)


def deviation_sums(x: Array, pivot: Array, axes: tuple[int, ...], small: float) -> list[Array]:
    """The sums of d^2, (d * small)^2, d and d * small, for d = x - pivot in float32.

    The four travel as two numbers, the sum of d and that of d^2. Once a deviation is large, they
    are scaled down to the sums of d * _MEAN_UNIT and of -(d * small)^2, which the negative sign
    marks. The sum of d^2 is then returned as infinite.
    """

    def scaled_down(first: Array, second: Array) -> list[Array]:
        return [
            jnp.where(second < 0, first, first * _MEAN_UNIT),
            jnp.where(second < 0, second, -_shrunk(second, small)),
        ]

    def add(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        is_large = (a[1] < 0) | (b[1] < 0)
        parts = zip(a, b, scaled_down(*a), scaled_down(*b), strict=True)
        return [jnp.where(is_large, c + d, a + b) for a, b, c, d in parts]

    # Where XLA sees both factors, it takes a constant one out of a difference or a square.
    one = jnp.where(jnp.isnan(pivot), jnp.nan, 1)
    shrunk = x * (one * _MEAN_UNIT) - pivot * (one * _MEAN_UNIT)
    large_squares = jnp.square(shrunk * (one * (small / _MEAN_UNIT)))
    # The two tests agree. If they were one, XLA would write its result to memory.
    deviations = jnp.where(jnp.abs(x - pivot) > _LARGE, shrunk, x - pivot)
    is_large = jnp.abs(shrunk) > _LARGE * _MEAN_UNIT
    squares = jnp.where(is_large, -large_squares, jnp.square(x - pivot))
    first, second = _reduce_pair([deviations, squares], axes, add)
    small_first, small_second = scaled_down(first, second)
    return [
        jnp.where(second < 0, jnp.inf, second),
        -small_second,
        jnp.where(second < 0, first / _MEAN_UNIT, first),
        small_first * (small / _MEAN_UNIT),
    ]


def _shrunk(squares: Array, small: float) -> Array:
    """`squares * small^2`. That factor is 0 in float32, so its halves must not meet."""
    return jnp.abs(squares * small) * small
