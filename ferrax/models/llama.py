"""The decoder of Llama, and of every family that varies it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ferrax import nn
from ferrax.kernels.portable.packing import depths
from ferrax.models import _blocks, _packed, decoder, families
from ferrax.models._encodings import Tokens, unpacked
from ferrax.models.decoder import Block, Context, LlamaConfig, float16, tiles
from ferrax.models.generation import prompts
from ferrax.models.language import LanguageModel
from ferrax.models.pretrained.fields import Fields
from ferrax.models.pretrained.tensors import Place


class Llama(_blocks.Recomputing, LanguageModel):
    """A causal transformer with RMS norms and gated perceptrons: Llama and its many variants.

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
        labels: The number of classes or their names, for a classifier in place of a language model.
        eos_token_id: The token, or several, at which `generate` stops by default.
        remat: Save only each block's input, and recompute the rest in the backward pass. With
            `"offload"`, those inputs wait in the host's memory. Either way, the perceptrons take
            the tokens of long rows in tiles.
        dtype: The dtype to compute in, by default that of the parameters. In float16, the products
            take scaled operands, and what lies between them is float32, so it does not overflow.
        param_dtype: The dtype of the parameters.

    Attributes:
        layers: All the blocks as one, in which each parameter has a leading axis for the layer.
            They run in a `scan`, so the time to compile does not grow with their number. Where
            blocks have different parameters, this is a dict of such stacks, one for each place in
            the pattern that repeats: `layers["3_of_4"]` holds the blocks 3, 7, 11 and so on.

    As the blocks are stacked, an optimizer updates a dozen arrays and not hundreds. `frozen=` and
    `add_lora` select a projection in all layers of a stack or in none. A mask for weight decay must
    find the norms by name, as their scales have two axes. `pretrained_names()` gives each layer's
    index.

    The manual's page on pretrained models lists the families that `fx.models.load` reads.
    """

    remat_choices = (False, True, "offload")

    def __init__(
        self,
        config: LlamaConfig,
        labels: int | Sequence[str] | None = None,
        *,
        eos_token_id: int | Sequence[int] | None = None,
        remat: _blocks.Remat = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.remat, self.dtype = config, remat, dtype
        self.vocab_size, self.context_length = config.vocab_size, config.context_length
        self.eos_token_id = prompts.stop_tokens(eos_token_id, config.vocab_size)
        self.pad_token_id = config.pad_token_id
        self._logit_divisor, self._logit_softcap = config.logit_divisor, config.logit_softcap
        types: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype}
        table = functools.partial(nn.Embed, config.vocab_size, config.features, **types, rngs=rngs)
        self.embed_tokens = table()

        def stack(first: int) -> Block:
            layers = config.layers[first :: config.period]
            return _blocks.stacked(
                lambda rngs: Block(config, layers, **types, rngs=rngs), len(layers), rngs
            )

        stacks = {f"{i}_of_{config.period}": stack(i) for i in range(config.period)}
        self.layers: Any = nnx.Dict(stacks) if len(stacks) > 1 else stacks["0_of_1"]
        self.norm = decoder.rms_norm(
            config.features, config.epsilon, config.zero_centered_norms, **types, rngs=rngs
        )
        self.lm_head = None if config.tie_embeddings or labels else table()
        self._add_classifier(config.features, labels, **types, rngs=rngs)

    def features(
        self,
        token_ids: Tokens,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        subtree_sizes: ArrayLike | None = None,
    ) -> Array:
        """The last hidden states, `(..., length, features)`, for the arguments of a call."""
        x = self._forward(*self._inputs(token_ids, attention_mask, segment_ids), subtree_sizes)[0]
        return x.astype(jnp.float16) if self._is_float16 else x

    def loss(
        self,
        token_ids: Tokens,
        targets: ArrayLike,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        subtree_sizes: ArrayLike | None = None,
        target_indices: ArrayLike | None = None,
        router_loss_weight: float | None = None,
        **options: Any,
    ) -> Array:
        """The cross entropy of the logits in at least float32, without holding all of them.

        Args:
            targets: At each position, the token that should come next, or -100 for no loss.
                Unlike the `labels` of transformers, they are already shifted.
            target_indices: For each row, the indices of all its targets, padded with its length.
                Only those tokens get logits. If one is missing, the loss is NaN.
            router_loss_weight: Add this multiple of `router_loss` to a mean. By default it is the
                checkpoint's `router_aux_loss_coef` if that sets `output_router_logits`, or else 0.
            options: For `losses.linear_cross_entropy`, such as `reduction` or `weights`.
        """
        is_mean = options.get("reduction", "mean") == "mean"
        if router_loss_weight is None:
            router_loss_weight = self.config.router_loss_weight if is_mean else 0
        if self._is_float16:
            options.setdefault("operand_dtype", jnp.float16)
        inputs = token_ids, attention_mask, segment_ids
        if isinstance(router_loss_weight, int | float) and not router_loss_weight:
            if self._has_own_features:
                x = self._features(*inputs, subtree_sizes)
            else:
                x, _ = self._forward(*self._inputs(*inputs), subtree_sizes)
            return self._cross_entropy(x, targets, target_indices, **options)
        if subtree_sizes is not None:
            raise ValueError(
                "The router's loss counts each token of each example, so they can share none. "
                "Pack the rows without model=."
            )
        if not is_mean:
            raise ValueError(
                "router_loss_weight adds to a mean. For another reduction, call router_loss."
            )
        ids, real, segments = self._inputs(*inputs)
        if segments is not None and jnp.shape(targets) == ids.shape:
            # To `pack`, padding is an example with no targets. It must not count in the load.
            learned = jnp.asarray(targets) != options.get("ignore_index", -100)
            used = prompts.example_lengths(ids, learned, segments) > 0
            real = used if real is None else real & used
        x, loads = self._forward(ids, real, segments)
        if self._has_own_features:  # which give no loads
            x = self.features(*inputs)
        loss = self._cross_entropy(x, targets, target_indices, **options)
        return loss + router_loss_weight * self._balance(loads)

    def router_loss(
        self,
        token_ids: Tokens,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
    ) -> Array:
        """The auxiliary loss of a mixture of experts, which is transformers' `aux_loss`.

        It is the number of experts times the sum, over the experts, of the share of tokens that
        chose each times its mean probability. Both are taken over all layers and real tokens, so
        an even load gives the number of active experts. For rows from `fx.data.pack`, mask their
        padding with `segment_ids != 0`. `loss` does so by leaving out examples with no target.
        """
        return self._balance(
            self._forward(*self._inputs(token_ids, attention_mask, segment_ids))[1]
        )

    def prefill(self, ids: Array, positions: Array, key_mask: Array) -> Array:
        """For `generate`: cache prompts that are padded on the left, and give their last logits."""
        x = self._embed(ids)
        stacks, (batch, length) = self._stacks.values(), ids.shape
        dtypes = (jnp.float16 if self._is_float16 and s.self_attn else x.dtype for s in stacks)
        self.caches = nnx.List(
            stack.empty_cache(batch, length, dtype)
            for stack, dtype in zip(stacks, dtypes, strict=True)
        )
        self.cache_index = nnx.Cache(jnp.zeros((), int))
        at = Context(positions, key_mask.sum(-1, keepdims=True), key_mask)
        return self._next_logits(self._cached(x, at)[:, -1:])

    def decode_step(self, ids: Array, positions: Array, mask: Array) -> Array:
        """For `generate`: cache new tokens, which see the slots in `mask`, and give logits."""
        at = Context(positions, positions + 1, visible=mask)
        return self._next_logits(self._cached(self._embed(ids), at))

    @property
    def short_contexts(self) -> set[int]:
        """The lengths past which a sequence's earlier tokens get other positions."""
        rotaries = (layer.rotary for layer in self.config.layers)
        return {x.short_context for x in rotaries if x and x.short_context}

    @property
    def max_shared_length(self) -> float:
        """For `data.pack`: if no example has more tokens than this, they may share prefixes.

        It is 0 with recurrent layers, a router's loss or a subclass's own `features` or `loss`.
        Under LongRoPE, a prefix has other positions in an example that outgrows the short context.
        """
        if self._recurs or self.config.router_loss_weight or _packed.is_overridden(self, Llama):
            return 0
        return min(self.short_contexts, default=math.inf)

    def pretrained_names(self) -> dict[str, Place]:
        """Maps the name of each layer in transformers' files to its place in this model."""
        return families.in_files(self._modules(), self.config, self._loaded_config())

    def _modules(self) -> dict[str, Place]:
        """As `pretrained_names`, but with the names that transformers' modules have."""
        places = {f"model.{name}": Place((name,)) for name in ("embed_tokens", "norm")}
        stacks = [(path, _blocks.layer_paths(stack)) for path, stack in self._stacks.items()]
        for i in range(self.config.num_layers):
            path, names = stacks[i % len(stacks)]
            for name in names:
                places[f"model.layers.{i}.{name}"] = Place((f"{path}.{name}",), i // len(stacks))
        heads = ["lm_head"] * (self.lm_head is not None) + ["score"] * self._classifies
        return places | {name: Place((name,)) for name in heads}

    def _is_left_out(self, name: str) -> bool:
        return self.origin is not None and families.of(self.origin.config).is_unused(name)

    def _adapter_names(self) -> list[dict[str, Place]]:
        loaded = self.origin.config if self.origin and not self._has_merged_adapters else {}
        return families.in_adapters(self._modules(), loaded, self._classifies)

    def _loaded_config(self) -> dict[str, Any]:
        return families.text_config(super()._loaded_config())

    def _configured_stops(self, config: Fields) -> tuple[int, ...]:
        return families.options(config)["eos_token_id"]

    def _config_json(self) -> dict[str, Any]:
        loaded = self._loaded_config()
        fields = families.to_json(self.config, self.eos_token_id, loaded, self._classifies)
        return fields | self._classifier_json()

    @property
    def _stacks(self) -> dict[str, Block]:
        """Each stack by its path, in the order of their blocks."""
        if (period := self.config.period) == 1:
            return {"layers": self.layers}
        names = [f"{i}_of_{period}" for i in range(period)]
        return {f"layers.{name}": self.layers[name] for name in names}

    @property
    def _recurs(self) -> bool:
        return any(layer.recurrence for layer in self.config.layers)

    @property
    def _has_own_features(self) -> bool:
        return type(self).features is not Llama.features

    @property
    def _is_float16(self) -> bool:
        # A user may have put a module of their own around the table.
        tables = (x for _, x in nnx.iter_graph(self.embed_tokens) if isinstance(x, nnx.Embed))
        return any((table.dtype or table.embedding.dtype) == jnp.float16 for table in tables)

    def _running(self, module: Any) -> Any:
        """One of its modules as it is called, which in float16 is on a float32 stream."""
        return float16.view(module) if self._is_float16 else module

    def _normalized(self, x: Array) -> Array:
        x = self._running(self.norm)(x)
        return float16.in_range(x) if self._is_float16 else x

    def _next_logits(self, x: Array) -> Array:
        x = self._normalized(x)
        return self._logits_of_few(x.astype(jnp.float16) if self._is_float16 else x)

    def _embed(self, ids: Array) -> Array:
        x = _blocks.embedded(self._running(self.embed_tokens), ids, self.config.pad_token_id)
        return x if self.config.embedding_scale == 1 else x * self.config.embedding_scale

    def _inputs(
        self, token_ids: Tokens, attention_mask: Any, segment_ids: Any
    ) -> tuple[Array, Any, Any]:
        token_ids, attention_mask, segment_ids, _ = unpacked(
            token_ids, attention_mask=attention_mask, segment_ids=segment_ids
        )
        ids, real = prompts.checked_inputs(token_ids, attention_mask, math.inf)
        return ids, real, prompts.checked_segments(segment_ids, ids)

    def _context(self, ids: Array, real: Any, segments: Any, subtree_sizes: Any) -> Context:
        sizes = _packed.checked_tree(subtree_sizes, ids, real, segments)
        if sizes is None:
            positions = prompts.token_positions(real, ids.shape[-1], segments)
            return Context(positions, prompts.example_lengths(ids, real, segments), real, segments)
        if self._recurs:
            raise ValueError(
                "A recurrent layer cannot follow a tree of shared prefixes. Pack the rows with "
                "this model as model=, or with none."
            )
        positions = depths(sizes)
        return Context(positions, positions + 1, subtree_sizes=sizes)

    def _forward(
        self, ids: Array, real: Any, segments: Any, subtree_sizes: Any = None
    ) -> tuple[Array, list[Array]]:
        """The features, unrounded in float16, and the loads of each stack that has experts."""
        order = None
        if real is not None and self._recurs:
            # A recurrence cannot skip padding between two real tokens, so all of it moves left.
            order = jnp.argsort(real, stable=True)
            ids, real, segments = jax.tree.map(
                lambda x: jnp.take_along_axis(x, order, -1), (ids, real, segments)
            )
        at = self._context(ids, real, segments, subtree_sizes)
        x, experts = self._embed(ids), self.config.mixture
        if subtree_sizes is not None and self.short_contexts:  # see max_shared_length
            is_short = at.lengths.max(-1)[..., None, None] <= min(self.short_contexts)
            x = jnp.where(is_short, x, jnp.nan)
        hidden = experts.active * experts.features if experts else self.config.mlp_features
        count = tiles.count(x, hidden, self.remat)
        if count > 1 and not tiles.streams(self.layers):
            x, at = tiles.padded(x, at)

        def step(block: Block, x: Array, layer: Array, _: int) -> tuple[Array, Any]:
            if self._is_float16:  # with any `remat`, so that it changes no result
                x = float16.rounded(x, _blocks.saved)
            elif self.remat == "offload":
                x = _blocks.saved(x)
            return self._running(block)(x, layer, at, tiles=count)

        x, loads = _blocks.scan(list(self._stacks.values()), step, x, self.remat)
        x = x[..., : ids.shape[-1], :] if at.given is not None else x
        if order is not None:
            x = jnp.take_along_axis(x, jnp.argsort(order)[..., None], -2)
        return self._normalized(x), [load for load in loads if load is not None]

    def _balance(self, loads: list[Array]) -> Array:
        if not (experts := self.config.mixture):
            raise ValueError("The model has no experts, so it has no router loss. Leave it out.")
        chosen, probabilities = jnp.concatenate(loads).sum(0)
        rows = jnp.maximum(chosen.sum() / experts.active, 1)
        return experts.count * jnp.sum(chosen / rows * (probabilities / rows))

    def _cached(self, x: Array, at: Context) -> Array:
        """Run the blocks, each of which adds the tokens to its cache."""
        at = at._replace(offset=self.cache_index[...])

        def step(block: Block, carry: Any, layer: Array, stack: int) -> Any:
            x, caches = carry
            return (self._running(block)(x, layer, at, caches[stack])[0], caches), None

        (x, self.caches), _ = _blocks.scan(list(self._stacks.values()), step, (x, self.caches))
        self.cache_index[...] += x.shape[1]
        return x

    @property
    def _input(self) -> nn.Embed:
        return self.embed_tokens

    @property
    def _output(self) -> nn.Embed:
        return self.embed_tokens if self.lm_head is None else self.lm_head
