"""Pooling. Inputs are `(*batch, *spatial, channels)`, with any number of batch axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.windows import Padding, Sizes, Windows, is_integer, pad, per_axis, spatial_rank
from ferrax.kernels import pooling
from ferrax.ops.reductions import mean
from ferrax.rules import rule
from ferrax.rules.arrays import is_float, like_sharded, widen


def _validate(x: Array, window_shape: Sequence[int], strides: Sizes, padding: Padding) -> None:
    Windows.over(np.shape(x), window_shape, strides, padding)


def _window_elements(x: Array, windows: Windows, fill: float) -> Array:
    """The elements of each window, along a new axis before the channels."""
    grid = np.indices((*windows.counts, *windows.sizes))
    index = (grid[i] * stride + grid[windows.rank + i] for i, stride in enumerate(windows.strides))
    flat = (i.reshape(*windows.counts, windows.volume) for i in index)
    return pad(x, windows.padding, fill)[..., *flat, :]


def _pooled_shape(x: Array, windows: Windows) -> tuple[int, ...]:
    return (*x.shape[: -1 - windows.rank], *windows.counts, x.shape[-1])


def _max_forward(
    x: Array, window_shape: Sequence[int], strides: Sizes, padding: Padding
) -> tuple[Array, Array | None]:
    """Saves the index of each maximum in its window, in one byte for windows up to 128 elements."""
    windows = Windows.over(x.shape, window_shape, strides, padding)
    if 0 in (*windows.counts, *windows.extent):
        return jnp.full(_pooled_shape(x, windows), -jnp.inf, x.dtype), None
    maxima = like_sharded(functools.partial(pooling.maxima, windows=windows), jax.typeof(x))
    return maxima(jax.lax.stop_gradient(x))


def _max_backward(
    g: Array, saved: Any, like: Any, window_shape: Sequence[int], strides: Sizes, padding: Padding
) -> dict[str, Array]:
    windows = Windows.over(like["x"].shape, window_shape, strides, padding)
    if saved is None:
        return {"x": jnp.zeros(like["x"].shape, g.dtype)}
    route = like_sharded(functools.partial(pooling.to_winners, windows=windows), like["x"])
    return {"x": route(g, saved)}


@rule(
    grads=["x"],
    forward=_max_forward,
    backward=_max_backward,
    formula="g at the first maximum of each window, and 0 elsewhere",
    widen=False,
    validate=_validate,
    samples=[
        {"x": (1, 4, 3, 2), "window_shape": (3, 2), "strides": (2, 2), "padding": "SAME"},
        {"x": (2, 4, 5, 1), "window_shape": (2, 2), "strides": (2, 2)},
        {"x": (7, 2), "window_shape": (2,), "strides": (3,), "padding": ((1, 0),)},
        {"x": (5, 5, 1), "window_shape": (4, 4)},
        {"x": (35, 1), "window_shape": (33,)},
    ],
)
def max_pool(
    x: ArrayLike, window_shape: Sequence[int], strides: Sizes = None, padding: Padding = "VALID"
) -> Array:
    """The maximum of each window, as `flax.nnx.max_pool`.

    y[p] = the maximum over the window offsets k of x[p * strides + k], after padding.

    Shapes: `x` is `(*batch, *spatial, channels)`, and the result is `(*batch, *out, channels)`.
    Along each spatial axis, out = (padded size - window size) // stride + 1.

    >>> x = jnp.array([[1.0], [3.0], [3.0], [2.0]])
    >>> print(max_pool(x, (2,))[:, 0])
    [3. 3. 3.]
    >>> print(jax.grad(lambda x: max_pool(x, (2,)).sum())(x)[:, 0])
    [0. 2. 1. 0.]

    A window's gradient goes to its first maximum in row-major order, and never to padding. A NaN
    counts as the maximum.

    Args:
        window_shape: One size for each spatial axis.
        strides: One step for each spatial axis, or one for all. The default is 1, not the window.
        padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, an integer, or an integer or
            `(before, after)` pair for each spatial axis.

    The backward pass saves one byte for each output element, or more if a window has over 128
    elements. A window larger than the padded input gives an empty array, as in Flax, but is an
    error in the pooling layers. Integer inputs become float32. There is no dilation, and no indices
    are returned. In place of PyTorch's `ceil_mode`, pad the end of each axis.
    """
    x = jnp.asarray(x)
    windows = Windows.over(x.shape, window_shape, strides, padding)

    def plain(x: Array) -> Array:
        members = _window_elements(x, windows, -np.inf)
        real = _window_elements(jnp.ones(x.shape, bool), windows, False)
        best = jnp.max(members, -2, keepdims=True)
        first = jnp.argmax(real & ((members == best) | jnp.isnan(members)), -2, keepdims=True)
        return jnp.take_along_axis(members, first, -2)[..., 0, :]

    return like_sharded(plain, jax.typeof(x))(x)


def _divide_by_count(y: Array, windows: Windows, count_include_pad: bool) -> Array:
    if count_include_pad:
        return y / windows.volume
    count = jnp.ones((1,) * y.ndim, jnp.int32)
    for axis, (n, size) in enumerate(zip(windows.extent, windows.sizes, strict=True)):
        starts = jax.lax.broadcast_to_rank(windows.starts(axis), y.ndim)
        count = count * (jnp.clip(starts + size, 0, n) - jnp.clip(starts, 0, n))
    return y / jnp.maximum(count, 1).astype(y.dtype)


def _avg_value(
    x: Array, window_shape: Sequence[int], strides: Sizes, padding: Padding, count_include_pad: bool
) -> Array:
    windows = Windows.over(x.shape, window_shape, strides, padding)
    if 0 in (*windows.counts, *windows.extent):
        return jnp.zeros(_pooled_shape(x, windows), x.dtype)

    def average(x: Array) -> Array:
        return _divide_by_count(pooling.sums(x, windows), windows, count_include_pad)

    return like_sharded(average, jax.typeof(x))(x)


def _avg_grad(
    g: Array,
    like: Any,
    window_shape: Sequence[int],
    strides: Sizes,
    padding: Padding,
    count_include_pad: bool,
) -> Array:
    windows = Windows.over(like.shape, window_shape, strides, padding)
    if 0 in (*windows.counts, *windows.extent):
        return jnp.zeros(like.shape, g.dtype)

    def distribute(g: Array) -> Array:
        return pooling.to_members(_divide_by_count(g, windows, count_include_pad), windows)

    return like_sharded(distribute, like)(g)


@rule(
    grads={"x": _avg_grad},
    value=_avg_value,
    formula="the sum of g / count over the windows that hold the element",
    validate=_validate,
    samples=[
        {
            "x": (1, 4, 3, 2),
            "window_shape": (3, 2),
            "strides": (2, 2),
            "padding": "SAME",
            "count_include_pad": False,
        },
        {"x": (7, 2), "window_shape": (2,), "strides": (3,), "padding": ((1, 0),)},
        {"x": (5, 4, 1), "window_shape": (4, 4), "padding": "SAME"},
    ],
)
def avg_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: Sizes = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window, as `flax.nnx.avg_pool`. The arguments are those of `max_pool`.

    y[p] = the sum over the window offsets k of x[p * strides + k], divided by the window's size.
    Padding is 0, and with `count_include_pad=False` it does not count in the divisor.

    Shapes: `x` is `(*batch, *spatial, channels)`, and the result is `(*batch, *out, channels)`,
    with `out` as in `max_pool`.

    >>> x = jnp.array([[2.0], [4.0], [6.0]])
    >>> print(avg_pool(x, (2,), (2,), "SAME")[:, 0])
    [3. 3.]
    >>> print(avg_pool(x, (2,), (2,), "SAME", count_include_pad=False)[:, 0])
    [3. 6.]

    With `count_include_pad=False`, a window that holds only padding gives 0, where Flax gives NaN.
    The backward pass saves nothing.
    """
    x = jnp.asarray(x)
    windows = Windows.over(x.shape, window_shape, strides, padding)

    def plain(x: Array) -> Array:
        counted = _window_elements(jnp.ones(x.shape, x.dtype), windows, count_include_pad)
        return _window_elements(x, windows, 0).sum(-2) / jnp.maximum(counted.sum(-2), 1)

    return like_sharded(plain, jax.typeof(x))(x)


