"""The two layouts of the key-value cache of `MultiHeadAttention`.

Flax's is `(batch..., slots, key_heads, features)`. A matrix product needs each head's slots side
by side, so with that layout every step transposes the whole cache. The head-major layout,
`(batch * key_heads, slots, features)`, is read in place. Its batch and heads share an axis because
XLA would drop a batch axis of size 1 for the products, and then copy the cache at each step.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax.kernels.decoding import attend_to_cache, with_finite_values
from ferrax.kernels.portable.tile_attention import Settings


class HeadMajorCache(nnx.Cache):
    """Keys or values in the head-major layout. A plain `nnx.Cache` has Flax's."""


def _slot_axis(cache: Any) -> int:
    return 1 if isinstance(cache, HeadMajorCache) else cache.ndim - 3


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
    return [jax.lax.collapse(x.swapaxes(-2, -3), 0, x.ndim - 2) for x in with_finite_values(k, v)]


def extended(keys: Any, values: Any, slots: int) -> list[HeadMajorCache]:
    """Head-major copies of the two caches, with this many more empty slots at their ends."""
    arrays = [keys[...], values[...]]
    arrays = arrays if isinstance(keys, HeadMajorCache) else _head_major(*arrays)
    return [HeadMajorCache(jnp.pad(x, ((0, 0), (0, slots), (0, 0)))) for x in arrays]


def written(keys: Any, values: Any, k: Array, v: Array, offset: Array) -> list[Array]:
    """The arrays of the two caches, with the tokens `k` and `v` in the slots from `offset` on."""
    new = [k.astype(keys.dtype), v.astype(values.dtype)]
    new = _head_major(*new) if isinstance(keys, HeadMajorCache) else new
    return [
        jax.lax.dynamic_update_slice_in_dim(cache[...], x, offset, _slot_axis(cache))
        for cache, x in zip((keys, values), new, strict=True)
    ]


def head_major_attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Any,
    mask: Any,
    *,
    query_offset: Array,
    precision: Any,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
) -> Array:
    """Causal `ops.dot_product_attention` for head-major `k` and `v`.

    The op's kernel gets each key head as an example of its own, and so transposes nothing.
    """
    *batch, length, heads, features = q.shape
    examples = len(k)
    group = math.prod(batch) * heads // examples  # the query heads that share a key head
    operands = {
        "q": q.swapaxes(-2, -3).reshape(examples, group, length, features).swapaxes(1, 2),
        "k": k[:, :, None],
        "v": v[:, :, None],
        "query_offset": query_offset,
    }
    if dropout_rng is not None:
        operands["dropout_rng"] = dropout_rng
    if bias is not None and jnp.result_type(bias) == jnp.bool:
        raise TypeError("bias is added to the scores, so it cannot be boolean. Pass it as mask=.")
    for name, x in {"bias": bias, "mask": mask}.items():
        if x is not None:
            x = jax.lax.broadcast_to_rank(jnp.asarray(x), q.ndim)
            x = jnp.broadcast_to(x, (*batch, heads, *x.shape[-2:]))
            operands[name] = x.reshape(examples, group, *x.shape[-2:])
    settings = Settings(
        scale=features**-0.5,
        behind=None,
        ahead=0,
        dropout_rate=dropout_rate,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
    )
    y = attend_to_cache(operands, settings)
    return y.swapaxes(1, 2).reshape(*batch, heads, length, v.shape[-1]).swapaxes(-2, -3)
