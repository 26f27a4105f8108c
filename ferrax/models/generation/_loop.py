"""The loop behind `GPT.generate`, and the checks on its settings."""

import functools
import math
import numbers
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from ferrax._util.arguments import require_counts
from ferrax.models.generation import _decoding
from ferrax.models.generation._search import BeamSearch, Greedy, Progress, Sampling

if TYPE_CHECKING:
    from ferrax.models.gpt import GPT

Strategy = Greedy | BeamSearch

_COLDEST = 1e-30  # a lower temperature could round to 0, and the top logit's gap is 0 too
_PENALTY_LIMIT = 8  # any length up to 65,000, to this power, fits a float32


def strategy(
    do_sample: bool,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    seed: Any,
    num_beams: int,
    length_penalty: Any,
) -> Strategy:
    """What the arguments of `generate` ask for. One that would have no effect is an error."""
    require_counts(num_beams=num_beams, **({} if top_k is None else {"top_k": top_k}))
    if not 0 < _number(temperature) < math.inf:
        raise ValueError(
            f"temperature must be a finite number above 0, not {temperature!r}. "
            "For the likeliest token, pass do_sample=False."
        )
    if not 0 < _number(top_p) <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
    if not abs(_number(length_penalty)) <= _PENALTY_LIMIT:
        raise ValueError(
            f"length_penalty must be from -{_PENALTY_LIMIT} to {_PENALTY_LIMIT}, "
            f"not {length_penalty!r}."
        )
    if not do_sample and (temperature != 1 or top_k is not None or top_p != 1):
        raise ValueError("temperature, top_k and top_p apply to sampling. Pass do_sample=True.")
    if num_beams == 1 and length_penalty != 1:
        raise ValueError("length_penalty applies to beam search. Pass num_beams above 1.")
    if do_sample and num_beams > 1:
        raise ValueError("Beam search does not sample. Pass do_sample=True or num_beams, not both.")
    if do_sample:
        k, p = None if top_k is None else float(top_k), None if top_p == 1 else float(top_p)
        return Sampling(_key(seed), max(float(temperature), _COLDEST), k, p)
    return BeamSearch(float(length_penalty), int(num_beams)) if num_beams > 1 else Greedy()


def _number(x: Any) -> float:
    """NaN, which is in no range, for what is not one real number."""
    is_number = isinstance(x, numbers.Real) or getattr(x, "shape", None) == ()
    return float(x) if is_number else math.nan


def _key(seed: Any) -> Array:
    if isinstance(seed, numbers.Integral):
        if not 0 <= int(seed) < 2**32:  # JAX would drop the higher bits
            raise ValueError(f"seed must be from 0 to 2**32 - 1, not {seed}.")
        return jax.random.key(int(seed))
    if getattr(seed, "dtype", None) == np.uint32 and seed.shape == (2,):  # of jax.random.PRNGKey
        return jax.random.wrap_key_data(seed)
    is_key = isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    if not is_key or seed.shape:
        raise TypeError(f"seed must be an integer, or one key from jax.random.key, not {seed!r}.")
    return seed


def generate(
    model: "GPT", prompts: list[np.ndarray], limit: int, stops: tuple[int, ...], how: Strategy
) -> list[list[int]]:
    require_counts(max_new_tokens=limit)
    limit = int(limit)  # a narrow NumPy integer would wrap around in the sum below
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
    result, lengths, sound = jax.device_get(
        loop(model, ids, np.int32(limit), np.array(stops, np.int32), how, _rounded_up(limit))
    )
    if not sound:
        raise FloatingPointError(
            "The model's logits are not finite, so no token can be chosen. "
            "fx.find_nan on a call of the model shows where that starts."
        )
    return [row[:length].tolist() for row, length in zip(result, lengths, strict=True)]


def _rounded_up(n: int) -> int:
    """16, 32, 48, 64, 96, 128, 192, ...: few shapes to compile, at most a third of it padding."""
    step = max(16, 2 ** (n.bit_length() - 2))
    return -(-n // step) * step


# Not fx.compile, which would warn of recompiles: this one function serves every model and search.
@functools.partial(jax.jit, static_argnames="steps")
def loop(
    model: "GPT", ids: Array, limit: Array, stops: Array, how: Strategy, steps: int
) -> tuple[Array, Array, Array]:
    """`ids` are padded on the left with -1. There is room for `steps` tokens, and `limit` come."""
    if model.dtype is not None:  # once, where each layer would convert its weights at every step
        params = nnx.state(model, nnx.Param)  # of the copy that jit made
        nnx.update(model, jax.tree.map(lambda x: x.astype(model.dtype), params))

    def choose(step: Array, old: Progress, logits: Array, cache: _decoding.Cache) -> Any:
        new = how.choose(old, logits, step, step + 1 == limit, stops)
        return step + 1, new, cache, jnp.isfinite(logits.sum())

    def unfinished(state: Any) -> Array:
        step, progress, _, sound = state
        return (step < limit) & ~progress.done.all() & sound

    def advance(state: Any) -> Any:
        step, old, cache, _ = state
        return choose(step, old, *_decoding.advance(model, cache, old.tokens, old.parents))

    first = _decoding.start(model, jnp.maximum(ids, 0), ids >= 0, how.beams, steps)
    state = choose(jnp.int32(0), how.start(len(ids), steps), *first)
    _, progress, _, sound = jax.lax.while_loop(unfinished, advance, state)
    return progress.result, progress.length, sound
