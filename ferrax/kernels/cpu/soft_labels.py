"""Cross-entropy with probabilities as targets, in four to six sums that hold no select.

Both passes cover rows whose sums are finite, and leave any other array to the general form.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# In a row whose total is below this, one class has over 2/3 of the probability.
_CONFIDENT = 1.5


class Sums(NamedTuple):
    """For each row, with a last axis of size 1.

    Attributes:
        peak: The largest logit.
        total: The sum of exp(logit - peak).
        mass: The sum of the targets.
        at_peak: In a confident row, the gradient of the largest logit.
    """

    peak: Array
    total: Array
    mass: Array
    at_peak: Array


def _sum(x: Array) -> Array:
    return jnp.sum(x, -1, keepdims=True)


def losses(logits: Array, targets: Array, general: Callable[[], Array]) -> tuple[Array, Sums]:
    peak = jnp.max(logits, -1, keepdims=True)
    total, mass = _sum(jnp.exp(logits - peak)), _sum(targets)
    # The bound is 0 for a target of 0, which hides a logit of -inf, and inf for any other.
    largest = jnp.finfo(logits.dtype).max
    gaps = _sum(targets * jnp.minimum(peak - logits, jnp.abs(targets * largest) * largest))

    def from_the_other_classes() -> tuple[Array, Array]:
        """The total and the mass have rounded away what these contribute."""
        e = jnp.exp(logits - peak)
        others = 1 - jnp.floor(e)
        rest = _sum(e * others)
        log_total = jnp.where(total < _CONFIDENT, jnp.log1p(rest), jnp.log(total))
        return log_total, _sum(targets * others) - mass * rest / total

    log_total, at_peak = jax.lax.cond(
        jnp.any(total < _CONFIDENT), from_the_other_classes, lambda: (jnp.log(total), 0 * mass)
    )
    result = (gaps + mass * log_total)[..., 0]
    result = jax.lax.cond(jnp.all(jnp.isfinite(result)), lambda: result, general)
    return result, Sums(peak, total, mass, at_peak)


def gradient(
    g: Array, logits: Array, targets: Array, sums: Sums, general: Callable[[], Array]
) -> Array:
    """The gradient of the logits. `g` has a last axis of size 1."""

    def from_sums() -> Array:
        e = jnp.exp(logits - sums.peak)
        is_peak = (e == 1) & (sums.total < _CONFIDENT)
        return g * jnp.where(is_peak, sums.at_peak, e * (sums.mass / sums.total) - targets)

    return jax.lax.cond(jnp.all(jnp.isfinite(sums.total + sums.mass)), from_sums, general)
