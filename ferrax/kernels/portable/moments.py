"""Deviations from the mean that survive a large mean, and squares that survive a large range."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ferrax._util.axes import Axis
from ferrax.kernels.portable.numerics import exponent, unit_for


class Frame(NamedTuple):
    """For each row: a power of two that brings it near 1, and its mean there, in two parts."""

    unit: Array
    pivot: Array
    offset: Array

    def center(self, x: Array) -> Array:
        """`(x - mean) * unit`."""
        return (x * self.unit - self.pivot) - self.offset


def frame_of(x: Array, axis: Axis, where: Array | None = None, *, magnify: bool = True) -> Frame:
    """With `magnify=False`, only rows whose squares could overflow are rescaled."""
    fixed = jax.lax.stop_gradient(x)
    low = jnp.min(fixed, axis, keepdims=True, where=where, initial=jnp.inf)
    high = jnp.max(fixed, axis, keepdims=True, where=where, initial=-jnp.inf)
    size = exponent(jnp.maximum(-low, high))
    if not magnify:
        size = jnp.where(low == high, 0, jnp.maximum(size - 32, 0))
    unit = unit_for(size, x.dtype)
    # Of the row's range, the point nearest 0: taking it away cancels a large mean exactly,
    # leaves zeros in a constant row, and makes no element larger.
    pivot = jnp.clip(0, low, high) * unit
    return Frame(unit, pivot, jnp.mean(x * unit - pivot, axis, keepdims=True, where=where))
