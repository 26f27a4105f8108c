"""Reductions over leading axes that do not write their operand to memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu.memory import is_large
from ferrax.kernels.portable.population import can_slice

_MOST_SLICES = 16


def folded(v: Array, axes: Sequence[int], reduce: Callable[..., Array], pair: Any) -> Array:
    """`reduce` over `axes`, which stay at size 1. `pair` is its elementwise form.

    On a CPU, XLA writes most operands of a reduction to memory first. Combining slices is
    elementwise, so it fuses with whatever makes `v`, and only a fraction is written.
    """
    choices = [
        (slices, axis)
        for axis in axes
        for slices in range(4, _MOST_SLICES + 1)
        if is_large(v) and can_slice(v, axis) and v.shape[axis] % slices == 0
        if axis < v.ndim - 1
    ]
    if choices:
        # The first axis is the one that may be spread over devices.
        slices, axis = max(choices, key=lambda c: (c[1] > 0, -abs(c[0] - 8), -c[1]))
        step = v.shape[axis] // slices
        parts = [jax.lax.slice_in_dim(v, i * step, (i + 1) * step, 1, axis) for i in range(slices)]
        v = functools.reduce(pair, parts)
        # The select changes no value. It keeps XLA from moving the folding into the reduction.
        v = jnp.where(jnp.isnan(v), jnp.nan, v)
    return reduce(v, axis=tuple(axes), keepdims=True)


def total(v: Array, axes: Sequence[int]) -> Array:
    """The sum over `axes`, which stay at size 1."""
    return folded(v, axes, jnp.sum, jnp.add)
