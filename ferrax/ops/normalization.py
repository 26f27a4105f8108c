"""Layer, RMS, group and batch normalization. They differ in which elements share statistics.

The argument checks are in `_norm_checks`, and the forward and backward passes in `_norm_passes`.
"""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.axes import Axis
from ferrax.kernels.portable.normalization import affine, mask_of
from ferrax.ops._norm_checks import validate_batch, validate_group, validate_layer, validate_rms
from ferrax.ops._norm_passes import (
    batch_backward,
    batch_forward,
    batch_population,
    declared_passes,
    group_backward,
    group_forward,
    group_population,
    layer_backward,
    layer_forward,
    per_feature,
    rms_backward,
    rms_forward,
)
from ferrax.rules import rule
from ferrax.rules.arrays import widen


@rule(
    grads=["x", "scale", "bias"],
    **declared_passes(layer_forward, layer_backward),
    formula=(
        "x: (h - mean(h) - n * mean(h * n)) / sqrt(var + epsilon); scale: g * n; bias: g; "
        "with n the normalized x and h = g * scale"
    ),
    discrete=["where"],
    widen=False,
    validate=validate_layer,
    samples=[
        {"x": (3, 5), "scale": (5,), "bias": (5,)},
        {"x": (4, 4), "axis": 0, "epsilon": 0.5},
        {"x": (2, 3, 4), "scale": (3, 1), "axis": (1, 2)},
        {"x": (2, 4), "bias": (4,), "where": [True, False, True, True]},
        {"x": [[1e4, 1e4 + 1, 1e4 + 2, 1e4 + 3], [0.0, 0.0, 0.0, 0.0]]},
    ],
)
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
    where: ArrayLike | None = None,
) -> Array:
    """(x - mean) / sqrt(var + epsilon) * scale + bias, with the statistics over `axis`.

    With `where`, the statistics come from the elements where it is True, and all elements are
    normalized by them.

    Shapes: the result has the shape of `x`, to which `scale`, `bias` and `where` broadcast.

    >>> print(jnp.array_str(layer_norm(jnp.array([1e7, 1e7 + 2]), epsilon=0.0), precision=3))
    [-1.  1.]

    The four norms share one closed-form backward pass, which saves the input in its own dtype and
    four numbers for each mean. Statistics are computed in at least float32. A large mean costs no
    digits, and inputs whose squares would overflow are rescaled first.

    A masked NaN stays in its own output, and reaches no gradient if that output is unused. Where
    everything is masked, the output is NaN.

    The portable implementation, which accelerators get, computes the statistics in one pass, or in
    three with a mask. It sums the deviations from the median of five elements, and their squares.
    If that median lies z standard deviations from the mean, the rounding error of the variance
    grows by 1 + z^2. For z to be large, three of the five must be outliers on one side.
    """
    x = jnp.asarray(x)
    mask = mask_of(where, x)
    centered = x - jnp.mean(x, axis, keepdims=True, where=mask)
    variance = jnp.mean(jnp.square(centered), axis, keepdims=True, where=mask)
    return affine(centered / jnp.sqrt(variance + epsilon), scale, bias)


@rule(
    grads=["x", "scale"],
    **declared_passes(rms_forward, rms_backward),
    formula=(
        "x: (h - n * mean(h * n)) / sqrt(mean(x^2) + epsilon); scale: g * n; "
        "with n the normalized x and h = g * scale"
    ),
    discrete=["where"],
    widen=False,
    validate=validate_rms,
    samples=[
        {"x": (3, 5), "scale": (5,)},
        {"x": (2, 3, 4), "scale": (3, 1), "axis": (1, 2), "epsilon": 0.5},
        {"x": (2, 4), "where": [True, False, True, True]},
    ],
)
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
    where: ArrayLike | None = None,
) -> Array:
    """x / sqrt(mean(x^2) + epsilon) * scale. The arguments are those of `layer_norm`.

    Shapes: the result has the shape of `x`, to which `scale` and `where` broadcast.

    >>> print(jnp.array_str(rms_norm(jnp.array([1e30, -1e30])), precision=3))
    [ 1. -1.]

    `layer_norm` describes masked NaNs, and the accuracy and memory of all four norms.
    """
    x = jnp.asarray(x)
    squares = jnp.mean(jnp.square(x), axis, keepdims=True, where=mask_of(where, x))
    return affine(x / jnp.sqrt(squares + epsilon), scale, None)


