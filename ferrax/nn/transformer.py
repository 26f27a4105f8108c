"""Transformer blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from ferrax import ops
from ferrax.nn.attention import MultiHeadAttention, with_all_axes
from ferrax.nn.dropout import Dropout
from ferrax.nn.linear import Linear
from ferrax.nn.module import Module
from ferrax.nn.normalization import LayerNorm
from ferrax.nn.positions import RoPE

_Function = Callable[[Array], Array]

_ACTIVATIONS: dict[str, _Function] = {
    "gelu": functools.partial(ops.gelu, approximate=False),
    "gelu_tanh": functools.partial(ops.gelu, approximate=True),
    "relu": ops.relu,
    "silu": ops.silu,
}


class _Block(Module):
    """Self-attention and a two-layer perceptron, each on a normalized residual branch."""

    def __init__(
        self,
        features: int,
        num_heads: int,
        mlp_features: int | None = None,
        *,
        is_causal: bool = False,
        activation: str | _Function = "gelu",
        norm_first: bool = True,
        dropout_rate: float = 0.0,
        attention_dropout_rate: float | None = None,
        hidden_dropout_rate: float | None = None,
        num_kv_heads: int | None = None,
        normalize_qk: bool = False,
        rope: RoPE | None = None,
        use_bias: bool = True,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        usable = callable(activation) and not isinstance(activation, type)
        if not usable and activation not in _ACTIVATIONS:
            raise ValueError(
                f"activation must be a function, a layer or one of {', '.join(_ACTIVATIONS)}, "
                f"not {activation!r}."
            )
        self.features = features
        self.is_causal = is_causal
        self.activation = activation
        self.norm_first = norm_first
        hidden = 4 * features if mlp_features is None else mlp_features
        attention_rate, hidden_rate = (
            dropout_rate if rate is None else rate
            for rate in (attention_dropout_rate, hidden_dropout_rate)
        )
        common = {"use_bias": use_bias, "dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        self.attention = MultiHeadAttention(
            num_heads,
            features,
            num_kv_heads=num_kv_heads,
            normalize_qk=normalize_qk,
            rope=rope,
            dropout_rate=attention_rate,
            broadcast_dropout=False,
            deterministic=False,
            decode=False,
            **common,
        )
        self.attention_norm = LayerNorm(features, epsilon=epsilon, **common)
        self.mlp_in = Linear(features, hidden, **common)
        self.mlp_out = Linear(hidden, features, **common)
        self.mlp_norm = LayerNorm(features, epsilon=epsilon, **common)
        self.hidden_dropout = Dropout(hidden_rate, rngs=rngs if hidden_rate else None)
        self.dropout = Dropout(dropout_rate, rngs=rngs if dropout_rate else None)

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike | None = None) -> None:
        """Make an empty cache for inputs of up to `(batch..., max_length, features)`."""
        if len(input_shape) < 2 or input_shape[-1] != self.features:
            raise ValueError(
                f"init_cache takes (batch..., max_length, {self.features}), with the features "
                f"last, not {tuple(input_shape)}."
            )
        layer = self.attention
        layer.init_cache(input_shape, dtype or layer.dtype or layer.param_dtype)

    def _residual(
        self, x: Array, norm: LayerNorm, f: _Function, deterministic: bool | None
    ) -> Array:
        y = self.dropout(f(norm(x) if self.norm_first else x), deterministic=deterministic)
        y = ops.add(x, y)
        return y if self.norm_first else norm(y)

    def _self_attention(
        self, x: Array, is_causal: bool | None, deterministic: bool | None, **options: Any
    ) -> Array:
        if jnp.ndim(x) < 2 or jnp.shape(x)[-1] != self.features:
            raise ValueError(
                f"{type(self).__name__} expects an input of shape (batch..., length, "
                f"{self.features}), not {jnp.shape(x)}. Embed or project it, or change features."
            )
        is_causal = self.is_causal if is_causal is None else is_causal
        attend = functools.partial(
            self.attention, is_causal=is_causal, deterministic=deterministic, **options
        )
        return self._residual(x, self.attention_norm, attend, deterministic)

    def _mlp(self, x: Array, deterministic: bool | None) -> Array:
        activation = self.activation if callable(self.activation) else _ACTIVATIONS[self.activation]

        def mlp(x: Array) -> Array:
            hidden = activation(self.mlp_in(x))
            return self.mlp_out(self.hidden_dropout(hidden, deterministic=deterministic))

        return self._residual(x, self.mlp_norm, mlp, deterministic)


class TransformerEncoderBlock(_Block):
    """Self-attention, then a perceptron: PyTorch's `TransformerEncoderLayer`, batch first.

    Each of the two computes y = x + dropout(f(norm(x))), or with `norm_first=False`
    y = norm(x + dropout(f(x))). The input and the output are `(batch..., length, features)`. With
    `is_causal=True` this is a GPT block.

    >>> block = TransformerEncoderBlock(8, num_heads=2, is_causal=True, rngs=nnx.Rngs(0))
    >>> block(jnp.ones((4, 5, 8))).shape
    (4, 5, 8)

    Args:
        features: The size of the last axis of the input and the output.
        num_heads: The number of attention heads, among which the features are split.
        mlp_features: The hidden width of the perceptron, by default 4 * features.
        is_causal: Each token sees only itself and those before it.
        activation: "gelu" (exact), "gelu_tanh", "relu", "silu", or any function or module.
        norm_first: Normalize at the start of each branch, and not after its sum.
        dropout_rate: The dropout on the output of each branch.
        attention_dropout_rate: The dropout on the attention weights, by default `dropout_rate`.
        hidden_dropout_rate: The dropout after the activation, by default `dropout_rate`.
        num_kv_heads: As in `MultiHeadAttention`, and so are `normalize_qk` and `rope`.
        use_bias: Whether the projections and the norms have biases.
        epsilon: Added to the variance in the norms.
        dtype: The dtype that the branches compute in. The residual sums keep the input's dtype if
            that is wider.
    """

    def __call__(
        self,
        x: Array,
        *,
        mask: Array | None = None,
        key_mask: Array | None = None,
        bias: Array | None = None,
        is_causal: bool | None = None,
        decode: bool | None = None,
        input_positions: Array | None = None,
        segment_ids: Array | None = None,
        subtree_sizes: Array | None = None,
        deterministic: bool | None = None,
    ) -> Array:
        """`x` is `(batch..., length, features)`. The rest is as in `MultiHeadAttention`."""
        x = self._self_attention(
            x,
            is_causal,
            deterministic,
            mask=mask,
            key_mask=key_mask,
            bias=bias,
            decode=decode,
            input_positions=input_positions,
            segment_ids=segment_ids,
            subtree_sizes=subtree_sizes,
        )
        return self._mlp(x, deterministic)


class TransformerDecoderBlock(_Block):
    """Causal self-attention, attention to a memory, then a perceptron: PyTorch's
    `TransformerDecoderLayer`, batch first.

    Each of the three computes y = x + dropout(f(norm(x))) by default. The input and the output are
    `(batch..., length, features)`, and the memory is `(batch..., keys, memory_features)`.

    It takes the arguments of `TransformerEncoderBlock`, and `memory_features` for a memory of
    another width. `rope` applies to the self-attention alone.

    >>> block = TransformerDecoderBlock(8, num_heads=2, rngs=nnx.Rngs(0))
    >>> block(jnp.ones((4, 5, 8)), memory=jnp.ones((4, 7, 8))).shape
    (4, 5, 8)

    Each step of decoding projects the memory again.
    """

    _OPTIONS_FOR = _Block

    def __init__(
        self,
        features: int,
        num_heads: int,
        mlp_features: int | None = None,
        *,
        memory_features: int | None = None,
        is_causal: bool = True,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(
            features, num_heads, mlp_features, is_causal=is_causal, rngs=rngs, **options
        )

        def options_of(layer: Module, *names: str) -> dict[str, Any]:
            shared = (*names, "use_bias", "dtype", "param_dtype")
            return {name: getattr(layer, name) for name in shared}

        self.cross_attention = MultiHeadAttention(
            num_heads,
            features,
            in_kv_features=memory_features,
            broadcast_dropout=False,
            deterministic=False,
            decode=False,
            rngs=rngs,
            **options_of(self.attention, "num_kv_heads", "normalize_qk", "dropout_rate"),
        )
        self.cross_attention_norm = LayerNorm(
            features, rngs=rngs, **options_of(self.mlp_norm, "epsilon")
        )

    def __call__(
        self,
        x: Array,
        memory: Array,
        *,
        mask: Array | None = None,
        key_mask: Array | None = None,
        bias: Array | None = None,
        memory_mask: Array | None = None,
        memory_key_mask: Array | None = None,
        memory_bias: Array | None = None,
        is_causal: bool | None = None,
        decode: bool | None = None,
        input_positions: Array | None = None,
        deterministic: bool | None = None,
    ) -> Array:
        """`x` is `(batch..., length, features)`, and `memory` has its own length and features.

        `memory_mask` and `memory_bias` broadcast to `(batch..., heads, length, keys)`.
        `memory_key_mask` is `(batch..., keys)`, and False at the memory's padding. The other
        arguments are those of the self-attention, as in `MultiHeadAttention`.
        """
        width = self.cross_attention.in_kv_features
        shape = () if memory is None else jnp.shape(memory)
        if shape[-1:] != (width,):
            raise ValueError(
                f"TransformerDecoderBlock expects a memory of shape (batch..., keys, {width}), not "
                f"{shape}. Set memory_features, or with no memory use "
                "TransformerEncoderBlock(is_causal=True)."
            )
        x = self._self_attention(
            x,
            is_causal,
            deterministic,
            mask=mask,
            key_mask=key_mask,
            bias=bias,
            decode=decode,
            input_positions=input_positions,
        )
        scores = (*x.shape[:-2], self.cross_attention.num_heads, x.shape[-2], *shape[-2:-1])
        attend = functools.partial(
            self.cross_attention,
            inputs_k=memory,
            mask=with_all_axes("memory_mask", memory_mask, scores),
            key_mask=memory_key_mask,
            bias=with_all_axes("memory_bias", memory_bias, scores),
            decode=False,  # even if decoding was switched on for the whole model
            deterministic=deterministic,
        )
        x = self._residual(x, self.cross_attention_norm, attend, deterministic)
        return self._mlp(x, deterministic)
