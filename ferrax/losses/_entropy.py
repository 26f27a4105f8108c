"""The cross-entropy of each row and its gradients, for all the logits or for a chunk of them.

With integer labels the logits are read twice forward and once backward, and no one-hot array is
made. The sum of exponentials leaves out the label's own term, so it is proportional to 1 -
p[label]. That avoids cancellation in the loss and the gradient where p[label] is near 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.losses import peak_and_others, soft_gradient, soft_losses
from ferrax.kernels.portable import accurate
from ferrax.kernels.portable.numerics import times, times_unit
from ferrax.kernels.portable.softmax import (
    exp_below,
    log_softmax_grad,
    softmax_grad,
    unless_overflowed,
)
from ferrax.losses._labels import (
    class_totals,
    class_unit,
    is_label,
    mass,
    mass_grads,
    over_rows,
    pick,
    resolved,
)
from ferrax.losses._weighting import Reduction, Weighting, plainly_reduced
from ferrax.ops.softmaxes import log_softmax
from ferrax.rules.arrays import is_float, spread, widen
from ferrax.rules.contexts import in_rewritten_code
from ferrax.rules.tangents import with_jvp


class Summary(NamedTuple):
    """For each row: the largest logit, exp(logit - peak) at the label, and its sum elsewhere."""

    peak: Array
    own: Array
    others: Array


def _gap(x: Array, peak: Array) -> Array:
    return jnp.where(x == jnp.inf, 0, jnp.maximum(peak, jnp.finfo(x.dtype).min) - x)


def _floor(logits: Array, class_weights: Array | None, smoothing: float) -> Array:
    """The part of each class's target that comes from smoothing."""
    weights = jnp.ones(logits.shape[-1], logits.dtype) if class_weights is None else class_weights
    return weights * (smoothing / logits.shape[-1])


def _per_class(values: Array, like: Array) -> Array:
    return spread(values, jax.typeof(like))


def _soft_targets(labels: Array, class_weights: Array | None, smoothing: float) -> Array:
    if smoothing:
        labels = (1 - smoothing) * labels + smoothing / labels.shape[-1]
    return labels if class_weights is None else labels * _per_class(class_weights, labels)


def _log_total(summary: Summary) -> Array:
    excess = summary.others + (summary.own - 1)
    return accurate.log1p(jnp.where(summary.peak == -jnp.inf, 0 * excess, excess))


def _logit_of_label(logits: Array, labels: Array) -> Array:
    """In rewritten code, a label that is no class leaves the gradient of logsumexp, as in JAX."""
    if not in_rewritten_code.value:
        return pick(logits, labels)
    return jnp.where(labels < 0, -jnp.inf, pick(logits, jnp.maximum(labels, 0)))


def row_losses(
    logits: Array, labels: Array, class_weights: Array | None, smoothing: float, stored: Array
) -> tuple[Array, Any]:
    """The loss of each row, class weights included, and what `row_grads` needs.

    `stored` is the logits as they lie in memory: maybe in half precision, and with more columns.
    """
    if is_float(labels):
        targets = _soft_targets(spread(labels, jax.typeof(logits)), class_weights, smoothing)
        return soft_losses(_soft_losses, logits, targets)

    peak, others = peak_and_others(logits, labels, is_label(logits, labels))
    chosen = widen(_logit_of_label(stored, labels))
    own = exp_below(chosen, peak)
    summary = Summary(peak, own, unless_overflowed(others, peak))
    losses = _label_losses(chosen, summary)
    if class_weights is not None:
        losses = times(spread(pick(class_weights, labels), jax.typeof(losses)), losses)
    if not smoothing:
        return losses, summary
    floor = _floor(logits, class_weights, smoothing)
    if class_weights is None:
        # With no select in it, this sum needs no array in memory.
        smoothed = jnp.sum((peak[..., None] - logits) * (smoothing / logits.shape[-1]), -1)
        smoothed = jnp.where(jnp.isinf(peak), jnp.inf, smoothed)
    else:
        smoothed = jnp.sum(times(_per_class(floor, logits), _gap(logits, peak[..., None])), -1)
    smoothed += jnp.sum(floor) * _log_total(summary)
    return smoothed if smoothing == 1 else (1 - smoothing) * losses + smoothed, summary


