"""Negative log-likelihoods of real values and of counts."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma, gammaln
from jax.typing import ArrayLike

from ferrax.kernels.portable import accurate
from ferrax.kernels.portable.numerics import times
from ferrax.losses._checks import (
    check_broadcast,
    check_pairs,
    check_positive,
    check_weighting,
    first_bad,
)
from ferrax.losses._pointwise import pointwise, ratio
from ferrax.losses._weighting import Reduction, plainly_reduced
from ferrax.ops.arithmetic import div
from ferrax.ops.elementary import expm1
from ferrax.rules import rule

_HALF_LOG_TAU = math.log(math.tau) / 2


def _nan_if_negative(x: Array) -> Array:
    """A traced value cannot be checked, so a negative one becomes NaN."""
    return x * jnp.where(x < 0, jnp.nan, 1)


def _floored(variances: Array, epsilon: float) -> Array:
    variances = _nan_if_negative(variances)
    return jnp.where(variances < epsilon, epsilon, variances)


def _gaussian_term(
    means: Array, targets: Array, variances: Array, epsilon: float, full: bool
) -> Array:
    # error^2 can overflow or underflow even where error^2 / v does not.
    error, v = means - targets, _floored(variances, epsilon)
    return accurate.log(v) / 2 + error * (div(error, v) / 2) + full * _HALF_LOG_TAU


def _mean_slope(means: Array, targets: Array, variances: Array, epsilon: float) -> Array:
    return div(means - targets, _floored(variances, epsilon))


def _variance_slope(means: Array, targets: Array, variances: Array, epsilon: float) -> Array:
    z, v = _mean_slope(means, targets, variances, epsilon), _floored(variances, epsilon)
    return jnp.where((variances >= 0) & (variances < epsilon), 0, div(0.5, v) - z * (z / 2))


def _validate_gaussian(
    means: Any, targets: Any, variances: Any, reduction: str, epsilon: Any, weights: Any
) -> None:
    check_pairs(np.shape(means), targets)
    check_broadcast("variances", variances, np.shape(means), "the means")
    check_weighting(np.shape(means), weights, reduction)
    check_positive("epsilon", epsilon)
    if bad := first_bad(variances, lambda v: v < 0, weights):
        raise ValueError(f"variance {bad} is negative. Pass it through softplus or exp first.")


@rule(
    **pointwise(
        _gaussian_term,
        means=_mean_slope,
        targets=lambda means, targets, variances, epsilon: _mean_slope(
            targets, means, variances, epsilon
        ),
        variances=_variance_slope,
    ),
    formula=(
        "means: s * z; targets: -s * z; variances: s * (1 / v - z^2) / 2, and 0 below epsilon; "
        "with z = (means - targets) / v and s = g * weights / total weight"
    ),
    discrete=["weights"],
    validate=_validate_gaussian,
    domain={"variances": (0, math.inf), "weights": (0, math.inf)},
    samples=[
        {"means": (3, 4), "targets": (3, 4), "variances": (3, 4)},
        {"means": (2, 3), "targets": (2, 3), "variances": (2, 1), "weights": (3,), "full": True},
        {"means": [1e20, 1.0], "targets": 0.0, "variances": [1e30, 1e-9], "reduction": "none"},
    ],
)
def gaussian_nll(
    means: ArrayLike,
    targets: ArrayLike,
    variances: ArrayLike,
    reduction: Reduction = "mean",
    *,
    epsilon: float = 1e-6,
    full: bool = False,
    weights: ArrayLike | None = None,
) -> Array:
    """(log(v) + (means - targets)^2 / v) / 2, with v = max(variances, epsilon).

    `full` adds the constant log(2 * pi) / 2.

    Shapes: `means` and the unreduced result have the same shape. `targets` has it too, or is a
    scalar. `variances` broadcasts to that shape.

    >>> print(gaussian_nll(jnp.array([0.0, 1.0]), 3.0, 1.0, "none"))
    [4.5 2. ]
    """
    error = jnp.subtract(means, targets)
    v = _floored(jnp.broadcast_to(variances, error.shape), epsilon)
    terms = (jnp.log(v) + jnp.square(error) / v) / 2 + full * _HALF_LOG_TAU
    return plainly_reduced(terms, weights, reduction)


def _log_rate(predictions: Array, log_input: bool) -> Array:
    return predictions if log_input else accurate.log(predictions)


def _poisson_term(predictions: Array, targets: Array, log_input: bool, full: bool) -> Array:
    rate = accurate.exp(predictions) if log_input else _nan_if_negative(predictions)
    count_term = times(targets, _log_rate(predictions, log_input))
    term = rate - jnp.where((predictions == jnp.inf) & jnp.isinf(count_term), 0, count_term)
    return term + gammaln(targets + 1) if full else term


def _poisson_slope(predictions: Array, targets: Array, log_input: bool) -> Array:
    if not log_input:
        return 1 - ratio(targets, _nan_if_negative(predictions))
    # For a target of 1 the loss has its minimum at x = 0, where exp(x) - 1 would cancel.
    near = jnp.abs(predictions) < 0.5
    return jnp.where(near, expm1(predictions) + (1 - targets), accurate.exp(predictions) - targets)


def _count_slope(predictions: Array, targets: Array, log_input: bool, full: bool) -> Array:
    return (digamma(targets + 1) if full else 0) - _log_rate(predictions, log_input)


def _validate_poisson(
    predictions: Any, targets: Any, reduction: str, log_input: bool, weights: Any
) -> None:
    check_pairs(np.shape(predictions), targets)
    check_weighting(np.shape(predictions), weights, reduction)
    if not log_input and (bad := first_bad(predictions, lambda rate: rate < 0, weights)):
        raise ValueError(f"rate {bad} is negative. For logarithms of rates, pass log_input=True.")


@rule(
    **pointwise(_poisson_term, predictions=_poisson_slope, targets=_count_slope),
    formula=(
        "predictions: s * (exp(x) - t), or s * (1 - t / x) for rates; targets: -s * log(rate); "
        "with s = g * weights / total weight"
    ),
    discrete=["weights"],
    validate=_validate_poisson,
    domain={"targets": (0, math.inf), "weights": (0, math.inf)},
    samples=[
        {"predictions": (3, 4), "targets": (3, 4)},
        {"predictions": (2, 3), "targets": (2, 3), "weights": (3,), "full": True},
        {"predictions": [0.5, 3.0], "targets": [0, 2], "log_input": False, "reduction": "none"},
    ],
)
def poisson_nll(
    predictions: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    log_input: bool = True,
    full: bool = False,
    weights: ArrayLike | None = None,
) -> Array:
    """rate - targets * log(rate), averaged over all elements.

    `predictions` are log(rate), or with `log_input=False` the rate. `full` adds log(targets!).

    Shapes: `predictions` and the unreduced result have the same shape. `targets` has it too, or is
    a scalar.

    >>> print(f"{poisson_nll(jnp.array([1.0]), jnp.array([2.0])):.4f}")  # exp(1) - 2 * 1
    0.7183
    """
    x, t = jnp.asarray(predictions), jnp.asarray(targets)
    terms = jnp.exp(x) - t * x if log_input else x - t * jnp.log(x)
    return plainly_reduced(terms + gammaln(t + 1) if full else terms, weights, reduction)
