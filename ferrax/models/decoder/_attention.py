"""The attention of a stack of blocks, whose layers may differ in their windows and positions."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ferrax import nn, ops
from ferrax.models import _blocks
from ferrax.models.decoder import _float16, _parts
from ferrax.models.decoder._caches import KeyValueCache
from ferrax.models.decoder._config import Layer, LlamaConfig
from ferrax.models.decoder._rotary import rotated
from ferrax.nn import cache as head_major


class Context(NamedTuple):
    """What the blocks know of a call's tokens. The arrays broadcast to `(..., length)`.

    Attributes:
        positions: Each token's position in its example.
        lengths: The number of tokens that its example has so far.
        real: False at padding.
        segments: Equal within each of the examples that share a row.
        offset: When generating, the cache's first free slot.
        visible: In a step of decoding, which has one token for each beam, the slots that hold each
            beam's tokens, as `(batch, 1, beams, slots)`.
        given: False at the tokens that were added to round a long row's length, which need no mask.
        subtree_sizes: In place of `real` and `segments`, for examples that share their prefixes.
    """

    positions: Array
    lengths: Array
    real: Array | None = None
    segments: Array | None = None
    offset: Array | None = None
    visible: Array | None = None
    given: Array | None = None
    subtree_sizes: Array | None = None


def _distinct(values: Sequence[Any], layer: Array) -> tuple[list[Any], Array]:
    """The distinct ones of each layer's static `values`, and which of them this layer has."""
    kinds = list(dict.fromkeys(values))
    return kinds, jnp.array([kinds.index(value) for value in values], jnp.int32)[layer]


class _Attention(nn.Module):
    def __init__(self, config: LlamaConfig, layers: tuple[Layer, ...], **common: Any) -> None:
        self.config, self.specs, size = config, layers, config.head_size
        queries, keys = config.num_heads * size, config.key_heads * size
        self.widths = (queries * (1 + config.gate_attention), keys, keys)
        project = functools.partial(_parts.linear, config.features, use_bias=config.qkv_bias)
        if config.fused_projections:
            self.qkv_proj = project(sum(self.widths), **common)
        else:
            self.q_proj, self.k_proj, self.v_proj = (project(n, **common) for n in self.widths)
        self.o_proj = _parts.linear(queries, config.features, config.out_bias, **common)
        self.q_norm, self.k_norm = (
            _parts.rms_norm(n, config.epsilon, config.zero_centered_norms, **common)
            if config.normalize_qk
            else None
            for n in ((queries, keys) if config.normalize_qk == "joint" else (size, size))
        )
        self.dropout = _blocks.dropout(config.attention_dropout, common["rngs"])

    def __call__(
        self, x: Array, norm: _parts.Norm, layer: Array, at: Context, cache: KeyValueCache | None
    ) -> Array:
        q, k, v, gate = self._heads(x, norm)
        rotaries, chosen = _distinct([spec.rotary for spec in self.specs], layer)
        (q, k), *others = (rotated(rotary, q, k, at.positions, at.lengths) for rotary in rotaries)
        for i, other in enumerate(others, 1):
            q, k = (jnp.where(chosen == i, *pair) for pair in zip(other, (q, k), strict=True))
        as_cached = _float16.narrowed if _float16.is_view(self) else lambda x: x
        if cache is not None and at.offset is not None:
            cache.write(layer, at.offset, as_cached(k), as_cached(v))
        if cache is not None and at.visible is not None:
            y = self._to_cache(as_cached(q), cache, layer, at.visible).astype(q.dtype)
        elif _float16.is_view(self):
            attend = functools.partial(self._among_tokens, layer=layer, at=at)
            y = _float16.attention(attend, q, k, v, self.config.score_scale)
        else:
            y = self._among_tokens(q, k, v, layer, at)

        def output(y: Array, gate: Array | None) -> Array:
            y = y if gate is None else y * ops.sigmoid(gate)
            return self.o_proj(jax.lax.collapse(y, y.ndim - 2))

        return output(y, None) if gate is None else _parts.recomputed(output, y, gate, within=self)

    def empty_cache(self, batch: int, slots: int, dtype: Any) -> KeyValueCache:
        shape = (len(self.specs), batch * self.config.key_heads, slots, self.config.head_size)
        return KeyValueCache(shape, dtype)

    def _heads(self, x: Array, norm: _parts.Norm) -> tuple[Array, Array, Array, Array | None]:
        """The queries, keys, values and output gate, as `(..., length, heads, features)`."""
        config, gate = self.config, None
        if config.fused_projections:
            (fused,) = _parts.projected(norm, x, self.qkv_proj)
            q, k, v = jax.lax.split(fused, self.widths, fused.ndim - 1)
        else:
            q, k, v = _parts.projected(norm, x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (
            y.reshape(*y.shape[:-1], heads, y.shape[-1] // heads)
            for y, heads in ((q, config.num_heads), (k, config.key_heads), (v, config.key_heads))
        )
        if config.gate_attention:
            q, gate = jnp.split(q, 2, -1)
        if self.q_norm is not None and self.k_norm is not None:
            start = q.ndim - (2 if config.normalize_qk == "joint" else 1)
            q, k = (
                qk_norm(jax.lax.collapse(y, start)).reshape(y.shape)
                for qk_norm, y in ((self.q_norm, q), (self.k_norm, k))
            )
        return q, k, v, gate

    def _among_tokens(self, q: Array, k: Array, v: Array, layer: Array, at: Context) -> Array:
        options: dict[str, Any] = self._scores | {"is_causal": True, "segment_ids": at.segments}
        options["subtree_sizes"] = at.subtree_sizes
        if at.real is not None:
            options["mask"] = at.real[..., None, None, :]
        if self.dropout.rngs is not None and not self.dropout.deterministic:
            options |= {"dropout_rate": self.dropout.rate, "dropout_rng": self.dropout.rngs()}

        def within(window: int | None) -> Array:
            reach = None if window is None else (window - 1, 0)
            return ops.dot_product_attention(q, k, v, local_window_size=reach, **options)

        # A window is static, so layers that differ in it are branches of the scan's body.
        windows, chosen = _distinct(self._windows(q.shape[-3]), layer)
        return jax.lax.switch(chosen, [functools.partial(within, window) for window in windows])

    def _to_cache(self, q: Array, cache: KeyValueCache, layer: Array, visible: Array) -> Array:
        slots = visible.shape[-1]
        if any(windows := self._windows(slots)):
            age = jax.lax.cumsum(visible.astype(int), visible.ndim - 1, reverse=True)
            visible &= age <= jnp.array([window or slots for window in windows])[layer]
        k, v = cache.read(layer)
        return head_major.attention(q, k, v, mask=visible, **self._scores)

    def _windows(self, keys: Any) -> list[int | None]:
        """Each layer's window, or `None` where it holds all of this many keys."""
        windows = [spec.window for spec in self.specs]
        return [None if n and isinstance(keys, int) and n >= keys else n for n in windows]

    @property
    def _scores(self) -> dict[str, Any]:
        return {"scale": self.config.score_scale, "softcap": self.config.attention_softcap}
