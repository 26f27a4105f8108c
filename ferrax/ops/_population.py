"""The elements that share a mean and a variance, and fast reductions over them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu.memory import is_large
from ferrax.rules.arrays import is_sharded

_MAX_SLICES = 16


def _can_slice(x: Array, axis: int) -> bool:
    like = jax.typeof(x)
    return x.shape[axis] != 0 and not (is_sharded(like) and like.sharding.spec[axis])


def _reduce(v: Array, axes: Sequence[int], pair: Any, reduce: Callable[..., Array]) -> Array:
    """`reduce` over `axes`, which stay at size 1. `pair` is its elementwise form."""

    def plain(v: Array) -> Array:
        return reduce(v, axis=tuple(axes), keepdims=True)

    choices = [
        (slices, axis)
        for axis in axes
        for slices in range(4, _MAX_SLICES + 1)
        if is_large(v) and _can_slice(v, axis) and v.shape[axis] % slices == 0
        if axis < v.ndim - 1
    ]
    if not choices:
        return plain(v)
    # The first axis is the one that may be spread over devices.
    slices, axis = max(choices, key=lambda c: (c[1] > 0, -abs(c[0] - 8), -c[1]))

    def folded(v: Array) -> Array:
        # On CPU, XLA writes most operands of a reduction to memory first. Combining slices is
        # elementwise, so it fuses with whatever makes `v`, and only a fraction is written.
        step = v.shape[axis] // slices
        parts = (jax.lax.slice_in_dim(v, i * step, (i + 1) * step, 1, axis) for i in range(slices))
        v = functools.reduce(pair, parts)
        # The select changes no value. It keeps XLA from moving the folding into the reduction.
        return plain(jnp.where(jnp.isnan(v), jnp.nan, v))

    return jax.lax.platform_dependent(v, cpu=folded, default=plain)


def total(v: Array, axes: Sequence[int]) -> Array:
    """The sum over `axes`, which stay at size 1."""
    return _reduce(v, axes, jnp.add, jnp.sum)


@dataclasses.dataclass(frozen=True)
class Population:
    """All elements along `axes`, in a run of `group_size` channels, on every device of a mesh axis.

    Its reductions give arrays that broadcast to their operand.
    """

    axes: tuple[int, ...]
    group_size: int = 1
    axis_name: Hashable = None
    axis_index_groups: Any = None

    def sum(self, v: Array) -> Array:
        return self._merge(total(v, self.axes), jnp.sum, jax.lax.psum)

    def max(self, v: Array) -> Array:
        reduce = functools.partial(jnp.max, initial=-jnp.inf)
        local = _reduce(jax.lax.stop_gradient(v), self.axes, jnp.maximum, reduce)
        return self._merge(local, reduce, jax.lax.pmax)

    def count(self, x: Array, mask: Array | None) -> Array:
        if mask is not None:
            return self.sum(mask.astype(x.dtype))
        size = math.prod(x.shape[axis] for axis in self.axes) * self.group_size
        if self.axis_name is not None:
            size *= jax.lax.psum(1, self.axis_name, axis_index_groups=self.axis_index_groups)
        return jnp.asarray(size, x.dtype)

    def sample_range(self, x: Array, mask: Array | None) -> tuple[Array, Array]:
        """The least and the greatest of a few members, or of all where a few cannot be picked."""
        if mask is not None:
            return -self.max(jnp.where(mask, -x, -jnp.inf)), self.max(jnp.where(mask, x, -jnp.inf))
        if not all(_can_slice(x, axis) for axis in self.axes):
            return -self.max(-x), self.max(x)
        first, last = (
            x[tuple(end if axis in self.axes else slice(None) for axis in range(x.ndim))]
            for end in (slice(1), slice(-1, None))
        )
        return -self.max(-jnp.minimum(first, last)), self.max(jnp.maximum(first, last))

    def _merge(self, v: Array, reduce: Callable[..., Array], collective: Any) -> Array:
        if self.group_size > 1:
            groups = v.reshape(*v.shape[:-1], v.shape[-1] // self.group_size, self.group_size)
            v = jnp.broadcast_to(reduce(groups, -1, keepdims=True), groups.shape).reshape(v.shape)
        if self.axis_name is not None:
            v = collective(v, self.axis_name, axis_index_groups=self.axis_index_groups)
        return v
