"""A language model with the architecture of GPT-2."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax import nn, ops
from ferrax._util.arguments import require_counts
from ferrax.kernels.portable.packing import depths
from ferrax.models import _blocks, _packed
from ferrax.models._encodings import Tokens, unpacked
from ferrax.models.generation.prompts import (
    checked_inputs,
    checked_segments,
    stop_tokens,
    token_positions,
)
from ferrax.models.language import LanguageModel
from ferrax.models.pretrained import gpt2, reading
from ferrax.models.pretrained.fields import Fields
from ferrax.models.pretrained.hub import Pretrained
from ferrax.models.pretrained.tensors import Place


class GPT(_blocks.Recomputing, LanguageModel):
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
        labels: The number of classes or their names, for a classifier in place of a language model.
        eos_token_id: The token, or several, at which `generate` stops by default.
        pad_token_id: A token that a classifier does not take for a row's last.
        remat: Save only each block's input, and recompute the rest in the backward pass.
        dtype: The dtype to compute in, by default that of the parameters.
        param_dtype: The dtype of the parameters.

    Loading refuses `is_causal: false`, and follows these fields of `config.json`:

    - The sizes, `layer_norm_epsilon`, the three dropout rates, `tie_word_embeddings` and
      `eos_token_id`.
    - An `activation_function` of `gelu_new`, `gelu_fast`, `gelu_pytorch_tanh`, `gelu`, `relu`,
      `silu` or `swish`.
    - `scale_attn_weights` and `scale_attn_by_inverse_layer_idx`, which are multiplied into the
      query weights. The logits are the same, and those weights' gradients differ by that factor.
    - `reorder_and_upcast_attn`, as attention scores are always at least float32.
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
        labels: int | Sequence[str] | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        pad_token_id: int | None = None,
        remat: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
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
        self.remat, self.pad_token_id, self.tie_embeddings = remat, pad_token_id, tie_embeddings
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        self.tokens = nn.Embed(vocab_size, features, **common)
        self.positions = nn.Embed(context_length, features, **common)
        rate = dropout if embedding_dropout is None else embedding_dropout
        self.dropout = _blocks.dropout(rate, rngs)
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
        self.head = None if tie_embeddings or labels else nn.Embed(vocab_size, features, **common)
        self._add_classifier(features, labels, **common)

    def features(
        self,
        token_ids: Tokens,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        subtree_sizes: ArrayLike | None = None,
    ) -> Array:
        """The last hidden states, `(..., length, features)`, for the arguments of a call.

        A packed row may be longer than the context. Where an example is, its states are NaN.
        """
        token_ids, attention_mask, segment_ids, _ = unpacked(
            token_ids, attention_mask=attention_mask, segment_ids=segment_ids
        )
        is_packed = segment_ids is not None or subtree_sizes is not None
        longest = math.inf if is_packed else self.context_length
        ids, real = checked_inputs(token_ids, attention_mask, longest)
        segments = checked_segments(segment_ids, ids)
        if (sizes := _packed.checked_tree(subtree_sizes, ids, real, segments)) is None:
            positions = token_positions(real, ids.shape[-1], segments)
            packed = {} if segments is None else {"segment_ids": segments}
        else:
            positions, packed = depths(sizes), {"subtree_sizes": sizes}
        # A packed row's padding is an example too, and may outgrow the context. So the NaN is added
        # after the blocks, where it reaches the gradients only through a token that has a target.
        within = jnp.minimum(positions, self.context_length - 1) if is_packed else positions
        x = self.dropout(self._embed(ids, within))
        mask = None if real is None else real[..., None, None, :]
        x = self.norm(_blocks.chain(self.blocks, x, self.remat, mask=mask, **packed))
        if is_packed:
            x += jnp.where(positions == within, 0, jnp.nan).astype(x.dtype)[..., None]
        return x

    @property
    def max_shared_length(self) -> float:
        """For `data.pack`: examples may share prefixes, unless `features` or `loss` is replaced."""
        return 0 if _packed.is_overridden(self, GPT) else math.inf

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

    def pretrained_names(self) -> dict[str, Place]:
        """Maps the name of each layer in transformers to its place in this model."""
        return gpt2.names(len(self.blocks), self.head is None, self._classifies)

    def _configured_stops(self, config: Fields) -> tuple[int, ...]:
        return gpt2.options(config)["eos_token_id"]

    def _config_json(self) -> dict[str, Any]:
        block = self.blocks[0]
        sizes = {
            "vocab_size": self.tokens.num_embeddings,
            "context_length": self.positions.num_embeddings,
            "features": block.features,
            "num_heads": block.attention.num_heads,
            "num_layers": len(self.blocks),
            "mlp_features": block.mlp_in.out_features,
            "activation": block.activation,
            "epsilon": self.norm.epsilon,
            "dropout": block.dropout.rate,
            "attention_dropout": block.attention.dropout_rate,
            "embedding_dropout": self.dropout.rate,
            "tie_embeddings": self.tie_embeddings,
        }
        fields = gpt2.to_json(sizes, self._classifies) | self._classifier_json()
        return fields | {"eos_token_id": list(self.eos_token_id) or None}

    def _embed(self, ids: Array, positions: Array) -> Array:
        return ops.add(self.tokens(ids), self.positions(positions))

    @property
    def _input(self) -> nn.Embed:
        return self.tokens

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

        Unlike `fx.models.load`, this does not read `generation_config.json`.

        Args:
            source: A name on the Hugging Face hub, such as `"distilbert/distilgpt2"`, or a folder
                that transformers' `save_pretrained` wrote.
            dtype: The dtype to compute in. The parameters are float32.
            revision: A branch, tag or commit on the hub.
        """
        return reading.load(cls._plan, source, dtype=dtype, revision=revision)

    @classmethod
    def _plan(cls, found: Pretrained, config: Fields, num_classes: int | None) -> reading.Plan:
        options = gpt2.options(config)
        labels = num_classes or options["labels"]
        files = reading.stored(found, gpt2.renamed)
        reading.drop_output_table(files, "wte.weight", found, options["tie_embeddings"], labels)
        return reading.Plan(
            cls,
            {name: x for name, x in (options | {"labels": labels}).items() if x is not None},
            files,
            new=("score",) if num_classes else (),
            names=lambda model: gpt2.in_files(model.pretrained_names()),
            finish=lambda model: gpt2.fold_score_scales(model, found.config),
        )
