"""Scaled dot-product attention."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax.kernels.portable import attention as portable
from ferrax.kernels.portable.softcap import validate_softcap
from ferrax.kernels.portable.tile_attention import kept, seeds
from ferrax.ops._attention_passes import DISCRETE, IMPLEMENTATIONS, Window, passes, sides
from ferrax.ops.ambiguity import warn_if_ambiguous
from ferrax.rules import rule


def _validate_heads(q: Any, k: Any, v: Any) -> None:
    q, k, v = map(np.shape, (q, k, v))
    if len(q) < 3 or not len(q) == len(k) == len(v):
        raise ValueError(
            "q, k and v must all be (batch..., length, heads, features). "
            "For a single head, add its axis with x[..., None, :]."
        )
    if q[:-3] != k[:-3]:
        raise ValueError(
            f"q has the batch shape {q[:-3]} but k has {k[:-3]}. Broadcast one to the other."
        )
    if k[:-1] != v[:-1]:
        raise ValueError("k and v must have the same batch shape, length and number of heads.")
    if q[-1] != k[-1] or q[-1] == 0:
        raise ValueError(
            f"q has {q[-1]} features a head and k has {k[-1]}. Give both the same, above 0."
        )
    if k[-2] == 0 or q[-2] % k[-2]:
        raise ValueError(
            f"the {q[-2]} query heads are not a multiple of the {k[-2]} key heads. The layout is "
            "(batch..., length, heads, features): from PyTorch's, use x.swapaxes(-2, -3)."
        )


def validate_scores(name: str, x: Any, scores: tuple[int, ...]) -> None:
    """Check a mask or a bias against the shape of the scores."""
    shape = np.shape(x)
    pairs = zip(reversed(shape), reversed(scores), strict=False)
    if len(shape) > len(scores) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"{name} has shape {shape}, which does not broadcast to (batch..., heads, queries, "
            f"keys) = {scores}. For one entry a key, pass {name}[..., None, None, :], and for "
            f"(batch, queries, keys) pass {name}[:, None]."
            + " A layer takes a padding mask as it is, as key_mask=."
            * (name == "mask")
        )
    warn_if_ambiguous(name, x, scores, ("heads", "queries", "keys"))


def _validate_lengths(name: str, lengths: Any, batch: tuple[int, ...], most: int) -> None:
    if np.shape(lengths) not in (batch, batch or (1,)) or jnp.result_type(lengths) == jnp.bool:
        raise ValueError(f"{name} must hold one integer an example, in the shape {batch}.")
    if isinstance(lengths, jax.core.Tracer) or jax.export.is_symbolic_dim(most):
        return
    values = np.asarray(lengths)
    if (outside := values[(values < 0) | (values > most)]).size:
        raise ValueError(f"{name} holds {outside[0]}, but a length must be from 0 to {most}.")


def validate_packing(name: str, x: Any, q: Any, k: Any) -> None:
    """Check `segment_ids` or `subtree_sizes`."""
    if q.shape[-3] != k.shape[-3]:
        raise ValueError(f"{name} needs one key a query. For cross-attention, pass a mask.")
    if not jnp.issubdtype(jnp.result_type(x), jnp.integer) or np.shape(x) != q.shape[:-2]:
        raise ValueError(f"{name} must hold one integer a token, in the shape {q.shape[:-2]}.")


def segment_starts(segment_ids: ArrayLike) -> Array:
    """True where a token's id differs from the one before it, along the last axis."""
    ids = jnp.asarray(segment_ids)
    return ids != jnp.concatenate([ids[..., :1], ids[..., :-1]], -1)


def segment_positions(segment_ids: ArrayLike) -> Array:
    """Each token's position in its run of equal ids, along the last axis."""
    ids = jnp.asarray(segment_ids)
    index = jax.lax.broadcast_to_rank(jnp.arange(ids.shape[-1]), ids.ndim)
    return index - jax.lax.cummax(jnp.where(segment_starts(ids), index, 0), ids.ndim - 1)


