"""Products of consecutive runs of rows, each with its own kernel, in static shapes.

XLA turns `jax.lax.ragged_dot` into a product of every row with every kernel, except on a TPU. Here
each group is cut into tiles of a fixed number of rows, and batches of tiles meet copies of their
kernels. There are enough tiles for any sizes, so the work does not depend on the sizes, and a GPU
never waits for the host. A tile holds one group and zeros, which keeps a NaN within its group.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable.products import rounded_once
from ferrax.rules.arrays import accumulator, vary_with

# The share that padding adds to the FLOPs. Less would take more tiles, and each reads a kernel.
_PADDING = 0.26
# XLA pads a GPU's half-precision products to a multiple of this.
_ALIGNMENT = 8
# Up to this many rows, reading a kernel takes an H100 longer than multiplying by it.
_FEW_ROWS = 256
# The most elements of kernels that are copied at a time, unless two kernels are larger.
_COPIED = 2**26
# The rows of a tile in an export for any number of rows. A guess, between decoding and training.
_SYMBOLIC_TILE = 64


class Groups(NamedTuple):
    """Where each group lies among the rows.

    Attributes:
        fill: What every result starts from: 0, or NaN if the sizes were impossible. The groups
            are then all empty.
    """

    starts: Array
    sizes: Array
    fill: Array


class Tiles(NamedTuple):
    """Runs of rows, none longer than a size that the caller knows. A spare one has length 0."""

    groups: Array
    starts: Array
    lengths: Array


def locate(sizes: Array, rows: int) -> Groups:
    sizes = sizes.astype(jnp.int32) if sizes.dtype.itemsize < 4 else sizes
    is_valid = jnp.all((sizes >= 0) & (sizes <= rows) & (jnp.cumsum(sizes) <= rows))
    sizes = jnp.where(is_valid, sizes, 0).astype(jnp.int32)
    return Groups(jnp.cumsum(sizes) - sizes, sizes, jnp.where(is_valid, 0.0, jnp.nan))


def cut(groups: Groups, wanted: Array, size: int, count: int) -> tuple[Tiles, Groups]:
    """`count` tiles from the fronts of the groups, and the rows that are left.

    Group i gets `wanted[i]` tiles for as long as there are any. A spare tile's group is the number
    of groups, which is out of range.
    """
    ends = jnp.minimum(jnp.cumsum(wanted), count)
    given = jnp.diff(ends, prepend=0)
    index = jnp.arange(count, dtype=jnp.int32)
    group = jnp.sum(index[:, None] >= ends[None], 1, dtype=jnp.int32)
    offset = (index - (ends - given)[group]) * size
    lengths = jnp.where(index < ends[-1], jnp.minimum(groups.sizes[group] - offset, size), 0)
    return Tiles(group, groups.starts[group] + offset, lengths), _after(groups, given * size)


def _after(groups: Groups, rows: Array | int) -> Groups:
    taken = jnp.minimum(groups.sizes, rows)
    return Groups(groups.starts + taken, groups.sizes - taken, groups.fill)


def _tile_size(rows: int, count: int) -> int:
    if jax.export.is_symbolic_dim(rows):
        return _SYMBOLIC_TILE
    if rows <= _FEW_ROWS:
        return rows
    size = max(int(_PADDING * rows / count), 1)
    return size - size % _ALIGNMENT if size > _ALIGNMENT else size


def _places(starts: Array, lengths: Array, size: int, rows: int) -> Array:
    """The row in each place of each tile, or for padding `rows`, which is out of range."""
    place = jnp.arange(size, dtype=jnp.int32)[None]
    return jnp.where(place < lengths[:, None], starts[:, None] + place, rows)


def _take(x: Array, places: Array) -> Array:
    return x.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _over_the_rest(
    step: Callable[[Array, Array, Array], Array],
    total: Array,
    groups: Groups,
    rows: int,
    kernel_size: int,
) -> Array:
    """`total = step(total, tiles' groups, tiles' places)` for what follows each group's first tile.

    Only a group's last tile has padding. Most tiles are joined in pairs, which halves their copies
    of the kernels. Each group may have an odd tile, so that many stay single.
    """
    count = len(groups.sizes)
    size = _tile_size(rows, count)
    needed = (rows - 1) // size  # the most that any sizes take
    # For a batch of one tile, XLA would turn the scatter into several passes over a kernel.
    most = min(max(_COPIED // kernel_size, 2), max(count // 4, 1))
    batches = range(most, most // 2, -1)
    groups = _after(groups, size)

    def run(total: Array, tiles: Tiles, size: int, batch: int) -> Array:
        def body(total: Array, some: Tiles) -> tuple[Array, None]:
            return step(total, some.groups, _places(some.starts, some.lengths, size, rows)), None

        return jax.lax.scan(body, total, jax.tree.map(lambda x: x.reshape(-1, batch), tiles))[0]

    if jax.export.is_symbolic_dim(rows):
        tiles, _ = cut(groups, -(-groups.sizes // size), size, (needed // most + 1) * most)
        return run(total, tiles, size, most)
    if (pairs := (needed - count) // 2) >= most:
        batch = min(batches, key=lambda n: pairs % n)
        pairs -= pairs % batch
        tiles, groups = cut(groups, -(-groups.sizes // size) // 2, 2 * size, pairs)
        total, needed = run(total, tiles, 2 * size, batch), needed - 2 * pairs
    if needed:
        batch = min(batches, key=lambda n: -needed % n)
        tiles, _ = cut(groups, -(-groups.sizes // size), size, needed + -needed % batch)
        total = run(total, tiles, size, batch)
    return total


def product(x: Array, kernels: Array, groups: Groups, transpose: bool, precision: Any) -> Array:
    """Each row of `x` times its group's kernel, or times the transpose of that."""
    rows, count = x.shape[0], len(kernels)
    if not jax.export.is_symbolic_dim(rows) and rows < count and rows <= _FEW_ROWS:
        return _row_by_row(x, kernels, groups, transpose)

    def write(y: Array, kernels: Array, places: Array) -> Array:
        def multiply(dtype: Any) -> Array:
            spec = "tri,toi->tro" if transpose else "tri,tio->tro"
            return jnp.einsum(
                spec, _take(x, places), kernels, precision=precision, preferred_element_type=dtype
            )

        tiles = rounded_once(multiply, x.dtype)
        return y.at[places].set(tiles, mode="drop", wrap_negative_indices=False)

    def step(y: Array, group: Array, places: Array) -> Array:
        return write(y, kernels.at[group].get(mode="clip"), places)

    y = filled(groups, (rows, kernels.shape[1 if transpose else 2]), x.dtype, x)
    # The groups' first tiles are in the order of the kernels, so they need no copies.
    y = write(y, kernels, _places(groups.starts, groups.sizes, _tile_size(rows, count), rows))
    return _over_the_rest(step, y, groups, rows, kernels[0].size)


