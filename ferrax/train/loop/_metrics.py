"""Metrics: functions of `(predictions, targets)` that are averaged over the rows."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.train.loop._weighing import Weighing

Metric = Callable[[Any, Any], Array]
Metrics = Sequence[str | Metric] | Mapping[str, str | Metric]

# These describe an update of the optimizer, and not the predictions.
_OF_UPDATES = ("grad_norm", "learning_rate")
_PADDING = -100  # the label that PyTorch and transformers ignore


class Mean(NamedTuple):
    """A score of one batch, and its weight in the mean over batches. None stands for its rows."""

    value: Any
    count: Any


def accuracy(logits: Array, labels: Array, weighing: Weighing | None) -> Mean:
    """The share of labels that match the largest logit, and the number of labels counted.

    Labels are class indices or probabilities. Those that the loss ignores are not counted, nor is
    -100, nor a row of zeros, which is its one-hot form. Any other label that is no class raises,
    and under `jit` makes the count NaN. A NaN logit makes the share NaN, and so does a row that
    marks several classes with a 1.
    """
    if not all(hasattr(x, "shape") for x in (logits, labels)):
        raise TypeError(
            "accuracy needs one array of scores and one of labels, not "
            f"{type(logits).__name__} and {type(labels).__name__}. Pass a metric of your own."
        )
    if (
        logits.ndim < 2
        or logits.shape[-1] < 2
        or labels.shape not in (logits.shape, logits.shape[:-1])
    ):
        raise ValueError(
            f"accuracy needs scores of shape (..., classes), for two classes or more, and labels "
            f"that match, not {logits.shape} and {labels.shape}. Pass a metric of your own."
        )
    several, classes = jnp.zeros(logits.shape[:-1], bool), logits.shape[-1]
    if labels.shape == logits.shape:
        several = (jnp.max(labels, -1) == 1) & (jnp.sum(labels == 1, -1) > 1)
        ids = jnp.where(jnp.any(labels, -1), jnp.argmax(labels, -1), _PADDING)
        labels = jnp.where(jnp.isnan(labels).any(-1), jnp.nan, ids)
        if not isinstance(several, jax.core.Tracer) and several.any():
            warnings.warn(
                "accuracy is NaN, as it needs one class a row and the labels mark several. For "
                "multi-label targets, pass a metric such as lambda z, y: (z > 0) == (y > 0.5).",
                RuntimeWarning,
                stacklevel=1,
            )
    ids = jnp.asarray(labels).astype(int)
    is_whole = ids.astype(float) == labels.astype(float)
    counted = ~is_whole | (ids != _PADDING)
    if weighing and (kept := weighing.kept_in(ids.shape)) is not None:
        counted &= kept
    elif weighing and weighing.ignore_index is not None:
        counted &= ids != weighing.ignore_index
    bad = counted & ~(is_whole & (ids >= 0) & (ids < classes))
    if not isinstance(bad, jax.core.Tracer) and bad.any():
        raise ValueError(
            f"accuracy: label {np.asarray(labels)[np.asarray(bad)][0]} is not one of the classes "
            f"0 to {classes - 1}. Fix the labels or add classes. To leave it out, make it "
            f"{_PADDING}, or the ignore_index of the loss."
        )
    best = jnp.argmax(logits, -1, keepdims=True)  # argmax picks a NaN if there is one
    unknown = jnp.isnan(jnp.take_along_axis(logits, best, -1))[..., 0]
    right = jnp.where(unknown | several | bad, jnp.nan, best[..., 0] == ids)
    return Mean(jnp.mean(right, where=counted), jnp.where(bad.any(), jnp.nan, counted.sum()))


def resolve(metrics: Metrics | None) -> tuple[dict[str, Callable[..., Any]], dict[str, str]]:
    """By their names in the history: the functions of predictions, and the metrics of updates."""
    if isinstance(metrics, Mapping):
        pairs = [(name, _named(metric)[1]) for name, metric in metrics.items()]
    else:
        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
        pairs = [_named(metric) for metric in listed or ()]
    names = ["loss", *(name for name, _ in pairs)]
    if len(set(names)) < len(names):
        raise ValueError(
            f"The history would have a name twice: {', '.join(map(repr, names))}. "
            "Name the metrics yourself, as in metrics={'error': fn}."
        )
    of_updates = {name: x for name, x in pairs if isinstance(x, str)}
    return {name: x for name, x in pairs if name not in of_updates}, of_updates


def _named(metric: str | Metric) -> tuple[str, Any]:
    if callable(metric):
        return getattr(metric, "__name__", "metric"), metric
    if metric in _OF_UPDATES:
        return metric, metric
    if metric != "accuracy":
        raise ValueError(
            f"Unknown metric {metric!r}. Use 'accuracy', 'grad_norm', 'learning_rate', or a "
            "function of (predictions, targets)."
        )
    return metric, accuracy
