"""Losses on the overlap of two masks."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.axes import Axis, axes_of
from ferrax.losses._checks import (
    check_binary,
    check_option,
    check_weighting,
    expand_weights,
    first_bad,
)
from ferrax.losses._composed import composed
from ferrax.losses._labels import binary
from ferrax.losses._weighting import Reduction, reduce
from ferrax.ops import add, div, mul

# A sum or an interpolation of probabilities may round past 1, in bfloat16 by 2^-7.
_RANGE_TOLERANCE = 0.01


def _out_of_range(p: Any) -> Any:
    return (p < -_RANGE_TOLERANCE) | (p > 1 + _RANGE_TOLERANCE)


def _summed_axes(probabilities: Any, axis: Axis) -> tuple[int, ...]:
    rank = np.ndim(probabilities)
    return tuple(range(rank > 1, rank)) if axis is None else axes_of(probabilities, axis)


def _validate(
    probabilities: Any, targets: Any, reduction: str, smooth: Any, axis: Axis, weights: Any
) -> None:
    shape, axes = np.shape(probabilities), _summed_axes(probabilities, axis)
    if np.shape(targets) != shape:
        raise ValueError(
            f"probabilities {shape} and targets {np.shape(targets)} must have the same shape. "
            "Reshape one of them, or convert class labels with jax.nn.one_hot."
        )
    check_option("smooth", smooth, 0)
    check_weighting(tuple(n for i, n in enumerate(shape) if i not in axes), weights, reduction)
    weights = expand_weights(weights, len(shape), axes)
    check_binary(targets, weights)
    if (bad := first_bad(probabilities, _out_of_range, weights)) is not None:
        raise ValueError(
            f"probability {bad} is outside the range 0 to 1. "
            "Pass logits through ops.sigmoid or ops.softmax first."
        )


@composed(_validate, options=["smooth", "axis"], discrete=["targets"])
def dice(
    probabilities: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    smooth: float = 1.0,
    axis: Axis = None,
    weights: ArrayLike | None = None,
) -> Array:
    """1 - (2 * sum(p * t) + smooth) / (sum(p) + sum(t) + smooth), averaged over the examples.

    Shapes: `probabilities` and `targets` are `(batch, ...)`. The unreduced result has the axes that
    are not summed, by default `(batch,)`.

    >>> print(dice(jnp.array([[1.0, 1.0, 0.0]]), jnp.array([[1, 0, 1]]), smooth=0))
    0.5

    Args:
        probabilities: The output of a sigmoid or a softmax.
        targets: The true mask.
        reduction: `"mean"`, `"sum"`, or `"none"` for one loss for each index that is not summed.
        smooth: Added to the numerator and the denominator. Two empty masks give 0 even without it.
        axis: The axes of the sums. By default all but the first, or the only one. For a loss
            per example and class of `(batch, height, width, classes)`, pass `(1, 2)`.
        weights: Broadcast to the axes that are not summed.
    """
    p, axes = jnp.asarray(probabilities), _summed_axes(probabilities, axis)
    p = mul(p, jnp.where(_out_of_range(p), jnp.nan, 1))
    t = binary(jnp.asarray(targets), p.dtype)
    # 1 - overlap would cancel for a good prediction, so the numerator is summed directly.
    missed = jnp.sum(add(mul(p, 1 - t), mul(t, 1 - p)), axes)
    total = jnp.sum(add(p, t), axes) + smooth
    empty = total == 0
    return reduce(jnp.where(empty, 0, div(missed, jnp.where(empty, 1, total))), weights, reduction)
