"""What a batch's mean loss was divided by, which is its weight in a mean over batches."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.graph.loss_call import LossCall


class Weighing(NamedTuple):
    """How a loss has counted the entries of a batch.

    Attributes:
        total: What its mean was divided by.
        kept: For each entry of the unreduced loss, whether it is neither ignored nor of weight 0.
    """

    total: Array
    kept: Array
    ignore_index: int | None

    @classmethod
    def of(cls, call: LossCall) -> "Weighing":
        labels, ignored = call.labels, call.ignore_index
        each = jnp.broadcast_to(1 if call.weights is None else call.weights, call.shape)
        if ignored is not None:
            each = jnp.where(jnp.asarray(labels, int) == ignored, 0, each)
        each, kept = each.astype(float), each != 0
        if call.mass is not None:
            each *= call.mass
        if call.class_weights is not None:
            table = jnp.asarray(call.class_weights, float)
            if jnp.issubdtype(jnp.result_type(labels), jnp.floating):
                each *= jnp.matmul(labels, table, precision="highest")
            else:  # a label out of range must not get the weight 0, which would hide its NaN
                each *= table.at[labels].get(mode="fill", wrap_negative_indices=False)
        return cls(jnp.sum(jnp.where(kept, each, 0)), kept, ignored)

    @classmethod
    def of_only(cls, calls: Sequence[LossCall | None]) -> "Weighing | None":
        """That of the only call, if there is just one and it is known."""
        return cls.of(calls[0]) if len(calls) == 1 and calls[0] else None

    def kept_in(self, shape: tuple[int, ...]) -> Array | None:
        """`kept`, if it has this shape."""
        return self.kept if self.kept.shape == shape else None


def declared_call(loss: Any, labels: Any) -> LossCall | None:
    """The call that a loss's own `ignore_index` and `class_weights` describe, if it has any."""
    defaults: Any = {name: p.default for name, p in parameters(loss).items()}
    ignored, table = defaults.get("ignore_index"), defaults.get("class_weights")
    ignored = int(ignored) if isinstance(ignored, numbers.Integral) else None
    table = table if np.ndim(table) == 1 else None
    if not hasattr(labels, "dtype") or (ignored is None and table is None):
        return None
    if jnp.issubdtype(labels.dtype, jnp.integer):
        return LossCall(labels.shape, labels, ignored, class_weights=table)
    is_soft = table is not None and labels.ndim > 1 and labels.shape[-1:] == np.shape(table)
    return LossCall(labels.shape[:-1], labels, class_weights=table) if is_soft else None


def given_weight(batch: Any, batch_weight: Callable[[Any], Any]) -> Array:
    """The weight that the user gives a batch, or NaN if that is negative or not finite."""
    try:
        weight = jnp.asarray(batch_weight(batch), float)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it needs values from the host
        like = jax.ShapeDtypeStruct((), jnp.float32)
        weight = jax.pure_callback(lambda x: np.float32(batch_weight(x)), like, batch)
    if weight.ndim:
        raise ValueError(
            f"batch_weight gave the shape {weight.shape}, but must give one number. Take its sum."
        )
    valid = (weight >= 0) & jnp.isfinite(weight)
    if not isinstance(valid, jax.core.Tracer) and not valid:
        raise ValueError(f"batch_weight gave {weight}, but must give a finite number, 0 or more.")
    return jnp.where(valid, weight, jnp.nan)


def parameters(fn: Any) -> Mapping[str, inspect.Parameter]:
    """The parameters of `fn`. Keywords bound by `functools.partial` appear as defaults."""
    try:
        return inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return {}
