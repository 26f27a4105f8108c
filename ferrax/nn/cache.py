"""The key-value cache that every model generates with, and attention to it.

Its layout is head-major, `(batch * key_heads, slots, features)`, which a matrix product reads in
place. The batch and the heads share an axis because XLA would drop a batch axis of size 1 for the
products, and then copy the cache at each step. Stacked blocks put an axis for the layer in front.

`MultiHeadAttention.init_cache` makes Flax's `(batch..., slots, key_heads, features)`, so that code
for Flax's layer runs on it. Each step transposes that, until `extended` has converted it.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax import ops


class HeadMajorCache(nnx.Cache):
    """Keys or values in the head-major layout. A plain `nnx.Cache` has Flax's."""


def _slot_axis(cache: Any) -> int:
    return cache.ndim - (2 if isinstance(cache, HeadMajorCache) else 3)


def capacity(cache: Any) -> int:
    """The number of slots. Each holds one token."""
    return cache.shape[_slot_axis(cache)]


def batch_shape(cache: Any, key_heads: int) -> tuple[int, ...]:
    """The batch that a cache is for, which in the head-major layout is one axis."""
    return (len(cache) // key_heads,) if isinstance(cache, HeadMajorCache) else cache.shape[:-3]


def fits_batch(cache: Any, k: Array) -> bool:
    batch = (math.prod(k.shape[:-3]),) if isinstance(cache, HeadMajorCache) else k.shape[:-3]
    return batch == batch_shape(cache, k.shape[-2])


def _head_major(k: Array, v: Array) -> list[Array]:
    """Tokens as the cache holds them. A value that is not finite becomes 0, and its key NaN.

    A matrix product cannot skip a masked value, and 0 * NaN is NaN. A key reaches only the queries
    that see it. Done as tokens enter the cache, this saves each step a pass over the whole of it.
    """
    finite = jnp.isfinite(v)
    k, v = jnp.where(finite.all(-1, keepdims=True), k, jnp.nan), jnp.where(finite, v, 0)
    return [jax.lax.collapse(x.swapaxes(-2, -3), 0, x.ndim - 2) for x in (k, v)]


def extended(keys: Any, values: Any, slots: int) -> list[HeadMajorCache]:
    """Head-major copies of the two caches, with this many more empty slots at their ends."""
    arrays = [keys[...], values[...]]
    arrays = arrays if isinstance(keys, HeadMajorCache) else _head_major(*arrays)
    widths = [(0, 0)] * (arrays[0].ndim - 2) + [(0, slots), (0, 0)]
    return [HeadMajorCache(jnp.pad(x, widths)) for x in arrays]


def written(
    keys: Any, values: Any, k: Array, v: Array, offset: Array, layer: Array | int = 0
) -> list[Array]:
    """The arrays of the two caches, with the tokens `k` and `v` in the slots from `offset` on."""
    new = [k.astype(keys.dtype), v.astype(values.dtype)]
    new = _head_major(*new) if isinstance(keys, HeadMajorCache) else new
    start: list[Any] = [layer, *[0] * (keys.ndim - 1)]
    start[_slot_axis(keys)] = offset
    start = [jnp.asarray(i, offset.dtype) for i in start]
    return [
        jax.lax.dynamic_update_slice(cache[...], jax.lax.broadcast_to_rank(x, cache.ndim), start)
        for cache, x in zip((keys, values), new, strict=True)
    ]


def attention(
    q: Array, k: Array, v: Array, bias: Any = None, mask: Any = None, **options: Any
) -> Array:
    """`ops.dot_product_attention` for one layer's head-major `k` and `v`.

    The op gets each key head as an example of its own, and so transposes nothing.
    """
    *batch, length, heads, features = q.shape
    examples = len(k)
    key_heads = examples // math.prod(batch)

    def by_key_head(x: Any) -> Array:
        x = jax.lax.broadcast_to_rank(jnp.asarray(x), q.ndim)
        x = jnp.broadcast_to(x, (*batch, max(x.shape[-3], key_heads), *x.shape[-2:]))
        return x.reshape(examples, -1, *x.shape[-2:])

    y = ops.dot_product_attention(
        q.swapaxes(-2, -3).reshape(examples, -1, length, features).swapaxes(1, 2),
        k[:, :, None],
        v[:, :, None],
        *(None if x is None else by_key_head(x) for x in (bias, mask)),
        assume_finite=True,
        **options,
    )
    return y.swapaxes(1, 2).reshape(*batch, heads, length, v.shape[-1]).swapaxes(-2, -3)
