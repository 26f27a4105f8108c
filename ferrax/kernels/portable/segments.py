"""Sums over segments and along a graph's edges. A row whose id is out of range takes no part."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.rules.arrays import like_sharded

# By default, JAX would count a negative id from the end.
_NO_WRAP: dict[str, Any] = {"wrap_negative_indices": False}

# A scatter adds rows one after another, so its rounding error grows with their number: two million
# times 0.1 comes out 1.5% short. Long segments are dealt into partial sums of about this many rows.
_ROWS_IN_A_PARTIAL_SUM = 128


def as_ids(ids: Any) -> Array:
    """Ids in a dtype that can hold -1 and the number of segments."""
    ids = jnp.asarray(ids)
    return ids if ids.dtype in (jnp.int32, jnp.int64) else ids.astype(int)


def per_row(values: Array, x: Any) -> Array:
    """`values`, with axes added at the end so that it broadcasts to `x`."""
    return jnp.expand_dims(values, tuple(range(values.ndim, x.ndim)))


def rows(table: Array, ids: Array, fill: float = 0) -> Array:
    """table[ids], and `fill` for an id out of range."""

    def gather(table: Array, ids: Array) -> Array:
        if not table.shape[0]:
            return jnp.full((*ids.shape, *table.shape[1:]), fill, table.dtype)
        return table.at[as_ids(ids)].get(mode="fill", fill_value=fill, **_NO_WRAP)

    return like_sharded(gather, jax.typeof(table))(table, ids)


def add_rows(totals: Array, x: Array, ids: Array) -> Array:
    return totals.at[as_ids(ids)].add(x, mode="drop", **_NO_WRAP)


def total(x: Array, ids: Array, segments: int) -> Array:
    def scatter(x: Array, ids: Array) -> Array:
        parts = _partial_sums(x, segments)
        totals = jnp.zeros((parts * segments, *x.shape[1:]), x.dtype)
        if parts == 1:
            return add_rows(totals, x, ids)
        dealt = jnp.arange(len(x)) % parts * segments + as_ids(ids)
        totals = add_rows(totals, x, jnp.where(in_range(ids, segments), dealt, -1))
        return totals.reshape(parts, segments, *x.shape[1:]).sum(0)

    return like_sharded(scatter, jax.typeof(x))(x, ids)


def _partial_sums(x: Array, segments: int) -> int:
    symbolic = any(map(jax.export.is_symbolic_dim, (x.shape[0], segments)))
    if symbolic or not segments or not jnp.issubdtype(x.dtype, jnp.floating):
        return 1
    return max(x.shape[0] // (segments * _ROWS_IN_A_PARTIAL_SUM), 1)


def sizes(ids: Array, segments: int) -> Array:
    """How many rows each segment has. A float32 count would stop growing at 2^24."""
    return total(jnp.ones_like(ids, jnp.int32), ids, segments)


def largest(x: Array, ids: Array, segments: int) -> Array:
    def scatter(x: Array, ids: Array) -> Array:
        lowest = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
        start = jnp.full((segments, *x.shape[1:]), lowest, x.dtype)
        return start.at[as_ids(ids)].max(x, mode="drop", **_NO_WRAP)

    return like_sharded(scatter, jax.typeof(x))(x, ids)


def in_range(ids: Array, segments: int) -> Array:
    ids = as_ids(ids)
    return (ids >= 0) & (ids < segments)


def only_edges_within(nodes: int, senders: Array, receivers: Array) -> tuple[Array, Array]:
    """The edges, with -1 at both ends of each that has an end out of range."""
    keep = in_range(senders, nodes) & in_range(receivers, nodes)
    return jnp.where(keep, as_ids(senders), -1), jnp.where(keep, as_ids(receivers), -1)


def messages(x: Array, senders: Array, weights: Array | None) -> Array:
    sent = rows(x, senders)
    return sent if weights is None else sent * per_row(weights, sent)


def neighbor_sum(x: Array, senders: Array, receivers: Array, weights: Array | None) -> Array:
    return total(messages(x, senders, weights), receivers, x.shape[0])


def edge_products(x: Array, g: Array, senders: Array, receivers: Array, rank: int) -> Array:
    """For each edge, x at its sender times g at its receiver, summed down to `rank` axes."""
    return jnp.sum(rows(x, senders) * rows(g, receivers), tuple(range(rank, x.ndim)))
