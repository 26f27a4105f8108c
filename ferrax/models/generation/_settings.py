"""Checking the settings of `generate`, and choosing the search that they ask for."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax._util.arguments import require_counts
from ferrax.models.generation._search import BeamSearch, Greedy, Sampling, Strategy

_MIN_TEMPERATURE = 1e-30  # a lower one could round to 0, and the top logit would give 0 / 0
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
    """The search that these arguments ask for. One that would have no effect is an error."""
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
        return Sampling(_key(seed), max(float(temperature), _MIN_TEMPERATURE), k, p)
    return BeamSearch(float(length_penalty), int(num_beams)) if num_beams > 1 else Greedy()


def _number(x: Any) -> float:
    """`x` as a float. Anything but one real number becomes NaN, which fails every range check."""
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
