"""Losses over classes, which lie along the last axis."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.portable import accurate
from ferrax.kernels.portable.numerics import times, times_unit
from ferrax.losses._checks import (
    check_labels,
    check_option,
    check_weighting,
    expand_weights,
    first_bad,
)
from ferrax.losses._composed import composed, weigh
from ferrax.losses._entropy import Rows, plain_cross_entropy, row_grads, row_losses
from ferrax.losses._labels import class_unit, pick, resolved
from ferrax.losses._pointwise import pointwise
from ferrax.losses._weighting import Reduction, plainly_reduced, reduce
from ferrax.rules import rule
from ferrax.rules.arrays import is_float, spread, widen


def _validate(
    logits: Any,
    labels: Any,
    ignore_index: Any,
    reduction: str,
    label_smoothing: Any,
    class_weights: Any,
    weights: Any,
) -> None:
    check_option("label_smoothing", label_smoothing, 0, 1)
    check_labels(np.shape(logits), labels, ignore_index, class_weights, weights, reduction)


def _forward(
    logits: Array,
    labels: Array,
    ignore_index: int | None,
    reduction: Reduction,
    label_smoothing: float,
    class_weights: Array | None,
    weights: Array | None,
) -> tuple[Array, Any]:
    """Saves the arguments in their own dtype, and four numbers for each row."""
    arrays, dtype = (logits, labels, class_weights, weights), logits.dtype
    logits, labels, class_weights, weights = jax.tree.map(widen, arrays)
    like, classes = jnp.sum(logits, -1), logits.shape[-1]
    rows = Rows(like, classes, labels, ignore_index, class_weights, weights, reduction)
    labels, class_weights = rows.labels, rows.class_weights
    losses, summary = row_losses(logits, labels, class_weights, label_smoothing, arrays[0])
    return rows.weighting.reduce(losses).astype(dtype), (arrays, losses, summary)


def _backward(
    g: Array, saved: Any, ignore_index: int | None, reduction: Reduction, label_smoothing: float
) -> dict[str, Array]:
    arrays, losses, summary = saved
    g, (logits, labels, class_weights, weights) = jax.tree.map(widen, (g, arrays))
    rows = Rows(losses, logits.shape[-1], labels, ignore_index, class_weights, weights, reduction)
    per_row = rows.weighting.terms_grad(g)
    grads = row_grads(per_row, logits, rows.labels, summary, rows.class_weights, label_smoothing)
    return rows.completed(grads, g, losses)


@rule(
    grads=["logits", "labels", "class_weights", "weights"],
    forward=_forward,
    backward=_backward,
    formula=(
        "logits: s * (softmax(logits) * sum(t) - t); labels: -s * log_softmax(logits); "
        "with t the smoothed labels times the class weights, and s = g * weights / total weight"
    ),
    discrete=["labels", "weights"],
    widen=False,
    validate=_validate,
    domain={"labels": (0, 1), "class_weights": (0, math.inf), "weights": (0, math.inf)},
    samples=[
        {"logits": (4, 3), "labels": np.array([0, 2, 1, 2], np.int32)},
        {"logits": (2, 2, 3), "labels": [[0, -1], [2, 1]], "ignore_index": -1, "weights": (1, 2)},
        {"logits": (3, 3), "labels": [1, 0, 1], "label_smoothing": 0.2, "class_weights": (3,)},
        {"logits": (4, 3), "labels": (4, 3), "label_smoothing": 0.2, "class_weights": (3,)},
        {"logits": [[20.0, 0.0], [0.0, 20.0]], "labels": [0, 0], "reduction": "none"},
    ],
)
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
    *,
    label_smoothing: float = 0.0,
    class_weights: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """-sum(p * log_softmax(logits)) for each row, averaged over the rows that count.

    p is the row's label as a one-hot vector, or the probabilities given.

    Shapes: `logits` is `(..., classes)`, `labels` is `(...)` or `(..., classes)`, and the unreduced
    result is `(...)`.

    >>> print(f"{cross_entropy(jnp.zeros((1, 2)), jnp.array([0])):.4f}")
    0.6931

    Args:
        labels: Integers of shape `(...)`, or probabilities of shape `(..., classes)`. An integer
            out of range raises, and under `jit` gives NaN.
        ignore_index: Rows with this label contribute exactly 0. If all do, the loss is 0.
        reduction: `"mean"`, `"sum"`, or `"none"` for the loss of each row.
        label_smoothing: The share of each row's probability that is spread over all classes.
        class_weights: Shape `(classes,)`. They scale each class's term, and the mean counts a
            row with the weight of its label.
        weights: One for each row, broadcast to `(...)`. The mean divides by their total.
    """
    return plain_cross_entropy(
        logits, labels, ignore_index, reduction, label_smoothing, class_weights, weights
    )


def _validate_nll(
    log_predictions: Any,
    labels: Any,
    ignore_index: Any,
    reduction: str,
    class_weights: Any,
    weights: Any,
) -> None:
    shape = np.shape(log_predictions)
    if is_float(labels):
        raise ValueError(
            f"labels must be integers of shape {shape[:-1]}. Convert them with .astype(int), "
            "or pass probabilities to cross_entropy."
        )
    check_labels(shape, labels, ignore_index, class_weights, weights, reduction)


@composed(_validate_nll, options=["ignore_index"], discrete=["labels"])
def nll(
    log_predictions: ArrayLike,
    labels: ArrayLike,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
    *,
    class_weights: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """-log_predictions[label] for each row, averaged over the rows that count.

    The arguments are those of `cross_entropy`, with log-probabilities and integer labels.

    Shapes: `log_predictions` is `(..., classes)`, and `labels` and the unreduced result are
    `(...)`.

    >>> print(nll(jnp.array([[-0.5, -1.0], [-2.0, -0.25]]), jnp.array([0, 0])))
    1.25
    """
    log_p = jnp.asarray(log_predictions)
    rows = jax.typeof(jnp.sum(log_p, -1))
    ids, kept = resolved(spread(labels, rows), log_p.shape[-1], ignore_index, weights)
    if kept is not None:
        weights = kept if weights is None else jnp.where(kept, spread(weights, rows), 0)
    if class_weights is None:
        return reduce(-pick(log_p, ids), weights, reduction)
    class_weights = jnp.asarray(class_weights)
    if reduction == "mean":
        class_weights = times_unit(class_weights, class_unit(class_weights, ids, weights))
    mass = pick(class_weights, ids)
    return reduce(weigh(mass, -pick(log_p, ids)), weights, reduction, mass)


def _probabilities(targets: Array, log_targets: bool) -> Array:
    return accurate.exp(targets) if log_targets else targets


def _log_ratio(log_predictions: Array, targets: Array, log_targets: bool) -> Array:
    return (targets if log_targets else accurate.log(targets)) - log_predictions


def _kl_term(log_predictions: Array, targets: Array, log_targets: bool) -> Array:
    ratio = _log_ratio(log_predictions, targets, log_targets)
    return times(_probabilities(targets, log_targets), ratio)


def _kl_target_slope(log_predictions: Array, targets: Array, log_targets: bool) -> Array:
    slope = _log_ratio(log_predictions, targets, log_targets) + 1
    if log_targets:
        return times(accurate.exp(targets), slope)
    return jnp.where((targets == 0) & (log_predictions == -jnp.inf), 0, slope)  # a masked class


def _validate_kl(
    log_predictions: Any, targets: Any, reduction: str, log_targets: bool, weights: Any
) -> None:
    shape = np.shape(log_predictions)
    if not shape or np.shape(targets) != shape:
        raise ValueError(
            "log_predictions and targets must have the same shape, with the classes last. "
            "For integer labels, use nll."
        )
    check_weighting(shape[:-1], weights, reduction)
    of_rows = expand_weights(weights, len(shape), [len(shape) - 1])
    if not log_targets and (bad := first_bad(targets, lambda t: t < 0, of_rows)):
        raise ValueError(f"target {bad} is negative. For log-probabilities, pass log_targets=True.")


@rule(
    **pointwise(
        _kl_term,
        over_classes=True,
        log_predictions=lambda targets, log_targets: -_probabilities(targets, log_targets),
        targets=_kl_target_slope,
    ),
    formula=(
        "log_predictions: -s * t; targets: s * (log(t) - log_predictions + 1); "
        "with s = g * weights / total weight"
    ),
    discrete=["weights"],
    validate=_validate_kl,
    domain={"targets": (0, 1), "weights": (0, math.inf)},
    samples=[
        {"log_predictions": (4, 3), "targets": (4, 3)},
        {"log_predictions": (2, 3), "targets": (2, 3), "weights": (2,)},
        {"log_predictions": (2, 3), "targets": (2, 3), "log_targets": True, "reduction": "none"},
    ],
)
def kl_divergence(
    log_predictions: ArrayLike,
    targets: ArrayLike,
    reduction: Reduction = "mean",
    *,
    log_targets: bool = False,
    weights: ArrayLike | None = None,
) -> Array:
    """sum(t * (log(t) - log_predictions)) for each row, averaged over the rows.

    Shapes: `log_predictions` and `targets` are `(..., classes)`, and the unreduced result is
    `(...)`.

    >>> print(f"{kl_divergence(jnp.log(jnp.array([0.5, 0.5])), jnp.array([1.0, 0.0])):.4f}")
    0.6931

    A target of 0 adds nothing, and its own gradient is -inf. So to train the network that makes
    the targets, pass their logarithms with `log_targets=True`.
    """
    t = jnp.exp(targets) if log_targets else jnp.asarray(targets)
    log_t = targets if log_targets else jnp.log(t)
    terms = jnp.sum(times(t, jnp.subtract(log_t, log_predictions)), -1)
    return plainly_reduced(terms, weights, reduction)
