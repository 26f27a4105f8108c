"""Attention over `Q`, `K` and `V`, as libraries and people write it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.ad_checkpoint import checkpoint_name
from rewriting import MESH, P
from support import normal

Q, K, V = (normal(2, 6, 4, 8, seed=seed) for seed in range(3))
CAUSAL = np.tri(6, dtype=bool)
PADDING = (np.arange(6) < np.array([[4], [0]]))[:, None, None]  # the second example has no keys
BIAS = normal(1, 4, 6, 6)


def einsums(q, k, v, change=lambda scores: scores, after=lambda weights: weights):
    scores = jnp.einsum("bthd,bshd->bhts", q, k) / jnp.sqrt(q.shape[-1])
    return jnp.einsum("bhts,bshd->bthd", after(jax.nn.softmax(change(scores))), v)


def matmuls(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = jnp.where(jnp.tril(jnp.ones((6, 6))) == 0, -jnp.inf, q @ k.swapaxes(-1, -2))
    return jax.nn.softmax(0.3 * scores) @ v


def of_equinox(q, k, v):
    layer = eqx.nn.MultiheadAttention(2, 8, dtype="float32", key=jax.random.key(0))
    return jax.vmap(lambda *xs: layer(*xs, mask=jnp.tri(6, dtype=bool)))(
        *(x[:, :, 0] for x in (q, k, v))
    )


def repeated(q, k, v):
    k, v = (jnp.repeat(x[:, :, :2], 2, 2) for x in (k, v))
    return nnx.dot_product_attention(q, k, v, mask=jnp.tri(6, dtype=bool)[None, None])


def changed(change):
    return lambda *qkv: einsums(*qkv, change)


def capped(scores, cap=1.5):
    return cap * jnp.tanh(scores / cap)


def of_gemma(q, k, v, mask=CAUSAL[None], cap=lambda scores: scores):
    """The heads are grouped for each product, and flat in between."""
    scores = jnp.einsum("btkgh,bskh->btkgs", 0.3 * q.reshape(2, 6, 2, 2, 8), k[:, :, :2])
    scores = jnp.where(mask[:, :, None], cap(scores.reshape(2, 6, 4, 6)), -2.3819763e38)
    weights = jax.nn.softmax(scores).astype(k.dtype).reshape(2, 6, 2, 2, 6)
    return jnp.einsum("btkgs,bskh->btkgh", weights, v[:, :, :2])


def with_the_scale_in_the_cap(q, k, v):
    return jax.nn.softmax(2 * jax.lax.tanh(q @ k.mT / (2 * jnp.sqrt(8)))) @ v


def with_heads_in_the_batch(q, k, v):
    q, k, v = (x.swapaxes(1, 2).reshape(8, 6, 8) for x in (q, k, v))
    scores = jnp.where(PADDING, (q @ k.mT).reshape(2, 4, 6, 6) + BIAS, -1e9)
    return jax.nn.softmax(scores.reshape(8, 6, 6)) @ v


def with_grouped_keys_only(q, k, v):
    scores = jnp.einsum("btkgh,bskh->bkgts", q.reshape(2, 6, 2, 2, 8), k[:, :, :2])
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores.reshape(2, 4, 6, 6)), v)


def by_hand(q, k, v):
    scores = q @ k.mT
    e = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    return e / e.sum(-1, keepdims=True) @ v


def in_float32(change):
    """A change to the scores and their softmax in float32, whatever the dtype of the products."""

    def fn(q, k, v):
        wide = jnp.promote_types(q.dtype, jnp.float32)
        return einsums(q, k, v, lambda s: change(s.astype(wide)), lambda p: p.astype(v.dtype))

    return fn


def summed_in_float32(q, k, v):
    wide = {"preferred_element_type": jnp.promote_types(q.dtype, jnp.float32)}
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k, **wide)).astype(v.dtype)
    return jnp.einsum("bhts,bshd->bhtd", weights, v, **wide).astype(v.dtype)


def annotated(x):
    constrained = jax.lax.with_sharding_constraint(x, jax.NamedSharding(MESH, P("data")))
    return checkpoint_name(constrained, "scores")


LEFT_PADDING = np.where(np.arange(6) < 2, np.finfo(np.float32).min, 0).astype(np.float32)
HALF_MASK = np.where(PADDING, 0, -65504).astype(np.float16)

# Each with the arrays that the op gets, or `None` if its mask is causal.
ATTENTIONS = {
    "nnx, grouped heads": (repeated, None),
    "jax.nn": (lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True), None),
    "jax.nn, grouped heads": (
        lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], BIAS),
        5,
    ),
    "linen": (
        lambda q, k, v: linen.dot_product_attention(
            q, k, v, mask=linen.make_causal_mask(q[..., 0, 0])
        ),
        None,
    ),
    "jax.nn, a window": (
        lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True, local_window_size=(2, 0)),
        None,
    ),
    "nnx, padding": (lambda *qkv: nnx.dot_product_attention(*qkv, BIAS, PADDING & CAUSAL), 5),
    "matmuls": (matmuls, None),
    "a NumPy mask": (changed(lambda s: jnp.where(CAUSAL, s, -1e9)), None),
    "an added mask": (changed(lambda s: s + jnp.where(CAUSAL, 0, -jnp.inf)), None),
    "an added finite mask": (changed(lambda s: s + (1.0 - jnp.tri(6)) * -1e4), 5),
    "a high fill": (changed(lambda s: jnp.where(CAUSAL, s, -1.0)), None),
    "two masks": (changed(lambda s: jnp.where(PADDING, jnp.where(~CAUSAL, -1e4, s), -1e4)), 4),
    "gemma": (of_gemma, None),
    "heads in the batch": (with_heads_in_the_batch, 5),
    "grouped keys only": (with_grouped_keys_only, 3),
    "a softmax by hand": (by_hand, 3),
    "one query": (lambda q, k, v: einsums(q[:, :1], k, v), 3),
    "transposed": (lambda q, k, v: v.mT @ jax.nn.softmax(k @ q.mT, -2), 3),
    "a learned bias": (lambda q, k, v: einsums(q, k, v, lambda s: s + k[0, :, 0, 0]), 5),
    "a float32 softmax": (in_float32(lambda s: s), 3),
    "a float32 mask": (in_float32(lambda s: jnp.where(CAUSAL, s, np.finfo("f").min)), None),
    "a float32 bias": (in_float32(lambda s: s + BIAS), 5),
    "float32 weights": (changed(lambda s: s + BIAS), 5),
    "summed in float32": (summed_in_float32, 3),
    "a left-padding bias": (in_float32(lambda s: jnp.where(CAUSAL, s + LEFT_PADDING, -1e9)), 4),
    "annotations": (lambda *qkv: einsums(*qkv, annotated, annotated), 3),
    "a mask that is not causal": (changed(lambda s: jnp.where(CAUSAL.T, s, -1e9)), 4),
    "a mask for each head": (changed(lambda s: jnp.where(BIAS > 0, s, jnp.finfo(s.dtype).min)), 4),
    "a scaled bias": (changed(lambda s: (BIAS - s) / 3), 5),
    "one head": (lambda q, k, v: jax.nn.softmax(q[0, :, 0] @ k[0, :5, 0].T) @ v[0, :5, 0, :3], 3),
    "a softmax with where=": (
        lambda q, k, v: jax.nn.softmax(q[:, 0] @ k[:, 0].mT, where=CAUSAL[:4, 2:]) @ v[:, 0],
        4,
    ),
    "vmap over heads": (
        jax.vmap(jax.vmap(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, 1, 1)),
        3,
    ),
    "equinox": (of_equinox, None),
    "a cap": (changed(capped), 3),
    "a cap, gemma": (lambda *qkv: of_gemma(*qkv, cap=lambda s: jnp.tanh(s / 50) * 50), None),
    "a cap by its reciprocal": (changed(lambda s: jnp.tanh(s * (1 / 3)) * 3 + BIAS), 5),
    "a cap that holds the scale": (with_the_scale_in_the_cap, 3),
    "a cap in float32": (in_float32(lambda s: jnp.where(CAUSAL, capped(s), -jnp.inf)), None),
    "a cap that is cast back": (
        changed(lambda s: capped(s.astype(jnp.promote_types(s.dtype, "f"))).astype(s.dtype)),
        3,
    ),
    "a cap and a fill within it": (changed(lambda s: jnp.where(PADDING, capped(s), -1.0)), 4),
    "a cap that is negative": (changed(lambda s: (BIAS - 3 * jnp.tanh(s)) / 2), 5),
    "a cap of 1": (changed(jnp.tanh), 3),
}
