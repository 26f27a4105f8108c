"""What every language model offers: logits, a fused loss, and generation."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax import losses, nn
from ferrax.kernels.decoding import vocabulary_logits
from ferrax.models.generation import generate, strategy
from ferrax.models.pretrained.base import PretrainedModel


class LanguageModel(PretrainedModel):
    """A causal model of tokens. A subclass defines `features`, and the methods of `Decoder`."""

    vocab_size: int
    context_length: int
    eos_token_id: tuple[int, ...]
    dtype: DTypeLike | None
    norm: nn.LayerNorm | nn.RMSNorm

    def __call__(
        self,
        token_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
    ) -> Array:
        """The logits `(..., length, vocab_size)`, at each position for the token after it.

        Args:
            token_ids: Integers of shape `(..., length)`.
            attention_mask: True or 1 at real tokens. Padding, on either side, takes no position
                and changes no real token's logits.
            segment_ids: For examples that are packed into one row: each run of equal integers is
                an example, and gets the logits that it would get alone.
        """
        return self._output.attend(self.features(token_ids, attention_mask, segment_ids))

    def features(
        self,
        token_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
    ) -> Array:
        """The last hidden states, `(..., length, features)`, for the arguments of a call."""
        raise NotImplementedError

    def loss(
        self,
        token_ids: ArrayLike,
        targets: ArrayLike,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        **options: Any,
    ) -> Array:
        """The cross entropy of the logits in at least float32, without holding all of them.

        Args:
            targets: At each position, the token that should come next, or -100 for no loss.
                Unlike the `labels` of transformers, they are already shifted.
            options: For `losses.linear_cross_entropy`, such as `reduction` or `weights`.
        """
        x = self.features(token_ids, attention_mask, segment_ids)
        kernel = self._output.embedding[...].astype(x.dtype).T
        defaults = {"ignore_index": -100, "dtype": jnp.promote_types(x.dtype, jnp.float32)}
        return losses.linear_cross_entropy(x, kernel, targets, tied=True, **defaults | options)

    def prefill(self, ids: Array, positions: Array, key_mask: Array) -> Array:
        """For `generate`: cache prompts that are padded on the left, and give their last logits."""
        raise NotImplementedError

    def decode_step(self, ids: Array, positions: Array, mask: Array) -> Array:
        """For `generate`: cache new tokens, which see the slots in `mask`, and give logits."""
        raise NotImplementedError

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

    def _next_logits(self, x: Array) -> Array:
        return vocabulary_logits(self.norm(x), self._output.embedding[...])

    @property
    def _output(self) -> nn.Embed:
        """The table whose rows give the logits."""
        raise NotImplementedError