@rule(
    grads=["x", "scale", "bias"],
    **declared_passes(group_forward, group_backward, over_leading_axes=True),
    formula="as layer_norm, with the means over each group",
    discrete=["where"],
    widen=False,
    validate=validate_group,
    samples=[
        {"x": (2, 2, 4), "num_groups": 2, "scale": (4,), "bias": (4,)},
        {"x": (2, 6), "num_groups": 2, "epsilon": 0.5},
        {"x": (2, 2, 3), "num_groups": 1, "reduction_axes": (0, 2), "where": [1, 0, 1]},
    ],
)
def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axis = None,
    epsilon: float = 1e-6,
    where: ArrayLike | None = None,
) -> Array:
    """`layer_norm` within each of `num_groups` runs of channels, for `x` of `(batch, ..., C)`.

    y = (x - mean) / sqrt(var + epsilon) * scale + bias, with one mean and one variance for each
    group of consecutive channels. By default the statistics span every axis but the first. With one
    channel in each group, this is instance normalization.

    Shapes: `x` and the result are `(batch, ..., channels)`, and `num_groups` divides `channels`.
    `scale`, `bias` and `where` broadcast to `x`.

    >>> print(jnp.array_str(group_norm(jnp.array([[1.0, 3.0, 10.0, 30.0]]), 2), precision=3))
    [[-1.  1. -1.  1.]]

    `layer_norm` describes masked NaNs, and the accuracy and memory of all four norms.
    """
    x = jnp.asarray(x)
    over = group_population(x, num_groups, reduction_axes)
    shape = (*x.shape[:-1], num_groups, over.group_size)
    mask = mask_of(where, x)
    mask = None if mask is None else mask.reshape(shape)
    y = layer_norm.rule.body(x.reshape(shape), axis=(*over.axes, -1), epsilon=epsilon, where=mask)
    return affine(y.reshape(x.shape), scale, bias)


@rule(
    grads=["x", "scale", "bias", "mean", "var"],
    **declared_passes(batch_forward, batch_backward, over_leading_axes=True),
    formula=(
        "as layer_norm, with the means over the batch; with given statistics, "
        "x: h / sqrt(var + epsilon); mean: minus that; var: -h * n / (2 * (var + epsilon))"
    ),
    discrete=["where"],
    widen=False,
    validate=validate_batch,
    domain={"var": (0, math.inf)},
    samples=[
        {"x": (2, 3, 3), "scale": (3,), "bias": (3,)},
        {"x": (4, 3), "scale": (3,), "bias": (3,), "mean": (3,), "var": (3,)},
        {"x": (2, 2, 3), "feature_axis": 1, "where": [1, 0, 1], "return_statistics": True},
    ],
)
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    *,
    feature_axis: int = -1,
    epsilon: float = 1e-5,
    where: ArrayLike | None = None,
    axis_name: Hashable = None,
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None,
    return_statistics: bool = False,
) -> Any:
    """(x - mean) / sqrt(var + epsilon) * scale + bias, with one of each for every feature.

    Unless `mean` and `var` are given, they are computed from the batch: over all axes but
    `feature_axis`, over the elements where `where` is True, and over the `vmap` or `shard_map` axis
    `axis_name`. With `return_statistics` the result is `(y, mean, var)`. The two statistics are in
    at least float32, and with `axis_name` no gradient flows back through these two outputs.

    Shapes: the result has the shape of `x`, to which `where` broadcasts. `scale`, `bias`, `mean`
    and `var` are `(features,)`, the size of `feature_axis`.

    >>> y, mean, var = batch_norm(jnp.array([[1.0], [5.0]]), return_statistics=True)
    >>> print(jnp.array_str(y[:, 0], precision=3), mean, var)
    [-1.  1.] [3.] [4.]

    `layer_norm` describes masked NaNs, and the accuracy and memory of all four norms.
    """
    x = jnp.asarray(x)
    over = batch_population(x, feature_axis, axis_name, axis_index_groups)
    scale, bias, center, variance = per_feature(over, scale, bias, mean, var)
    mask = mask_of(True if where is None else where, x)

    def average(v: Array) -> Array:
        sums = [jnp.sum(u, over.axes, keepdims=True, where=mask) for u in (v, jnp.ones_like(v))]
        if axis_name is not None:
            sums = jax.lax.psum(sums, axis_name, axis_index_groups=axis_index_groups)
        return sums[0] / sums[1]

    if center is None:
        center = average(widen(x))
        variance = average(jnp.square(x - center))
    y = affine((x - center) / jnp.sqrt(variance + epsilon), scale, bias).astype(x.dtype)
    if not return_statistics:
        return y
    statistics = center.squeeze(over.axes), variance.squeeze(over.axes)
    return y, *(statistics if axis_name is None else jax.lax.stop_gradient(statistics))
