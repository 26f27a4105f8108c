"""Checks of the arguments that several losses share."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, get_args

import jax
import numpy as np

from ferrax.losses._weighting import Reduction
from ferrax.ops.ambiguity import warn_if_per_example
from ferrax.rules.arrays import is_float

Shape = tuple[int, ...]


def check_broadcast(
    name: str, array: Any, shape: Shape, of: str, *, per_class: bool = False
) -> None:
    """`per_class` is for an argument whose one axis is the classes, and never the batch."""
    given = np.shape(array)
    if len(given) > len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"{name} has shape {given}, which does not broadcast to {shape}, the shape of {of}. "
            "Shapes align on the right, so reshape it or add trailing axes of size 1."
        )
    if not (per_class and len(given) == 1):
        warn_if_per_example(name, array, shape)


def check_weighting(shape: Shape, weights: Any, reduction: str) -> None:
    """Checks `weights` and `reduction`. `shape` is that of the unreduced loss."""
    if reduction not in get_args(Reduction):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    check_broadcast("weights", weights, shape, "the unreduced loss")


def check_pairs(shape: Shape, targets: Any, name: str = "targets") -> None:
    if np.shape(targets) not in (shape, ()):
        raise ValueError(
            f"{name} has shape {np.shape(targets)}, but needs the same shape as what it is "
            f"compared with, {shape}, or must be a scalar: broadcasting would compare the wrong "
            "pairs. Reshape one of them."
        )


def check_option(name: str, value: Any, low: float, high: float = math.inf) -> None:
    """Require a finite Python number in a closed interval."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (low <= number <= high and math.isfinite(number)):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}.")


def check_positive(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}.")


def _is_concrete(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)


def first_bad(array: Any, is_bad: Callable[[np.ndarray], np.ndarray], weights: Any = None) -> Any:
    """The first value for which `is_bad` holds and whose weight is not 0.

    Returns None if there is none, or if the values are unknown, as under `jit`.
    """
    if not (_is_concrete(array) and _is_concrete(weights)):
        return None
    values, counts = np.broadcast_arrays(array, True if weights is None else weights)
    with np.errstate(invalid="ignore"):
        bad = values[is_bad(values) & (counts != 0)]
    return bad[0] if bad.size else None


def expand_weights(weights: Any, rank: int, axes: Sequence[int]) -> Any:
    """Inserts the `axes` that a loss sums over, so that the weights broadcast in `first_bad`."""
    if weights is None or not _is_concrete(weights):
        return weights
    return np.expand_dims(np.array(weights, ndmin=rank - len(axes)), tuple(axes))


def check_binary(targets: Any, weights: Any) -> None:
    if is_float(targets):
        return
    if (bad := first_bad(targets, lambda t: (t != 0) & (t != 1), weights)) is not None:
        raise ValueError(
            f"target {bad} is outside the range 0 to 1. For labels of -1 and 1, or a mask of 0 and "
            "255, pass targets > 0. For more than two classes, use cross_entropy."
        )


def check_signs(targets: Any, weights: Any) -> None:
    def is_bad(t: np.ndarray) -> np.ndarray:
        return t == 0 if is_float(t) else (t != 1) & (t != -1)

    if (bad := first_bad(targets, is_bad, weights)) is not None:
        raise ValueError(
            f"target {bad} is neither -1 nor 1. For labels of 0 and 1, pass 2.0 * targets - 1."
        )


def check_labels(
    shape: Shape, labels: Any, ignore_index: Any, class_weights: Any, weights: Any, reduction: str
) -> None:
    """Checks the arguments of a loss over classes. `shape` is that of its predictions."""
    if not shape or shape[-1] == 0:
        raise ValueError("the predictions need a last axis with one entry for each class.")
    rows, classes = shape[:-1], shape[-1]
    if np.shape(labels) != (shape if is_float(labels) else rows):
        raise ValueError(
            f"labels must be integers of shape {rows} or float probabilities of shape {shape}, "
            "with the classes last. Reshape them, or convert them with .astype(int) or "
            ".astype(float)."
        )
    check_weighting(rows, weights, reduction)
    if class_weights is not None and np.shape(class_weights) != (classes,):
        raise ValueError(
            f"class_weights must have shape ({classes},), one for each class. "
            "For one weight a row, use weights=."
        )
    if ignore_index is not None and not isinstance(ignore_index, numbers.Integral):
        raise TypeError(
            f"ignore_index must be an integer or None, not {ignore_index!r}. "
            "Pass the other options by keyword."
        )
    if is_float(labels):
        if ignore_index is not None:
            raise ValueError("ignore_index needs integer labels. Give those rows weights of 0.")
        if classes == 1:
            raise ValueError(
                "the last axis has a single class, so the loss would be 0 whatever the prediction. "
                "For one logit a row, use binary_cross_entropy_with_logits."
            )
        return
    bad = first_bad(labels, lambda v: ((v < 0) | (v >= classes)) & (v != ignore_index), weights)
    if bad is not None:
        raise ValueError(
            f"label {bad} is outside the range 0 to {classes - 1} of the {classes} classes. "
            "Fix the labels, add classes, or pass it as ignore_index."
        )
