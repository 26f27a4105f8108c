"""A language model with the architecture of GPT-2."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Self

from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax import nn, ops
from ferrax._util.arguments import require_counts
from ferrax.kernels.decoding import vocabulary_logits
from ferrax.models.generation import generate, strategy
from ferrax.models.generation.prompts import checked_inputs, stop_tokens, token_positions
from ferrax.models.pretrained import gpt2, hub


class GPT(nn.Module):
    """A causal transformer: token ids `(..., length)` to logits `(..., length, vocab_size)`.

    The logits at each position are for the token after it.

    >>> import jax.numpy as jnp
    >>> model = GPT(50, context_length=32, features=16, num_heads=2, num_layers=2, rngs=nnx.Rngs(0))
    >>> model(jnp.array([[5, 17, 42]])).shape
    (1, 3, 50)
    >>> [len(new) for new in model.generate([[5, 17, 42], [7]], max_new_tokens=4)]
    [4, 4]

    Args:
        context_length: The most tokens in a sequence.
        mlp_features: As in `nn.TransformerEncoderBlock`, and so are `activation` and `epsilon`.
        dropout: The dropout rate on each residual branch, in training.
        attention_dropout: The rate on the attention weights, by default `dropout`.
        embedding_dropout: The rate on the embedded tokens, by default `dropout`.
        tie_embeddings: Compute the logits with the table that embeds the tokens.
        eos_token_id: The token, or several, at which `generate` stops by default.
        dtype: The dtype to compute in. The parameters are float32.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        context_length: int,
        features: int,
        num_heads: int,
        num_layers: int,
        mlp_features: int | None = None,
        activation: str | Callable[[Array], Array] = "gelu_tanh",
        epsilon: float = 1e-5,
        dropout: float = 0.0,
        attention_dropout: float | None = None,
        embedding_dropout: float | None = None,
        tie_embeddings: bool = True,
        eos_token_id: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_counts(
            vocab_size=vocab_size,
            context_length=context_length,
            features=features,
            num_layers=num_layers,
            **({} if mlp_features is None else {"mlp_features": mlp_features}),
        )
        self.vocab_size, self.context_length, self.dtype = vocab_size, context_length, dtype
        self.eos_token_id = stop_tokens(eos_token_id, vocab_size)
        common: dict[str, Any] = {"dtype": dtype, "rngs": rngs}
        self.tokens = nn.Embed(vocab_size, features, **common)
        self.positions = nn.Embed(context_length, features, **common)
        rate = dropout if embedding_dropout is None else embedding_dropout
        self.dropout = nn.Dropout(rate, rngs=rngs if rate else None)
        self.blocks = nnx.List(
            nn.TransformerEncoderBlock(
                features,
                num_heads,
                mlp_features,
                is_causal=True,
                activation=activation,
                epsilon=epsilon,
                dropout_rate=dropout,
                attention_dropout_rate=attention_dropout,
                hidden_dropout_rate=0.0,
                **common,
            )
            for _ in range(num_layers)
        )
        self.norm = nn.LayerNorm(features, epsilon=epsilon, **common)
        self.head = None if tie_embeddings else nn.Embed(vocab_size, features, **common)

    def __call__(self, token_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> Array:
        """`attention_mask` is true or 1 at real tokens. Padding, on either side, takes no position
        and changes no real token's logits."""
        ids, real = checked_inputs(token_ids, attention_mask, self.context_length)
        x = self.dropout(self._embed(ids, token_positions(real, ids.shape[-1])))
        for block in self.blocks:
            x = block(x, mask=None if real is None else real[..., None, None, :])
        return self._output.attend(self.norm(x))

    def prefill(self, ids: Array, positions: Array, key_mask: Array) -> Array:
        """For `generate`: cache prompts that are padded on the left, and give their last logits."""
        x = self._embed(ids, positions)
        for block in self.blocks:
            block.init_cache(x.shape, x.dtype)
            x = block(x, key_mask=key_mask, decode=True)
        return self._next_logits(x[:, -1:])

    def decode_step(self, ids: Array, positions: Array, mask: Array) -> Array:
        """For `generate`: cache new tokens, which see the slots in `mask`, and give logits."""
        x = self._embed(ids, positions)
        for block in self.blocks:
            x = block(x, mask=mask, decode=True)
        return self._next_logits(x)

    def _next_logits(self, x: Array) -> Array:
        return vocabulary_logits(self.norm(x), self._output.embedding[...])

    def _embed(self, ids: Array, positions: Array) -> Array:
        return ops.add(self.tokens(ids), self.positions(positions))

    @property
    def _output(self) -> nn.Embed:
        return self.tokens if self.head is None else self.head

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        revision: str | None = None,
    ) -> Self:
        """Load a checkpoint with the architecture of GPT-2. The model is in eval mode.

        Args:
            source: A name on the Hugging Face hub, such as `"distilbert/distilgpt2"`, or a folder
                that transformers' `save_pretrained` wrote.
            dtype: The dtype to compute in. The parameters are float32.
            revision: A branch, tag or commit on the hub.
        """
        hub.require_float(dtype)
        found = hub.locate(source, revision=revision)
        options = gpt2.options(found)
        model = nnx.eval_shape(lambda: cls(**options, dtype=dtype, rngs=nnx.Rngs(0)))
        gpt2.fill(model, found)
        model.eval()
        return model

    def generate(
        self,
        prompts: Sequence[Sequence[int]] | ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        max_new_tokens: int = 20,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | Array = 0,
        num_beams: int = 1,
        length_penalty: float = 1.0,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> list[list[int]]:
        """Continue each prompt, in one compiled loop. Dropout is off, and the model is unchanged.

        Args:
            prompts: A list of token ids for each prompt, of any lengths, or a 2-D array.
            attention_mask: True or 1 at the real tokens of `prompts`.
            max_new_tokens: With the longest prompt, it must fit the context length.
            do_sample: Draw each token at random. Otherwise take the likeliest, or search beams.
            temperature: Divides the logits before sampling.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Of those, sample among the fewest that hold this share of the probability.
            seed: An integer or a random key. The same call with the same seed repeats its draws.
            num_beams: Above 1, the width of a beam search.
            length_penalty: A finished beam scores log probability / new tokens ** length_penalty.
            eos_token_id: The token, or several, that ends a sequence. By default the model's, and
                `[]` for none.

        Returns:
            For each prompt, a list of its new tokens, without the prompt or padding. A stop
            token, if one was generated, is the last of them.
        """
        search = strategy(do_sample, temperature, top_k, top_p, seed, num_beams, length_penalty)
        return generate(
            self,
            prompts,
            attention_mask,
            max_new_tokens=max_new_tokens,
            eos_token_id=eos_token_id,
            search=search,
        )