def _validate_dropout(rate: float, rng: Any) -> None:
    if not 0 <= rate < 1:
        raise ValueError("dropout_rate must be at least 0 and below 1.")
    if not rate:
        return
    dtype = getattr(rng, "dtype", np.dtype(bool))
    typed = jnp.issubdtype(dtype, jax.dtypes.prng_key) and rng.shape == ()
    if not typed and not (dtype == np.uint32 and rng.ndim == 1 and rng.size >= 2):
        raise ValueError("dropout needs one random key. Pass dropout_rng=jax.random.key(seed).")


def _validate(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    mask: Any,
    query_seq_lengths: Any,
    key_value_seq_lengths: Any,
    segment_ids: Any,
    subtree_sizes: Any,
    is_causal: bool,
    local_window_size: Window,
    query_offset: Any,
    dropout_rate: float,
    dropout_rng: Any,
    mask_value: Any,
    softcap: Any,
    dtype: Any,
) -> None:
    _validate_heads(q, k, v)
    validate_softcap(softcap)
    if mask_value is not None and not (
        isinstance(mask_value, numbers.Real) and math.isfinite(mask_value)
    ):
        raise ValueError("mask_value must be a finite Python number. For -inf, leave it out.")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError("dtype must be a float dtype, or None.")
    batch, (length, heads, _), keys = q.shape[:-3], q.shape[-3:], k.shape[-3]
    if bias is not None and jnp.result_type(bias) == jnp.bool:
        raise TypeError("bias is added to the scores, so it cannot be boolean. Pass it as mask=.")
    if mask is not None and jnp.issubdtype(jnp.result_type(mask), jnp.floating):
        raise TypeError(
            "mask must be integer or boolean. It is True where an entry counts. "
            "Pass a mask of 0 and -inf as bias=."
        )
    for name, x in {"bias": bias, "mask": mask}.items():
        validate_scores(name, x, (*batch, heads, length, keys))
    if query_seq_lengths is not None:
        _validate_lengths("query_seq_lengths", query_seq_lengths, batch, length)
    if key_value_seq_lengths is not None:
        _validate_lengths("key_value_seq_lengths", key_value_seq_lengths, batch, keys)
    if segment_ids is not None:
        validate_packing("segment_ids", segment_ids, q, k)
    if subtree_sizes is not None:
        validate_packing("subtree_sizes", subtree_sizes, q, k)
        if not is_causal or query_offset is not None:
            raise ValueError("subtree_sizes needs is_causal=True, and no query_offset.")
    reach = sides(0 if local_window_size is None else local_window_size)
    if len(reach) != 2 or not all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in reach):
        raise ValueError("local_window_size must be a count of keys, or a pair (before, after).")
    if np.ndim(query_offset):
        raise ValueError("query_offset must be one integer. For one an example, use jax.vmap.")
    _validate_dropout(dropout_rate, dropout_rng)


