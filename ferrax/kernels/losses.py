"""The sums of the losses."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu import losses as cpu
from ferrax.kernels.cpu import soft_labels
from ferrax.kernels.cpu.memory import is_large
from ferrax.kernels.portable.numerics import with_tangents_of
from ferrax.kernels.portable.softmax import exp_below, peak_and_sum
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


def soft_losses(
    general: Callable[[Array, Array], Array], logits: Array, targets: Array
) -> tuple[Array, Any]:
    """`general(logits, targets)`, a cross-entropy for each row, and what `soft_gradient` needs."""
    if not is_large(logits) or not jax.typeof(logits).sharding.mesh.empty:
        return general(logits, targets), None

    def portable(logits: Array, targets: Array) -> tuple[Array, Any]:
        losses = general(logits, targets)
        return losses, soft_labels.Sums(*[jnp.zeros_like(losses)[..., None]] * 4)

    def tuned(logits: Array, targets: Array) -> tuple[Array, Any]:
        return soft_labels.losses(logits, targets, lambda: general(logits, targets))

    return on_cpu(with_tangents_of(portable, tuned), portable, logits, targets)


def soft_gradient(
    general: Callable[[Array, Array, Array], Array],
    g: Array,
    logits: Array,
    targets: Array,
    sums: Any,
) -> Array:
    """`general(g, logits, targets)`, the gradient of the logits in `soft_losses`."""
    if sums is None:
        return general(g, logits, targets)

    def portable(g: Array, logits: Array, targets: Array, sums: Any) -> Array:
        return general(g, logits, targets)

    def tuned(g: Array, logits: Array, targets: Array, sums: Any) -> Array:
        otherwise = functools.partial(general, g, logits, targets)
        return soft_labels.gradient(g[..., None], logits, targets, sums, otherwise)

    return on_cpu(with_tangents_of(portable, tuned), portable, g, logits, targets, sums)


def finite_or(value: Array, other: Callable[[], Array], terms: int) -> Array:
    """A scalar if it is finite, and otherwise `other()`, which is a sum of so many terms."""

    def selected() -> Array:  # a branch would make an accelerator wait for its host
        return jnp.where(jnp.isfinite(value), value, other())

    if isinstance(terms, int) and terms > _WORTH_A_BRANCH:
        return on_cpu(lambda: cpu.finite_or(value, other), selected)
    return selected()
