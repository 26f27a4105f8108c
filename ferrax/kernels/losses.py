"""The sums of the losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu import losses as cpu
from ferrax.kernels.gpu.sums import peak_and_sum
from ferrax.kernels.portable.numerics import with_tangents_of
from ferrax.kernels.portable.softmax import exp_below
from ferrax.rules.arrays import is_sharded
from ferrax.rules.selection import on_cpu, on_platform

_WORTH_A_BRANCH = 2**16  # terms; for fewer, a second sum costs less than compiling a branch


def peak_and_others(logits: Array, labels: Array, is_label: Array) -> tuple[Array, Array]:
    """Each row's maximum, and its sum of exp(logit - maximum) without the entry at its label."""

    def in_two_passes(logits: Array, labels: Array, is_label: Array) -> tuple[Array, Array]:
        peak = jnp.max(jax.lax.stop_gradient(logits), -1)
        e, classes = exp_below(logits, peak[..., None]), logits.shape[-1]

        def selected() -> Array:
            return jnp.sum(jnp.where(is_label, 0, e), -1)

        if not isinstance(classes, int) or classes > 2**24:  # float32 could not tell them apart
            return peak, selected()
        return peak, on_cpu(lambda: cpu.sum_of_others(e, labels), selected)

    if is_sharded(jax.typeof(logits)):  # JAX has no sharding rule for the joint reduction
        return in_two_passes(logits, labels, is_label)
    in_one_pass: Any = with_tangents_of(in_two_passes, lambda x, _, hit: peak_and_sum(x, ~hit))
    return on_platform("cuda", in_one_pass, in_two_passes, logits, labels, is_label)


def finite_or(value: Array, other: Callable[[], Array], terms: int) -> Array:
    """A scalar if it is finite, and otherwise `other()`, which is a sum of so many terms."""

    def selected() -> Array:  # a branch would make an accelerator wait for its host
        return jnp.where(jnp.isfinite(value), value, other())

    if isinstance(terms, int) and terms > _WORTH_A_BRANCH:
        return on_cpu(lambda: cpu.finite_or(value, other), selected)
    return selected()
