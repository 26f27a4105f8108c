"""Checking the token ids and masks that a language model is given."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ferrax.ops.attention import segment_starts


def token_positions(real: Array | None, length: int, segments: Array | None = None) -> Array:
    """Each token's position in its segment, not counting the padding, at which `real` is false."""
    if segments is None:
        return jnp.arange(length) if real is None else jnp.maximum(jnp.cumsum(real, -1) - 1, 0)
    counted, total = _counts(real, segments.shape)
    earlier = jnp.where(segment_starts(segments), total - counted, 0)
    return jnp.maximum(total - 1 - jax.lax.cummax(earlier, earlier.ndim - 1), 0)


def example_lengths(ids: Array, real: Array | None, segments: Array | None) -> Array:
    """For each token, the number of real tokens in its segment. It broadcasts to `ids`."""
    (counted, total), axis = _counts(real, ids.shape), ids.ndim - 1
    if segments is None:
        return counted.sum(-1, keepdims=True)
    ends = segment_starts(segments[..., ::-1])[..., ::-1]
    last = jax.lax.cummin(jnp.where(ends, total, total[..., -1:]), axis, reverse=True)
    return last - jax.lax.cummax(jnp.where(segment_starts(segments), total - counted, 0), axis)


def _counts(real: Array | None, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """1 at each real token, and their running total."""
    if real is None:  # XLA takes seconds to fold a long cumulative sum of constants
        return jnp.ones(shape, int), jnp.broadcast_to(jnp.arange(shape[-1]) + 1, shape)
    return real.astype(int), jnp.cumsum(real, -1)


def checked_segments(segment_ids: Any, ids: Array) -> Array | None:
    """The runs of equal `segment_ids`, numbered, so that an id which returns starts a new one."""
    if segment_ids is None:
        return None
    segments = one_for_each_token(segment_ids, ids, "segment_ids")
    return jnp.cumsum(segment_starts(segments), -1, jnp.int32)


def one_for_each_token(given: Any, ids: Array, name: str) -> Array:
    """The argument `name` as an array, checked to hold an integer for each of the `ids`."""
    found = jnp.asarray(given)
    if found.shape != ids.shape or not jnp.issubdtype(found.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be integers in the shape of the token ids, {ids.shape}, not "
            f"{found.dtype} {found.shape}."
        )
    return found


def checked_inputs(
    token_ids: Any, mask: Any, context_length: float, pad: int = 0
) -> tuple[Array, Array | None]:
    """The ids with their padding set to `pad`, whatever it held, and the mask as booleans."""
    if any(isinstance(x, str) for x in (token_ids if isinstance(token_ids, list) else [token_ids])):
        raise TypeError("The model takes token ids, not text. Encode it with its tokenizer.")
    ids = jnp.asarray(token_ids)
    if ids.ndim == 0 or ids.shape[-1] == 0:
        raise ValueError(
            f"Expected token ids of shape (..., length), with at least one, not {ids.shape}."
        )
    if not jax.export.is_symbolic_dim(ids.shape[-1]) and ids.shape[-1] > context_length:
        raise ValueError(
            f"The input has {ids.shape[-1]} tokens, but the context length is {context_length}. "
            f"Keep the last of them, with token_ids[..., -{context_length}:]."
        )
    if mask is None:
        return ids, None
    real = jnp.asarray(_boolean(mask, ids.shape, "attention_mask"))
    return jnp.where(real, ids, pad), real


def unpadded(prompts: Any, mask: Any, vocab_size: int) -> list[np.ndarray]:
    """Each prompt as an array of checked ids, without its padding."""
    if any(isinstance(x, jax.core.Tracer) for x in (prompts, mask)):
        raise TypeError("generate compiles itself, and returns lists. Call it outside jit or vmap.")
    if isinstance(prompts, Mapping):
        raise TypeError("Pass the tokenizer's input_ids and attention_mask, not its whole result.")
    prompts, mask = (np.asarray(x) if hasattr(x, "shape") else x for x in (prompts, mask))
    if not np.iterable(prompts) or not len(found := [np.asarray(row) for row in prompts]):
        raise ValueError("generate needs at least one prompt. Pass a list of lists of token ids.")
    if any(row.dtype.kind == "U" for row in found):
        raise TypeError("generate takes token ids, not text. Encode it with the model's tokenizer.")
    if any(row.ndim != 1 for row in found):
        raise ValueError(
            "prompts must hold one list of token ids for each prompt. For a single one, pass [ids]."
        )
    if mask is not None:
        masks = list(mask) if np.iterable(mask) else []
        if len(masks) != len(found):
            raise ValueError(
                f"attention_mask must have a row for each of {len(found)} prompts. "
                "Other options go by name, as in max_new_tokens=20."
            )
        found = [
            row[_boolean(real, row.shape, f"Row {i} of attention_mask")]
            for i, (row, real) in enumerate(zip(found, masks, strict=True))
        ]
    for i, row in enumerate(found):
        if not row.size:
            raise ValueError(
                f"Prompt {i} is empty. Give it a token to start from: GPT-2 uses its eos_token_id."
            )
        _require_ids(row, vocab_size, f"Prompt {i}")
    return found


def stop_tokens(given: Any, vocab_size: int) -> tuple[int, ...]:
    return distinct_tokens(() if given is None else given, vocab_size, "eos_token_id")


def distinct_tokens(given: Any, vocab_size: int, name: str) -> tuple[int, ...]:
    """One id or any collection of them, checked and sorted. `name` is the argument's."""
    is_array = hasattr(given, "shape") or not isinstance(given, Iterable)
    ids = np.ravel(given if is_array else list(given))
    if ids.size:
        _require_ids(ids, vocab_size, name)
    return tuple(sorted(set(ids.tolist())))


def _require_ids(ids: np.ndarray, vocab_size: int, name: str) -> None:
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer token ids, not {ids.dtype}.")
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise ValueError(
            f"{name} holds the id {outside[0]}, but the model's ids run from 0 to "
            f"{vocab_size - 1}. Use the tokenizer that belongs to the model."
        )


def _boolean(mask: Any, shape: tuple[int, ...], name: str) -> Any:
    traced = isinstance(mask, jax.core.Tracer)
    mask = mask if traced else np.asarray(mask)
    if mask.shape != shape:
        raise ValueError(f"{name} has shape {mask.shape}. Give it that of the token ids, {shape}.")
    if not traced and not np.isin(mask, (0, 1)).all():
        raise ValueError(f"{name} may hold only 1 or True, for a token, and 0 or False.")
    return mask != 0
