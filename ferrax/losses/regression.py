"""Losses for real-valued targets."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.losses._checks import check_option, check_pairs, check_positive, check_weighting
from ferrax.losses._composed import composed
from ferrax.losses._pointwise import pointwise
from ferrax.losses._weighting import Reduction, plainly_reduced, reduce
from ferrax.ops import selection
from ferrax.rules import rule


def _validate(predictions: Any, targets: Any, reduction: str, weights: Any) -> None:
    check_pairs(np.shape(predictions), targets)
    check_weighting(np.shape(predictions), weights, reduction)


@rule(
    **pointwise(
        lambda predictions, targets: jnp.square(predictions - targets),
        predictions=lambda predictions, targets: 2 * (predictions - targets),
        targets=lambda predictions, targets: 2 * (targets - predictions),
    ),
    formula=(
        "predictions: 2 * s * (predictions - targets); targets: its negative; "
        "with s = g * weights / total weight"
    ),
    discrete=["weights"],
    validate=_validate,
    domain={"weights": (0, math.inf)},
    samples=[
        {"predictions": (3, 4), "targets": (3, 4)},
        {"predictions": (5,), "targets": (), "reduction": "sum"},
        {"predictions": (2, 3), "targets": (2, 3), "weights": (2, 1)},
        {"predictions": [0.0, 1.0], "targets": [0.0, 1.0], "reduction": "none"},
    ],
)
def mse(
    predictions: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    weights: ArrayLike | None = None,
) -> Array:
    """The squared error (predictions - targets)^2, averaged over all elements.

    Shapes: `predictions` and the unreduced result have the same shape. `targets` has it too, or is
    a scalar.

    >>> print(mse(jnp.array([1.0, 2.0]), jnp.array([1.0, 4.0])))
    2.0

    Args:
        reduction: `"mean"`, `"sum"`, or `"none"` for the loss of each element.
        weights: Broadcast to the predictions. The mean divides by their total.
    """
    return plainly_reduced(jnp.square(jnp.subtract(predictions, targets)), weights, reduction)


@composed(_validate)
def mae(
    predictions: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    weights: ArrayLike | None = None,
) -> Array:
    """The absolute error |predictions - targets|, averaged over all elements.

    Shapes: `predictions` and the unreduced result have the same shape. `targets` has it too, or is
    a scalar.

    >>> print(mae(jnp.array([1.0, 2.0]), jnp.array([1.0, 5.0])))
    1.5
    """
    return reduce(selection.abs(jnp.subtract(predictions, targets)), weights, reduction)


def _clipped(error: Array, delta: float) -> Array:
    """The error clipped to [-delta, delta], with slope 1 at both bounds."""
    return jnp.where(jnp.abs(error) > delta, jnp.sign(error) * delta, error)


def _huber_term(predictions: Array, targets: Array, delta: float) -> Array:
    error = predictions - targets
    return _clipped(error, delta) * (error - _clipped(error, delta) / 2)


def _validate_huber(
    predictions: Any, targets: Any, reduction: str, delta: Any, weights: Any
) -> None:
    _validate(predictions, targets, reduction, weights)
    check_positive("delta", delta)


@rule(
    **pointwise(
        _huber_term,
        predictions=lambda predictions, targets, delta: _clipped(predictions - targets, delta),
        targets=lambda predictions, targets, delta: _clipped(targets - predictions, delta),
    ),
    formula=(
        "predictions: s * clip(predictions - targets, -delta, delta); targets: its negative; "
        "with s = g * weights / total weight"
    ),
    discrete=["weights"],
    validate=_validate_huber,
    domain={"weights": (0, math.inf)},
    samples=[
        {"predictions": (3, 4), "targets": (3, 4)},
        {"predictions": (2, 3), "targets": (2, 3), "delta": 0.5, "weights": (3,)},
        {"predictions": [0.0, 1e30, -0.5], "targets": 0.0, "reduction": "none"},
    ],
)
def huber(
    predictions: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    delta: float = 1.0,
    weights: ArrayLike | None = None,
) -> Array:
    """e^2 / 2 for an error e within delta, and delta * (|e| - delta / 2) beyond it.

    The error is e = predictions - targets.

    Shapes: `predictions` and the unreduced result have the same shape. `targets` has it too, or is
    a scalar.

    >>> print(huber(jnp.array([1.0, 5.0]), 0.0, "none", delta=2.0))
    [0.5 8. ]
    """
    error = jnp.subtract(predictions, targets)
    near = jnp.abs(error) <= delta
    inner = jnp.square(jnp.where(near, error, 0)) / 2
    terms = jnp.where(near, inner, delta * (jnp.abs(error) - delta / 2))
    return plainly_reduced(terms, weights, reduction)


def _validate_smooth_l1(
    predictions: Any, targets: Any, reduction: str, beta: Any, weights: Any
) -> None:
    _validate(predictions, targets, reduction, weights)
    check_option("beta", beta, 0)


@composed(_validate_smooth_l1, options=["beta"])
def smooth_l1(
    predictions: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    beta: float = 1.0,
    weights: ArrayLike | None = None,
) -> Array:
    """e^2 / (2 * beta) for an error e within beta, and |e| - beta / 2 beyond it.

    The error is e = predictions - targets. With `beta=0` this is `mae`.

    Shapes: `predictions` and the unreduced result have the same shape. `targets` has it too, or is
    a scalar.

    >>> print(smooth_l1(jnp.array([1.0, 5.0]), 0.0, "none", beta=2.0))
    [0.25 4.  ]
    """
    error = jnp.subtract(predictions, targets)
    if beta == 0:
        return reduce(selection.abs(error), weights, reduction)
    # In huber / beta, huber could overflow or underflow if beta is far from 1.
    near = jnp.abs(error) <= beta
    inner = jnp.where(near, error, 0)
    terms = jnp.where(near, inner * (inner / (2 * beta)), selection.abs(error) - beta / 2)
    return reduce(terms, weights, reduction)
