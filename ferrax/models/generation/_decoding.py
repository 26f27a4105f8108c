"""Running a GPT's layers a token at a time, against a key-value cache.

The cache of `nn.MultiHeadAttention` has Flax's layout, which each step must transpose, and a beam
search would have to reorder it. This one is `(batch * heads, slots, features)`, and a slot never
moves. The prompt fills the first slots, once for all beams. Each step fills one more for each beam,
and a mask says which slots are a beam's own past.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ferrax import ops
from ferrax.models.generation import _prompts

if TYPE_CHECKING:
    from ferrax.models.gpt import GPT


class Cache(NamedTuple):
    layers: list[tuple[Array, Array]]  # keys and values
    visible: Array  # (batch, beams, slots)
    filled: Array  # the number of slots in use
    position: Array  # (batch, 1), of the next token


def start(model: "GPT", ids: Array, real: Array, beams: int, steps: int) -> tuple[Array, Cache]:
    """Read prompts that are padded on the left. The logits are `(batch, 1, vocabulary)`."""
    layers = []
    length, room = ids.shape[1], beams * steps

    def attend(index: int, q: Array, k: Array, v: Array) -> Array:
        keys, values = (jnp.pad(_by_head(x), ((0, 0), (0, room), (0, 0))) for x in (k, v))
        layers.append((keys, values))
        return ops.dot_product_attention(q, k, v, mask=real[:, None, None], is_causal=True)

    x = _blocks(model, model._embed(ids, _prompts.positions(real, length)), attend)
    visible = jnp.pad(real, ((0, 0), (0, room)))[:, None].repeat(beams, 1)
    position = real.sum(-1, keepdims=True, dtype=jnp.int32)
    return _logits(model, x[:, -1:]), Cache(layers, visible, jnp.int32(length), position)


def advance(model: "GPT", cache: Cache, tokens: Array, parents: Array) -> tuple[Array, Cache]:
    """Append `tokens` to the beams `parents`, both `(batch, beams)`, and give the next logits."""
    layers = []
    batch, beams, slots = cache.visible.shape
    own = jnp.arange(slots)[None, None] == cache.filled + jnp.arange(beams)[None, :, None]
    visible = jnp.take_along_axis(cache.visible, parents[..., None], 1) | own

    def attend(index: int, q: Array, k: Array, v: Array) -> Array:
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, _by_head(new), cache.filled, 1)
            for old, new in zip(cache.layers[index], (k, v), strict=True)
        )
        layers.append((keys, values))
        heads, features = q.shape[2:]
        scores = _product(_by_head(q), keys, 2) * features**-0.5
        weights = jax.nn.softmax(jnp.where(visible.repeat(heads, 0), scores, -jnp.inf))
        y = _product(weights.astype(v.dtype), values, 1).astype(v.dtype)
        return y.reshape(batch, heads, beams, features).swapaxes(1, 2)

    x = _blocks(model, model._embed(tokens, cache.position), attend)
    return _logits(model, x), Cache(layers, visible, cache.filled + beams, cache.position + 1)


def _blocks(model: "GPT", x: Array, attend: Callable[[int, Array, Array, Array], Array]) -> Array:
    """The blocks without dropout, and with `attend(layer index, q, k, v)` as their attention."""

    def attention(index: int, x: Array) -> Array:
        layer = model.blocks[index].attention
        return layer.out(attend(index, layer.query(x), layer.key(x), layer.value(x)))

    for index, block in enumerate(model.blocks):
        branch = functools.partial(attention, index)
        x = block._branch(x, block.attention_norm, branch, deterministic=True)
        x = block._mlp(x, deterministic=True)
    return x


def _by_head(x: Array) -> Array:
    # XLA would drop a batch axis of size 1 for the products, and then copy the cache at each step.
    return jax.lax.collapse(x.swapaxes(1, 2), 0, 2)


def _product(a: Array, slots: Array, axis: int) -> Array:
    """For each head, the last axis of `a` against `axis` of the cache."""
    return jax.lax.dot_general(
        a,
        slots,
        (((2,), (axis,)), ((0,), (0,))),
        preferred_element_type=jnp.promote_types(a.dtype, jnp.float32),
    )


def _logits(model: "GPT", x: Array) -> Array:
    table, rows = model._output.embedding[...], jax.lax.collapse(model.norm(x), 0, 2)
    # For a few rows on CPU, table @ rows.T is up to several times as fast as rows @ table.T. The
    # barrier keeps XLA from turning one into the other.
    wide = jnp.promote_types(table.dtype, jnp.float32)
    columns = jnp.matmul(table, rows.T, preferred_element_type=wide)
    return jax.lax.optimization_barrier(columns).T.reshape(*x.shape[:2], -1)
