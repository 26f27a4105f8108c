"""The compiled loop that generates tokens, for any `Decoder` and any search."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from ferrax._util.arguments import require_counts
from ferrax._util.devices import Placement
from ferrax.models.generation import _decoding
from ferrax.models.generation._decoding import Decoder
from ferrax.models.generation._search import Greedy, Progress, Strategy
from ferrax.models.generation.prompts import stop_tokens, unpadded

_DEFAULT_NEW_TOKENS = 20


class _Carry(NamedTuple):
    step: Array
    progress: Progress
    state: _decoding.State
    finite: Array  # whether the last logits were


def generate(
    model: Decoder,
    prompts: Any,
    attention_mask: Any = None,
    *,
    search: Strategy | None = None,
    **limits: Any,
) -> list[list[int]]:
    """Each prompt's new tokens. `search` is greedy by default, and `limits` are for `_inputs`."""
    rows, limit, stops = _inputs(model, prompts, attention_mask, **limits)
    placement = Placement.of(model)
    model, search = placement.moved((model, search or Greedy()))
    assert search is not None
    if search.beams > 1 and (most := _until_reread(model, rows, limit)) < limit:
        raise ValueError(
            f"This model reads a sequence again with other positions after {most} more tokens, "
            f"which a beam search cannot do. Pass max_new_tokens={most} or fewer, or num_beams=1."
        )
    new: list[list[int]] = [[] for _ in rows]
    going, left = list(range(len(rows))), limit
    while going and left:
        sequences = [[*rows[i], *new[i]] for i in going]
        count = _until_reread(model, sequences, left)
        with placement.as_default():
            result, lengths, finite = jax.device_get(
                loop(model, _padded(sequences), np.int32(count), stops, search, _rounded_up(limit))
            )
        _require_finite(finite)
        for i, row, length in zip(going, result, lengths, strict=True):
            new[i] += row[:length].tolist()
        going, left = [i for i in going if new[i][-1] not in stops], left - count
        search = search.resumed() if going and left else search
    return new


def stream(model: Decoder, prompt: Any, *, search: Strategy, **limits: Any) -> Iterator[int]:
    """The tokens that `generate` gives one prompt, each as soon as it is chosen."""
    if search.beams > 1:
        raise ValueError("A beam search knows its tokens only at its end. Use generate for it.")
    given = [prompt] if not isinstance(prompt, Mapping) and np.ndim(prompt) < 2 else prompt
    rows, limit, stops = _inputs(model, given, None, **limits)
    if len(rows) > 1:
        raise ValueError(f"stream takes one prompt, not {len(rows)}. For a batch, use generate.")
    placement = Placement.of(model)
    with placement.as_default():
        # Flattened once, which takes longer than a small model's step.
        weights, structure = jax.tree.flatten(_prepared(nnx.clone(model)))
    weights, search = placement.moved((weights, search))

    def after(sequence: list[int], count: int, search: Strategy) -> Iterator[int]:
        options = np.int32(count), stops, search
        with placement.as_default():
            ids = _padded([sequence])
            carry = _first_token(structure, weights, ids, *options, _rounded_up(limit))
        for step in range(1, count + 1):
            token, done, finite = jax.device_get(
                (carry.progress.tokens, carry.progress.done, carry.finite)
            )
            _require_finite(finite)
            if not (last := done[0] or step == count):  # the device works while the caller does
                with placement.as_default():
                    carry = _next_token(structure, weights, carry, *options)
            yield int(token[0, 0])
            if last:
                return

    def tokens(sequence: list[int], search: Strategy) -> Iterator[int]:
        end = len(sequence) + limit
        while True:
            for token in after(
                sequence, _until_reread(model, [sequence], end - len(sequence)), search
            ):
                sequence.append(token)
                yield token
            if len(sequence) == end or sequence[-1] in stops:
                return
            search = search.resumed()

    return tokens(rows[0], search)


def _until_reread(model: Decoder, sequences: list[list[int]], most: int) -> int:
    """How many tokens the caches can give, before some sequence outgrows a short context."""
    contexts = getattr(model, "short_contexts", ())
    return min([most, *(n - len(x) + 1 for n in contexts for x in sequences if len(x) <= n)])


def _padded(sequences: list[list[int]]) -> np.ndarray:
    ids = np.full((len(sequences), _rounded_up(max(map(len, sequences)))), -1, np.int32)
    for row, sequence in zip(ids, sequences, strict=True):
        row[-len(sequence) :] = sequence
    return ids


