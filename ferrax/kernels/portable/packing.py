"""Which keys some queries of a packed row may see, so that attention can skip the others."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


def depths(subtree_sizes: Array) -> Array:
    """How many ancestors each token has: the tokens before it, less those whose subtrees ended."""
    length = subtree_sizes.shape[-1]
    index = jnp.arange(length, dtype=jnp.int32)

    def of_a_row(sizes: Array) -> Array:
        ended = jnp.zeros_like(sizes).at[index + sizes].add(1, mode="drop")
        return index - jnp.cumsum(ended)

    return jnp.vectorize(of_a_row, signature="(n)->(n)")(_bounded(subtree_sizes))


def _bounded(sizes: Array) -> Array:
    """As int32 that can be added to an index. A token always sees itself."""
    most = jnp.minimum(sizes.shape[-1], min(jnp.iinfo(sizes.dtype).max, 2**30))
    return jnp.clip(sizes, 1, most.astype(sizes.dtype)).astype(jnp.int32)


class Tree(NamedTuple):
    """A row whose tokens see their ancestors. The tokens are on the last axis.

    Attributes:
        ends: For each token, the index at which its subtree has ended.
        depths: From which a `window` is measured, if there is one.
    """

    ends: Array
    depths: Array | None
    window: int | None

    @classmethod
    def of(cls, subtree_sizes: Array, window: int | None) -> "Tree":
        ends = _index(subtree_sizes) + _bounded(subtree_sizes)
        return cls(ends, None if window is None else depths(subtree_sizes), window)

    def mask(self, first_query: Any, first_key: Any, size: int) -> Array:
        """`(..., queries, keys)`, for `size` of each."""
        index = _index(self.ends)
        rows = _cut(index, first_query, size)[..., None]
        columns, ends = (_cut(x, first_key, size)[..., None, :] for x in (index, self.ends))
        seen = (columns <= rows) & (rows < ends)
        if self.depths is not None and self.window is not None:
            own, other = (_cut(self.depths, first, size) for first in (first_query, first_key))
            seen &= own[..., None] - other[..., None, :] <= self.window
        return seen

    def seen_by_some(self, start: Any, size: int) -> Array:
        """For each key, whether one of these queries may see it. With no window this is exact."""
        seen = (_index(self.ends) < start + size) & (start < self.ends)
        return seen & self._in_window(jnp.min, start, size)

    def seen_by_all(self, start: Any, size: int) -> Array:
        seen = (_index(self.ends) <= start) & (start + size <= self.ends)
        return seen & self._in_window(jnp.max, start, size)

    def _in_window(self, extreme: Any, start: Any, size: int) -> Array | bool:
        if self.depths is None:
            return True
        depth = extreme(_cut(self.depths, start, size), -1, keepdims=True)
        return depth - self.depths <= self.window


def _index(x: Array) -> Array:
    return jax.lax.broadcast_to_rank(jnp.arange(x.shape[-1], dtype=jnp.int32), x.ndim)


def _cut(x: Array, start: Any, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, start, size, -1)


def needed_first(needed: Array) -> Array:
    """The indices of the `needed` keys in order, and then the others. A sort would be slower."""
    index, count = _index(needed), jnp.cumsum(needed, dtype=jnp.int32)
    place = jnp.where(needed, count - 1, count[-1] + index - count)
    return jnp.zeros_like(place).at[place].set(index, unique_indices=True)


def may_share(query_ids: Array, key_ids: Array) -> Array:
    """For each key, whether its segment id lies within the range of the queries' ids.

    The tokens are on the last axis. For sorted ids this is exact, and for others it errs towards
    True. Comparing each pair would take as long as a head's scores.
    """
    lowest, highest = (extreme(query_ids, -1, keepdims=True) for extreme in (jnp.min, jnp.max))
    return (lowest <= key_ids) & (key_ids <= highest)


@jax.custom_batching.custom_vmap
def in_any_example(x: Array) -> Array:
    """`x` reduced by "or" to its last axis, over the axes of `vmap` too.

    A branch on a mapped value would run all of its cases.
    """
    return jnp.any(x, tuple(range(x.ndim - 1)))


in_any_example.def_vmap(lambda size, mapped, x: (in_any_example(x), False))


def within_reach(
    keys: Array, first: Any, last: Any, behind: int | None, ahead: int | None
) -> Array:
    """Which of the positions `keys` lie from `behind` before `first` to `ahead` after `last`."""
    inside = jnp.ones_like(keys, bool)
    if behind is not None:
        inside &= keys >= first - behind
    if ahead is not None:
        inside &= keys <= last + ahead
    return inside