def _row_by_row(x: Array, kernels: Array, groups: Groups, transpose: bool) -> Array:
    """`product` for a step of decoding. XLA fuses the gather, and reads only the rows' kernels."""
    tiles, _ = cut(groups, groups.sizes, 1, len(x))
    wide = accumulator(x.dtype)
    own = kernels.at[tiles.groups].get(mode="clip").astype(wide)
    axis = 2 if transpose else 1
    y = jnp.sum(jnp.expand_dims(x, 3 - axis).astype(wide) * own, axis)
    return jnp.where(tiles.lengths[:, None] > 0, y, groups.fill).astype(x.dtype)


def kernels_gradient(x: Array, g: Array, groups: Groups, precision: Any) -> Array:
    """x.T @ g over each group's rows, in at least float32."""
    rows, wide = x.shape[0], accumulator(x.dtype)

    def products(places: Array) -> Array:
        operands = _take(x, places), _take(g, places)
        return jnp.einsum(
            "tri,tro->tio", *operands, precision=precision, preferred_element_type=wide
        )

    def step(total: Array, group: Array, places: Array) -> Array:
        return total.at[group].add(products(places), mode="drop", wrap_negative_indices=False)

    size = _tile_size(rows, len(groups.sizes))
    total = products(_places(groups.starts, groups.sizes, size, rows))
    return _over_the_rest(step, total, groups, rows, total[0].size) + groups.fill.astype(wide)


def filled(groups: Groups, shape: tuple[int, ...], dtype: Any, like: Array) -> Array:
    """The start of a result that a loop fills in, typed as `like` is under `shard_map`."""
    return vary_with(jnp.broadcast_to(groups.fill.astype(dtype), shape), [jax.typeof(like)])
