"""Checks of the arguments of the four normalization ops."""

import math
import numbers
from typing import Any

import numpy as np
from jax import Array

from ferrax._util.axes import Axis, axes_of, fits, one_axis
from ferrax.ops._norm_passes import group_population
from ferrax.ops.ambiguity import warn_if_per_example


def _validate_common(x: Array, epsilon: float, **arrays: Any) -> None:
    if not isinstance(epsilon, numbers.Real) or not 0 <= float(epsilon) < math.inf:
        raise ValueError("epsilon must be a small number, 0 or more, such as 1e-6.")
    for name, array in arrays.items():
        fits(name, array, x)
    warn_if_per_example("where", arrays["where"], np.shape(x))


def validate_layer(x: Array, scale: Any, bias: Any, axis: Axis, epsilon: Any, where: Any) -> None:
    axes_of(x, axis)
    _validate_common(x, epsilon, scale=scale, bias=bias, where=where)


def validate_rms(x: Array, scale: Any, axis: Axis, epsilon: float, where: Any) -> None:
    validate_layer(x, scale, None, axis, epsilon, where)


def validate_group(
    x: Array, num_groups: int, scale: Any, bias: Any, reduction_axes: Axis, epsilon: Any, where: Any
) -> None:
    group_population(x, num_groups, reduction_axes)
    _validate_common(x, epsilon, scale=scale, bias=bias, where=where)


def validate_batch(
    x: Array,
    scale: Any,
    bias: Any,
    mean: Any,
    var: Any,
    feature_axis: int,
    epsilon: float,
    where: Any,
    return_statistics: bool,
) -> None:
    one_axis(x, feature_axis)
    _validate_common(x, epsilon, where=where)
    if (mean is None) != (var is None):
        raise ValueError("give both mean and var, or neither to use those of the batch.")
    if mean is not None and return_statistics:
        raise ValueError("return_statistics is for those of the batch. Leave out mean and var.")
    features = np.shape(x)[feature_axis]
    for name, array in {"scale": scale, "bias": bias, "mean": mean, "var": var}.items():
        if array is not None and np.shape(array) != (features,):
            raise ValueError(
                f"{name} must have shape ({features},), one value for each feature on axis "
                f"{feature_axis}. If the channels come first, pass feature_axis=1."
            )