def _soft_losses(logits: Array, targets: Array) -> Array:
    return jnp.sum(times(targets, -log_softmax(logits)), -1)


def _label_losses(chosen: Array, summary: Summary) -> Array:
    """-log(p[label]). If the label has the largest logit, log1p keeps the slope from cancelling."""
    on_top = summary.own == 1
    odds = summary.others / jnp.where(on_top, summary.own, 1)
    return jnp.where(on_top, accurate.log1p(odds), _gap(chosen, summary.peak) + _log_total(summary))


def _plain_probabilities(
    logits: Array, labels: Array, summary: Summary, dead: Array
) -> tuple[Array, Array, Array]:
    """softmax(logits), p[label] and 1 - p[label]. All three are 0 in the rows marked `dead`.

    Those are the rows whose cotangent is 0 and whose softmax is NaN.
    """
    others = jnp.where(summary.peak == -jnp.inf, 1, summary.others)
    total = summary.own + others
    p = exp_below(logits, summary.peak[..., None]) * (1 / total)[..., None]
    hit, missed = (jnp.where(dead, 0, x / total) for x in (summary.own, others))
    return jnp.where(spread(dead[..., None], jax.typeof(p)), 0, p), hit, missed


def _probabilities_jvp(primals: Any, tangents: Any) -> Any:
    # The quotient rule would cancel wherever one class has nearly all the probability.
    p, _, _ = result = _probabilities(*primals)
    change = softmax_grad(tangents[0], p, -1)
    at_label = pick(change, jnp.maximum(primals[1], 0))
    return result, (change, at_label, -at_label)


_probabilities = with_jvp(_plain_probabilities, _probabilities_jvp)


def row_grads(
    g: Array,
    logits: Array,
    labels: Array,
    summary: Any,
    class_weights: Array | None,
    smoothing: float,
) -> dict[str, Array]:
    """The gradients of `row_losses`. A row whose `g` is 0 gives 0, whatever it holds.

    So does a row whose class has no weight, though in a mean its `g` can overflow.
    """
    if is_float(labels):
        labels = spread(labels, jax.typeof(logits))
        targets = _soft_targets(labels, class_weights, smoothing)
        counted = g
        if class_weights is not None and not smoothing:
            counted = jnp.where((mass(labels, class_weights) == 0) & jnp.isinf(g), 0, g)
        grad = soft_gradient(_soft_gradient, counted, logits, targets, summary)
        _, log_p = _weighted_and_log_p(g, logits, targets)
        return {"logits": grad, **_target_grads(g, log_p, labels, class_weights, smoothing)}

    dead = (g == 0) & jnp.isnan(summary.own + summary.others)
    p, hit, missed = _probabilities(logits, labels, summary, dead)
    target = (1 - smoothing) * (1 if class_weights is None else pick(class_weights, labels))
    if smoothing:
        floor = _floor(logits, class_weights, smoothing)
        whole = spread(target + jnp.sum(floor), jax.typeof(g))
        elsewhere = p * jnp.expand_dims(whole, -1) - _per_class(floor, logits)
        elsewhere *= g[..., None]
        at_label = g * (jnp.sum(floor) * hit - pick(floor, labels) - target * missed)
    else:
        g_target = g if class_weights is None else times(spread(target, jax.typeof(g)), g)
        elsewhere, at_label = p * g_target[..., None], -g_target * missed
    at_label = spread(at_label[..., None], jax.typeof(logits))
    grads = {"logits": jnp.where(is_label(logits, labels), at_label, elsewhere)}
    if class_weights is not None:
        losses = times(g * (1 - smoothing), _label_losses(pick(logits, labels), summary))
        grads["class_weights"] = class_totals(losses, labels, class_weights)
        if smoothing:
            surprise = _gap(logits, summary.peak[..., None]) + _log_total(summary)[..., None]
            share = g[..., None] * (smoothing / logits.shape[-1])
            totals = over_rows(times(share, surprise))
            grads["class_weights"] += spread(totals, jax.typeof(class_weights))
    return grads


