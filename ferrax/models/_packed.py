"""What a language model reads from the rows that `data.pack` has made for it."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from ferrax.models.generation.prompts import one_for_each_token
from ferrax.ops.ambiguity import warn_if_per_example


def is_overridden(model: Any, base: Any) -> bool:
    """Whether a subclass's own code gets the rows. It may drop `subtree_sizes` with no error."""
    return type(model).features is not base.features or type(model).loss is not base.loss


def checked_tree(subtree_sizes: Any, ids: Array, real: Any, segments: Any) -> Array | None:
    if subtree_sizes is None:
        return None
    if real is not None or segments is not None:
        raise ValueError(
            "subtree_sizes already tell the examples and the padding apart. Leave out "
            "attention_mask and segment_ids, and give each token of padding the size 1."
        )
    return one_for_each_token(subtree_sizes, ids, "subtree_sizes")


def loss_at(
    target_indices: Any, loss: Callable[..., Array], x: Array, targets: Any, **options: Any
) -> Array:
    """`loss(x, targets, **options)` from the tokens at these indices, which hold all the targets.

    An index beyond the row is padding. If a target is missed, or listed twice, the result is NaN.
    """
    indices, targets = jnp.asarray(target_indices), jnp.asarray(targets)
    is_integer = all(jnp.issubdtype(a.dtype, jnp.integer) for a in (indices, targets))
    is_shaped = targets.shape == x.shape[:-1] and indices.ndim == targets.ndim
    if not (is_integer and is_shaped and indices.shape[:-1] == targets.shape[:-1]):
        raise ValueError(
            f"target_indices must be integers for each row of the targets, and those integers of "
            f"shape {x.shape[:-1]}. They are {indices.dtype} {indices.shape} and {targets.dtype} "
            f"{targets.shape}."
        )
    if (ignored := options["ignore_index"]) is None:
        raise ValueError("target_indices leaves tokens out, so it needs an ignore_index.")

    def picked(a: Array, fill: Any) -> Array:
        where = jnp.expand_dims(indices, range(indices.ndim, a.ndim))
        return jnp.take_along_axis(a, where, indices.ndim - 1, mode="fill", fill_value=fill)

    def in_rows(a: Array) -> Array:
        def add(at: Array, values: Array) -> Array:
            return jnp.zeros(targets.shape[-1], a.dtype).at[at].add(values, mode="drop")

        return jnp.vectorize(add, signature="(t),(t)->(n)")(indices, a)

    if (weights := options.get("weights")) is not None:
        options["weights"] = picked(jnp.broadcast_to(jnp.asarray(weights), targets.shape), 0)
        warn_if_per_example("weights", weights, targets.shape)  # the loss no longer sees that shape
    result = loss(picked(x, 0), picked(targets, ignored), **options)
    result = in_rows(result) if result.ndim else result
    is_listed_once = (in_rows(jnp.ones_like(indices, int)) == 1) | (targets == ignored)
    # A product, so that the gradients are NaN too.
    return result * jnp.where(is_listed_once.all(), 1, jnp.nan).astype(result.dtype)
