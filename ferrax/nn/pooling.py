"""Pooling as layers, and the flattening that usually follows it."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from ferrax._util.windows import Padding, Sizes, Windows, frozen
from ferrax.nn.module import Module
from ferrax.ops import pooling


class _WindowPool(Module):
    def __init__(
        self, window_shape: Sequence[int], strides: Sizes = None, padding: Padding = "VALID"
    ) -> None:
        self.window_shape = frozen(window_shape)
        self.strides = frozen(strides)
        self.padding = frozen(padding)

    def _check(self, x: Array) -> None:
        windows = Windows.over(jnp.shape(x), self.window_shape, self.strides, self.padding)
        if 0 in windows.counts:
            raise ValueError(
                f"{type(self).__name__}'s window {windows.sizes} does not fit in the spatial shape "
                f"{windows.extent} of the input {jnp.shape(x)}. Channels come last: if they are "
                "first, pass jnp.moveaxis(x, 1, -1). Otherwise pad, or use a smaller window."
            )


class MaxPool(_WindowPool):
    """y[p] = the maximum over k of x[p * strides + k], for k in `window_shape`.

    The input is `(batch..., *spatial, channels)`. The stride is 1 unless given, as in Flax.

    >>> MaxPool((2, 2), strides=2)(jnp.ones((8, 28, 28, 3))).shape
    (8, 14, 14, 3)
    """

    def __call__(self, x: Array) -> Array:
        self._check(x)
        return pooling.max_pool(x, self.window_shape, self.strides, self.padding)


class AvgPool(_WindowPool):
    """y[p] = the mean over k of x[p * strides + k], for k in `window_shape`.

    The input is `(batch..., *spatial, channels)`. The stride is 1 unless given, as in Flax.
    Padding counts as zeros, or with `count_include_pad=False` is left out of the mean.

    >>> print(AvgPool((2,), strides=2)(jnp.array([[1.0], [3.0], [5.0], [9.0]]))[:, 0])
    [2. 7.]
    """

    def __init__(
        self,
        window_shape: Sequence[int],
        strides: Sizes = None,
        padding: Padding = "VALID",
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(window_shape, strides, padding)
        self.count_include_pad = count_include_pad

    def __call__(self, x: Array) -> Array:
        self._check(x)
        return pooling.avg_pool(
            x, self.window_shape, self.strides, self.padding, self.count_include_pad
        )


class _AdaptivePool(Module):
    def __init__(self, output_shape: Sequence[int]) -> None:
        self.output_shape = frozen(output_shape)


class AdaptiveMaxPool(_AdaptivePool):
    """y[i] = max(x[floor(i n / m) : ceil((i + 1) n / m)]), to resize each axis from n to m.

    It maps `(batch..., *spatial, channels)` to `(batch..., *output_shape, channels)`.

    >>> print(AdaptiveMaxPool((2,))(jnp.arange(4.0)[:, None])[:, 0])
    [1. 3.]
    """

    def __call__(self, x: Array) -> Array:
        return pooling.adaptive_max_pool(x, self.output_shape)


class AdaptiveAvgPool(_AdaptivePool):
    """y[i] = mean(x[floor(i n / m) : ceil((i + 1) n / m)]), to resize each axis from n to m.

    It maps `(batch..., *spatial, channels)` to `(batch..., *output_shape, channels)`.

    >>> print(AdaptiveAvgPool((2,))(jnp.arange(4.0)[:, None])[:, 0])
    [0.5 2.5]
    """

    def __call__(self, x: Array) -> Array:
        return pooling.adaptive_avg_pool(x, self.output_shape)


class _GlobalPool(Module):
    def __init__(self, *, spatial_dims: int | None = None, keepdims: bool = False) -> None:
        self.spatial_dims = spatial_dims
        self.keepdims = keepdims


class GlobalMaxPool(_GlobalPool):
    """y = max(x) over the spatial axes: `(batch, *spatial, channels)` to `(batch, channels)`.

    With no batch axis or several, `spatial_dims` says how many axes are spatial.

    >>> GlobalMaxPool()(jnp.ones((8, 7, 7, 3))).shape
    (8, 3)
    """

    def __call__(self, x: Array) -> Array:
        return pooling.global_max_pool(x, spatial_dims=self.spatial_dims, keepdims=self.keepdims)


class GlobalAvgPool(_GlobalPool):
    """y = mean(x) over the spatial axes: `(batch, *spatial, channels)` to `(batch, channels)`.

    With no batch axis or several, `spatial_dims` says how many axes are spatial.

    >>> GlobalAvgPool()(jnp.ones((8, 7, 7, 3))).shape
    (8, 3)
    """

    def __call__(self, x: Array) -> Array:
        return pooling.global_avg_pool(x, spatial_dims=self.spatial_dims, keepdims=self.keepdims)


class Flatten(Module):
    """y = x.reshape(len(x), -1), which maps `(batch, ...)` to `(batch, features)`.

    >>> Flatten()(jnp.ones((8, 7, 7, 2))).shape
    (8, 98)
    """

    def __call__(self, x: Array) -> Array:
        shape = jnp.shape(x)
        if not shape:
            raise ValueError("Flatten keeps the batch axis, and a scalar has none. Pass x[None].")
        return jnp.reshape(x, (shape[0], math.prod(shape[1:])))
