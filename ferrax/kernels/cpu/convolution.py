"""Convolutions on one CPU, in the form that suits the shapes.

The conventions are those of `portable.convolution`, but results are in at least float32. The
thresholds between forms come from timing the shapes of `benchmarks/layers.py` on two cores.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax._util.windows import crop, offsets
from ferrax.kernels.cpu.memory import OLD_XLA, is_large
from ferrax.kernels.cpu.sums import total
from ferrax.kernels.portable.convolution import (
    Geometry,
    native,
    padded,
    transpose_kernel,
    without_cropping,
)
from ferrax.rules.arrays import is_spread, widen

MOST_TAPS = 81  # unrolled into one kernel


def why_unsupported(x: Any, kernel: Any) -> str | None:
    if is_spread(x) or is_spread(kernel):
        return "its loops and barriers would gather arrays that are spread over devices"
    if not all(isinstance(n, int) and n > 0 for n in (*x.shape, *kernel.shape)):
        return "a size is symbolic or 0"
    return None


def correlate(x: Array, kernel: Array, geometry: Geometry, dtype: Any = None) -> Array:
    """The convolution itself. The caller rounds it to `dtype`."""
    return _tuned(widen(x), widen(kernel), geometry)


def input_gradient(g: Array, kernel: Array, extent: Sequence[int], geometry: Geometry) -> Array:
    return correlate(g, transpose_kernel(kernel, geometry.groups), geometry.transposed(extent))


def bias_gradient(g: Array) -> Array:
    return total(widen(g), range(g.ndim - 1)).reshape(g.shape[-1])


def _tuned(x: Array, kernel: Array, geometry: Geometry) -> Array:
    taps, groups = math.prod(geometry.sizes), geometry.groups
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    if groups == 1:
        thin = inputs == 1 and (taps <= 9 or (taps <= 27 and outputs <= 16))
    else:
        thin = taps <= MOST_TAPS and (inputs == 1 or (outputs == 1 and inputs <= 4))
    form: Callable[[Array, Array, Geometry], Array] = native
    if thin:
        form = _by_taps
    elif groups > 1:
        small = max(geometry.input_dilation) == 1 and math.prod(x.shape[1:-1]) < taps
        form = _by_groups if groups <= 4 else _padded_first if small else native
    elif max(geometry.input_dilation) > 1:
        form = _by_phases if _suits_phases(x, outputs, geometry) else native
    elif taps == 1:
        form = _pointwise
    elif math.prod(x.shape[1:-1]) < taps:
        form = _padded_first
    elif is_large(x) and inputs >= 8 and outputs >= (32 if OLD_XLA else 40):
        # From jax 0.11, Eigen is faster on images up to 15x15, and a fifth slower on 56x56.
        form = through_eigen if OLD_XLA or math.prod(x.shape[1:-1]) <= 256 else native
    return form(x, kernel, geometry)


def _suits_phases(x: Array, outputs: int, geometry: Geometry) -> bool:
    """XLA's own form is as good for few outputs, but very slow for volumes and small images."""
    taps, steps = math.prod(geometry.sizes), geometry.input_dilation
    if taps == 1 or max(*geometry.strides, *geometry.kernel_dilation) > 1:
        return False
    if len(steps) > 2 or math.prod(x.shape[1:-1]) < taps:
        return True
    if np.any(np.mod(geometry.sizes, steps)):
        return outputs >= 16 and is_large(x)
    return outputs * math.prod(steps) >= 8


