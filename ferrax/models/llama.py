"""A language model with the architecture of Llama, which Mistral and Qwen share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax import nn, ops
from ferrax.kernels.decoding import sliced_product
from ferrax.models import _blocks
from ferrax.models._encodings import Tokens, unpacked
from ferrax.models.generation.cache import StackedCache
from ferrax.models.generation.prompts import (
    checked_inputs,
    checked_segments,
    stop_tokens,
    token_positions,
)
from ferrax.models.language import LanguageModel
from ferrax.models.pretrained import llama
from ferrax.models.pretrained.llama import LlamaConfig
from ferrax.models.pretrained.tensors import Place

_Attend = Callable[..., Array]


def _recomputed(fn: Callable[..., Any], *inputs: Array) -> Any:
    """`fn(*inputs)`, for a norm or an activation and the projections that read its output.

    The backward pass computes that output again, and not the projections, whose results it does
    not need. This saves a third of a block's activations.
    """
    return jax.checkpoint(fn, prevent_cse=False)(*inputs)  # type: ignore[arg-type]


def _linear(layer: nn.Linear, x: Array) -> Array:
    """`layer(x)`. For the single token of a decoding step, reading the kernel is all the work."""
    if x.shape[:-1] != (1, 1) or hasattr(layer, "lora") or type(layer) is not nn.Linear:
        return layer(x)
    row, kernel = layer.promote_dtype((x.reshape(1, -1), layer.kernel[...]), dtype=layer.dtype)
    y = sliced_product(row, kernel)[0]
    y = y if layer.bias is None else y + layer.bias[...].astype(y.dtype)
    return y.reshape(*x.shape[:-1], -1)


def _projected(norm: nn.RMSNorm, x: Array, *layers: nn.Linear) -> list[Array]:
    def project(x: Array) -> list[Array]:
        x = norm(x)
        return [_linear(layer, x) for layer in layers]

    return _recomputed(project, x)


class _Attention(nn.Module):
    """The projections around attention. The caller attends, with or without a cache."""

    def __init__(self, config: LlamaConfig, **common: Any) -> None:
        self.head_features = size = config.head_size
        queries, keys = config.num_heads * size, config.key_heads * size
        project = functools.partial(nn.Linear, config.features, use_bias=config.qkv_bias, **common)
        self.q_proj, self.k_proj, self.v_proj = project(queries), project(keys), project(keys)
        self.o_proj = nn.Linear(queries, config.features, use_bias=config.out_bias, **common)
        norm = functools.partial(nn.RMSNorm, size, epsilon=config.epsilon, **common)
        self.q_norm = norm() if config.normalize_qk else None
        self.k_norm = norm() if config.normalize_qk else None
        self.theta, self.scaling = config.theta, config.rope_scaling
        self.dropout = _blocks.dropout(config.attention_dropout, common["rngs"])

    def __call__(self, x: Array, norm: nn.RMSNorm, positions: Array, attend: _Attend) -> Array:
        size = self.head_features
        q, k, v = (
            y.reshape(*y.shape[:-1], y.shape[-1] // size, size)
            for y in _projected(norm, x, self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (ops.rope(y, positions, theta=self.theta, scaling=self.scaling) for y in (q, k))
        dropout: dict[str, Any] = {}
        if self.dropout.rngs is not None and not self.dropout.deterministic:
            dropout = {"dropout_rate": self.dropout.rate, "dropout_rng": self.dropout.rngs()}
        y = attend(q, k, v, **dropout)
        return _linear(self.o_proj, jax.lax.collapse(y, y.ndim - 2))


class _GatedMLP(nn.Module):
    def __init__(self, config: LlamaConfig, **common: Any) -> None:
        linear = functools.partial(nn.Linear, use_bias=config.mlp_bias, **common)
        self.gate_proj = linear(config.features, config.mlp_features)
        self.up_proj = linear(config.features, config.mlp_features)
        self.down_proj = linear(config.mlp_features, config.features)

    def __call__(self, x: Array, norm: nn.RMSNorm) -> Array:
        def contract(gate: Array, up: Array) -> Array:
            return _linear(self.down_proj, ops.gated_activation(gate, up))

        return _recomputed(contract, *_projected(norm, x, self.gate_proj, self.up_proj))


class _Block(nn.Module):
    def __init__(self, config: LlamaConfig, **common: Any) -> None:
        norm = functools.partial(nn.RMSNorm, config.features, epsilon=config.epsilon, **common)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn, self.mlp = _Attention(config, **common), _GatedMLP(config, **common)

    def __call__(self, x: Array, positions: Array, attend: _Attend) -> Array:
        x = x + self.self_attn(x, self.input_layernorm, positions, attend).astype(x.dtype)
        return x + self.mlp(x, self.post_attention_layernorm).astype(x.dtype)


class Llama(LanguageModel):
    """A causal transformer with RMS norms, rotary positions and gated perceptrons.

    It maps token ids `(..., length)` to logits `(..., length, vocab_size)`. Its layers have the
    names that transformers gives them.

    >>> config = LlamaConfig(50, features=16, mlp_features=32, num_heads=2, num_layers=3)
    >>> model = Llama(config, rngs=nnx.Rngs(0))
    >>> model(jnp.array([[5, 17, 42]])).shape
    (1, 3, 50)
    >>> model.layers.mlp.up_proj.kernel.shape
    (3, 16, 32)

    Args:
        config: The sizes, and the variant.
        eos_token_id: The token, or several, at which `generate` stops by default.
        remat: Save only each block's input, and recompute the rest in the backward pass.
        dtype: The dtype to compute in, by default that of the parameters.
        param_dtype: The dtype of the parameters.

    Attributes:
        layers: All the blocks as one, in which each parameter has a leading axis for the layer.
            They run in a `scan`, so the time to compile does not grow with their number.

    As the blocks are stacked, an optimizer updates a dozen arrays and not hundreds. `frozen=` and
    `add_lora` select a projection in all layers or in none. A mask for weight decay must find the
    norms by name, as their scales have two axes. `pretrained_names()` gives each layer's index.

    `fx.models.load` follows grouped heads, `head_dim`, biases, tied embeddings,
    `attention_dropout`, a window in all or some layers, and rotary scaling of type `linear`,
    `llama3` or `yarn`. It refuses other rotary types, `partial_rotary_factor`, and an activation
    other than SiLU.
    """

    def __init__(
        self,
        config: LlamaConfig,
        *,
        eos_token_id: int | Sequence[int] | None = None,
        remat: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.remat, self.dtype = config, remat, dtype
        self.vocab_size, self.context_length = config.vocab_size, config.context_length
        self.eos_token_id = stop_tokens(eos_token_id, config.vocab_size)
        types: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype}
        table = functools.partial(nn.Embed, config.vocab_size, config.features, **types, rngs=rngs)
        self.embed_tokens = table()
        self.layers = _blocks.stacked(
            lambda rngs: _Block(config, **types, rngs=rngs), config.num_layers, rngs
        )
        self.norm = nn.RMSNorm(config.features, epsilon=config.epsilon, **types, rngs=rngs)
        self.lm_head = None if config.tie_embeddings else table()

    def features(
        self,
        token_ids: Tokens,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
    ) -> Array:
        """The last hidden states, `(..., length, features)`, for the arguments of a call."""
        token_ids, attention_mask, segment_ids, _ = unpacked(
            token_ids, attention_mask=attention_mask, segment_ids=segment_ids
        )
        ids, real = checked_inputs(token_ids, attention_mask, math.inf)
        segments = checked_segments(segment_ids, ids)
        positions = token_positions(real, ids.shape[-1], segments)

        def step(block: _Block, x: Array, layer: Array) -> Array:
            return block(x, positions, functools.partial(self._attend, layer, real, segments))

        x = _blocks.embedded(self.embed_tokens, ids, self.config.pad_token_id)
        return self.norm(_blocks.scan(self.layers, step, x, self.remat))

    def prefill(self, ids: Array, positions: Array, key_mask: Array) -> Array:
        """For `generate`: cache prompts that are padded on the left, and give their last logits."""
        config, x = self.config, self.embed_tokens(ids)
        self.cache = StackedCache(
            config.num_layers, len(ids), ids.shape[1], config.key_heads, config.head_size, x.dtype
        )

        def attend(_: StackedCache, layer: Array, q: Array, k: Array, v: Array) -> Array:
            return self._attend(layer, key_mask, None, q, k, v)

        return self._next_logits(self._cached(x, positions, attend)[:, -1:])

    def decode_step(self, ids: Array, positions: Array, mask: Array) -> Array:
        """For `generate`: cache new tokens, which see the slots in `mask`, and give logits."""
        windows = jnp.array([window or mask.shape[-1] for window in self.config.windows])
        age = jax.lax.cumsum(mask.astype(int), mask.ndim - 1, reverse=True)

        def attend(cache: StackedCache, layer: Array, q: Array, k: Array, v: Array) -> Array:
            seen = mask & (age <= windows[layer]) if any(self.config.windows) else mask
            return cache.attend(layer, q, seen, self.config.score_scale)

        return self._next_logits(self._cached(self.embed_tokens(ids), positions, attend))

    def pretrained_names(self) -> dict[str, Place]:
        """Maps the name of each layer in transformers to its place in this model."""
        return llama.names(self.config)

    def _config_json(self) -> dict[str, Any]:
        loaded = self.origin.config if self.origin else {}
        return llama.to_json(self.config, self.eos_token_id, loaded)

    def _attend(
        self,
        layer: Array,
        real: Array | None,
        segments: Array | None,
        q: Array,
        k: Array,
        v: Array,
        **dropout: Any,
    ) -> Array:
        mask = None if real is None else real[..., None, None, :]

        def within(window: int | None) -> Array:
            return ops.dot_product_attention(
                q,
                k,
                v,
                mask=mask,
                segment_ids=segments,
                is_causal=True,
                scale=self.config.score_scale,
                local_window_size=None if window is None else (window - 1, 0),
                **dropout,
            )

        # A window is static, so layers that differ in it are branches of the scan's body.
        kinds = list(dict.fromkeys(self.config.windows))
        branch = jnp.array([kinds.index(window) for window in self.config.windows])[layer]
        return jax.lax.switch(branch, [functools.partial(within, window) for window in kinds])

    def _cached(self, x: Array, positions: Array, attend: _Attend) -> Array:
        """Run the blocks, each of which adds its keys and values to the cache before it attends."""

        def step(block: _Block, carry: Any, layer: Array) -> Any:
            x, cache = carry

            def store_and_attend(q: Array, k: Array, v: Array) -> Array:
                cache.write(layer, k, v)
                return attend(cache, layer, q, k, v)

            return block(x, positions, store_and_attend), cache

        x, self.cache = _blocks.scan(self.layers, step, (x, self.cache))
        self.cache.advance(x.shape[1])
        return x

    @property
    def _output(self) -> nn.Embed:
        return self.embed_tokens if self.lm_head is None else self.lm_head
