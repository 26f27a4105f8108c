"""Losses for targets between 0 and 1, where each element is its own binary classification."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.portable import accurate
from ferrax.kernels.portable.numerics import times
from ferrax.losses._checks import (
    check_binary,
    check_broadcast,
    check_option,
    check_pairs,
    check_weighting,
    first_bad,
)
from ferrax.losses._labels import binary
from ferrax.losses._pointwise import pointwise, ratio
from ferrax.losses._weighting import Reduction, plainly_reduced
from ferrax.ops.activations import sigmoid, softplus, tanh
from ferrax.ops.powers import pow
from ferrax.rules import rule

_DOMAIN = {"targets": (0, 1), "weights": (0, math.inf)}


def _validate(predictions: Any, targets: Any, weights: Any, reduction: str) -> None:
    check_pairs(np.shape(predictions), targets)
    check_weighting(np.shape(predictions), weights, reduction)
    check_binary(targets, weights)


def _sigmoids(x: Array) -> tuple[Array, Array]:
    """sigmoid(x) and sigmoid(-x), from one exponential."""
    small = sigmoid(jnp.where(x > 0, -x, x))
    return jnp.where(x > 0, 1 - small, small), jnp.where(x > 0, small, 1 - small)


def _softpluses(x: Array) -> tuple[Array, Array]:
    """softplus(x) and softplus(-x), from one logarithm."""
    small = softplus(jnp.where(x > 0, -x, x))
    return jnp.where(x > 0, x, 0) + small, jnp.where(x > 0, 0, -x) + small


def _logits_term(logits: Array, targets: Array, pos_weight: Array | None) -> Array:
    t, (if_false, if_true) = binary(targets, logits.dtype), _softpluses(logits)
    return times(1 - t, if_false) + times(t if pos_weight is None else t * pos_weight, if_true)


def _logits_slope(logits: Array, targets: Array, pos_weight: Array | None) -> Array:
    # sigmoid(x) - t would cancel in the right tail.
    t, (p, q) = binary(targets, logits.dtype), _sigmoids(logits)
    return (1 - t) * p - (t if pos_weight is None else t * pos_weight) * q


def _logits_target_slope(logits: Array, pos_weight: Array | None) -> Array:
    return (
        -logits if pos_weight is None else times(pos_weight, softplus(-logits)) - softplus(logits)
    )


def _validate_logits(
    logits: Any, targets: Any, reduction: str, pos_weight: Any, weights: Any
) -> None:
    _validate(logits, targets, weights, reduction)
    check_broadcast("pos_weight", pos_weight, np.shape(logits), "the logits", per_class=True)


@rule(
    **pointwise(
        _logits_term,
        logits=_logits_slope,
        targets=_logits_target_slope,
        pos_weight=lambda logits, targets: times(binary(targets, logits.dtype), softplus(-logits)),
    ),
    formula=(
        "logits: s * ((1 - t) * sigmoid(x) - pos_weight * t * sigmoid(-x)); "
        "targets: s * (pos_weight * softplus(-x) - softplus(x)); "
        "with s = g * weights / total weight"
    ),
    discrete=["targets", "weights"],
    validate=_validate_logits,
    domain={**_DOMAIN, "pos_weight": (0, math.inf)},
    samples=[
        {"logits": (3, 4), "targets": (3, 4)},
        {"logits": (2, 3), "targets": (2, 3), "pos_weight": (3,), "weights": (2, 1)},
        {"logits": [0.0, 20.0, -20.0, 20.0], "targets": [1, 1, 0, 0], "reduction": "none"},
    ],
)
def binary_cross_entropy_with_logits(
    logits: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    pos_weight: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """-t * log(sigmoid(x)) - (1 - t) * log(sigmoid(-x)), averaged over all elements.

    Shapes: `logits` and the unreduced result have the same shape. `targets` has it too, or is a
    scalar.

    >>> print(f"{binary_cross_entropy_with_logits(jnp.zeros(2), jnp.array([0, 1])):.4f}")
    0.6931

    Args:
        targets: Probabilities, booleans, or the integers 0 and 1.
        reduction: `"mean"`, `"sum"`, or `"none"` for the loss of each element.
        pos_weight: Scales the first term, and not the mean's divisor. Broadcast to the logits.
        weights: Broadcast to the logits. The mean divides by their total.
    """
    x = jnp.asarray(logits)
    t = binary(jnp.asarray(targets), x.dtype)
    positive = t if pos_weight is None else t * jnp.broadcast_to(pos_weight, x.shape)
    terms = -positive * jax.nn.log_sigmoid(x) - (1 - t) * jax.nn.log_sigmoid(-x)
    return plainly_reduced(terms, weights, reduction)


def _nan_if_out_of_range(p: Array) -> Array:
    """A traced probability cannot be checked, so one outside 0 to 1 becomes NaN."""
    return p * jnp.where((p < 0) | (p > 1), jnp.nan, 1)


def _probabilities_term(probabilities: Array, targets: Array) -> Array:
    p, t = _nan_if_out_of_range(probabilities), binary(targets, probabilities.dtype)
    return times(t, -accurate.log(p)) + times(1 - t, -accurate.log1p(-p))


def _probabilities_slope(probabilities: Array, targets: Array) -> Array:
    p, t = _nan_if_out_of_range(probabilities), binary(targets, probabilities.dtype)
    return ratio(1 - t, 1 - p) - ratio(t, p)


def _validate_probabilities(probabilities: Any, targets: Any, reduction: str, weights: Any) -> None:
    _validate(probabilities, targets, weights, reduction)
    if (bad := first_bad(probabilities, lambda p: (p < 0) | (p > 1), weights)) is not None:
        raise ValueError(
            f"probability {bad} is outside the range 0 to 1. "
            "For logits, use binary_cross_entropy_with_logits."
        )


@rule(
    **pointwise(
        _probabilities_term,
        probabilities=_probabilities_slope,
        targets=lambda probabilities: accurate.log1p(-probabilities) - accurate.log(probabilities),
    ),
    formula=(
        "probabilities: s * ((1 - t) / (1 - p) - t / p), with 0 / 0 = 0; "
        "targets: s * log((1 - p) / p); with s = g * weights / total weight"
    ),
    discrete=["targets", "weights"],
    validate=_validate_probabilities,
    domain={**_DOMAIN, "probabilities": (0, 1)},
    samples=[
        {"probabilities": [[0.1, 0.7, 0.4], [0.55, 0.02, 0.3]], "targets": (2, 3)},
        {"probabilities": (2, 3), "targets": (2, 3), "weights": (3,), "reduction": "sum"},
        {"probabilities": [1e-20, 0.5, 0.999], "targets": [0, 1, 1], "reduction": "none"},
    ],
)
def binary_cross_entropy(
    probabilities: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    weights: ArrayLike | None = None,
) -> Array:
    """-t * log(p) - (1 - t) * log(1 - p), averaged over all elements.

    Nothing is clamped: a certain prediction costs 0 if it is right, and inf if it is wrong. As a
    float32 sigmoid is exactly 1 from about 17, prefer `binary_cross_entropy_with_logits`.

    Shapes: `probabilities` and the unreduced result have the same shape. `targets` has it too, or
    is a scalar.

    >>> p, targets = jnp.array([0.5, 0.9]), jnp.array([1, 0])
    >>> print(jnp.array_str(binary_cross_entropy(p, targets, "none"), precision=3))
    [0.693 2.303]
    """
    p = jnp.asarray(probabilities)
    t = binary(jnp.asarray(targets), p.dtype)
    return plainly_reduced(-t * jnp.log(p) - (1 - t) * jnp.log1p(-p), weights, reduction)


def _alpha_weight(t: Array, alpha: float | None) -> Array | float:
    return 1.0 if alpha is None else alpha * t + (1 - alpha) * (1 - t)


def _wrong_probability(logits: Array, t: Array) -> Array:
    """The probability of the wrong answer."""
    p, q = _sigmoids(logits)
    return t * q + (1 - t) * p


def _focal_term(logits: Array, targets: Array, alpha: float | None, gamma: float) -> Array:
    t = binary(targets, logits.dtype)
    return times(
        _alpha_weight(t, alpha) * pow(_wrong_probability(logits, t), gamma),
        _logits_term(logits, t, None),
    )


def _focal_slope(logits: Array, targets: Array, alpha: float | None, gamma: float) -> Array:
    # miss^(gamma - 1) can overflow, so the slope of miss^gamma is written as miss^gamma times
    # gamma times the slope of log(miss).
    t, (p, q) = binary(targets, logits.dtype), _sigmoids(logits)
    miss, entropy = _wrong_probability(logits, t), _logits_term(logits, t, None)
    through_miss = times(gamma * (1 - 2 * t) * ratio(p * q, miss), entropy)
    return (
        _alpha_weight(t, alpha) * pow(miss, gamma) * (through_miss + _logits_slope(logits, t, None))
    )


def _focal_target_slope(logits: Array, targets: Array, alpha: float | None, gamma: float) -> Array:
    miss, entropy = _wrong_probability(logits, targets), _logits_term(logits, targets, None)
    through_miss = times(-gamma * tanh(logits / 2), ratio(entropy, miss))
    slope = _alpha_weight(targets, alpha) * (through_miss - logits)
    return times(pow(miss, gamma), slope if alpha is None else slope + (2 * alpha - 1) * entropy)


def _validate_focal(
    logits: Any, targets: Any, reduction: str, alpha: Any, gamma: Any, weights: Any
) -> None:
    _validate(logits, targets, weights, reduction)
    check_option("gamma", gamma, 0)
    if alpha is not None:
        check_option("alpha", alpha, 0, 1)


@rule(
    **pointwise(_focal_term, logits=_focal_slope, targets=_focal_target_slope),
    formula=(
        "logits: s * a * m^gamma * (gamma * c * m' / m + c'); with c the binary cross-entropy, "
        "m the probability of the wrong answer, a the balance, and s = g * weights / total weight"
    ),
    discrete=["targets", "weights"],
    validate=_validate_focal,
    domain=_DOMAIN,
    samples=[
        {"logits": (3, 4), "targets": (3, 4), "alpha": 0.25},
        {"logits": (2, 3), "targets": (2, 3), "gamma": 0.5, "weights": (3,)},
        {"logits": [0.0, 20.0, -20.0, 20.0], "targets": [1, 1, 0, 0], "reduction": "none"},
    ],
)
def focal(
    logits: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    alpha: float | None = None,
    gamma: float = 2.0,
    weights: ArrayLike | None = None,
) -> Array:
    """Binary cross-entropy times m^gamma, with m the probability given to the wrong answer.

    With p = sigmoid(logits), m = t * (1 - p) + (1 - t) * p. With `alpha`, positives are scaled by
    alpha and negatives by 1 - alpha. For several classes, pass one-hot targets.

    Shapes: `logits` and the unreduced result have the same shape. `targets` has it too, or is a
    scalar.

    >>> print(f"{focal(jnp.zeros(2), jnp.array([0, 1])):.4f}")  # 0.5^2 * log(2)
    0.1733
    """
    x = jnp.asarray(logits)
    t = binary(jnp.asarray(targets), x.dtype)
    log_p, log_q = jax.nn.log_sigmoid(x), jax.nn.log_sigmoid(-x)
    terms = (t * jnp.exp(log_q) + (1 - t) * jnp.exp(log_p)) ** gamma * -(
        t * log_p + (1 - t) * log_q
    )
    return plainly_reduced(_alpha_weight(t, alpha) * terms, weights, reduction)