def _adaptive_bounds(x: Array, output_shape: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Along each spatial axis, where each window starts and stops."""
    rank = spatial_rank("output_shape", output_shape, x.shape)
    extent = _nonempty_spatial_shape(x, rank)
    return [
        (np.arange(m) * n // m, -(-np.arange(1, m + 1) * n // m))
        for n, m in zip(extent, per_axis("output_shape", output_shape, rank), strict=True)
    ]


def _nonempty_spatial_shape(x: Array, rank: int) -> tuple[int, ...]:
    extent = x.shape[-1 - rank : -1]
    if 0 in extent:
        raise ValueError(f"nothing to pool: the input {x.shape} has an empty spatial axis.")
    return extent


def _as_equal_windows(
    x: Array, bounds: Sequence[tuple[np.ndarray, np.ndarray]], repeat: bool
) -> tuple[Array, tuple[int, ...]]:
    """Gathers the windows of `x` end to end, padded to one size. Returns them and that size.

    A pool whose stride is that size then gives the adaptive result. A short window is padded by
    repeating its last element if `repeat` is set, and otherwise with zeros.
    """
    sizes = tuple(int(np.max(stops - starts)) for starts, stops in bounds)
    for axis, (starts, stops), size in zip(range(-1 - len(bounds), -1), bounds, sizes, strict=True):
        if len(starts) * size == x.shape[axis]:
            continue
        index = starts[:, None] + np.arange(size)
        index = np.where(index < stops[:, None], index, stops[:, None] - 1 if repeat else 2**31 - 1)
        take = functools.partial(jnp.take, indices=index.ravel(), axis=axis, fill_value=0)
        x = like_sharded(take, jax.typeof(x))(widen(x))
    return x, sizes


def _as_inexact(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    return x if is_float(x) or jnp.iscomplexobj(x) else x.astype(jnp.float32)


def adaptive_max_pool(x: ArrayLike, output_shape: Sequence[int]) -> Array:
    """Max pooling to the spatial shape `output_shape`, with PyTorch's windows.

    Output i of m, along an axis of size n, covers floor(i n / m) up to ceil((i + 1) n / m).

    Shapes: `x` is `(*batch, *spatial, channels)`, and the result is
    `(*batch, *output_shape, channels)`.

    >>> print(adaptive_max_pool(jnp.arange(5.0)[:, None], (3,))[:, 0])
    [1. 3. 4.]
    """
    x = _as_inexact(x)
    tiled, sizes = _as_equal_windows(x, _adaptive_bounds(x, output_shape), repeat=True)
    return max_pool(tiled, sizes, sizes).astype(x.dtype)


def adaptive_avg_pool(x: ArrayLike, output_shape: Sequence[int]) -> Array:
    """Average pooling to the spatial shape `output_shape`, over `adaptive_max_pool`'s windows.

    Output i of m, along an axis of size n, is the mean of x[floor(i n / m) : ceil((i + 1) n / m)].

    Shapes: `x` is `(*batch, *spatial, channels)`, and the result is
    `(*batch, *output_shape, channels)`.

    >>> print(adaptive_avg_pool(jnp.arange(6.0)[:, None], (4,))[:, 0])
    [0.5 1.5 3.5 4.5]
    """
    x = _as_inexact(x)
    bounds = _adaptive_bounds(x, output_shape)
    tiled, sizes = _as_equal_windows(x, bounds, repeat=False)
    y = avg_pool(tiled, sizes, sizes)
    counts = functools.reduce(np.multiply.outer, [stops - starts for starts, stops in bounds])
    if np.any(counts != math.prod(sizes)):
        gain = (math.prod(sizes) / counts).astype(y.dtype)
        y = y * jax.lax.broadcast_to_rank(gain[..., None], y.ndim)
    return y.astype(x.dtype)


def _spatial_axes(x: Array, spatial_dims: int | None) -> tuple[int, ...]:
    rank = x.ndim - 2 if spatial_dims is None else spatial_dims
    if not (is_integer(rank) and 0 < rank < x.ndim):
        raise ValueError(
            f"global pooling takes (batch, *spatial, channels), but the input has shape {x.shape} "
            f"and spatial_dims={spatial_dims!r}. With no batch axis or several, set spatial_dims "
            "to the number of spatial axes."
        )
    _nonempty_spatial_shape(x, rank)
    return tuple(range(x.ndim - 1 - rank, x.ndim - 1))


def global_avg_pool(
    x: ArrayLike, *, spatial_dims: int | None = None, keepdims: bool = False
) -> Array:
    """The mean of each channel over all spatial positions: y[b, c] = mean(x[b, ..., c]).

    Shapes: `x` is `(batch, *spatial, channels)`, and the result is `(batch, channels)`. With no
    batch axis or several, `spatial_dims` says how many axes are spatial. `keepdims` keeps those
    axes at size 1.

    >>> print(global_avg_pool(jnp.array([[[1.0, 10.0], [3.0, 20.0]]])))
    [[ 2. 15.]]
    """
    x = jnp.asarray(x)
    return mean(x, _spatial_axes(x, spatial_dims), keepdims=keepdims)


def global_max_pool(
    x: ArrayLike, *, spatial_dims: int | None = None, keepdims: bool = False
) -> Array:
    """The maximum of each channel over all spatial positions: y[b, c] = max(x[b, ..., c]).

    The first maximum gets the whole gradient. The options are those of `global_avg_pool`.

    Shapes: `x` is `(batch, *spatial, channels)`, and the result is `(batch, channels)`.

    >>> print(global_max_pool(jnp.array([[[1.0, 20.0], [3.0, 10.0]]])))
    [[ 3. 20.]]
    """
    x = jnp.asarray(x)
    axes = _spatial_axes(x, spatial_dims)
    extent = tuple(x.shape[axis] for axis in axes)
    y = max_pool(x, extent, extent)
    return y if keepdims else jnp.squeeze(y, axes)
