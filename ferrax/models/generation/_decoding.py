"""Running a decoder a token at a time, against the key-value caches of its attention layers.

A cache entry never moves, so a beam search reorders nothing. The prompt fills the first slots, once
for all beams. A step passes the model one token for each beam, side by side on the length axis, and
so fills one more slot for each. A mask says which slots hold a beam's own past. Only the state of a
recurrent layer, which has no slots, is copied to the beams that continue it.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from ferrax.models.generation import prompts


class Decoder(Protocol):
    """An NNX module that can generate.

    Tokens may interact only through modules that have a `cached_key` and `extend_cache`, as
    `nn.MultiHeadAttention` has, or that keep a state for each beam and have `follow_beams`. If the
    model has `short_contexts`, a sequence is read again whenever it outgrows one of those lengths.

    Attributes:
        vocab_size: The number of logits.
        context_length: The most tokens in a sequence.
        eos_token_id: The tokens that end a sequence by default.
        dtype: If it is not `None`, the parameters are converted to it once, before the loop.
    """

    vocab_size: int
    context_length: int
    eos_token_id: tuple[int, ...]
    dtype: DTypeLike | None

    def prefill(self, ids: Array, positions: Array, key_mask: Array) -> Array:
        """Read prompts, and return their last token's logits, `(batch, 1, vocab_size)`.

        The arguments are `(batch, length)`, and `key_mask` is false at the padding on the left.
        Call `init_cache` on each layer for exactly this length, and run it with `decode=True`.
        """

    def decode_step(self, ids: Array, positions: Array, mask: Array) -> Array:
        """Run the layers with `decode=True`, and return the logits `(batch, beams, vocab_size)`.

        `ids` and `positions` are `(batch, beams)`. `mask` is `(batch, 1, beams, slots)`, and true
        at the slots of each beam's tokens so far, the new one included. Those are in order but not
        adjacent, so a window of n tokens is the last n true entries, and not the last n slots.
        """


class State(NamedTuple):
    graph: nnx.GraphDef  # of the model once it has caches
    caches: nnx.State
    visible: Array  # (batch, beams, slots): which slots hold each beam's tokens
    filled: Array  # the number of slots in use
    position: Array  # (batch, 1), of the next token


def prefill(model: Decoder, ids: Array, real: Array, beams: int, steps: int) -> tuple[Array, State]:
    """Read prompts that are padded on the left, and leave the model with room for `steps` steps."""
    length, room = ids.shape[1], beams * steps
    # The caches grow only afterwards, so that the prompts do not attend over the empty slots.
    logits = model.prefill(ids, prompts.token_positions(real, length), real)
    for _, layer in nnx.iter_graph(model):
        if getattr(layer, "cached_key", None) is not None:
            layer.extend_cache(room)
    _follow_beams(model, jnp.zeros((len(ids), beams), jnp.int32))
    visible = jnp.pad(real, ((0, 0), (0, room)))[:, None].repeat(beams, 1)
    position = real.sum(-1, keepdims=True, dtype=jnp.int32)
    graph, caches, *_ = nnx.split(model, nnx.Cache, ...)
    return logits, State(graph, caches, visible, jnp.int32(length), position)


def step(model: Decoder, state: State, tokens: Array, parents: Array) -> tuple[Array, State]:
    """Append `tokens` to the beams `parents`, both `(batch, beams)`, and give the next logits."""
    _, beams, slots = state.visible.shape
    own = jnp.arange(slots)[None, None] == state.filled + jnp.arange(beams)[None, :, None]
    visible = jnp.take_along_axis(state.visible, parents[..., None], 1) | own
    # A copy, because the body of a JAX loop may not change a module that was made outside it.
    model = nnx.merge(state.graph, state.caches, nnx.state(model, nnx.Not(nnx.Cache)), copy=True)
    _follow_beams(model, parents)
    positions = jnp.broadcast_to(state.position, tokens.shape)
    logits = model.decode_step(tokens, positions, visible[:, None])
    caches = nnx.state(model, nnx.Cache)
    return logits, State(state.graph, caches, visible, state.filled + beams, state.position + 1)


def _follow_beams(model: Decoder, parents: Array) -> None:
    for _, layer in nnx.iter_graph(model) if parents.shape[1] > 1 else ():
        if isinstance(layer, nnx.Module) and hasattr(layer, "follow_beams"):
            layer.follow_beams(parents)
