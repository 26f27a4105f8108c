"""Ways to choose the next token: the likeliest, a random draw, or a beam search.

A strategy is a pytree, so a new temperature or other number causes no recompilation. `start` gives
its `Progress`, and `choose` advances that by one step, from logits `(batch, beams, vocabulary)`.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels import decoding


class Progress(NamedTuple):
    result: Array  # (batch, steps): the best sequence so far
    length: Array  # (batch,): its length
    done: Array  # (batch,)
    tokens: Array  # (batch, beams): the tokens that were chosen last
    parents: Array  # (batch, beams): the beams that they continue
    search: Any = None  # any further state of the strategy
    seen: Array | None = None  # (batch, beams, vocabulary): the tokens so far, for a penalty


def _empty(batch: int, beams: int, steps: int) -> Progress:
    choices = jnp.zeros((batch, beams), jnp.int32)
    result = jnp.zeros((batch, steps), jnp.int32)
    return Progress(result, choices[:, 0], jnp.zeros(batch, bool), choices, choices)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Search:
    repetition_penalty: float | None = None

    def resumed(self) -> Self:
        """The search for a further loop over the same sequences, whose steps count from 0 again."""
        return self

    def _penalized(self, scores: Array, seen: Array | None) -> Array:
        """As in transformers, a seen token's score is divided, or multiplied if it is negative."""
        if (penalty := self.repetition_penalty) is None or seen is None:
            return scores
        return jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Greedy(_Search):
    beams: ClassVar[int] = 1

    def start(self, batch: int, steps: int) -> Progress:
        return _empty(batch, 1, steps)

    def choose(
        self, old: Progress, logits: Array, step: Array, last: Array, stops: Array
    ) -> Progress:
        token = self._token(self._penalized(logits, old.seen)[:, 0], step).astype(jnp.int32)
        return old._replace(
            result=old.result.at[:, step].set(token),
            length=jnp.where(old.done, old.length, step + 1),
            done=old.done | jnp.isin(token, stops),
            tokens=token[:, None],
        )

    def _token(self, logits: Array, step: Array) -> Array:
        return jnp.argmax(logits, -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling(Greedy):
    key: Array
    temperature: float
    top_k: float | None
    top_p: float | None
    min_p: float | None = None

    def resumed(self) -> Self:
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, 2**31 - 1))

    def _token(self, logits: Array, step: Array) -> Array:
        gaps = (logits.max(-1, keepdims=True) - logits).astype(jnp.float32)
        scaled = -gaps / self.temperature
        if self.top_k is not None:
            scaled = jnp.where(_likeliest(gaps, jnp.ones_like(gaps), self.top_k), scaled, -jnp.inf)
        if self.top_p is not None:
            scaled = jnp.where(
                _likeliest(gaps, jax.nn.softmax(scaled), self.top_p), scaled, -jnp.inf
            )
        if self.min_p is not None:
            scaled = jnp.where(scaled >= jnp.log(self.min_p), scaled, -jnp.inf)
        return jax.random.categorical(jax.random.fold_in(self.key, step), scaled)


def _likeliest(gaps: Array, weights: Array, needed: float) -> Array:
    """Marks the fewest likeliest tokens whose weights add up to `needed`, and their ties.

    `gaps` are the distances below the top logit. This avoids sorting the vocabulary: floats that
    are not negative are ordered as their bits are, so a binary search over 31 bits finds the widest
    gap to keep.
    """
    bits = jax.lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def refine(i: Array, widest: Array) -> Array:
        trial = widest | (jnp.int32(2**30) >> i.astype(jnp.int32))
        total = jnp.sum(jnp.where(bits < trial, weights, 0), -1, keepdims=True)
        return jnp.where(total < needed, trial, widest)

    return bits <= jax.lax.fori_loop(0, 31, refine, jnp.zeros_like(bits[:, :1]))


class _Beams(NamedTuple):
    sequences: Array  # (batch, beams, steps): those that have not ended
    totals: Array  # (batch, beams): their log probabilities, in falling order
    finished: Array  # (batch, beams): the best scores of those that ended, in falling order


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BeamSearch(_Search):
    """The search of transformers, with its default `early_stopping=False`."""

    length_penalty: float
    beams: int = dataclasses.field(metadata={"static": True})

    def start(self, batch: int, steps: int) -> Progress:
        nothing = jnp.full((batch, self.beams), -jnp.inf, jnp.float32)
        sequences = jnp.zeros((batch, self.beams, steps), jnp.int32)
        search = _Beams(sequences, nothing.at[:, 0].set(0), nothing)
        return _empty(batch, self.beams, steps)._replace(search=search)

    def choose(
        self, old: Progress, logits: Array, step: Array, last: Array, stops: Array
    ) -> Progress:
        batch, beams, vocabulary = len(logits), self.beams, logits.shape[-1]
        rows = jnp.arange(batch)[:, None]
        gains = self._penalized(jax.nn.log_softmax(logits), old.seen).astype(jnp.float32)
        totals = old.search.totals[..., None] + gains
        # Enough candidates that `beams` of them go on, even if every beam's stop tokens rank first.
        count = beams * min(1 + len(stops), vocabulary)
        totals, index = decoding.top_k(totals.reshape(batch, -1), count)
        parents, tokens = jnp.divmod(index, vocabulary)
        sequences = old.search.sequences[rows, parents].at[..., step].set(tokens)
        stopped = jnp.isin(tokens, stops)

        divisor = ((step + 1.0) ** self.length_penalty).astype(jnp.float32)
        ends = (stopped | last)[:, :beams] & ~old.done[:, None]
        scores = jnp.where(ends, totals[:, :beams] / divisor, -jnp.inf)
        better = scores.max(-1) > old.search.finished[:, 0]
        winner = sequences[rows[:, 0], scores.argmax(-1)]
        finished, _ = jax.lax.top_k(jnp.concatenate([old.search.finished, scores], 1), beams)

        totals, kept = jax.lax.top_k(jnp.where(stopped, -jnp.inf, totals), beams)
        return Progress(
            result=jnp.where(better[:, None], winner, old.result),
            length=jnp.where(better, step + 1, old.length),
            done=old.done | (totals[:, 0] / divisor <= finished[:, -1]),
            tokens=tokens[rows, kept],
            parents=parents[rows, kept],
            search=_Beams(sequences[rows, kept], totals, finished),
        )


Strategy = Greedy | BeamSearch
