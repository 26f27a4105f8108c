"""Multi-head attention."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from ferrax._util.arguments import require_counts
from ferrax.kernels.portable.packing import depths
from ferrax.nn import cache
from ferrax.nn.dropout import next_key
from ferrax.nn.linear import _Projection
from ferrax.nn.module import Module
from ferrax.nn.normalization import LayerNorm
from ferrax.nn.positions import RoPE
from ferrax.ops.attention import (
    dot_product_attention,
    segment_positions,
    validate_packing,
    validate_scores,
)
from ferrax.rules.arrays import is_float

_FLAX_INIT = inspect.signature(nnx.MultiHeadAttention.__init__)
_UNSUPPORTED = (
    "attention_fn",
    "qkv_dot_general",
    "out_dot_general",
    "qkv_dot_general_cls",
    "out_dot_general_cls",
)


class MultiHeadAttention(Module, nnx.MultiHeadAttention):
    """Multi-head attention, with the arguments and parameters of `nnx.MultiHeadAttention`.

    Each head computes y = softmax(q @ k.T / sqrt(head_dim) + bias) @ v from its own projections of
    the inputs, and `out` projects all the heads together. The inputs are
    `(batch..., length, features)`, and the output is `(batch..., length, out_features)`.

    `rope=RoPE()` adds rotary positions to the queries and keys. `decode` is off unless set.
    `attention_fn=` and `*_dot_general=` are not supported.

    >>> layer = MultiHeadAttention(num_heads=2, in_features=8, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((4, 5, 8)), is_causal=True).shape
    (4, 5, 8)
    >>> layer.init_cache((4, 16, 8))
    >>> _ = layer(jnp.ones((4, 5, 8)), decode=True)
    >>> int(layer.cache_index[...])
    5

    A `mask` of `(batch, queries, keys)` needs `[:, None]`. A `mask` or a `bias` whose shape has two
    readings gets a warning. A float mask holds 0 and 1, as `nnx.make_causal_mask`
    gives. Other values raise, or give NaN under `jit`, so pass them as `bias`. A NaN in the input
    reaches the gradients of the projections even if it is masked, so pad with finite numbers.
    `sow_weights=True` takes quadratic memory.

    After `init_cache`, a call with `decode=True` takes any number of tokens. Writing past the end
    of the cache raises, or under `jit` gives NaN until the next `init_cache`. The cache has one
    length for the whole batch. For prompts of unequal length, pad on the left, and pass
    `input_positions` and a `key_mask` over the whole cache.

    The cache is state of the module, so a compiled loop must carry the module, as `nnx.scan` does.
    `jax.lax.scan` raises a `TraceContextError` when it writes to the cache of a module that it
    closes over.
    """

    def __init__(self, *args: Any, rope: RoPE | None = None, **kwargs: Any) -> None:
        given = _FLAX_INIT.bind(self, *args, **kwargs)
        given.apply_defaults()
        _validate_options(given.arguments, rope)
        super().__init__(*args, **kwargs)
        self.rope = rope
        # Flax has made the parameters. Swapping in these subclasses makes them run on Ferrax's ops.
        for layer in (self.query, self.key, self.value, self.out):
            object.__setattr__(layer, "__class__", _Projection)
        for norm in (self.query_ln, self.key_ln) if self.normalize_qk else ():
            object.__setattr__(norm, "__class__", LayerNorm)

    __init__.__signature__ = _FLAX_INIT.replace(  # type: ignore[attr-defined]
        parameters=[
            *_FLAX_INIT.parameters.values(),
            inspect.Parameter("rope", inspect.Parameter.KEYWORD_ONLY, default=None),
        ]
    )

    def __call__(
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        mask: Array | None = None,
        key_mask: Array | None = None,
        bias: Array | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool = False,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: Array | None = None,
        segment_ids: Array | None = None,
        subtree_sizes: Array | None = None,
    ) -> Array:
        """Attend from `inputs_q` to `inputs_k` and `inputs_v`, which default to `inputs_q` and
        `inputs_k` in turn.

        Args:
            mask: True or 1 where a query sees a key. It broadcasts to
                `(batch..., heads, queries, keys)`. When decoding, the keys are the whole cache.
            key_mask: For padding: `(batch..., keys)`, True or 1 at the real keys. It may be given
                with `mask`, whose two axes would be `(queries, keys)`.
            bias: Added to the scores. It broadcasts as `mask` does.
            deterministic: Turns dropout off. By default, as `train()` or `eval()` set it.
            rngs: For dropout, in place of the layer's own stream.
            sow_weights: Record the weights before dropout, as `attention_weights`.
            decode: Append the tokens to the cache, and attend causally to all that it holds.
            is_causal: Query i sees the keys up to i.
            out_sharding: The sharding of the result, on an explicit mesh.
            qkv_sharding: The sharding of the projected `(batch..., length, heads, features)`.
            input_positions: For `rope`, integers `(batch..., length)`. By default they count
                from 0, or when decoding from the number of cached tokens.
            segment_ids: For examples packed into one row, integers `(batch..., length)`. A token
                sees only those with its id, and the default positions restart at each new id.
            subtree_sizes: For causal examples that share their prefixes, as in the op. The default
                positions then follow the tree.
        """
        if inputs_k is None and inputs_v is not None:
            raise ValueError(
                "inputs_v needs inputs_k. To use one array for both, pass it as inputs_k."
            )
        if input_positions is not None and self.rope is None:
            raise ValueError("input_positions would have no effect. Build the layer with rope=.")
        inputs_k = inputs_q if inputs_k is None else inputs_k
        inputs_v = inputs_k if inputs_v is None else inputs_v
        self._validate_inputs(inputs_q, inputs_k, inputs_v)

        q = self.query(inputs_q, out_sharding=qkv_sharding)
        k = self.key(inputs_k, out_sharding=qkv_sharding)
        v = self.value(inputs_v, out_sharding=qkv_sharding)
        if self.query_ln is not None and self.key_ln is not None:
            q, k = self.query_ln(q), self.key_ln(k)

        decode = self.decode if decode is None else decode
        offset = self._cached_tokens(q, k) if decode else None
        given = {"subtree_sizes": subtree_sizes, "segment_ids": segment_ids}
        packing: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        for name, x in packing.items():
            if decode:
                raise ValueError(f"A cache holds one example a row, so decode without {name}.")
            validate_packing(name, x, q, k)
            if self.rope is not None and input_positions is None:
                positions = depths if name == "subtree_sizes" else segment_positions
                input_positions = positions(jnp.asarray(x))
        if self.rope is not None:
            start = offset if input_positions is None else None
            q, k = (self.rope._rotate_heads(x, input_positions, start) for x in (q, k))
        length, keys = q.shape[-3], k.shape[-3]
        if offset is not None:
            k, v = cache.written(self.cached_key, self.cached_value, k, v, offset)
            keys = cache.capacity(self.cached_key)
        scores = (*q.shape[:-3], self.num_heads, length, keys)
        mask, bias = with_all_axes("mask", mask, scores), with_all_axes("bias", bias, scores)
        mask, valid = _combined_mask(mask, key_mask, (*q.shape[:-3], keys))
        if offset is not None:
            valid &= offset + length <= keys
        head_major = offset is not None and isinstance(self.cached_key, cache.HeadMajorCache)
        attention = functools.partial(
            cache.attention if head_major else dot_product_attention,
            is_causal=is_causal or offset is not None,
            # Tokens that fill the whole cache start at 0. Without an offset, the op can skip the
            # scores that causality masks.
            query_offset=None if length == keys else offset,
            **packing,
        )

        def attend(v: Array, **dropout: Any) -> Array:
            operands = q, k.astype(q.dtype), v.astype(q.dtype), bias, mask
            return attention(*operands, precision=self.precision, **dropout).astype(q.dtype)

        y = attend(v, **self._dropout(deterministic, rngs))
        if sow_weights:  # with the identity matrix as its values, attention returns its weights
            identity = jnp.eye(keys) if head_major else jnp.eye(keys)[:, None]
            weights = attend(jnp.broadcast_to(identity, (*k.shape[:-1], keys)))
            self.sow(nnx.Intermediate, "attention_weights", weights.swapaxes(-2, -3))
        if offset is not None:  # only now, so that a call that fails leaves the cache as it was
            self._store(k, v, offset + length)
        y = self.out(y, out_sharding=out_sharding)
        # Under jit, a bad mask or a full cache cannot raise an error, so the result is NaN.
        return y if valid is True else y * jnp.where(valid, 1, jnp.nan).astype(y.dtype)

    def extend_cache(self, tokens: int) -> None:
        """Make room in the cache for this many more tokens, and keep those that it holds.

        Until the next `init_cache`, the cache is then `(batch * key_heads, length, features)`. A
        step reads that in place, where it has to transpose Flax's layout.
        """
        self._require_cache()
        require_counts(tokens=tokens)
        caches = cache.extended(self.cached_key, self.cached_value, tokens)
        self.cached_key, self.cached_value = caches

    def set_view(
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """The settings that `nnx.view` changes.

        Args:
            deterministic: Turns dropout off.
            decode: Turns decoding on.
            batch_size: With `max_length`, the size of the cache to make if there is none.
            max_length: The most tokens that the cache holds.
        """
        super().set_view(deterministic, decode, batch_size, max_length)
        if decode and self.cached_key is None and batch_size is not None and max_length is not None:
            batch = (batch_size,) if isinstance(batch_size, int) else batch_size
            self.init_cache((*batch, max_length, self.in_features), self.dtype or self.param_dtype)

    def _validate_inputs(self, q: Array, k: Array, v: Array) -> None:
        for name, x, option in (
            ("inputs_q", q, "in_features"),
            ("inputs_k", k, "in_kv_features"),
            ("inputs_v", v, "in_kv_features"),
        ):
            features = getattr(self, option)
            if jnp.ndim(x) < 2 or jnp.shape(x)[-1] != features:
                raise ValueError(
                    f"MultiHeadAttention expects {name} of shape (batch..., length, {features}), "
                    f"but it has shape {jnp.shape(x)}. Reshape it, or change {option}."
                )
        if jnp.shape(q)[:-2] != jnp.shape(k)[:-2] or jnp.shape(k) != jnp.shape(v):
            raise ValueError(
                f"MultiHeadAttention got queries {jnp.shape(q)}, keys {jnp.shape(k)} and values "
                f"{jnp.shape(v)}. Put the batch first, the same in all three, and give the keys "
                "and values one length."
            )

    def _dropout(self, deterministic: bool | None, rngs: Any) -> dict[str, Any]:
        """The op's dropout arguments for this call."""
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic or not self.dropout_rate:
            return {}
        if deterministic is None:
            raise ValueError(
                "MultiHeadAttention has dropout, but does not know whether to apply it. "
                "Call train() or eval() on the model, or pass deterministic=."
            )
        stream = self.rngs if rngs is None else rngs
        if stream is None:
            raise ValueError("MultiHeadAttention kept no random stream for dropout. Pass rngs=.")
        return {
            "dropout_rate": self.dropout_rate,
            "dropout_rng": next_key(stream, "dropout"),
            "broadcast_dropout": self.broadcast_dropout,
        }

    def _require_cache(self) -> None:
        if self.cached_key is None or self.cache_index is None:
            raise ValueError(
                "Decoding needs a cache. Call init_cache((batch, max_length, features)) first."
            )

    def _cached_tokens(self, q: Array, k: Array) -> Array:
        """How many tokens the cache holds, after checking that it has room for these keys."""
        self._require_cache()
        assert self.cache_index is not None
        if not cache.fits_batch(self.cached_key, k) or k.shape[-3] != q.shape[-3]:
            batch = cache.batch_shape(self.cached_key, self.num_kv_heads)
            raise ValueError(
                f"The cache is for a batch of shape {batch} and one key a query, but got "
                f"queries for {q.shape[:-2]} tokens and keys for {k.shape[:-2]}. Call init_cache "
                "with this batch, or for cross-attention pass decode=False."
            )
        index, room = self.cache_index[...], cache.capacity(self.cached_key)
        needed = k.shape[-3] + (0 if isinstance(index, jax.core.Tracer) else int(index))
        if needed > room:
            raise ValueError(
                f"The cache has room for {room} tokens, but this call needs {needed}. "
                "Call init_cache with a greater length, which also empties it."
            )
        return index

    def _store(self, k: Array, v: Array, tokens: Array) -> None:
        for part, x in ((self.cached_key, k), (self.cached_value, v), (self.cache_index, tokens)):
            assert part is not None
            part[...] = x


