"""Pooling on a CPU, where shifted copies in one fused kernel beat XLA's `reduce_window`."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax._util.windows import Windows
from ferrax.kernels.portable.pooling import MOST_OVERLAPS, gather_shares, index_dtype

# Up to this size along each axis, the loop over a window is unrolled.
MOST_TAPS = 32
# A window of more elements is cheaper one axis at a time.
MOST_AT_ONCE = 9


def _stages(windows: Windows) -> list[Windows]:
    return [windows] if windows.volume <= MOST_AT_ONCE else list(windows.by_axis())


def maxima(x: Array, windows: Windows) -> tuple[Array, Array]:
    winner, span = jnp.zeros(x.shape, index_dtype(windows)), 1
    for stage in _stages(windows):
        taps, inner = stage.taps(x, -np.inf), stage.taps(winner, 0)
        x = taps[-1]
        for i in reversed(range(len(taps))):
            position = inner[i] + i * span if span > 1 else jnp.full_like(inner[i], i)
            # Not `== maximum`: XLA may compute the input again for that, and round it otherwise.
            wins = (taps[i] >= x) | jnp.isnan(taps[i])
            winner = position if i == len(taps) - 1 else jnp.where(wins, position, winner)
            x = jnp.maximum(taps[i], x)
        span *= len(taps)
    return x, winner


def sums(x: Array, windows: Windows) -> Array:
    for stage in _stages(windows):
        x = functools.reduce(jnp.add, stage.taps(x, 0))
    return x


def to_members(g: Array, windows: Windows) -> Array:
    def share(g: Array, *, position: Array) -> Array:
        return jnp.where(position >= 0, g, 0)

    at_once = math.prod(windows.overlaps) <= MOST_OVERLAPS
    for stage in [windows] if at_once else reversed(list(windows.by_axis())):
        g = gather_shares(share, (g,), stage)
    return g
