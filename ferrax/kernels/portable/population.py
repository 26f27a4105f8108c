"""The elements that share a mean and a variance, and reductions over them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.rules.arrays import is_sharded, widen

# Where in a population the pivot's candidates lie. The fractions are irregular, so that in an
# image or a batch they share no border, row or example.
_PLACES = (0.09, 0.32, 0.53, 0.71, 0.94)


def can_slice(x: Array, axis: int) -> bool:
    like = jax.typeof(x)
    return x.shape[axis] != 0 and not (is_sharded(like) and like.sharding.spec[axis])


@dataclasses.dataclass(frozen=True)
class Population:
    """All elements along `axes`, in a run of `group_size` channels, on every device of a mesh axis.

    Its reductions give arrays that broadcast to their operand.
    """

    axes: tuple[int, ...]
    group_size: int = 1
    axis_name: Hashable = None
    axis_index_groups: Any = None

    def reduce(
        self, v: Array, axes: Sequence[int], reduce: Callable[..., Array], pair: Any
    ) -> Array:
        """`reduce` over `axes`, which stay at size 1. `pair` is its elementwise form."""
        return reduce(v, axis=tuple(axes), keepdims=True)

    def totals(self, terms: Sequence[Array], axes: Sequence[int]) -> list[Array]:
        """The sums of arrays of one shape over any axes, which stay at size 1."""
        return [self.reduce(v, axes, jnp.sum, jnp.add) for v in terms]

    def sum(self, v: Array) -> Array:
        return self.merged_sum(self.totals([v], self.axes)[0])

    def merged_sum(self, total: Array) -> Array:
        """From a total over `axes`, that over the group of channels and the devices too."""
        return self._merge(total, jnp.sum, jax.lax.psum)

    def max(self, v: Array) -> Array:
        reduce = functools.partial(jnp.max, initial=-jnp.inf)
        local = self.reduce(jax.lax.stop_gradient(v), self.axes, reduce, jnp.maximum)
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
        if not all(can_slice(x, axis) for axis in self.axes):
            return -self.max(-x), self.max(x)
        first, last = (
            x[tuple(end if axis in self.axes else slice(None) for axis in range(x.ndim))]
            for end in (slice(1), slice(-1, None))
        )
        return -self.max(-jnp.minimum(first, last)), self.max(jnp.maximum(first, last))

    def typical_member(self, x: Array) -> Array | None:
        """The median of five members, or `None` where members cannot be picked by position."""
        if not all(can_slice(x, axis) and isinstance(x.shape[axis], int) for axis in self.axes):
            return None

        def member(i: int) -> Array:
            index = [slice(None)] * x.ndim
            for turn, axis in enumerate(self.axes):
                start = int(_PLACES[(i + 2 * turn) % len(_PLACES)] * x.shape[axis])
                index[axis] = slice(start, start + 1)
            return widen(x[tuple(index)])

        a, b, c, d, e = map(member, range(len(_PLACES)))
        # Of the first four, these are the two in the middle.
        u = jnp.maximum(jnp.minimum(a, b), jnp.minimum(c, d))
        v = jnp.minimum(jnp.maximum(a, b), jnp.maximum(c, d))
        return self.max(jnp.clip(e, jnp.minimum(u, v), jnp.maximum(u, v)))

    def _merge(self, v: Array, reduce: Callable[..., Array], collective: Any) -> Array:
        if self.group_size > 1:
            groups = v.reshape(*v.shape[:-1], v.shape[-1] // self.group_size, self.group_size)
            v = jnp.broadcast_to(reduce(groups, -1, keepdims=True), groups.shape).reshape(v.shape)
        if self.axis_name is not None:
            v = collective(v, self.axis_name, axis_index_groups=self.axis_index_groups)
        return v
