"""Gathers and scatters, as look-ups of rows: the indexed axes are moved to the front and merged."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ferrax.graph.onnx._decompositions import native


def _as_rows(
    x: Array,
    indices: Array,
    indexed: Sequence[int],
    batched: Sequence[int],
    batches: Sequence[int],
    sizes: Sequence[Any],
) -> tuple[Array, list[int], Array, Array]:
    """`x` as rows, the axes that a row has, each index's row, and whether it was in range.

    The axes `batched` of `x` go with the axes `batches` of `indices`. Each index is the start of a
    window of these `sizes`.
    """
    shape, front = indices.shape[:-1], [*batched, *indexed]
    row, valid = jnp.zeros(shape, int), jnp.ones(shape, bool)
    for axis, batch in zip(batched, batches, strict=True):
        row = row * x.shape[axis] + lax.broadcasted_iota(row.dtype, shape, batch)
    for i, axis in enumerate(indexed):
        index = lax.index_in_dim(indices, i, -1, keepdims=False).astype(int)
        clipped = jnp.clip(index, 0, x.shape[axis] - sizes[axis])
        row, valid = row * x.shape[axis] + clipped, valid & (index == clipped)
    rest = [axis for axis in range(x.ndim) if axis not in front]
    count = math.prod(x.shape[axis] for axis in front)
    rows = x.transpose([*front, *rest]).reshape(count, *(x.shape[axis] for axis in rest))
    return rows, rest, row, valid


def _with_axes(x: Array, rank: int) -> Array:
    return jnp.expand_dims(x, tuple(range(x.ndim, rank)))


def _gather(out: Any, x: Array, indices: Array, dimension_numbers: Any, **params: Any) -> Array:
    d, sizes = dimension_numbers, params["slice_sizes"]
    indexed, rank = d.start_index_map, indices.ndim - 1
    rows, rest, row, valid = _as_rows(
        x, indices, indexed, d.operand_batching_dims, d.start_indices_batching_dims, sizes
    )
    windows = [axis for axis in indexed if sizes[axis] != 1]
    for axis in windows:  # a window is a run of rows
        stride = math.prod(x.shape[later] for later in indexed[indexed.index(axis) + 1 :])
        steps = lax.broadcasted_iota(row.dtype, (*row.shape, sizes[axis]), row.ndim)
        row = row[..., None] + stride * steps
    limits = (rows.shape[0], *(sizes[axis] for axis in rest))
    rows = rows if limits == rows.shape else lax.slice(rows, [0] * rows.ndim, limits)
    y = native("Gather", (*row.shape, *rows.shape[1:]), rows, row, axis=0)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        y = jnp.where(_with_axes(valid, y.ndim), y, jnp.asarray(params["fill_value"], y.dtype))
    y = y.transpose([*range(rank), *(rank + np.argsort([*windows, *rest]))])
    order = [*(axis for axis in range(out.ndim) if axis not in d.offset_dims), *d.offset_dims]
    return y.reshape([out.shape[axis] for axis in order]).transpose(np.argsort(order))


def _scatter(
    reduction: str, out: Any, x: Array, indices: Array, updates: Array, **params: Any
) -> Array:
    d = params["dimension_numbers"]
    indexed, batched = d.scatter_dims_to_operand_dims, d.operand_batching_dims
    kept = [axis for axis in range(x.ndim) if axis not in (*d.inserted_window_dims, *batched)]
    window = dict(zip(kept, (updates.shape[i] for i in d.update_window_dims), strict=True))
    for axis in set(range(x.ndim)) - set(batched):
        if window.get(axis, 1) != (1 if axis in indexed else x.shape[axis]):
            return _scatter_window(reduction, x, indices, updates, window, params)
    batches = d.scatter_indices_batching_dims
    rows, rest, row, valid = _as_rows(x, indices, indexed, batched, batches, [1] * x.ndim)
    order = [i for i in range(updates.ndim) if i not in d.update_window_dims]
    updates = updates.transpose([*order, *d.update_window_dims]).reshape(row.size, *rows.shape[1:])
    count = rows.shape[0]
    if params["mode"] != lax.GatherScatterMode.CLIP:
        row = jnp.where(valid, row, count)  # a spare row takes what is dropped
    rows = lax.concatenate([rows, jnp.zeros((1, *rows.shape[1:]), x.dtype)], 0)
    # In onnxruntime, the threads of ScatterND race for a repeated index.
    row = jnp.broadcast_to(_with_axes(row.ravel(), rows.ndim), updates.shape)
    rows = native("ScatterElements", rows.shape, rows, row, updates, reduction=reduction)
    order = [*batched, *indexed, *rest]
    rows = lax.slice_in_dim(rows, 0, count).reshape([x.shape[axis] for axis in order])
    return rows.transpose(np.argsort(order))


def _scatter_window(
    reduction: str, x: Array, indices: Array, update: Array, window: Any, params: Any
) -> Array:
    """`x.at[a:b].set(update)`, for one window."""
    d = params["dimension_numbers"]
    if reduction != "none" or indices.ndim != 1:
        raise NotImplementedError("a scatter of windows")
    starts = dict(zip(d.scatter_dims_to_operand_dims, jnp.unstack(indices), strict=True))
    update = update.reshape([window.get(axis, 1) for axis in range(x.ndim)])
    y = _dynamic_update_slice(None, x, update, *(starts.get(i, 0) for i in range(x.ndim)))
    if params["mode"] == lax.GatherScatterMode.CLIP:
        return y
    fits = [(at >= 0) & (at <= x.shape[i] - update.shape[i]) for i, at in starts.items()]
    return jnp.where(jnp.array(fits).all(), y, x)


def _dynamic_update_slice(out: Any, x: Array, update: Array, *starts: Any) -> Array:
    inside = jnp.ones((1,) * x.ndim, bool)
    for axis, (size, taken, start) in enumerate(zip(x.shape, update.shape, starts, strict=True)):
        if size != taken:
            source = lax.iota(int, size) - jnp.clip(start, 0, size - taken).astype(int)
            clipped = jnp.clip(source, 0, taken - 1)
            shape = (*update.shape[:axis], size, *update.shape[axis + 1 :])
            update = native("Gather", shape, update, clipped, axis=axis)
            inside &= (source == clipped).reshape([size if i == axis else 1 for i in range(x.ndim)])
    return jnp.where(inside, update, x)


INDEXING: dict[str, Callable[..., Any]] = {
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, "none"),
    **{f"scatter-{k}": functools.partial(_scatter, k) for k in ("add", "max", "min", "mul")},
}
