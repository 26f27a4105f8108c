"""Reading the rotary positions of a configuration, with the ways to stretch them."""

import math
from typing import Any

import numpy as np

from ferrax.models.pretrained.fields import Fields


def options(config: Fields, head_size: int, context_length: int) -> dict[str, Any]:
    """The fields of `LlamaConfig` that the rotary positions decide.

    transformers 4 writes `rope_theta` and `rope_scaling`, and 5 writes `rope_parameters`.
    """
    rope = config.nested("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for fields in (config, rope):
        fields.choice("partial_rotary_factor", None, (None, 1))
    for name, value in rope.values.items():
        if isinstance(value, dict):  # for one type of layer
            rope.refuse(name)
    theta = (rope if "rope_theta" in rope.values else config).positive("rope_theta", 10000.0)
    field = "rope_type" if "rope_type" in rope.values else "type"
    kind = rope.choice(field, "default", ("default", "linear", "llama3", "yarn"))
    found: dict[str, Any] = {"theta": theta, "context_length": context_length}
    if kind == "default":
        return found
    factor = rope.positive("factor")
    if kind == "linear":
        return found | {"rope_scaling": factor}

    field = "original_max_position_embeddings"
    trained = (config if field in config.values else rope).count(field, context_length)
    if kind == "llama3":
        kept = _llama3(rope, theta, head_size, trained)
    else:
        kept = _yarn(rope, theta, head_size, trained)
        found["attention_factor"] = _yarn_attention_factor(rope, factor)
        found["context_length"] = max(context_length, min(int(factor * trained), 2**31 - 1))
    # Each frequency is a blend of its own value and that divided by the factor.
    return found | {"rope_scaling": tuple((1 / (kept + (1 - kept) / factor)).tolist())}


def _llama3(rope: Fields, theta: float, head_size: int, trained: int) -> np.ndarray:
    """The share of each frequency that is kept, by its number of turns in the trained length."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = trained * theta ** (-np.arange(0, head_size, 2) / head_size) / (2 * math.pi)
    return np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns >= low)


def _yarn(rope: Fields, theta: float, head_size: int, trained: int) -> np.ndarray:
    """As `_llama3`, but the blend is linear in the index of the pair."""
    if theta <= 1:
        rope.refuse("rope_theta", "YaRN needs one above 1.")

    def pair_that_turns(field: str, default: int) -> float:
        turns = rope.positive(field) if rope.values.get(field) else default
        return head_size / 2 * math.log(trained / (2 * math.pi * turns), theta)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_attention_factor(rope: Fields, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.values.get("attention_factor") is not None:
        return rope.positive("attention_factor")
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return gain(rope.positive("mscale")) / gain(rope.positive("mscale_all_dim"))
    return gain(1)