def _weighted_and_log_p(g: Array, logits: Array, targets: Array) -> tuple[Array, Array]:
    """g * targets, and log_softmax(logits) with no NaN where that is 0."""
    weighted, log_p = times(spread(g[..., None], jax.typeof(logits)), targets), log_softmax(logits)
    return weighted, jnp.where((weighted == 0) & jnp.isnan(log_p), 0, log_p)


def _soft_gradient(g: Array, logits: Array, targets: Array) -> Array:
    weighted, log_p = _weighted_and_log_p(g, logits, targets)
    return log_softmax_grad(-weighted, log_p, -1)


def _target_grads(
    g: Array, log_p: Array, labels: Array, class_weights: Array | None, smoothing: float
) -> dict[str, Array]:
    """The gradients of soft labels and of their class weights."""
    g = spread(g[..., None], jax.typeof(log_p))
    scale = g if class_weights is None else g * _per_class(class_weights, log_p)
    grads = {"labels": times(scale * (1 - smoothing), -log_p)}
    if class_weights is not None:
        smoothed = times(g, _soft_targets(labels, None, smoothing))
        grads["class_weights"] = over_rows(times(smoothed, -log_p))
    return grads


class Rows:
    """The labels and the weights of a call, checked against each other.

    The losses and their gradients are to be computed with its own `labels` and `class_weights`.
    """

    def __init__(
        self,
        like: Array,
        classes: int,
        labels: Array,
        ignore_index: int | None,
        class_weights: Array | None,
        weights: Array | None,
        reduction: Reduction,
    ) -> None:
        """`like` has one entry a row, in the dtype in which the loss is computed."""
        if not is_float(labels):
            labels = spread(labels, jax.typeof(like))
        self.labels, kept = resolved(labels, classes, ignore_index, weights)
        self._unit: Any = 1
        if class_weights is not None and reduction == "mean":
            self._unit = class_unit(class_weights, self.labels, kept, weights)
            class_weights = times_unit(class_weights, self._unit)
        self.weighting = Weighting(like, reduction, weights, kept, mass(self.labels, class_weights))
        self.class_weights, self._weights = class_weights, weights

    def completed(self, grads: dict[str, Array], g: Array, losses: Array) -> dict[str, Array]:
        """`grads`, with what flows through the weights of the rows and the mean's divisor."""
        unused = jnp.zeros_like(g)  # for the arguments that are omitted or discrete
        grads = {"labels": unused, "class_weights": unused, "weights": unused} | grads
        if self._weights is not None:
            grads["weights"] = self.weighting.weights_grad(g, losses)
        if self.class_weights is not None:
            of_mass = self.weighting.mass_grad(g, losses)
            for name, grad in mass_grads(of_mass, self.labels, self.class_weights).items():
                grads[name] += spread(grad, jax.typeof(grads[name]))
            grads["class_weights"] = times_unit(grads["class_weights"], self._unit)
        return grads


def plain_cross_entropy(
    logits: Any,
    labels: Any,
    ignore_index: int | None,
    reduction: Reduction,
    label_smoothing: float,
    class_weights: Any,
    weights: Any,
) -> Array:
    """The textbook form, with dense targets, for the bodies that serve as references."""
    log_p = jax.nn.log_softmax(logits)
    classes = log_p.shape[-1]
    weights = jnp.broadcast_to(1 if weights is None else weights, log_p.shape[:-1])
    if not is_float(labels):
        labels = jnp.asarray(labels).astype(int)
        if ignore_index is not None:
            weights = weights * (labels != ignore_index)
        valid = ((labels >= 0) & (labels < classes)) | (weights == 0)
        labels = jax.nn.one_hot(labels, classes, dtype=log_p.dtype)
        labels += jnp.where(valid, 0, jnp.nan)[..., None]
    targets = (1 - label_smoothing) * labels + label_smoothing / classes
    masses: Any = 1
    if class_weights is not None:
        class_weights = jax.lax.broadcast_to_rank(class_weights, log_p.ndim)
        targets, masses = targets * class_weights, jnp.sum(labels * class_weights, -1)
    return plainly_reduced(jnp.sum(times(targets, -log_p), -1), weights, reduction, masses)
