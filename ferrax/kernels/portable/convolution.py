"""The passes of a convolution as XLA's own, which a GPU hands to cuDNN.

Here `x` is `(batch, *spatial, in)`, padding is zeros, and results have the dtype of the operands
unless another is asked for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax._util.windows import Pairs
from ferrax.kernels.portable.products import rounded_once
from ferrax.rules.arrays import accumulator, widen
from ferrax.rules.selection import on_cpu


def dilated(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1


class Geometry(NamedTuple):
    """Everything about a convolution but its arrays."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Pairs
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    groups: int
    precision: Any

    @property
    def spans(self) -> tuple[int, ...]:
        """The kernel's sizes once it is dilated."""
        return tuple(map(dilated, self.sizes, self.kernel_dilation))

    def spare(self, extent: Sequence[int]) -> list[int]:
        """By how much the dilated and padded input is longer than the kernel."""
        axes = zip(extent, self.input_dilation, self.padding, self.spans, strict=True)
        return [dilated(n, dilation) + sum(pair) - span for n, dilation, pair, span in axes]

    def counts(self, extent: Sequence[int]) -> list[int]:
        """The spatial shape of the output."""
        return [n // step + 1 for n, step in zip(self.spare(extent), self.strides, strict=True)]

    def unpadded(self) -> "Geometry":
        """The same convolution of an input that is already dilated and padded."""
        rank = len(self.sizes)
        return self._replace(padding=((0, 0),) * rank, input_dilation=(1,) * rank)

    def transposed(self, extent: Sequence[int]) -> "Geometry":
        """The convolution that leads from the output's gradient back to an input of `extent`."""
        axes = zip(self.spans, self.padding, self.spare(extent), self.strides, strict=True)
        padding = tuple(
            (span - 1 - before, span - 1 - after + spare % step)
            for span, (before, after), spare, step in axes
        )
        return self._replace(
            strides=self.input_dilation, padding=padding, input_dilation=self.strides
        )

    def of_kernel_gradient(self, extent: Sequence[int]) -> "Geometry":
        """The convolution of the input with the output's gradient, the batch as its channels."""
        axes = zip(self.padding, self.spare(extent), self.strides, strict=True)
        return self._replace(
            sizes=tuple(self.counts(extent)),
            strides=self.kernel_dilation,
            padding=tuple((before, after - spare % step) for (before, after), spare, step in axes),
            kernel_dilation=self.strides,
        )


def transpose_kernel(kernel: Array, groups: int) -> Array:
    """Swap each group's input and output features, and reverse the spatial axes."""
    *sizes, inputs, outputs = kernel.shape
    if groups == 1:
        swapped = jnp.swapaxes(kernel, -1, -2)
    else:
        grouped = kernel.reshape(*sizes, inputs, groups, outputs // groups)
        swapped = jnp.swapaxes(grouped, -1, -3).reshape(*sizes, outputs // groups, groups * inputs)
    return jax.lax.rev(swapped, range(len(sizes)))


def padded(x: Array, geometry: Geometry, first: int = 1) -> Array:
    """`x` dilated and padded along its spatial axes, which start at `first`."""
    config = [(0, 0, 0)] * x.ndim
    for i, (pair, step) in enumerate(zip(geometry.padding, geometry.input_dilation, strict=True)):
        config[first + i] = (*pair, step - 1)
    return jax.lax.pad(x, np.zeros((), x.dtype), config)


def _crops(geometry: Geometry) -> bool:
    return any(isinstance(n, int) and n < 0 for pair in geometry.padding for n in pair)


def without_cropping(x: Array, geometry: Geometry) -> tuple[Array, Geometry]:
    """The same convolution with no negative padding, which XLA's CPU back end gets wrong: on an
    axis of size 1 it is ignored, and with groups the output may hold stray values."""
    if not _crops(geometry):
        return x, geometry
    # The barrier keeps XLA from folding the padding back in.
    return jax.lax.optimization_barrier(padded(x, geometry)), geometry.unpadded()


def _safely(convolve: Callable[[Array, Geometry], Array], x: Array, geometry: Geometry) -> Array:
    """`convolve(x, geometry)`, which on a CPU is kept from negative padding."""
    if not _crops(geometry):
        return convolve(x, geometry)
    return on_cpu(
        lambda: convolve(*without_cropping(x, geometry)),
        lambda: convolve(x, geometry),
        required=True,
    )


def _convolve(
    x: Array, geometry: Geometry, *, kernel: Array, dtype: Any, transposed: bool = False
) -> Array:
    """With `transposed`, the kernel's last two axes are read as `(out, in)`."""
    rank = len(geometry.sizes)
    images = (0, rank + 1, *range(1, rank + 1))
    features = (rank, rank + 1) if transposed else (rank + 1, rank)
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        geometry.strides,
        geometry.padding,
        geometry.input_dilation,
        geometry.kernel_dilation,
        jax.lax.ConvDimensionNumbers(images, (*features, *range(rank)), images),
        geometry.groups,
        precision=geometry.precision,
        preferred_element_type=dtype,
    )


def native(x: Array, kernel: Array, geometry: Geometry, dtype: Any = None, **options: Any) -> Array:
    """One call of XLA's convolution, by default with a result in at least float32."""
    dtype = dtype or accumulator(x.dtype)
    return _safely(functools.partial(_convolve, kernel=kernel, dtype=dtype, **options), x, geometry)


def correlate(x: Array, kernel: Array, geometry: Geometry, dtype: Any) -> Array:
    """The convolution itself, in a dtype from which it can be rounded to `dtype`."""
    if dtype != x.dtype:
        return native(x, kernel, geometry)
    return rounded_once(functools.partial(native, x, kernel, geometry), dtype)


def input_gradient(g: Array, kernel: Array, extent: Sequence[int], geometry: Geometry) -> Array:
    """XLA finds cuDNN's backward kernel, which skips the zeros that a stride puts into `g`, only
    where the convolution reads the reversed kernel directly."""
    *sizes, inputs, outputs = kernel.shape
    groups = geometry.groups
    if groups > 1:
        by_group = kernel.reshape(*sizes, inputs, groups, outputs // groups).swapaxes(-2, -3)
        kernel = by_group.reshape(*sizes, groups * inputs, outputs // groups)
    kernel, geometry = jax.lax.rev(kernel, range(len(sizes))), geometry.transposed(extent)
    return rounded_once(functools.partial(native, g, kernel, geometry, transposed=True), g.dtype)


def kernel_gradient(x: Array, g: Array, geometry: Geometry) -> Array:
    rank = len(geometry.sizes)
    # All three arrays share one order of axes. Asked for the kernel's order, XLA partitions the
    # convolution wrongly where its groups are sharded, as they are under a sharded vmap.
    images = (rank + 1, 0, *range(1, rank + 1))

    def convolve(dtype: Any, x: Array, geometry: Geometry) -> Array:
        return jax.lax.conv_general_dilated(
            x,
            g,
            geometry.strides,
            geometry.padding,
            geometry.input_dilation,
            geometry.kernel_dilation,
            jax.lax.ConvDimensionNumbers(images, images, images),
            batch_group_count=geometry.groups,
            precision=geometry.precision,
            preferred_element_type=dtype,
        )

    over_batch = geometry.of_kernel_gradient(x.shape[1:-1])
    grad = rounded_once(
        lambda dtype: _safely(functools.partial(convolve, dtype), x, over_batch), x.dtype
    )
    return jnp.moveaxis(grad, 0, -1)


def bias_gradient(g: Array) -> Array:
    return jnp.sum(widen(g), range(g.ndim - 1))
