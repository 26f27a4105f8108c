"""What every language model offers: logits, a fused loss, and generation."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax import losses, nn, ops
from ferrax.kernels.decoding import vocabulary_logits
from ferrax.models import _packed, _token_rows, generation
from ferrax.models._encodings import Tokens, unpacked
from ferrax.models._generation_defaults import GenerationDefaults
from ferrax.models.generation.prompts import checked_inputs, distinct_tokens
from ferrax.models.pretrained.base import class_names, labels_json
from ferrax.nn.embedding import trained_rows
from ferrax.nn.lora import adapted_layers
from ferrax.rules.arrays import widen


class LanguageModel(GenerationDefaults):
    """A causal model of tokens. A subclass defines `features`, and the methods of `Decoder`.

    Attributes:
        eos_token_id: The tokens at which `generate` stops by default. You may assign one or
            several, and `save_pretrained` and `save_adapter` write them.
        score: A classifier's head, which it has in place of logits for the next token.
        labels: The names of its classes.
        pad_token_id: A token that it does not take for a row's last.
    """

    context_length: int
    dtype: DTypeLike | None
    norm: nn.LayerNorm | nn.RMSNorm
    score: nn.Linear
    labels: tuple[str, ...] | None = None
    pad_token_id: int | None = None
    _logit_divisor: float = 1.0
    _logit_softcap: float | None = None

    def __call__(
        self,
        token_ids: Tokens,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        subtree_sizes: ArrayLike | None = None,
    ) -> Array:
        """The logits `(..., length, vocab_size)`, at each position for the token after it.

        Args:
            token_ids: Integers of shape `(..., length)`, a tokenizer's output, or a tuple of ids
                and mask.
            attention_mask: True or 1 at real tokens. Padding, on either side, takes no position
                and changes no real token's logits.
            segment_ids: For examples that are packed into one row: each run of equal integers is
                an example, and gets the logits that it would get alone.
            subtree_sizes: In place of both, for examples that share their prefixes. The row lists
                trees of tokens depth first, and this counts each token with its descendants. A
                token gets the logits that it would get after its ancestors alone.

        Padding may hold any id. Its logits mean nothing, so leave them out of the loss with
        `ignore_index`.

        A classifier gives `(..., classes)`, from the last token of each row that is neither masked
        nor its `pad_token_id`. It takes no packed rows.
        """
        if not self._classifies:
            x = self._features(token_ids, attention_mask, segment_ids, subtree_sizes)
            return self._adjusted(self._output.attend(x))
        token_ids, attention_mask, segment_ids, _ = unpacked(
            token_ids, attention_mask=attention_mask, segment_ids=segment_ids
        )
        if segment_ids is not None or subtree_sizes is not None:
            raise ValueError(
                "A classifier gives one result a row, so it cannot take packed rows. Pass "
                "segment_ids to features, and apply score to each example's last token."
            )
        x = self.features(token_ids, attention_mask)
        ids, real = checked_inputs(token_ids, attention_mask, math.inf)
        rank = (
            jnp.ones(ids.shape, int)
            if self.pad_token_id is None
            else 1 + (ids != self.pad_token_id)
        )
        rank = rank if real is None else rank * real
        last = ids.shape[-1] - 1 - jnp.argmax(rank[..., ::-1], -1)
        return self.score(jnp.take_along_axis(x, last[..., None, None], -2)[..., 0, :])

    def features(
        self,
        token_ids: Tokens,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        subtree_sizes: ArrayLike | None = None,
    ) -> Array:
        """The last hidden states, `(..., length, features)`, for the arguments of a call."""
        raise NotImplementedError

    def loss(
        self,
        token_ids: Tokens,
        targets: ArrayLike,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        subtree_sizes: ArrayLike | None = None,
        target_indices: ArrayLike | None = None,
        **options: Any,
    ) -> Array:
        """The cross entropy of the logits in at least float32, without holding all of them.

        Args:
            targets: At each position, the token that should come next, or -100 for no loss.
                Unlike the `labels` of transformers, they are already shifted.
            target_indices: For each row, the indices of all its targets, padded with its length.
                Only those tokens get logits. If one is missing, the loss is NaN.
            options: For `losses.linear_cross_entropy`, such as `reduction` or `weights`.
        """
        x = self._features(token_ids, attention_mask, segment_ids, subtree_sizes)
        return self._cross_entropy(x, targets, target_indices, **options)

    @property
    def max_shared_length(self) -> float:
        """For `data.pack`: if no example has more tokens than this, they may share prefixes.

        It is 0 for a subclass with its own `features` or `loss`, which may not follow a tree.
        """
        return 0

    def train_tokens(self, token_ids: Iterable[int]) -> None:
        """Train these tokens' rows of the input and output tables beside the adapters, in place.

        Call it after `nn.add_lora`. Adapters alone cannot teach a model to read or write a token
        whose rows were never trained, such as the end of a turn in a base model. The rows become
        `nnx.LoRAParam`s of at least float32, and a step forms no gradient of a whole table.
        `save_adapter` writes them as PEFT's `trainable_token_indices`, and `nn.merge_lora` writes
        them into the tables. A second call adds its tokens to those of the first.

        The rows start as they are, so no output changes, except that an input row of zeros starts
        at the mean of the others. RMS norms would multiply its gradient until that overflows.
        As in PyTorch, the input row of a `Llama`'s `pad_token_id` gets no gradient from being read.
        """
        ids = distinct_tokens(token_ids, self.vocab_size, "token_ids")
        if not adapted_layers(self):
            raise ValueError(
                "train_tokens trains rows beside adapters, and the model has none. Call "
                "fx.nn.add_lora first. To train every weight, call restart_tokens instead."
            )
        for table in self._tables if ids else ():
            _token_rows.train(table, ids, is_input=table is self._input)

    def restart_tokens(self, token_ids: Iterable[int]) -> None:
        """Before training every weight, move these tokens' input rows of zeros to the mean.

        `train_tokens` does the same beside adapters, and says why. Other rows stay as they are.
        """
        if ids := distinct_tokens(token_ids, self.vocab_size, "token_ids"):
            _token_rows.restart(self._input, ids)

    def untrained_tokens(self, token_ids: Iterable[int]) -> list[int]:
        """Those of these tokens whose row of the input or output table looks never trained.

        Such a row is nearly zero, the mean of the table, or another row: ten times closer to one
        of those than a typical row is to its nearest neighbor. A row that has kept its random
        initial values is not found. The tables are read in parts, without the rows that
        `train_tokens` or an adapter has put in their place.
        """
        ids = distinct_tokens(token_ids, self.vocab_size, "token_ids")
        tables = self._tables if ids else ()
        return sorted({i for table in tables for i in _token_rows.untrained(table, ids)})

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
        max_new_tokens: int | None = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | Array = 0,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        repetition_penalty: float | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        generation_config: Mapping[str, Any] | None = None,
    ) -> list[list[int]]:
        """Continue each prompt, in one compiled loop. Dropout is off, and the model is unchanged.

        A setting that is `None` comes from `generation_config`. Without one, the search is greedy
        and takes 20 tokens.

        Args:
            prompts: A list of token ids for each prompt, of any lengths, or a 2-D array.
            attention_mask: True or 1 at the real tokens of `prompts`.
            max_new_tokens: With the longest prompt, it must fit the context length.
            do_sample: Draw each token at random. Otherwise take the likeliest, or search beams.
            temperature: Divides the logits before sampling.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Of those, sample among the fewest that hold this share of the probability.
            min_p: Of those, sample among the ones with this share of the likeliest's probability.
            seed: An integer or a random key. The same call with the same seed repeats its draws.
            num_beams: Above 1, the width of a beam search.
            length_penalty: A finished beam scores log probability / new tokens ** length_penalty.
            repetition_penalty: Above 1, it lowers the scores of the tokens that a sequence holds.
            eos_token_id: The token, or several, that ends a sequence. By default the model's, and
                `[]` for none.
            generation_config: Defaults in place of the model's own `generation_config`.

        Returns:
            For each prompt, a list of its new tokens, without the prompt or padding. A stop
            token, if one was generated, is the last of them.

        `temperature`, `top_p`, `length_penalty` and `repetition_penalty` default to 1. `seed` is 0
        by default, and may be from 0 to 2^32 - 1, and `length_penalty` from -8 to 8. The repetition
        penalty divides a positive score and multiplies a negative one. Tokens that tie at the
        cutoff of `top_k` or `top_p` are all kept. A beam search does not sample, and returns its
        best sequence. The loop ends when every sequence has stopped. `generation_config={}` ignores
        the checkpoint's settings.

        The names are those of transformers, and so is the beam search, with `early_stopping=False`.
        Unlike there, `top_k` is 50 by default only if the checkpoint asks for sampling, and passing
        a `temperature`, `top_k`, `top_p`, `min_p` or `length_penalty` that would have no effect is
        an error. A stored setting that Ferrax lacks, such as `no_repeat_ngram_size`, is refused by
        name.

        New weights, or a new value of the seed, the temperature, a cutoff, a penalty or a stop
        token, need no new compilation. The longest prompt and `max_new_tokens` are rounded up to
        16, 32, 48, 64, 96, 128, 192 and so on, and each size is compiled once. A change of the
        batch size, `num_beams`, the number of stop tokens or the model's mode compiles again, and
        so does turning sampling, a cutoff or the repetition penalty on or off.

        The loop calls `prefill` on the prompts, `extend_cache` on each module that has a cache, and
        then `decode_step` for each token. It never calls `__call__`, so a subclass that changes
        that must also change `prefill` and `decode_step`. A step writes to the cache in place.
        Beams share their prompt's entries, and keys and values are never reordered.

        With `longrope` positions, a sequence that outgrows the model's original context is read
        again, as in transformers. A beam search that could get that far is refused.
        """
        options = self._decoding_options(
            max_new_tokens=max_new_tokens,
            do_sample=do_sample,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=seed,
            num_beams=num_beams,
            length_penalty=length_penalty,
            repetition_penalty=repetition_penalty,
            eos_token_id=eos_token_id,
            generation_config=generation_config,
        )
        return generation.generate(self, prompts, attention_mask, **options)

    def stream(self, prompt: Sequence[int] | ArrayLike, **options: Any) -> Iterator[int]:
        """Yield the tokens that `generate` gives one prompt, each as soon as it is chosen.

        Args:
            prompt: Its token ids.
            options: Those of `generate`, without beams.
        """
        return generation.stream(self, prompt, **self._decoding_options(**options))

    def _decoding_options(
        self,
        max_new_tokens: int | None = None,
        seed: int | Array = 0,
        eos_token_id: int | Sequence[int] | None = None,
        generation_config: Mapping[str, Any] | None = None,
        **search: Any,
    ) -> dict[str, Any]:
        self._require_logits()
        config = self.generation_config if generation_config is None else generation_config
        if eos_token_id is None and generation_config:
            eos_token_id = generation_config.get("eos_token_id")
        return {
            "search": generation.strategy(seed=seed, **generation.with_defaults(search, config)),
            "max_new_tokens": max_new_tokens,
            "eos_token_id": eos_token_id,
            "config": config,
        }

    def _add_classifier(self, features: int, labels: Any, **common: Any) -> None:
        if names := class_names(labels):
            common |= {"use_bias": False, "kernel_init": nnx.initializers.normal(0.02)}
            self.score = nn.Linear(features, len(names), **common)
            self.labels, self._classifies = names, True

    @property
    def _lora_exceptions(self) -> dict[str, str]:
        return {"score": "whole"} if self._classifies else {}

    def _classifier_json(self) -> dict[str, Any]:
        if not self._classifies:
            return {}
        return labels_json(self.labels, self.score) | {"pad_token_id": self.pad_token_id}

    def _require_logits(self) -> None:
        if self._classifies:
            raise ValueError(
                "This model is a classifier, which has no logits for the next token. Train it with "
                "a loss on its call, or load a language model without num_classes=."
            )

    def _features(self, token_ids: Tokens, mask: Any, segment_ids: Any, sizes: Any) -> Array:
        """A subclass's own `features` need not take `subtree_sizes`."""
        tree = {} if sizes is None else {"subtree_sizes": sizes}
        return self.features(token_ids, mask, segment_ids, **tree)

    def _cross_entropy(self, x: Array, targets: Any, target_indices: Any, **options: Any) -> Array:
        self._require_logits()

        def as_kernel(rows: Array) -> Array:
            return (rows if options.get("operand_dtype") else rows.astype(x.dtype)).T

        kernel = as_kernel(self._output.embedding[...])
        if rows := trained_rows(self._output):
            options |= {"columns": as_kernel(rows.values), "column_indices": rows.ids}
        options.setdefault("ignore_index", -100)
        options.setdefault("dtype", jnp.promote_types(x.dtype, jnp.float32))
        options.setdefault("softcap", self._logit_softcap)

        def loss(x: Array, targets: Any, **options: Any) -> Array:
            x = x if self._logit_divisor == 1 else x / self._logit_divisor
            return losses.linear_cross_entropy(x, kernel, targets, tied=True, **options)

        if target_indices is None:
            return loss(x, targets, **options)
        return _packed.loss_at(target_indices, loss, x, targets, **options)

    def _adjusted(self, logits: Array) -> Array:
        divisor, cap = self._logit_divisor, self._logit_softcap
        logits = logits if divisor == 1 else logits / divisor
        return logits if cap is None else (cap * ops.tanh(widen(logits) / cap)).astype(logits.dtype)

    def _next_logits(self, x: Array) -> Array:
        return self._logits_of_few(self.norm(x))

    def _logits_of_few(self, features: Array) -> Array:
        table = self._output.embedding[...]
        logits = vocabulary_logits(features, table)
        if rows := trained_rows(self._output):
            own = vocabulary_logits(features, rows.values.astype(table.dtype))
            logits = rows.written(logits, -1, own)
        return self._adjusted(logits)

    @property
    def _tables(self) -> list[nn.Embed]:
        """The input table, and the output table if that is another."""
        tables = [self._input] if self._output is self._input else [self._input, self._output]
        if others := [table for table in tables if not isinstance(table, nn.Embed)]:
            raise TypeError(
                f"The model has a {type(others[0]).__name__} in place of a table of tokens, so its "
                "rows cannot be found. Put the fx.nn.Embed back."
            )
        return tables

    @property
    def _input(self) -> nn.Embed:
        """The table that embeds the tokens."""
        raise NotImplementedError

    @property
    def _output(self) -> nn.Embed:
        """The table whose rows give the logits."""
        raise NotImplementedError