def _by_phases(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """A dilated input without its zeros. With a dilation of d, every d-th output meets every d-th
    tap, so each of d phases is a small convolution. Phases with as many taps share one."""
    rank, steps, extent = len(geometry.sizes), geometry.input_dilation, x.shape[1:-1]
    counts = geometry.counts(extent)
    early, skipped = zip(*map(divmod, (pair[0] for pair in geometry.padding), steps), strict=True)
    starts = [d - 1 - n for d, n in zip(steps, skipped, strict=True)]
    lengths = [-(-(n + start) // d) for n, start, d in zip(counts, starts, steps, strict=True)]

    def phases(kernel: Array, axis: int) -> Array:
        """From `(*taps, in, *phases, out)` to `(batch, *lengths, *phases, out)`."""
        if axis == rank:
            sizes, rest = kernel.shape[:rank], kernel.shape[rank + 1 :]
            axes = zip(early, lengths, sizes, extent, strict=True)
            padding = tuple((lo, length + size - 1 - n - lo) for lo, length, size, n in axes)
            small = geometry.unpadded()._replace(sizes=sizes, padding=padding)
            if not kernel.size:
                return jnp.zeros((len(x), *lengths, *rest), x.dtype)
            y = _tuned(x, kernel.reshape(*kernel.shape[: rank + 1], -1), small)
            return y.reshape(*y.shape[:-1], *rest)
        (fewest, longer), place = divmod(geometry.sizes[axis], steps[axis]), rank + 1 + axis
        short, long = jnp.split(kernel, [steps[axis] - longer], place)
        parts = [jax.lax.slice_in_dim(short, 0, fewest, 1, axis), *[long] * (longer > 0)]
        return jnp.concatenate([phases(part, axis + 1) for part in parts], place)

    rests = [(0, -size % d) for size, d in zip(geometry.sizes, steps, strict=True)]
    kernel = jnp.pad(kernel, [*rests, (0, 0), (0, 0)])
    pairs = [n for size, d in zip(kernel.shape, steps, strict=False) for n in (size // d, d)]
    inner = range(1, 2 * rank, 2)
    kernel = jax.lax.rev(kernel.reshape(*pairs, *kernel.shape[-2:]), inner)
    y = phases(jnp.moveaxis(kernel, inner, range(rank + 1, 2 * rank + 1)), 0)
    y = jnp.moveaxis(y, range(rank + 1, 2 * rank + 1), range(2, 2 * rank + 1, 2))
    y = y.reshape(len(x), *np.multiply(lengths, steps), -1)
    return crop(y, starts, counts, (1,) * rank)


def _by_taps(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """Where a group has one input or one output: a weighted sum of shifted copies of `x`."""
    counts, groups = geometry.counts(x.shape[1:-1]), geometry.groups
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    x = padded(x if 1 in (groups, outputs) else jnp.repeat(x, outputs, -1), geometry)
    weights = jnp.swapaxes(kernel, -1, -2).reshape(*geometry.sizes, *[1] * (x.ndim - 1), -1)

    def term(offset: tuple[int, ...]) -> Array:
        starts = np.multiply(offset, geometry.kernel_dilation).tolist()
        return crop(x, starts, counts, geometry.strides) * weights[offset]

    y = functools.reduce(jnp.add, map(term, offsets(geometry.sizes)))
    return y if inputs == 1 else y.reshape(*y.shape[:-1], groups, inputs).sum(-1)


def _pointwise(x: Array, kernel: Array, geometry: Geometry) -> Array:
    counts = geometry.counts(x.shape[1:-1])
    x = crop(padded(x, geometry), [0] * len(counts), counts, geometry.strides)
    pair = x.reshape(-1, x.shape[-1]), kernel.reshape(kernel.shape[-2:])
    return jnp.matmul(*pair, precision=geometry.precision).reshape(*x.shape[:-1], -1)


def _padded_first(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """XLA would swap an input with its larger kernel, and take many times as long."""
    return native(jax.lax.optimization_barrier(padded(x, geometry)), kernel, geometry.unpadded())


def through_eigen(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """XLA gives a plain 2-D convolution to YNNPACK, and one with a dilated input to Eigen, which is
    faster for many channels. Doubling every distance along an axis changes no term of the sums."""
    x, geometry = without_cropping(x, geometry)
    if len(geometry.sizes) == 2 and max(geometry.input_dilation) == 1:
        rows, (before, after) = geometry.padding
        geometry = geometry._replace(
            strides=(geometry.strides[0], 2 * geometry.strides[1]),
            padding=(rows, (2 * before, 2 * after)),
            input_dilation=(1, 2),
            kernel_dilation=(geometry.kernel_dilation[0], 2 * geometry.kernel_dilation[1]),
        )
    return native(x, kernel, geometry)


def _by_groups(x: Array, kernel: Array, geometry: Geometry) -> Array:
    parts = zip(*(jnp.split(a, geometry.groups, -1) for a in (x, kernel)), strict=True)
    return jnp.concatenate([_tuned(a, b, geometry._replace(groups=1)) for a, b in parts], -1)
