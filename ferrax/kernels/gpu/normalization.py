"""Normalization over leading axes on a GPU, with one kernel for the sums of each pass."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ferrax.kernels.gpu.sums import deviation_sums, two_sums
from ferrax.kernels.portable import normalization as portable
from ferrax.kernels.portable.normalization import Saved
from ferrax.kernels.portable.numerics import times, with_tangents_of
from ferrax.rules.arrays import is_sharded


def why_unsupported(x: Any) -> str | None:
    if is_sharded(x):
        return "JAX has no sharding rule for its reductions"
    return "its sums are for float32 and half precision" if x.dtype.itemsize > 4 else None


class Passes(portable.Passes):
    def deviation_sums(self, x: Array, member: Array, units: Sequence[float]) -> list[Array]:
        plain = super().deviation_sums
        if len(units) == 1:
            return two_sums(jnp.square(x - member), x - member, self.over.axes)
        if len(units) > 2:
            return plain(x, member, units)
        return with_tangents_of(
            lambda x, member: plain(x, member, units),
            lambda x, member: deviation_sums(x, member, self.over.axes, units[1]),
        )(x, member)

    def affine_grads(self, g: Array, saved: Saved, shared: tuple[int, ...]) -> tuple[Array, Array]:
        dbias, dscale = two_sums(g, times(g, saved.normalized()), shared)
        return dbias, dscale
