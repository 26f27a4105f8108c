"""The passes of max and average pooling."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax._util.windows import Windows, crop, offsets, pad
from ferrax.rules.arrays import widen

# Up to this many windows on one element, its gradient is a sum of shifted copies in one fused
# kernel. Past it, a scatter keeps the size of the program independent of the window.
MOST_OVERLAPS = 9


def index_dtype(windows: Windows) -> np.dtype:
    """The smallest type that holds every position in a window, and -1 for none."""
    return np.min_scalar_type(-windows.volume)


def _broadcast(values: Array, like: Array) -> Array:
    return jnp.broadcast_to(values, like.shape)


def without_padding(y: Array, winner: Array, windows: Windows) -> Array:
    """The winners, but for padding, which ties with a window of -inf and would come first."""
    if not any(before > 0 for before, _ in windows.padding):
        return winner
    first = jnp.zeros(y.shape, jnp.int32)
    for axis, size in enumerate(windows.sizes):
        first = first * size + _broadcast(jnp.clip(-windows.starts(axis), 0, size - 1), y)
    return jnp.where(y == -jnp.inf, first.astype(winner.dtype), winner)


def maxima(x: Array, windows: Windows) -> tuple[Array, Array]:
    """Each window's maximum, and the row-major position in the window of its first occurrence."""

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
    winner = jnp.where(place == nothing[1], 0, winner).astype(index_dtype(windows))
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
    if overlaps > MOST_OVERLAPS:
        return _scatter(widen(g), winner, windows)

    def share(g: Array, winner: Array, *, position: Array) -> Array:
        return jnp.where(winner == position, g, 0)

    return gather_shares(share, (widen(g) if overlaps > 1 else g, winner), windows)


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


def gather_shares(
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
        position = jnp.where(inside, position, -1).astype(index_dtype(windows))
        starts = [extra - back for extra, back in zip(reach, shift, strict=True)]
        shifted = (over_blocks(crop(array, starts, blocks)) for array in padded)
        shares.append(share(*shifted, position=position))
    covered = [n * stride for n, stride in zip(blocks, windows.strides, strict=True)]
    dx = functools.reduce(jnp.add, shares).reshape(*batch, *covered, channels)
    edges = zip(windows.padding, windows.extent, covered, strict=True)
    return pad(dx, [(-before, n + before - have) for (before, _), n, have in edges])


def sums(x: Array, windows: Windows) -> Array:
    """Each window's sum."""
    return windows.reduce(x, np.zeros((), x.dtype), jax.lax.add)


def to_members(g: Array, windows: Windows) -> Array:
    """The transpose of `sums`: each window's gradient at all of its elements."""
    x = jnp.zeros_like(g, shape=(*g.shape[: -1 - windows.rank], *windows.extent, g.shape[-1]))
    return jax.vjp(functools.partial(sums, windows=windows), x)[1](g)[0]