@rule(
    grads=["q", "k", "v", "bias"],
    **passes(portable.forward, portable.backward),
    implementations=IMPLEMENTATIONS,
    formula=(
        "q: scale * (c * s) @ k; k: scale * (c * s)^T @ q; v: p^T @ g; bias: s; "
        "with p the weights, d = g @ v^T, s = p * (d - sum(p * d)) and c the soft cap's slope, or 1"
    ),
    discrete=DISCRETE,
    widen=False,
    validate=_validate,
    samples=[
        {"q": (3, 2, 2), "k": (3, 1, 2), "v": (3, 1, 2), "bias": (3, 3), "is_causal": True},
        {
            **{"q": (2, 2, 2, 3), "k": (2, 3, 2, 3), "v": (2, 3, 2, 2), "scale": 0.5},
            "mask": [[[True, False, True], [False, False, False]]],
        },
        {
            **{"q": (2, 4, 1, 2), "k": (2, 4, 1, 2), "v": (2, 4, 1, 2), "local_window_size": 1},
            **{"query_seq_lengths": [4, 3], "key_value_seq_lengths": [3, 4], "query_offset": 1},
        },
        {
            **{"q": (3, 2, 2), "k": (4, 2, 2), "v": (4, 2, 2), "dropout_rate": 0.25},
            "dropout_rng": np.array([0, 1], np.uint32),
        },
        {
            **{"q": (3, 2, 2), "k": (3, 1, 2), "v": (3, 1, 2), "bias": (3, 3), "mask_value": -1.0},
            "mask": [[True, False, True], [False, False, False], [True, True, True]],
        },
        {**dict.fromkeys("qkv", (4, 1, 2)), "segment_ids": [1, 1, 2, 2], "is_causal": True},
        {
            **{**dict.fromkeys("qkv", (5, 1, 2)), "subtree_sizes": [5, 1, 3, 2, 1]},
            **{"is_causal": True, "local_window_size": 2},
        },
        {
            **{"q": (3, 2, 2), "k": (3, 1, 2), "v": (3, 1, 2), "bias": (3, 3)},
            **{"is_causal": True, "softcap": 1.5},
        },
    ],
)
def dot_product_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    subtree_sizes: ArrayLike | None = None,
    local_window_size: Window = None,
    query_offset: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    precision: jax.lax.PrecisionLike = None,
    mask_value: float | None = None,
    dtype: DTypeLike | None = None,
    assume_finite: bool = False,
) -> Array:
    """softmax(scale * q @ k^T + bias) @ v for each head, as `jax.nn.dot_product_attention`.

    Memory grows linearly with the length, forward and backward. What a query cannot see
    contributes exactly 0, even NaN, and a query that sees nothing gives 0.

    Shapes: `q` is `(batch..., queries, heads, features)`, `k` is
    `(batch..., keys, key_heads, features)` and `v` is
    `(batch..., keys, key_heads, value_features)`. The result is
    `(batch..., queries, heads, value_features)`.

    >>> q = k = jnp.zeros((3, 1, 2))
    >>> v = jnp.array([2.0, 4.0, jnp.nan]).reshape(3, 1, 1)
    >>> print(dot_product_attention(q, k, v, is_causal=True).ravel())
    [ 2.  3. nan]

    Args:
        q: The queries.
        k: The keys. `heads` is a multiple of `key_heads`, and neighbouring query heads share a
            key head.
        v: The values.
        bias: Added to the scores, `(batch..., heads, queries, keys)`, to which it broadcasts.
            An entry of -inf masks.
        mask: True where a query sees a key. It broadcasts as `bias` does, so two axes are
            queries and keys. For padding, pass `mask[:, None, None]` or `key_value_seq_lengths`.
        is_causal: Query i sees the keys up to i.
        scale: A Python number, by default 1 / sqrt(features).
        softcap: A positive Python number. Each scaled product s becomes
            `softcap * tanh(s / softcap)`, before the bias and the masks, as in Gemma 2.
        query_seq_lengths: For each example, how many queries are not padding.
        key_value_seq_lengths: For each example, how many keys are not padding.
        segment_ids: For examples packed into one row, integers `(batch..., length)`. A query sees
            only the keys with its own id.
        subtree_sizes: For causal examples that share their prefixes, integers `(batch..., length)`.
            The row lists trees of tokens depth first, and a key is seen by this many queries: its
            own and its descendants'. So `[3, 1, 1]` is one token with two continuations. A window
            is then measured along each example.
        local_window_size: Query i sees the keys from i - before to i + after, given
            `(before, after)` or one number for both.
        query_offset: For `is_causal` and the window, query i counts as i + query_offset.
        dropout_rate: The chance that a weight is dropped. The others are scaled up.
        dropout_rng: A random key, or its key data.
        broadcast_dropout: Drop the same weights in every example and head.
        precision: Of the matrix products.
        mask_value: The score of a key that is not seen, in place of -inf, as in code that masks
            with `where(mask, scores, -1e9)`. Such a key then gets the weight that this gives it.
        dtype: Of the products' operands and the result, by default that of all the arguments. With
            it, a float32 bias does not widen half-precision products.
        assume_finite: Promise that `v` is finite, even where it is masked. This saves a pass over
            it, which in a step of decoding is much of the work.

    Any number of batch axes works. Lengths, `is_causal` and a window build no full mask. Nor do
    `subtree_sizes` and sorted `segment_ids`, with which most scores between examples are skipped.
    A float mask is refused. A `mask` or a `bias` that lacks an axis gets a warning if its first
    axis could be the batch too. With all its axes, as in `mask[None, None]` for `(queries, keys)`,
    it has one reading.

    A query that sees nothing gets no gradient. In a call that masks anything, a query that sees a
    NaN or an infinity gives NaN in its whole output, and passes nothing back if the gradient of
    that output is 0. With `mask_value`, none of the promises about unseen keys hold. The manual's
    page on GPUs says which of them cuDNN and a TPU's splash kernel weaken.

    Without those, the op saves its weights for up to 512 keys, and at most 64 MiB of them. For a
    causal or windowed call the limit is 128 keys on a CPU and 256 elsewhere. Beyond that, the
    backward pass computes them again for a few queries at a time, with dropout too. Causal and
    windowed calls skip most of the keys that those queries cannot see. Other calls trade a little
    speed for their memory. A symbolic length takes quadratic memory.
    """
    q, k, v = (jnp.asarray(x, dtype) for x in (q, k, v))
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    scores = scale * jnp.einsum("...thd,...shd->...hts", q, k, precision=precision)
    if softcap is not None:
        scores = float(softcap) * jnp.tanh(scores / float(softcap))
    rows, columns = (
        jax.lax.broadcasted_iota(int, scores.shape, scores.ndim - back) for back in (2, 1)
    )

    seen = jnp.broadcast_to(True if mask is None else mask, scores.shape).astype(bool)
    if bias is not None:
        bias = jnp.broadcast_to(bias, scores.shape)
        scores = scores + bias
        seen &= (bias != -jnp.inf) | (mask_value is not None)
    for index, lengths in ((rows, query_seq_lengths), (columns, key_value_seq_lengths)):
        if lengths is not None:
            seen &= index < jnp.reshape(lengths, (*q.shape[:-3], 1, 1, 1))
    if segment_ids is not None:
        ids = jnp.asarray(segment_ids)
        seen &= ids[..., None, :, None] == ids[..., None, None, :]
    distance = columns - rows - (0 if query_offset is None else query_offset)
    if is_causal:
        seen &= distance <= 0
    if subtree_sizes is not None:
        is_ancestor = (distance < 0) & (-distance < jnp.asarray(subtree_sizes)[..., None, None, :])
        seen &= is_ancestor | (distance == 0)
        depth = is_ancestor.sum(-1)
        distance = depth[..., None, :] - depth[..., None]
    if local_window_size is not None:
        before, after = sides(local_window_size)
        seen &= (-before <= distance) & ((distance <= after) | is_causal)

    if mask_value is not None:
        scores, seen = jnp.where(seen, scores, mask_value), jnp.ones_like(seen)
    blind = ~jnp.any(seen, -1, keepdims=True)
    weights = jax.nn.softmax(jnp.where(blind, 0, jnp.where(seen, scores, -jnp.inf)))
    weights = jnp.where(seen, weights, 0)
    if dropout_rate:
        shape = scores.shape[-2:-1] if broadcast_dropout else scores.shape[:-1]
        words = seeds(jnp.asarray(dropout_rng), shape, scores.shape[-1])
        keep = jnp.broadcast_to(kept(*words, dropout_rate), scores.shape)
        weights = jnp.where(keep, weights / (1 - float(dropout_rate)), 0)
    return jnp.einsum("...hts,...shd->...thd", weights.astype(v.dtype), v, precision=precision)
