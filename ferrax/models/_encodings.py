"""Taking a tokenizer's output, or a pair of ids and mask, as a model's one argument."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Tokens = ArrayLike | Mapping[str, Any] | tuple[Any, Any]

# What tokenizers and data sets add, and no model's result depends on.
_NOT_INPUTS = {
    *("special_tokens_mask", "offset_mapping", "overflow_to_sample_mapping", "length"),
    *("label", "labels", "idx"),
}


class Encoding(NamedTuple):
    input_ids: Any
    attention_mask: Any = None
    segment_ids: Any = None
    token_type_ids: Any = None


def unpacked(tokens: Tokens, **others: Any) -> Encoding:
    """The arrays in `tokens`, together with the `others` that a call has been given by name."""
    fields = _fields(tokens)
    given = {name: x for name, x in others.items() if x is not None}
    if twice := fields.keys() & given.keys():
        raise TypeError(f"{twice.pop()} is given twice: with the token ids, and as an argument.")
    return Encoding(**fields, **given)


def _fields(tokens: Any) -> dict[str, Any]:
    if isinstance(tokens, Mapping):
        fields = {name: x for name, x in tokens.items() if name not in _NOT_INPUTS}
        if "input_ids" not in fields or not fields.keys() <= set(Encoding._fields):
            raise TypeError(
                f"A tokenizer's output must have 'input_ids', and may have any of "
                f"{list(Encoding._fields[1:])}, but this has {list(fields)}. Rename or remove "
                "the others."
            )
        return fields
    if not _is_group(tokens):
        return {"input_ids": tokens}
    if len(tokens) != 2:
        raise TypeError(
            f"A group of arrays must be (ids, mask), and this has {len(tokens)}. Pass a dict with "
            "the tokenizer's names or, if they are rows of ids, np.stack them."
        )
    ids, mask = tokens
    if isinstance(mask, jax.core.Tracer) and jnp.shape(mask) == np.shape(ids):
        # The second may be targets. Values cannot raise under jit, and the id -1 gives NaN.
        ids = jnp.where((mask == 0) | (mask == 1), jnp.asarray(ids), np.int32(-1))
    return {"input_ids": ids, "attention_mask": mask}


def _is_group(x: Any) -> bool:
    """Whether `x` is several arrays, and not the ids of one. A DataLoader makes tuples lists."""
    if not (isinstance(x, tuple | list) and x):
        return False
    if isinstance(x, tuple):
        return isinstance(x[0], list | tuple) or np.ndim(x[0]) > 0
    return getattr(x[0], "ndim", 0) > 1
