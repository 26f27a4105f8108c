"""Helpers for labels: ignored rows, class weights, and looking up the entry for a label."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.portable.numerics import times
from ferrax.losses._weighting import weight_unit
from ferrax.rules.arrays import is_float, is_sharded, spread


def _in_range(labels: Array, classes: int) -> Array:
    return (labels >= 0) & (labels < classes)


def resolved(
    labels: Array, classes: int, ignore_index: int | None, weights: ArrayLike | None
) -> tuple[Array, Array | None]:
    """Returns the labels and a mask of the rows that are not ignored, or None if none can be.

    An ignored row gets the label 0, and any other label out of range becomes -1.
    """
    if is_float(labels):
        return labels, None
    labels = labels.astype(int)  # a narrow type would wrap ignore_index onto a class
    valid = _in_range(labels, classes)
    ids = jnp.where(valid, labels.astype(jnp.int32), -1)
    if ignore_index is None and weights is None:
        return ids, None
    kept = jnp.ones_like(valid) if ignore_index is None else labels != ignore_index
    if weights is not None:
        kept &= valid | (spread(weights, jax.typeof(labels)) != 0)
    return jnp.where(kept, ids, 0), kept


def class_ids(like: Array) -> Array:
    return jax.lax.broadcast_to_rank(jnp.arange(like.shape[-1]), like.ndim)


def is_label(like: Array, labels: Array) -> Array:
    return spread(labels[..., None] == class_ids(like), jax.typeof(like))


def pick(table: Array, labels: Array) -> Array:
    """Looks up each label in `table`, which is `(..., classes)` or one row of `(classes,)`.

    Traced labels cannot be checked, so one that is out of range gives NaN, in the gradient too.
    """
    valid = _in_range(labels, table.shape[-1])
    labels = jnp.where(valid, labels, 0)
    if is_sharded(jax.typeof(table)) or is_sharded(jax.typeof(labels)):
        # A gather cannot infer its sharding, and would collect the classes on every device.
        table = jax.lax.broadcast_to_rank(table, labels.ndim + 1)
        table = table + jnp.zeros_like(labels, table.dtype)[..., None]
        picked = jnp.sum(jnp.where(is_label(table, labels), table, 0), -1)
    elif table.ndim == 1:
        picked = table[labels]
    else:
        picked = jnp.take_along_axis(table, labels[..., None], -1, mode="promise_in_bounds")[..., 0]
    return picked * jnp.where(valid, 1, jnp.nan)


def class_totals(values: Array, labels: Array, like: Array) -> Array:
    """The sum of `values` over the rows of each class."""
    return jax.vjp(lambda table: pick(table, labels), like)[1](spread(values, jax.typeof(labels)))[
        0
    ]


def over_rows(x: Array) -> Array:
    """The sum over all axes but the last."""
    return jnp.sum(x, tuple(range(x.ndim - 1)))


def mass(labels: Array, class_weights: Array | None) -> Array | None:
    """The class weight of each row: that of its label, or its expectation under soft labels."""
    if class_weights is None:
        return None
    if is_float(labels):
        return jnp.sum(labels * jax.lax.broadcast_to_rank(class_weights, labels.ndim), -1)
    return pick(class_weights, labels)


def class_unit(class_weights: Array, labels: Array, *counts: ArrayLike | None) -> Array:
    """The `weight_unit` of the class weights, over the rows in which none of `counts` is 0."""
    masses = jnp.asarray(mass(labels, class_weights))
    for count in counts:
        if count is not None:
            masses = jnp.where(jnp.asarray(count) == 0, 0, masses)
    return weight_unit(class_weights, masses)


def mass_grads(g: Array, labels: Array, class_weights: Array) -> dict[str, Any]:
    """The gradients of `mass`, given its cotangent `g`."""
    if not is_float(labels):
        return {"class_weights": class_totals(g, labels, class_weights)}
    return {
        "labels": g[..., None] * jax.lax.broadcast_to_rank(class_weights, labels.ndim),
        "class_weights": over_rows(times(g[..., None], labels)),
    }


def binary(targets: Array, dtype: Any) -> Array:
    """Targets as floats. An integer other than 0 and 1 gives NaN."""
    if is_float(targets):
        return targets
    return jnp.where((targets == 0) | (targets == 1), targets.astype(dtype), jnp.nan)


def signs(targets: Array, dtype: Any) -> Array:
    """Targets as floats. An integer other than -1 and 1 gives NaN."""
    if is_float(targets):
        return targets
    targets = targets.astype(dtype)
    return jnp.where(jnp.abs(targets) == 1, targets, jnp.nan)