def with_all_axes(name: str, x: Any, scores: tuple[int, ...]) -> Any:
    """A checked mask or bias with as many axes as the scores, so that it has one reading."""
    validate_scores(name, x, scores)
    if np.ndim(x) in (0, len(scores)):
        return x
    with jax.ensure_compile_time_eval():  # a concrete mask stays so, for the check of its values
        return x[(None,) * (len(scores) - np.ndim(x))]


def _combined_mask(mask: Any, key_mask: Any, keys: tuple[int, ...]) -> tuple[Any, Any]:
    """The two masks as one for the op, and whether both held valid values."""
    mask, valid = _boolean(mask)
    if key_mask is None:
        return mask, valid
    if jnp.shape(key_mask) != keys:
        raise ValueError(
            f"key_mask must have the shape (batch..., keys) = {keys}, not "
            f"{jnp.shape(key_mask)}. When decoding, the keys are the whole cache. "
            "Pass a mask that depends on the query or the head as mask=."
        )
    key_mask, keys_valid = _boolean(key_mask)
    seen = key_mask[..., None, None, :]
    if mask is not None:
        seen = seen & jax.lax.broadcast_to_rank(mask, seen.ndim)
    return seen, valid & keys_valid


def _boolean(mask: Any) -> tuple[Any, Any]:
    """A mask as booleans, and whether its values were valid for a mask.

    Flax's mask helpers give floats of 0 and 1. Any other float, or a negative integer, belongs to
    an additive mask, in which 0 means attend and not ignore.
    """
    if mask is None or jnp.result_type(mask) == jnp.bool:
        return mask, True
    with jax.ensure_compile_time_eval():
        valid = jnp.all((mask == 0) | (mask == 1) if is_float(mask) else mask >= 0)
    if isinstance(valid, jax.core.Tracer):
        return mask != 0, valid
    if not valid:
        raise ValueError(
            "A mask of numbers may hold only 1 (attend) and 0 (ignore). "
            "Pass an additive mask, such as one of 0 and -inf, as bias=."
        )
    return mask != 0, True


