"""The compiled loop that generates tokens, for any `Decoder` and any search."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from ferrax._util.arguments import require_counts
from ferrax.models.generation import _decoding
from ferrax.models.generation._decoding import Decoder
from ferrax.models.generation._search import Greedy, Progress, Strategy
from ferrax.models.generation.prompts import stop_tokens, unpadded


def generate(
    model: Decoder,
    prompts: Any,
    attention_mask: Any = None,
    *,
    max_new_tokens: int,
    eos_token_id: Any = None,
    search: Strategy | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens. `search` is greedy by default, and the rest is as in `GPT`."""
    prompts = unpadded(prompts, attention_mask, model.vocab_size)
    given = model.eos_token_id if eos_token_id is None else eos_token_id
    stops = np.array(stop_tokens(given, model.vocab_size), np.int32)
    require_counts(max_new_tokens=max_new_tokens)
    limit = int(max_new_tokens)  # a narrow NumPy integer would wrap around in the sum below
    longest, context = max(map(len, prompts)), model.context_length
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
    ids = np.full((len(prompts), _rounded_up(longest)), -1, np.int32)
    for row, prompt in zip(ids, prompts, strict=True):
        row[-len(prompt) :] = prompt
    result, lengths, finite = jax.device_get(
        loop(model, ids, np.int32(limit), stops, search or Greedy(), _rounded_up(limit))
    )
    if not finite:
        raise FloatingPointError(
            "The model's logits are not finite, so no token can be chosen. "
            "fx.find_nan on a call of the model shows where that starts."
        )
    return [row[:length].tolist() for row, length in zip(result, lengths, strict=True)]


def _rounded_up(n: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192, ... These are few shapes to compile, and from 32
    on at most a third of each is padding."""
    step = max(16, 2 ** (n.bit_length() - 2))
    return -(-n // step) * step


# Not fx.compile, which would warn of recompiles: this one function serves every model and search.
@functools.partial(jax.jit, static_argnames="steps")
def loop(
    model: Decoder, ids: Array, limit: Array, stops: Array, search: Strategy, steps: int
) -> tuple[Array, Array, Array]:
    """The new tokens, how many each prompt got, and whether all logits were finite.

    `ids` are padded on the left with -1. Arrays have room for `steps` tokens, and the loop stops
    after `limit`. The model is the copy that `jit` made, so the caller's does not change.
    """
    assert isinstance(model, nnx.Module)
    model.eval()
    if model.dtype is not None:  # or each layer would convert its weights at every step
        params = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda x: x.astype(model.dtype), params))

    def choose(step: Array, old: Progress, logits: Array, state: _decoding.State) -> Any:
        new = search.choose(old, logits, step, step + 1 == limit, stops)
        return step + 1, new, state, jnp.isfinite(logits.sum())

    def unfinished(carry: Any) -> Array:
        step, progress, _, finite = carry
        return (step < limit) & ~progress.done.all() & finite

    def advance(carry: Any) -> Any:
        step, old, state, _ = carry
        return choose(step, old, *_decoding.step(model, state, old.tokens, old.parents))

    first = _decoding.prefill(model, jnp.maximum(ids, 0), ids >= 0, search.beams, steps)
    carry = choose(jnp.int32(0), search.start(len(ids), steps), *first)
    _, progress, _, finite = jax.lax.while_loop(unfinished, advance, carry)
    return progress.result, progress.length, finite
