"""The passes of max and average pooling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.kernels.windows import Windows, crop, offsets, pad
from ferrax.rules.arrays import widen

# Up to here a loop over a window is unrolled into one fused kernel. Past it, the size of the
# program does not depend on the window.
_MOST_TAPS = 32
_MOST_OVERLAPS = 9
# A window of more elements is cheaper one axis at a time.
MOST_AT_ONCE = 9


def _stages(windows: Windows) -> list[Windows]:
    return [windows] if windows.volume <= MOST_AT_ONCE else list(windows.by_axis())


def _index_dtype(windows: Windows) -> np.dtype:
    """The smallest type that holds every position in a window, and -1 for none."""
    return np.min_scalar_type(-windows.volume)


def _broadcast(values: Array, like: Array) -> Array:
    return jnp.broadcast_to(values, like.shape)


def maxima(x: Array, windows: Windows) -> tuple[Array, Array]:
    """Each window's maximum, and the row-major position in the window of its first occurrence."""
    native = functools.partial(_maxima_by_reduction, windows=windows)
    if max(windows.sizes) <= _MOST_TAPS:
        unrolled = functools.partial(_maxima_by_taps, windows=windows)
        y, winner = jax.lax.platform_dependent(x, cpu=unrolled, default=native)
    else:
        y, winner = native(x)
    if any(before > 0 for before, _ in windows.padding):
        # Padding ties with a window of -inf, and would come first.
        first = jnp.zeros(y.shape, jnp.int32)
        for axis, size in enumerate(windows.sizes):
            first = first * size + _broadcast(jnp.clip(-windows.starts(axis), 0, size - 1), y)
        winner = jnp.where(y == -jnp.inf, first.astype(winner.dtype), winner)
    return y, winner


def _maxima_by_taps(x: Array, windows: Windows) -> tuple[Array, Array]:
    winner, span = jnp.zeros(x.shape, _index_dtype(windows)), 1
    for stage in _stages(windows):
        taps, inner = stage.taps(x, -np.inf), stage.taps(winner, 0)
        x = functools.reduce(jnp.maximum, taps)
        for i in reversed(range(len(taps))):
            position = inner[i] + i * span if span > 1 else jnp.full_like(inner[i], i)
            wins = (taps[i] == x) | jnp.isnan(taps[i])
            winner = position if i == len(taps) - 1 else jnp.where(wins, position, winner)
        span *= len(taps)
    return x, winner


def _maxima_by_reduction(x: Array, windows: Windows) -> tuple[Array, Array]:
    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (u, i), (v, j) = a, b
        tied = (u == v) | ((u != u) & (v != v))
        keep = jax.lax.select(tied, i < j, (u > v) | (u != u))
        return jax.lax.select(keep, u, v), jax.lax.select(keep, i, j)

    places = jnp.arange(math.prod(windows.extent), dtype=jnp.int32).reshape(*windows.extent, 1)
    nothing = np.array(-np.inf, x.dtype), np.int32(np.iinfo(np.int32).max)
    _, place = windows.reduce((x, _broadcast(places, x)), nothing, better)
    winner = jnp.zeros_like(place)
    for axis, size in enumerate(windows.sizes):
        coordinate = place // math.prod(windows.extent[axis + 1 :]) % windows.extent[axis]
        winner = winner * size + coordinate - _broadcast(windows.starts(axis), place)
    winner = jnp.where(place == nothing[1], 0, winner).astype(_index_dtype(windows))
    # A reduction of its own, so that inference does not pay for the positions.
    return windows.reduce(x, nothing[0], jax.lax.max), winner


def at_winners(x: Array, winner: Array, windows: Windows) -> Array:
    """The element of each window at the given position."""
    *others, picked = windows.taps(x, 0)
    for position, tap in enumerate(others):
        picked = jnp.where(winner == position, tap, picked)
    return picked


def to_winners(g: Array, winner: Array, windows: Windows) -> Array:
    """The gradient of the input: each window's gradient at the position of its maximum."""
    overlaps = math.prod(windows.overlaps)
    if overlaps > _MOST_OVERLAPS:
        return _scatter(widen(g), winner, windows)

    def share(g: Array, winner: Array, *, position: Array) -> Array:
        return jnp.where(winner == position, g, 0)

    return _gather_shares(share, (widen(g) if overlaps > 1 else g, winner), windows)