def _validate_options(given: dict[str, Any], rope: Any) -> None:
    for name in _UNSUPPORTED:
        if given[name] is not _FLAX_INIT.parameters[name].default:
            raise NotImplementedError(
                f"MultiHeadAttention does not support {name}=, which would replace its gradient "
                "rule. For rotary positions pass rope=, or else use nnx.MultiHeadAttention."
            )
    heads, key_heads, features = given["num_heads"], given["num_kv_heads"], given["qkv_features"]
    key_heads = heads if key_heads is None else key_heads
    features = given["in_features"] if features is None else features
    if features % heads:
        raise ValueError(
            f"MultiHeadAttention cannot split {features} features among {heads} heads. "
            "Choose a num_heads that divides them, or set qkv_features to a multiple of it. "
            "Unlike in PyTorch, num_heads is the first argument."
        )
    if key_heads < 1 or heads % key_heads:
        raise ValueError(f"num_kv_heads must divide num_heads={heads}, and {key_heads} does not.")
    if not 0 <= given["dropout_rate"] < 1:
        raise ValueError(
            f"dropout_rate must be at least 0 and below 1, not {given['dropout_rate']}."
        )
    if rope is not None and not isinstance(rope, RoPE):
        raise TypeError(f"rope must be a ferrax.nn.RoPE, not {type(rope)}. Pass rope=nn.RoPE().")
    if rope is not None and features // heads % 2:
        raise ValueError(
            f"rope turns features in pairs, but a head has {features // heads}. "
            "Change num_heads or qkv_features to make that even."
        )
