"""Sums along a graph's edges, a chunk at a time. XLA's CPU back end would store every message."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable import segments as portable

# Numbers in the messages of one chunk. With a million edges of 64 features, chunks of 2^14 to 2^20
# took about the same time, and less than one scatter of all the messages.
_CHUNK = 2**18

# The sizes of a row, in bytes, at which a loop over single edges takes 0.65 to 1.0 times as long as
# chunks. On shorter rows it takes up to 3 times as long. On longer ones, jax 0.10 no longer
# compiles the loop as one function, which doubles its time.
_SINGLE_EDGE_ROW_BYTES = range(200, 257)


def why_unsupported(x: Any, senders: Any) -> str | None:
    if not all(isinstance(size, int) for size in (*x.shape, *senders.shape)):
        return "it needs fixed sizes"
    if not x.size or not senders.size:
        return "the graph is empty"
    return None if x.sharding.mesh.empty else "it does not run on a mesh"


def why_slower(x: Any, senders: Any) -> str | None:
    return None if senders.size * math.prod(x.shape[1:]) > _CHUNK else "the messages fit one chunk"


def _chunks(x: Array, *per_edge: Array | None) -> list[Array | None]:
    """Each array as (chunks, edges in a chunk, ...). The padding, -1, is no node's id."""
    edges = len(jax.tree.leaves(per_edge)[0])
    count = min(-(-edges * math.prod(x.shape[1:]) // _CHUNK), edges)
    size = -(-edges // count)

    def split(a: Array) -> Array:
        padding = [(0, count * size - edges)] + [(0, 0)] * (a.ndim - 1)
        return jnp.pad(a, padding, constant_values=-1).reshape(count, size, *a.shape[1:])

    return jax.tree.map(split, list(per_edge))


def _edge_by_edge(x: Array, senders: Array, receivers: Array, weights: Array | None) -> Array:
    def row(table: Array, node: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(table, node, allow_negative_indices=False)

    def add(totals: Array, edge: Any) -> tuple[Array, None]:
        sender, receiver, weight = edge
        message = row(x, sender) if weight is None else row(x, sender) * weight
        # The id of padding, -1, is clamped to 0, so padding adds zeros to the first row.
        total = row(totals, receiver) + jnp.where(receiver >= 0, message, 0)
        return jax.lax.dynamic_update_index_in_dim(
            totals, total, receiver, 0, allow_negative_indices=False
        ), None

    return jax.lax.scan(add, jnp.zeros_like(x), (senders, receivers, weights))[0]


def neighbor_sum(x: Array, senders: Array, receivers: Array, weights: Array | None) -> Array:
    row_bytes = math.prod(x.shape[1:]) * x.dtype.itemsize
    if row_bytes in _SINGLE_EDGE_ROW_BYTES and (weights is None or weights.ndim == 1):
        return _edge_by_edge(x, senders, receivers, weights)

    def add(totals: Array, chunk: Any) -> tuple[Array, None]:
        senders, receivers, weights = chunk
        return portable.add_rows(totals, portable.messages(x, senders, weights), receivers), None

    return jax.lax.scan(add, jnp.zeros_like(x), _chunks(x, senders, receivers, weights))[0]


def edge_products(x: Array, g: Array, senders: Array, receivers: Array, rank: int) -> Array:
    def multiply(chunk: Any) -> Array:
        products = portable.rows(x, chunk[0]) * portable.rows(g, chunk[1])
        products = products.reshape(*products.shape[:rank], -1)
        # Fused with the gathers, a sum takes twice as long as this product.
        return jnp.matmul(
            products, jnp.ones(products.shape[-1], products.dtype), precision="highest"
        )

    products = jax.lax.map(multiply, _chunks(x, senders, receivers))
    return jax.lax.collapse(products, 0, 2)[: len(senders)]
