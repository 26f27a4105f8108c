"""The instructions that move elements. Each takes the result's shape, and then its operands.

Arrays are held in their logical shapes, so only `bitcast` has to look at a layout.
"""

import re

import numpy as np

from hlo.parsing import integers
from hlo.strictness import choose

_FLAGS = {"true": True, "false": False}


def bitcast(shape, x, source):
    """The bytes of `x`, which is stored as the shape `source` says, read as `shape` says."""
    order = shape.major_to_minor
    memory = np.ravel(x.transpose(source.major_to_minor)).view(shape.dtype)
    return np.moveaxis(memory.reshape([shape.sizes[i] for i in order]), range(len(order)), order)


def _broadcast(shape, x, *, dimensions):
    expanded = x.reshape(x.shape + (1,) * (len(shape.sizes) - x.ndim))
    return np.broadcast_to(np.moveaxis(expanded, range(x.ndim), dimensions), shape.sizes)


def _slice(shape, x, *, slice):
    return x[tuple(_span(*integers(bounds)) for bounds in re.findall(r"\[(.*?)\]", slice))]


def _span(start, stop, step=1):
    return slice(start, stop, step)


def _box(starts, sizes):
    return tuple(_span(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _clamped(starts, sizes, x):
    """The starts, moved so that the slice lies within `x`."""
    triples = zip(starts, sizes, x.shape, strict=True)
    return [min(max(int(start), 0), whole - size) for start, size, whole in triples]


def _dynamic_slice(shape, x, *starts, dynamic_slice_sizes):
    return x[_box(_clamped(starts, dynamic_slice_sizes, x), dynamic_slice_sizes)]


def _dynamic_update_slice(shape, x, update, *starts):
    result = x.copy()
    result[_box(_clamped(starts, update.shape, x), update.shape)] = update
    return result


def padded(x, value, widths):
    """`widths` has the low, high and interior padding of each axis. The first two may crop."""
    for axis, (low, high, interior) in enumerate(widths):
        count = x.shape[axis]
        size = low + count + max(count - 1, 0) * interior + high
        places = low + np.arange(count) * (interior + 1)
        kept = (places >= 0) & (places < size)
        result = np.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), value, x.dtype)
        np.moveaxis(result, axis, 0)[places[kept]] = np.moveaxis(x, axis, 0)[kept]
        x = result
    return x


def _pad(shape, x, value, *, padding):
    return padded(x, value, [(*integers(axis), 0)[:3] for axis in padding.split("x")])


def _starts(indices, index_vector_dim, axes, rank):
    """For each index of a gather or a scatter, where its window starts on every axis."""
    if index_vector_dim == indices.ndim:
        indices = indices[..., None]
    starts = np.moveaxis(indices, index_vector_dim, -1)
    whole = np.zeros((*starts.shape[:-1], rank), np.int64)
    whole[..., list(axes)] = starts
    return whole


def _gather(
    shape,
    x,
    indices,
    *,
    offset_dims,
    collapsed_slice_dims,
    start_index_map,
    index_vector_dim,
    slice_sizes,
    indices_are_sorted="false",
):
    choose(_FLAGS, indices_are_sorted, "flag")
    starts = _starts(indices, index_vector_dim, start_index_map, x.ndim)
    windows = [
        x[_box(_clamped(start, slice_sizes, x), slice_sizes)].squeeze(collapsed_slice_dims)
        for start in starts.reshape(-1, x.ndim)
    ]
    result = np.stack(windows).reshape(*starts.shape[:-1], *windows[0].shape)
    return np.moveaxis(result, range(starts.ndim - 1, result.ndim), offset_dims)


def _scatter(
    shape,
    x,
    indices,
    updates,
    *,
    update_window_dims,
    inserted_window_dims,
    scatter_dims_to_operand_dims,
    index_vector_dim,
    to_apply,
    indices_are_sorted="false",
    unique_indices="false",
):
    choose(_FLAGS, indices_are_sorted, "flag")
    starts = _starts(indices, index_vector_dim, scatter_dims_to_operand_dims, x.ndim)
    updates = np.moveaxis(updates, update_window_dims, range(starts.ndim - 1, updates.ndim))
    # Told that no index repeats, a GPU uses no atomics, and all but one update may be lost.
    result = x.copy()
    before = x if choose(_FLAGS, unique_indices, "flag") else result
    for index in np.ndindex(starts.shape[:-1]):
        start, update = starts[index].tolist(), np.expand_dims(updates[index], inserted_window_dims)
        if start == _clamped(start, update.shape, x):  # a window that sticks out is dropped
            box = _box(start, update.shape)
            result[box] = to_apply(before[box], update)
    return result


INSTRUCTIONS = {
    "bitcast-convert": lambda shape, x: np.ravel(x).view(shape.dtype).reshape(shape.sizes),
    "broadcast": _broadcast,
    "concatenate": lambda shape, *xs, dimensions: np.concatenate(xs, *dimensions),
    "copy": lambda shape, x: x,
    "dynamic-slice": _dynamic_slice,
    "dynamic-update-slice": _dynamic_update_slice,
    "gather": _gather,
    "get-tuple-element": lambda shape, xs, *, index: xs[index],
    "iota": lambda shape, *, iota_dimension: np.indices(shape.sizes)[iota_dimension],
    "pad": _pad,
    "reshape": lambda shape, x: x.reshape(shape.sizes),
    "reverse": lambda shape, x, *, dimensions: np.flip(x, dimensions),
    "scatter": _scatter,
    "slice": _slice,
    "transpose": lambda shape, x, *, dimensions: x.transpose(dimensions),
    "tuple": lambda shape, *xs: xs,
}
