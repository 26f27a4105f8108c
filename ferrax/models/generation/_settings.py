"""Checking the settings of `generate`, and choosing the search that they ask for."""

import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax._util.arguments import require_counts
from ferrax.models.generation._search import BeamSearch, Greedy, Sampling, Strategy

_MIN_TEMPERATURE = 1e-30  # a lower one could round to 0, and the top logit would give 0 / 0
_PENALTY_LIMIT = 8  # any length up to 65,000, to this power, fits a float32
# The fields of generation_config.json that `generate` follows, with its own defaults.
_SAMPLING = {"temperature": 1.0, "top_k": None, "top_p": 1.0, "min_p": None}
_FOLLOWED = {
    **_SAMPLING,
    **{"do_sample": False, "num_beams": 1, "length_penalty": 1.0, "repetition_penalty": 1.0},
}
# Those that would change the tokens and are not supported, with the value that changes nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("typical_p", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,  # without an encoder, this applies to the prompt
    "encoder_no_repeat_ngram_size": None,
    **dict.fromkeys(
        """
        bad_words_ids begin_suppress_tokens constraints dola_layers early_stopping epsilon_cutoff
        eta_cutoff exponential_decay_length_penalty force_words_ids forced_bos_token_id
        forced_eos_token_id max_time min_length min_new_tokens no_repeat_ngram_size penalty_alpha
        sequence_bias stop_strings suppress_tokens token_healing top_h watermarking_config
        """.split()  # noqa: SIM905
    ),
}


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `config.json` that are for generation, as older checkpoints store them."""
    names = {*_FOLLOWED, *_UNSUPPORTED, "max_length", "max_new_tokens", "renormalize_logits"}
    return {name: x for name, x in config.items() if name in names and x is not None}


def unsupported(config: Mapping[str, Any]) -> list[str]:
    """The fields of a generation config that would change the tokens, and are not followed."""
    return [
        name
        for name, neutral in _UNSUPPORTED.items()
        if config.get(name) is not None and (config[name] or None) != neutral
    ]


def _refuse(name: str, config: Mapping[str, Any]) -> NoReturn:
    raise ValueError(
        f"The generation config sets {name}={reprlib.repr(config[name])}, which Ferrax "
        "does not support. Pass generation_config= without it, or {} for no defaults."
    )


def with_defaults(given: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `strategy`. Each that is `None` comes from a `generation_config.json`."""
    if refused := unsupported(config):
        _refuse(refused[0], config)
    if unknown := given.keys() - _FOLLOWED.keys():
        raise TypeError(f"There is no option {min(unknown)}=. See generate for those that exist.")
    chosen = {name: x for name, x in given.items() if x is not None}
    stored = {name: x for name, x in config.items() if name in _FOLLOWED and x is not None}
    if stored.get("do_sample"):
        stored.setdefault("top_k", 50)  # the default of transformers, which its authors relied on
    for name in ("top_k", "min_p"):
        if stored.get(name) == 0:
            del stored[name]
    # The search that the caller asks for replaces the stored one, and so do its settings.
    if chosen.get("num_beams", 1) != 1:
        stored["do_sample"] = False
    if chosen.get("do_sample"):
        stored["num_beams"] = 1
    search = _FOLLOWED | stored | chosen
    # Renormalizing shifts a beam's scores, which matters only once a penalty has changed their sum.
    penalized_beams = search["num_beams"] != 1 and search["repetition_penalty"] != 1
    if penalized_beams and config.get("renormalize_logits"):
        _refuse("renormalize_logits", config)
    unused = [*_SAMPLING] * (not search["do_sample"]) + ["length_penalty"] * (
        search["num_beams"] == 1
    )
    return search | {name: _FOLLOWED[name] for name in unused} | chosen


def strategy(
    do_sample: bool,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    seed: Any,
    num_beams: int,
    length_penalty: Any,
    min_p: Any = None,
    repetition_penalty: Any = 1.0,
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
    if min_p is not None and not 0 <= _number(min_p) <= 1:
        raise ValueError(f"min_p must be from 0 to 1, not {min_p!r}.")
    if not 1e-6 <= _number(repetition_penalty) <= 1e6:
        raise ValueError(
            f"repetition_penalty must be from 1e-6 to 1e6, not {repetition_penalty!r}. "
            "For none, pass 1."
        )
    if not abs(_number(length_penalty)) <= _PENALTY_LIMIT:
        raise ValueError(
            f"length_penalty must be from -{_PENALTY_LIMIT} to {_PENALTY_LIMIT}, "
            f"not {length_penalty!r}."
        )
    if not do_sample and (temperature != 1 or top_k is not None or top_p != 1 or min_p):
        raise ValueError(
            "temperature, top_k, top_p and min_p apply to sampling. Pass do_sample=True."
        )
    if num_beams == 1 and length_penalty != 1:
        raise ValueError("length_penalty applies to beam search. Pass num_beams above 1.")
    if do_sample and num_beams > 1:
        raise ValueError("Beam search does not sample. Pass do_sample=True or num_beams, not both.")
    penalty = None if repetition_penalty == 1 else float(repetition_penalty)
    if do_sample:
        k, p = None if top_k is None else float(top_k), None if top_p == 1 else float(top_p)
        heat, least = max(float(temperature), _MIN_TEMPERATURE), float(min_p) if min_p else None
        return Sampling(_key(seed), heat, k, p, least, repetition_penalty=penalty)
    if num_beams > 1:
        return BeamSearch(float(length_penalty), int(num_beams), repetition_penalty=penalty)
    return Greedy(repetition_penalty=penalty)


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
