"""Upsampling. Inputs are `(*batch, *spatial, channels)`, with any number of batch axes."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.windows import per_axis, spatial_rank
from ferrax.rules import rule
from ferrax.rules.arrays import like_sharded

Mode = Literal["nearest", "linear"]


def _resized_axes(shape: Sequence[int], scale_factor: Any, size: Any) -> list[tuple[int, int, int]]:
    """Each spatial axis, counted from the end, with its size before and after."""
    if (scale_factor is None) == (size is None):
        raise TypeError("give one of scale_factor and size, such as scale_factor=(2, 2).")
    name, given = ("scale_factor", scale_factor) if size is None else ("size", size)
    rank = spatial_rank(name, given, shape)
    pairs = zip(range(-1 - rank, -1), per_axis(name, given, rank), strict=True)
    return [(axis, shape[axis], shape[axis] * k if size is None else k) for axis, k in pairs]


def _validate(x: Array, scale_factor: Any, size: Any, mode: str, align_corners: bool) -> None:
    extent = [n for _, n, _ in _resized_axes(np.shape(x), scale_factor, size)]
    if any(map(jax.export.is_symbolic_dim, extent)):
        raise ValueError("the spatial axes need fixed sizes. Only the others may be symbolic.")
    if 0 in extent:
        raise ValueError("nothing to upsample: the input has an empty spatial axis.")
    if mode not in get_args(Mode):
        raise ValueError(
            "mode must be 'nearest' or 'linear', which on two or three axes is bilinear or "
            "trilinear. For other kinds, use jax.image.resize."
        )
    if align_corners and mode == "nearest":
        raise ValueError("align_corners needs mode='linear'. Pass that too, or leave it out.")


def _sources(n: int, m: int, mode: Mode, align_corners: bool) -> tuple[np.ndarray, np.ndarray]:
    """For m outputs from n inputs: the input at or before each, and the next input's weight."""
    i = np.arange(m, dtype=np.int64)
    if mode == "nearest":
        return i * n // m, np.zeros(m)
    # Each source coordinate is a ratio of integers, so a whole one has the fraction 0 exactly.
    if align_corners:
        numerator, denominator = i * (n - 1), max(m - 1, 1)
    else:
        numerator, denominator = (2 * i + 1) * n - m, 2 * m
    before, rest = np.divmod(np.clip(numerator, 0, (n - 1) * denominator), denominator)
    return before, rest / denominator


def _nonzero_terms(n: int, m: int, mode: Mode, align_corners: bool) -> list[np.ndarray]:
    """The output indices, input indices and weights of the terms whose weight is not 0."""
    before, fraction = _sources(n, m, mode, align_corners)
    taps = np.tile(np.arange(m), 2), np.r_[before, before + 1], np.r_[1 - fraction, fraction]
    return [column[taps[2] != 0] for column in taps]


def _weighted_sums(
    x: Array, axis: int, count: int, to: np.ndarray, source: np.ndarray, weight: np.ndarray
) -> Array:
    """y[to] += weight * x[source] along an axis, as a gather and a sum."""
    order = np.argsort(to, kind="stable")
    to = to[order]
    slot = np.arange(len(to)) - np.searchsorted(to, to)
    # Unused slots index past the end, and so read 0. Reading a real element with a weight of 0
    # would give NaN if that element were infinite.
    index = np.full((count, slot.max() + 1), x.shape[axis], np.int32)
    weights = np.zeros(index.shape, x.dtype)
    index[to, slot], weights[to, slot] = source[order], weight[order]

    def sums(x: Array) -> Array:
        terms = jnp.take(x, index, axis, fill_value=0)
        aligned = weights.reshape(*[1] * (x.ndim + axis), *weights.shape, *[1] * (-1 - axis))
        return jnp.sum(terms * aligned, axis)

    return like_sharded(sums, jax.typeof(x))(x)


def _value(x: Array, scale_factor: Any, size: Any, mode: Mode, align_corners: bool) -> Array:
    for axis, n, m in _resized_axes(x.shape, scale_factor, size):
        x = _weighted_sums(x, axis, m, *_nonzero_terms(n, m, mode, align_corners))
    return x


def _grad(
    g: Array, like: Any, scale_factor: Any, size: Any, mode: Mode, align_corners: bool
) -> Array:
    for axis, n, m in _resized_axes(like.shape, scale_factor, size):
        outputs, inputs, weights = _nonzero_terms(n, m, mode, align_corners)
        g = _weighted_sums(g, axis, n, inputs, outputs, weights)
    return g


@rule(
    grads={"x": _grad},
    value=_value,
    formula="the sum of g * weight over the outputs that read the element",
    validate=_validate,
    samples=[
        {"x": (1, 2, 3, 2), "scale_factor": (2, 1), "mode": "linear"},
        {"x": (3, 2), "size": (7,)},
        {"x": (2, 4, 1), "size": (4, 3), "mode": "linear", "align_corners": True},
    ],
)
def upsample(
    x: ArrayLike,
    *,
    scale_factor: Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    mode: Mode = "nearest",
    align_corners: bool = False,
) -> Array:
    """Resize the spatial axes by repeating or interpolating, as PyTorch's `interpolate`.

    Along an axis that goes from n to m elements, `"nearest"` gives y[i] = x[floor(i * n / m)].
    `"linear"` interpolates x at (i + 1/2) * n / m - 1/2, or at i * (n - 1) / (m - 1) with
    `align_corners`.

    Shapes: `x` is `(*batch, *spatial, channels)`, and the result is `(*batch, *size, channels)`.
    With `scale_factor`, each size is the spatial size times its factor.

    >>> x = jnp.array([[0.0], [4.0]])
    >>> print(upsample(x, scale_factor=(2,))[:, 0])
    [0. 0. 4. 4.]
    >>> print(upsample(x, scale_factor=(2,), mode="linear")[:, 0])
    [0. 1. 3. 4.]

    Args:
        scale_factor: One integer for each spatial axis.
        size: The spatial shape of the result, as an alternative. Shrinking does no antialiasing.
        mode: `"nearest"`, or `"linear"`, which interpolates along each axis and repeats the edges.
        align_corners: For `"linear"`, line up the centres of the first and last elements, and
            not their outer edges.
    """

    def plain(x: Array) -> Array:
        for axis, n, m in _resized_axes(x.shape, scale_factor, size):
            before, fraction = _sources(n, m, mode, align_corners)
            x = jnp.moveaxis(x, axis, -1)
            low, high = x[..., before], x[..., before + (fraction > 0)]
            t = jnp.broadcast_to(fraction.astype(x.dtype), low.shape)
            x = jnp.moveaxis((1 - t) * low + t * high, -1, axis)
        return x

    x = jnp.asarray(x)
    return like_sharded(plain, jax.typeof(x))(x)
