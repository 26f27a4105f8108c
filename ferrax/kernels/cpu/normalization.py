"""Normalization on a CPU, where a second pass is cheap and so is a branch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu import memory
from ferrax.kernels.cpu.sums import folded
from ferrax.kernels.portable import normalization as portable
from ferrax.kernels.portable.moments import Frame
from ferrax.kernels.portable.population import Population
from ferrax.rules.arrays import is_sharded, widen


class _FoldingPopulation(Population):
    def reduce(
        self, v: Array, axes: Sequence[int], reduce: Callable[..., Array], pair: Any
    ) -> Array:
        return folded(v, axes, reduce, pair)


class Passes(portable.Passes):
    def __init__(self, over: Population, *, center: bool = True) -> None:
        super().__init__(_FoldingPopulation(**vars(over)), center=center)

    def statistics(self, x: Array, mask: Array | None, epsilon: float) -> tuple[Frame, Array]:
        """Two passes, and a branch to the third only if a variance left the range."""
        x, over = widen(x), self.over

        def rescaled(x: Array) -> tuple[Frame, Array]:
            return portable.in_three_passes(x, over, mask, epsilon, self.center)

        # JAX cannot vmap a branch over an explicitly sharded axis.
        if not memory.is_large(x) or over.axis_name is not None or is_sharded(jax.typeof(x)):
            return rescaled(x)
        pivot = portable.pivot_in_range(x, over, mask, self.center)
        mean, rest, variance = portable.moments(x, over, mask, pivot, 1, self.center)
        info = jnp.finfo(x.dtype)
        in_range = (variance < info.max) & (variance + epsilon > info.tiny / info.eps)
        frame = Frame(jnp.ones_like(variance), mean, rest)
        return jax.lax.cond(in_range.all(), lambda x: (frame, variance), rescaled, x)

    def stored(self, x: Array) -> Array:
        return memory.in_memory(x)

    def after(self, first: Array, x: Array) -> Array:
        return memory.after(first, x)