def _inputs(
    model: Decoder,
    prompts: Any,
    attention_mask: Any,
    *,
    max_new_tokens: int | None,
    eos_token_id: Any = None,
    config: Mapping[str, Any] | None = None,
) -> tuple[list[list[int]], int, np.ndarray]:
    """The prompts, the most new tokens and the stop tokens. `config` may hold a default length."""
    prompts = unpadded(prompts, attention_mask, model.vocab_size)
    given = model.eos_token_id if eos_token_id is None else eos_token_id
    stops = np.array(stop_tokens(given, model.vocab_size), np.int32)
    longest, context = max(map(len, prompts)), model.context_length
    if max_new_tokens is None:
        max_new_tokens = _default_length(config or {}, longest, context)
    require_counts(max_new_tokens=max_new_tokens)
    limit = int(max_new_tokens)  # a narrow NumPy integer would wrap around in the sum below
    if longest + limit > context:
        fix = (
            f"Shorten it, or pass max_new_tokens={context - longest} or fewer."
            if longest < context
            else "Shorten it, to leave room for the new tokens."
        )
        raise ValueError(
            f"A prompt of {longest} tokens and max_new_tokens={limit} go past the model's context "
            f"length of {context}. {fix}"
        )
    return [prompt.tolist() for prompt in prompts], limit, stops


def _default_length(config: Mapping[str, Any], longest: int, context: int) -> int:
    for name, taken in (("max_new_tokens", 0), ("max_length", longest)):
        if (length := config.get(name)) is not None:
            require_counts(**{f"{name} in the generation config": length})
            if length <= taken:
                raise ValueError(
                    f"A prompt of {longest} tokens fills the generation config's max_length of "
                    f"{length}. Pass max_new_tokens."
                )
            return max(1, min(length - taken, context - longest))
    return _DEFAULT_NEW_TOKENS


def _rounded_up(n: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192, ... These are few shapes to compile, and from 32
    on at most a third of each is padding."""
    step = max(16, 2 ** (n.bit_length() - 2))
    return -(-n // step) * step


def _require_finite(finite: Any) -> None:
    if not finite:
        raise FloatingPointError(
            "The model's logits are not finite, so no token can be chosen. "
            "fx.find_nan on a call of the model shows where that starts."
        )


def _prepared(model: Any) -> Any:
    """Change a copy of the caller's model for decoding."""
    model.eval()
    if model.dtype is not None:  # or each layer would convert its weights at every step
        matrices = map(nnx.PathContains, ("kernel", "embedding", "lora"))
        params = nnx.state(model, nnx.All(nnx.Param, nnx.Any(*matrices)))
        nnx.update(model, jax.tree.map(lambda x: x.astype(model.dtype), params))
    return model


def _begin(
    model: Decoder, ids: Array, limit: Array, stops: Array, search: Strategy, steps: int
) -> _Carry:
    logits, state = _decoding.prefill(model, jnp.maximum(ids, 0), ids >= 0, search.beams, steps)
    progress = search.start(len(ids), steps)
    if search.repetition_penalty is not None:
        seen = jnp.zeros((len(ids), model.vocab_size), bool)
        seen = seen.at[jnp.arange(len(ids))[:, None], ids].max(ids >= 0)
        progress = progress._replace(seen=seen[:, None].repeat(search.beams, 1))
    return _chosen(jnp.int32(0), progress, logits, state, limit, stops, search)


def _advance(model: Decoder, carry: _Carry, *options: Any) -> _Carry:
    step, old, state, _ = carry
    return _chosen(step, old, *_decoding.step(model, state, old.tokens, old.parents), *options)


def _chosen(
    step: Array,
    old: Progress,
    logits: Array,
    state: _decoding.State,
    limit: Array,
    stops: Array,
    search: Strategy,
) -> _Carry:
    new = search.choose(old, logits, step, step + 1 == limit, stops)
    if old.seen is not None:
        inherited = jnp.take_along_axis(old.seen, new.parents[..., None], 1)
        latest = jax.nn.one_hot(new.tokens, logits.shape[-1], dtype=bool)
        new = new._replace(seen=inherited | latest)
    return _Carry(step + 1, new, state, jnp.isfinite(logits.sum()))


# Not fx.compile, which would warn of recompiles: these functions serve every model and search.
@functools.partial(jax.jit, static_argnames="steps")
def loop(
    model: Decoder, ids: Array, limit: Array, stops: Array, search: Strategy, steps: int
) -> tuple[Array, Array, Array]:
    """The new tokens, how many each prompt got, and whether all logits were finite.

    `ids` are padded on the left with -1. Arrays have room for `steps` tokens, and the loop stops
    after `limit`. The model is the copy that `jit` made, so the caller's does not change.
    """
    model = _prepared(model)
    _, progress, _, finite = jax.lax.while_loop(
        lambda carry: (carry.step < limit) & ~carry.progress.done.all() & carry.finite,
        lambda carry: _advance(model, carry, limit, stops, search),
        _begin(model, ids, limit, stops, search, steps),
    )
    return progress.result, progress.length, finite


@functools.partial(jax.jit, static_argnums=(0, 6))
def _first_token(structure: Any, weights: list[Array], *arguments: Any) -> _Carry:
    return _begin(structure.unflatten(weights), *arguments)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _next_token(structure: Any, weights: list[Array], carry: _Carry, *options: Any) -> _Carry:
    return _advance(structure.unflatten(weights), carry, *options)
