"""The gradient of a convolution's kernel on one CPU, with the conventions of `convolution`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax._util.windows import crop, offsets
from ferrax.kernels.cpu.convolution import MOST_TAPS, through_eigen
from ferrax.kernels.cpu.memory import OLD_XLA, after, chunk_size, in_memory, is_large
from ferrax.kernels.portable import convolution as portable
from ferrax.kernels.portable.convolution import Geometry, dilated, native, padded, transpose_kernel
from ferrax.rules.arrays import vary_with, widen

_CHUNK_ELEMENTS = 2**19  # of patches at a time, so that they stay in the cache
_CHUNK_POSITIONS = 512  # at least, or adding up the chunks' results would dominate


def kernel_gradient(x: Array, g: Array, geometry: Geometry) -> Array:
    x, g = widen(x), widen(g)
    # The transposed convolution has the same gradient, and takes its patches from g. That
    # skips the zeros of a dilated input, or else copies less where g has fewer channels.
    ours = math.prod(geometry.input_dilation), x.shape[-1]
    if ours <= (math.prod(geometry.strides), g.shape[-1]):
        return _in_chunks(x, g, geometry)
    swapped = _in_chunks(g, x, geometry.transposed(x.shape[1:-1]))
    return transpose_kernel(swapped, geometry.groups)


def _sum_over_chunks(part: Callable[[Any, int], Array], total: int, most: int) -> Array:
    """The sum of `part(start, size)` over chunks of `range(total)`, none longer than `most`."""
    if total <= most:
        return part(0, total)
    size = chunk_size(total, most)
    whole, rest = divmod(total, size)
    if rest:
        initial = part(total - rest, rest)
    else:
        like = jax.make_jaxpr(lambda: part(0, size))().out_avals[0]
        initial = vary_with(jnp.zeros(like.shape, like.dtype), [like])
    starts = jnp.arange(whole) * size
    return jax.lax.scan(lambda sum_, start: (sum_ + part(start, size), None), initial, starts)[0]


def _in_chunks(x: Array, g: Array, geometry: Geometry) -> Array:
    """The kernel's gradient, from a few examples at a time, or a few rows of a large one."""
    channels, features, area = x.shape[-1], g.shape[-1], math.prod(g.shape[1:-1])
    long, taps = sum(geometry.sizes) > MOST_TAPS, math.prod(geometry.sizes)
    # Copying patches does not pay if the matmul is narrow, or the copies are short or strided.
    narrow = features <= 16 or (channels < 8 and taps > 9) or len(geometry.sizes) == 1
    strided = max(geometry.strides) > 1 and channels < 16
    dense = geometry.groups == 1 and taps > 1
    # JAX 0.10 multiplies patches at half the speed. Eigen's sums run along the batch.
    by_eigen = OLD_XLA and dense and x.ndim == 4 and len(x) >= 8 and is_large(x)
    by_eigen = by_eigen and channels >= 3 and features >= 16
    small = x.size + g.size <= 4 * _CHUNK_ELEMENTS
    if dense and (narrow or strided) and small and channels > 1 and not (long or by_eigen):
        return portable.kernel_gradient(x, g, geometry)
    if by_eigen or (dense and (long or (narrow and channels >= 4 and len(x) >= 16))):
        form = _by_convolution
        positions = max(16 * area, _CHUNK_ELEMENTS // max(channels, features))
    elif geometry.groups == 1:
        if 2 * taps * channels <= features:  # chunks would copy g, which is the larger
            return _from_shifts(after(g, x), g, geometry)
        width = int(min(_patch_widths(channels, features, geometry)))
        form, positions = _from_shifts, max(_CHUNK_ELEMENTS // width, 4 * _CHUNK_POSITIONS)
    elif long or (channels == geometry.groups > 1 and features <= 4 * channels):
        form, positions = _tap_by_tap, _CHUNK_ELEMENTS // (8 * features)
    else:
        width = max(taps * channels, features)
        form, positions = _from_patches, _CHUNK_ELEMENTS // width
    positions = max(positions, _CHUNK_POSITIONS)

    def some_examples(start: Any, size: int) -> Array:
        xs, gs = (jax.lax.dynamic_slice_in_dim(a, start, size) for a in (x, g))
        if area <= 2 * positions:
            return form(xs, gs, geometry)
        xs, step, inner = padded(xs, geometry), geometry.strides[0], geometry.unpadded()

        def some_rows(start: Any, size: int) -> Array:
            height = (size - 1) * step + geometry.spans[0]
            rows = jax.lax.dynamic_slice_in_dim(xs, start * step, height, 1)
            return form(rows, jax.lax.dynamic_slice_in_dim(gs, start, size, 1), inner)

        return _sum_over_chunks(some_rows, g.shape[1], max(positions * g.shape[1] // area, 1))

    return _sum_over_chunks(some_examples, len(x), max(positions // area, 1))


def _patch_widths(channels: int, features: int, geometry: Geometry) -> tuple[float, float]:
    """The elements read for a position: with all shifts on x, and with the first axis's on g."""
    first, taps = geometry.sizes[0], math.prod(geometry.sizes)
    shared = taps // first * channels + first * features
    can_share = geometry.strides[0] == geometry.input_dilation[0] == 1
    return taps * channels + features, shared if can_share else math.inf


def _gathered(a: Array, places: Sequence[np.ndarray]) -> Array:
    """For each spatial axis, `places` holds (positions, taps) indices. The taps join the channels,
    and an index outside the array gives zeros."""
    rank, extent = len(places), a.shape[1:-1]
    if all(np.array_equal(i, np.arange(n)[:, None]) for i, n in zip(places, extent, strict=True)):
        return a
    flat = jnp.arange(len(a), dtype=jnp.int32).reshape(-1, *[1] * (2 * rank))
    inside = jnp.ones(flat.shape, bool)
    for axis, (i, n) in enumerate(zip(places, extent, strict=True)):
        i = np.expand_dims(i, (0, *(1 + k for k in range(2 * rank) if k % rank != axis)))
        flat, inside = flat * n + i.clip(0, n - 1).astype(np.int32), inside & (i >= 0) & (i < n)
    flat, inside = jax.lax.optimization_barrier((flat.ravel(), inside.ravel()))
    chosen = a.reshape(-1, a.shape[-1]).at[flat]
    rows = chosen.get(mode="promise_in_bounds", wrap_negative_indices=False)
    return in_memory(jnp.where(inside[:, None], rows, 0))


def _sliced(x: Array, geometry: Geometry) -> Array:
    """All patches, an axis at a time. With few channels, indices would outweigh what they fetch."""
    counts, x = geometry.counts(x.shape[1:-1]), padded(x, geometry)
    for i, step in reversed(list(enumerate(geometry.strides))):
        starts = range(0, geometry.spans[i], geometry.kernel_dilation[i])
        shifts = [
            jax.lax.slice_in_dim(x, j, j + dilated(counts[i], step), step, i + 1) for j in starts
        ]
        x = in_memory(jnp.stack(shifts, -2).reshape(*shifts[0].shape[:-1], -1))
    return x


def _from_shifts(x: Array, g: Array, geometry: Geometry) -> Array:
    """One product of shifted copies. At stride 1, shifting x one way is shifting g the other, so
    three copies of each give all nine positions of a 3x3 kernel."""
    channels, features = x.shape[-1], g.shape[-1]
    of_x, of_g = [], [np.arange(n)[:, None] for n in g.shape[1:-1]]
    for i, position in enumerate(of_g):
        shifts = np.arange(geometry.sizes[i]) * geometry.kernel_dilation[i] - geometry.padding[i][0]
        place, rest = np.divmod(position * geometry.strides[i] + shifts, geometry.input_dilation[i])
        of_x.append(np.where(rest, -1, place))
    on_x, on_both = _patch_widths(channels, features, geometry)
    if shared := on_both < on_x:
        shifts, of_x[0] = of_x[0][0], np.arange(x.shape[1])[:, None]
        of_g[0] = of_x[0] - shifts
    rows = len(x) * math.prod(map(len, of_x))
    # In parts, each thread has products of its own, and transposes x within its cache.
    most = min(max(rows // _CHUNK_POSITIONS, 1), 16)
    parts = next(n for n in range(most, 0, -1) if rows % n == 0)
    x = _sliced(x, geometry) if channels < 8 and not shared else _gathered(x, of_x)
    pair = (a.reshape(parts, rows // parts, -1) for a in (x, _gathered(g, of_g)))
    grad = jnp.einsum("prm,prn->pmn", *pair, precision=geometry.precision)
    grad = jax.lax.optimization_barrier(grad).sum(0)
    if shared:
        grad = grad.reshape(-1, geometry.sizes[0], features).swapaxes(0, 1)
    return grad.reshape(*geometry.sizes, channels, features)


def _from_patches(x: Array, g: Array, geometry: Geometry) -> Array:
    """im2col for groups, with the positions last: the layout in which XLA multiplies fastest."""
    groups, rank = geometry.groups, len(geometry.sizes)
    patches = jnp.moveaxis(padded(x, geometry), -1, 0)
    patches = patches.reshape(groups, -1, *patches.shape[1:])
    # With many channels, the shifts along the first axis are not copied side by side, but get
    # a matmul each. That axis then goes before the batch, so that each shift is one long run.
    apart = 1 < geometry.sizes[0] <= 9 and x.shape[-1] > 2 * groups
    axes = list(range(3, 3 + rank))
    if apart:
        patches, g, axes[0] = jnp.swapaxes(patches, 2, 3), jnp.swapaxes(g, 0, 1), 2

    def shifts(patches: Array, i: int) -> list[Array]:
        # Without the barriers XLA fuses the copies into one that moves an element at a time.
        patches, step = jax.lax.optimization_barrier(patches), geometry.strides[i]
        length = dilated(g.shape[axes[i] - 2], step)
        starts = range(0, geometry.spans[i], geometry.kernel_dilation[i])
        return [jax.lax.slice_in_dim(patches, j, j + length, step, axes[i]) for j in starts]

    def contract(patches: Array) -> Array:
        rows = g.reshape(-1, g.shape[-1])
        pair = patches.reshape(groups, -1, len(rows)), rows.reshape(len(rows), groups, -1)
        return jnp.einsum("gkm,mgo->kgo", *pair, precision=geometry.precision)

    for i in reversed(range(apart, rank)):
        patches = jnp.concatenate(jax.lax.optimization_barrier(shifts(patches, i)), 1)
    grad = jnp.stack([contract(part) for part in (shifts(patches, 0) if apart else [patches])])
    return grad.reshape(*geometry.sizes, -1, g.shape[-1])


def _by_convolution(x: Array, g: Array, geometry: Geometry) -> Array:
    """The native form, transposed by hand: inside a loop, XLA would not, and be far slower."""
    x, g = jax.lax.optimization_barrier((jnp.swapaxes(x, 0, -1), jnp.moveaxis(g, 0, -2)))
    grad = (through_eigen if OLD_XLA else native)(x, g, geometry.of_kernel_gradient(x.shape[1:-1]))
    return jnp.moveaxis(jax.lax.optimization_barrier(grad), 0, -2)


def _tap_by_tap(x: Array, g: Array, geometry: Geometry) -> Array:
    """A loop over the kernel's positions, for depthwise kernels and very long grouped ones."""
    groups, counts = geometry.groups, g.shape[1:-1]
    inputs, outputs = x.shape[-1] // groups, g.shape[-1] // groups
    x = padded(x if inputs > 1 or outputs == 1 else jnp.repeat(x, outputs, -1), geometry)
    shape = (len(x), *map(dilated, counts, geometry.strides), x.shape[-1])

    def one_tap(starts: Array) -> Array:
        shifted = jax.lax.dynamic_slice(x, list(starts), shape, allow_negative_indices=False)
        shifted = crop(shifted, [0] * len(counts), counts, geometry.strides)
        if inputs == 1:
            products = (shifted * g).reshape(-1, g.shape[-1])
            return jnp.matmul(jnp.ones(len(products), g.dtype), products, precision="highest")
        pair = shifted.reshape(-1, groups, inputs), g.reshape(-1, groups, outputs)
        return jnp.einsum("mgi,mgo->igo", *pair, precision=geometry.precision)

    starts = np.array(list(offsets(geometry.sizes))) * geometry.kernel_dilation
    grad = jax.lax.map(one_tap, np.pad(starts, [(0, 0), (1, 1)]).astype(np.int32))
    return grad.reshape(*geometry.sizes, inputs, g.shape[-1])
