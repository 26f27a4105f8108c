"""The rotary positions of one layer."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax import ops
from ferrax._util.arguments import require_between, require_counts
from ferrax.rules.arrays import widen


@dataclasses.dataclass(frozen=True)
class Rotary:
    """How a layer of a `Llama` turns its queries and keys.

    >>> Rotary(1e6, features=32).scaling
    1.0

    Args:
        theta: The base, as in `ops.rope`.
        scaling: Divides the angles: one number, or one for each pair of features.
        attention_factor: Multiplies the features that turn, in both the queries and the keys.
        features: How many of a head's features turn, from its first. By default all.
        long_scaling: Replaces `scaling` at every token of an example that has more than
            `short_context` tokens, as in LongRoPE.
    """

    theta: float = 10000.0
    _: dataclasses.KW_ONLY
    scaling: float | tuple[float, ...] = 1.0
    attention_factor: float = 1.0
    features: int | None = None
    long_scaling: float | tuple[float, ...] | None = None
    short_context: int | None = None

    def __post_init__(self) -> None:
        for name in ("scaling", "long_scaling"):  # a list could not be a module's static field
            if np.ndim(given := getattr(self, name)):
                object.__setattr__(self, name, tuple(map(float, given)))
        require_between(0, math.inf, theta=self.theta)
        counts = {"features": self.features, "short_context": self.short_context}
        require_counts(**{name: n for name, n in counts.items() if n is not None})
        if (self.long_scaling is None) != (self.short_context is None):
            raise ValueError("long_scaling and short_context go together. Give both or neither.")


def rotated(
    rotary: Rotary | None, q: Array, k: Array, positions: Array, lengths: Array
) -> tuple[Array, Array]:
    """Queries and keys at `positions`, in examples that have `lengths` tokens."""
    if rotary is None:
        return q, k

    def turned(x: Array, factor: float) -> Array:
        part = x[..., : rotary.features]
        part = part if factor == 1 else widen(part) * factor  # so that it is rounded once
        y = ops.rope(part, positions, theta=rotary.theta, scaling=rotary.scaling)
        if rotary.long_scaling is not None and rotary.short_context is not None:
            long = ops.rope(part, positions, theta=rotary.theta, scaling=rotary.long_scaling)
            y = jnp.where((lengths > rotary.short_context)[..., None, None], long, y)
        y = y.astype(x.dtype)
        return y if y.shape == x.shape else jnp.concatenate([y, x[..., rotary.features :]], -1)

    return turned(q, rotary.attention_factor**2), turned(k, 1)
