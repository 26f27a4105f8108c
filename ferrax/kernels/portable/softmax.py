"""The arithmetic that the softmax family and cross-entropy share.

Unless there is a mask, no entry is compared or selected. XLA's CPU back end fuses plain arithmetic
into the sums around it, but writes the result of a select to memory first, at four times the cost.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.axes import Axis
from ferrax.kernels.portable import accurate
from ferrax.rules.arrays import spread
from ferrax.rules.contexts import in_rewritten_code


def masked(x: Array, where: ArrayLike | None, fill: float = -jnp.inf) -> Array:
    return x if where is None else jnp.where(spread(where, jax.typeof(x)), x, fill)


def peak(x: Array, axis: Axis) -> Array:
    return jnp.max(jax.lax.stop_gradient(x), axis, keepdims=True, initial=-jnp.inf)


def shift(x: Array, axis: Axis) -> Array:
    """`x` less its peak. Entries at +inf give 0, and a row of -inf stays -inf."""
    largest = jnp.finfo(x.dtype).max
    return jnp.minimum(x, largest) - jnp.clip(peak(x, axis), -largest, largest)


def exp_below(x: Array, peak: Array) -> Array:
    """exp(x - peak). Entries at +inf give 1, and a row of -inf gives zeros."""
    largest = jnp.finfo(x.dtype).max
    return accurate.exp(jnp.minimum(x, largest) - jnp.clip(peak, -largest, largest))


def unless_overflowed(value: Array, peak: Array) -> Array:
    """`value` for each row. In rewritten code it is NaN where the `peak` is infinite, as in JAX.

    Such entries may be numbers that have overflowed, and nothing tells which is the largest.
    """
    return jnp.where(jnp.isinf(peak), jnp.nan, value) if in_rewritten_code.value else value


def _sum(x: Array, axis: Axis) -> Array:
    return jnp.sum(x, axis, keepdims=True)


def nonzero(total: Array) -> Array:
    """A row's sum of exponentials, kept above 0 for an empty row. It may be far below 1: XLA
    computes an entry again for each reader, maybe rounded otherwise, so none need be the peak."""
    return jnp.maximum(total, jnp.finfo(total.dtype).tiny)


def log_total(shifted: Array, axis: Axis) -> Array:
    """log(sum(exp(shifted))), keeping the terms that 1 + term would round away."""
    e = accurate.exp(shifted)
    ones = jnp.floor(e)
    rest, count = _sum(e - ones, axis), _sum(ones, axis)
    return jnp.where(count > 0, accurate.log1p(rest + (count - 1)), accurate.log(nonzero(rest)))


def softmax_value(x: Array, axis: Axis, where: Array | None = None) -> Array:
    x = masked(x, where)
    e = accurate.exp(shift(x, axis))
    total = nonzero(_sum(e, axis))
    return masked(e / unless_overflowed(total, peak(x, axis)), where, 0)


def log_softmax_value(x: Array, axis: Axis, where: Array | None = None) -> Array:
    x = masked(x, where)
    shifted = shift(x, axis)
    # Beside an entry at +inf, the others must be -inf. In any other row this factor is 1.
    stretch = jnp.where(peak(x, axis) == jnp.inf, jnp.finfo(x.dtype).max, 1)
    total = log_total(shifted, axis)
    return masked(shifted * stretch - unless_overflowed(total, peak(x, axis)), where)


def mended(grad: Array, p: Array, row_total: Callable[[Array], Array]) -> Array:
    """At an entry with nearly all the probability, the textbook gradients subtract two nearly
    equal numbers. A row's gradient sums to 0, so take that entry from the others."""
    top = jnp.floor(1.5 * p)
    others = grad * (1 - top)
    return others - top * row_total(others)


def softmax_grad(g: Array, y: Array, axis: Axis, where: Array | None = None) -> Array:
    g = masked(g, where, 0)
    return masked(mended(y * (g - _sum(y * g, axis)), y, lambda x: _sum(x, axis)), where, 0)


def log_softmax_grad(g: Array, y: Array, axis: Axis, where: Array | None = None) -> Array:
    g, p = masked(g, where, 0), accurate.exp(y)
    return masked(mended(g - p * _sum(g, axis), p, lambda x: _sum(x, axis)), where, 0)


def peak_and_sum(x: Array, counted: Array | bool, *beside: Array) -> tuple[Array, ...]:
    """Each row's maximum, the sum of exp(x - maximum) over its counted entries, and the entry of
    each array `beside` at that maximum.

    Partial sums are rescaled whenever their maxima meet, so the row is read only once. Use it
    for a GPU: a CPU would add the terms one by one, and lose digits.
    """

    def merge(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        # Infinities may tie.
        scale = accurate.exp(jnp.where(a[0] == b[0], 0, -jnp.abs(a[0] - b[0])))
        first = (a[0] > b[0]) | jnp.isnan(a[0])
        total = jnp.where(first, a[1] + scale * b[1], b[1] + scale * a[1])
        others = (jnp.where(first, u, v) for u, v in zip(a[2:], b[2:], strict=True))
        return [jnp.maximum(a[0], b[0]), total, *others]

    operands = [x, (counted & (x != -jnp.inf)).astype(x.dtype), *beside]
    nothing = [np.array(-np.inf, x.dtype), *(np.zeros((), v.dtype) for v in operands[1:])]
    return tuple(jax.lax.reduce(operands, nothing, merge, (x.ndim - 1,)))