def _scatter(g: Array, winner: Array, windows: Windows) -> Array:
    place, inside = jnp.zeros(g.shape, jnp.int32), jnp.ones(g.shape, bool)
    for axis, n in enumerate(windows.extent):
        offset = winner.astype(jnp.int32) // math.prod(windows.sizes[axis + 1 :])
        coordinate = offset % windows.sizes[axis] + _broadcast(windows.starts(axis), g)
        place, inside = place * n + coordinate, inside & (coordinate >= 0) & (coordinate < n)
    batch, area, channels = g.shape[: -1 - windows.rank], math.prod(windows.extent), g.shape[-1]
    flat = (math.prod(batch), math.prod(windows.counts), channels)

    def one_plane(g: Array, place: Array) -> Array:
        return jnp.zeros(area, g.dtype).at[place].add(g, mode="drop")

    planes = jax.vmap(jax.vmap(one_plane, 1, 1))
    dx = planes(g.reshape(flat), jnp.where(inside, place, area).reshape(flat))
    return dx.reshape(*batch, *windows.extent, channels)


def _gather_shares(
    share: Callable[..., Array], pooled: tuple[Array, ...], windows: Windows
) -> Array:
    """Sum, for each input element, `share(*pooled, position=)` over the windows that hold it.

    The padded input is cut into blocks of one stride. Block q lies in the windows q, q - 1, ...,
    so each of those is a shift of the pooled arrays, broadcast over the block. `position` is the
    element's place in that window, or -1 where the window ends before it.
    """
    rank, reach = windows.rank, [n - 1 for n in windows.overlaps]
    blocks = [count + extra for count, extra in zip(windows.counts, reach, strict=True)]
    batch, channels = pooled[0].shape[: -1 - rank], pooled[0].shape[-1]
    split = (*batch, *(n for pair in zip(blocks, windows.strides, strict=True) for n in pair))
    within = range(len(batch) + 1, len(split), 2)
    padded = [pad(array, [(extra, extra) for extra in reach]) for array in pooled]

    def over_blocks(array: Array) -> Array:
        return jnp.broadcast_to(jnp.expand_dims(array, tuple(within)), (*split, channels))

    shares = []
    for shift in offsets(windows.overlaps):
        position, inside = jnp.zeros((), jnp.int32), jnp.ones((), bool)
        for axis, back, size, stride in zip(
            within, shift, windows.sizes, windows.strides, strict=True
        ):
            offset = jax.lax.broadcasted_iota(jnp.int32, (*split, channels), axis) + back * stride
            position = position * size + offset
            inside = inside if (back + 1) * stride <= size else inside & (offset < size)
        position = jnp.where(inside, position, -1).astype(_index_dtype(windows))
        starts = [extra - back for extra, back in zip(reach, shift, strict=True)]
        shifted = (over_blocks(crop(array, starts, blocks)) for array in padded)
        shares.append(share(*shifted, position=position))
    covered = [n * stride for n, stride in zip(blocks, windows.strides, strict=True)]
    dx = functools.reduce(jnp.add, shares).reshape(*batch, *covered, channels)
    edges = zip(windows.padding, windows.extent, covered, strict=True)
    return pad(dx, [(-before, n + before - have) for (before, _), n, have in edges])


def _native_sums(x: Array, windows: Windows) -> Array:
    return windows.reduce(x, np.zeros((), x.dtype), jax.lax.add)


def sums(x: Array, windows: Windows) -> Array:
    """Each window's sum."""

    def by_taps(x: Array) -> Array:
        for stage in _stages(windows):
            x = functools.reduce(jnp.add, stage.taps(x, 0))
        return x

    native = functools.partial(_native_sums, windows=windows)
    if max(windows.sizes) > _MOST_TAPS:
        return native(x)
    return jax.lax.platform_dependent(x, cpu=by_taps, default=native)


def to_members(g: Array, windows: Windows) -> Array:
    """The transpose of `sums`: each window's gradient at all of its elements."""

    def native(g: Array) -> Array:
        x = jnp.zeros_like(g, shape=(*g.shape[: -1 - windows.rank], *windows.extent, g.shape[-1]))
        return jax.vjp(functools.partial(_native_sums, windows=windows), x)[1](g)[0]

    def share(g: Array, *, position: Any) -> Array:
        return jnp.where(position >= 0, g, 0)

    def by_shifts(g: Array) -> Array:
        at_once = math.prod(windows.overlaps) <= _MOST_OVERLAPS
        for stage in [windows] if at_once else reversed(list(windows.by_axis())):
            g = _gather_shares(share, (g,), stage)
        return g

    if max(windows.overlaps) > _MOST_OVERLAPS:
        return native(g)
    return jax.lax.platform_dependent(g, cpu=by_shifts, default=native)
