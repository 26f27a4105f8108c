"""Grouped products in loops whose lengths follow the groups' sizes, which costs a CPU nothing.

Each product copies and repacks its kernel, which takes as long as about 25 more rows would. So most
groups are a single tile, of the smallest size that holds them, and each size has its own loop.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable import grouped as portable
from ferrax.kernels.portable.grouped import Groups
from ferrax.rules.arrays import accumulator
from ferrax.rules.tangents import with_jvp

# Tiles come in this many sizes, up to twice the mean group. With 16, a layer of 64 experts was no
# faster, and took half as long again to compile.
_SIZES = 8
_LARGEST_UNIT = 64
# Row by row, a row takes a quarter of the time of a small tile, on 512 x 384 kernels.
_ROWS_PER_GROUP = 3
_FEW_ROWS = 256
_SLABS = 8  # on the same kernels, 4 to 10 times as fast as one sum, and 16 is not vectorized

# From a total, a tile's group, the first row of a window, and which of the window's rows it holds.
_Step = Callable[[Array, Array, Array, Array], Array]


def _over_tiles(step: _Step, total: Array, groups: Groups, rows: int) -> Array:
    """Run `step` for each tile, on a window of rows that may reach into other groups."""
    count = len(groups.sizes)
    unit = min(4 * math.ceil(2 * rows / count / _SIZES / 4), _LARGEST_UNIT)
    largest = min(unit * _SIZES, rows)
    tiles, _ = portable.cut(groups, -(-groups.sizes // largest), largest, rows // largest + count)
    units = -(-tiles.lengths // unit)
    order = jnp.argsort(units)
    tiles = jax.tree.map(lambda x: x[order], tiles)

    def body(size: int, index: Array, total: Array) -> Array:
        group, start, length = (x[index] for x in tiles)
        first = jnp.minimum(start, rows - size)
        row = first + jnp.arange(size, dtype=jnp.int32)[:, None]
        return step(total, group, first, (start <= row) & (row < start + length))

    for n in range(1, -(-largest // unit) + 1):
        run = functools.partial(body, min(n * unit, largest))
        total = jax.lax.fori_loop(jnp.sum(units < n), jnp.sum(units <= n), run, total)
    return total


def _window(x: Array, first: Array, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, first, size, allow_negative_indices=False)


def _row_by_row(x: Array, kernels: Array, groups: Groups) -> Array:
    """A step of decoding has no loop, for which a scan over layers would copy all the kernels.

    XLA fuses a gather into elementwise ops, but not into a sum along an axis. So those reduce each
    row's kernel to a slab first.
    """
    tiles, _ = portable.cut(groups, groups.sizes, 1, len(x))
    count, wide = math.gcd(x.shape[1], _SLABS), accumulator(x.dtype)
    slabs = kernels.reshape(len(kernels) * count, -1, kernels.shape[2])
    first, *others = (
        part[..., None] * slabs.at[tiles.groups * count + i].get(mode="clip").astype(wide)
        for i, part in enumerate(jnp.split(x.astype(wide), count, 1))
    )
    y = jax.lax.optimization_barrier(sum(others, first)).sum(1)
    return jnp.where(tiles.lengths[:, None] > 0, y, groups.fill).astype(x.dtype)


def _product(x: Array, kernels: Array, groups: Groups, transpose: bool, precision: Any) -> Array:
    if not transpose and len(x) <= min(_ROWS_PER_GROUP * len(kernels), _FEW_ROWS):
        return _row_by_row(x, kernels, groups)

    def step(y: Array, group: Array, first: Array, is_own: Array) -> Array:
        size = len(is_own)
        tile = jnp.einsum(
            "ri,oi->ro" if transpose else "ri,io->ro",
            _window(x, first, size),
            _window(kernels, group, 1)[0],
            precision=precision,
            preferred_element_type=y.dtype,
        )
        tile = jnp.where(is_own, tile, _window(y, first, size))
        return jax.lax.dynamic_update_slice_in_dim(y, tile, first, 0, allow_negative_indices=False)

    shape = len(x), kernels.shape[1 if transpose else 2]
    y = portable.filled(groups, shape, accumulator(x.dtype), x)
    return _over_tiles(step, y, groups, len(x)).astype(x.dtype)


def _kernels_gradient(x: Array, g: Array, groups: Groups, precision: Any) -> Array:
    def step(total: Array, group: Array, first: Array, is_own: Array) -> Array:
        own = [jnp.where(is_own, _window(v, first, len(is_own)), 0) for v in (x, g)]
        tile = jnp.einsum(
            "ri,ro->io", *own, precision=precision, preferred_element_type=total.dtype
        )
        tile = tile[None] + _window(total, group, 1)
        return jax.lax.dynamic_update_slice_in_dim(
            total, tile, group, 0, allow_negative_indices=False
        )

    shape = len(groups.sizes), x.shape[1], g.shape[1]
    return _over_tiles(
        step, portable.filled(groups, shape, accumulator(x.dtype), x), groups, len(x)
    )


def _differentiable(fn: Callable[..., Array], plain: Callable[..., Array]) -> Callable[..., Array]:
    """`fn`, with the derivative of `plain`, as JAX cannot reverse a loop of unknown length."""

    def run(a: Array, b: Array, groups: Groups, **options: Any) -> Array:
        if jax.export.is_symbolic_dim(a.shape[0]):  # the sizes of the tiles follow from the rows
            return plain(a, b, groups, **options)

        def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            bilinear = functools.partial(plain, groups=primals[2], **options)
            return ruled(*primals), jax.jvp(bilinear, primals[:2], tangents[:2])[1]

        ruled = with_jvp(lambda *arrays: fn(*arrays, **options), jvp)
        return ruled(a, b, groups)

    return run


product = _differentiable(_product, portable.product)
kernels_gradient = _differentiable(_kernels_gradient, portable.kernels_gradient)
