"""Layers that tell attention where each token is. They hold no state."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax import ops
from ferrax.nn.module import Module
from ferrax.ops.positions import Scaling, rope, sinusoidal_positions
from ferrax.rules.arrays import is_float


def _require_sequence(layer: Module, x: Array) -> None:
    if jnp.ndim(x) < 2 or not is_float(x):
        raise ValueError(
            f"{type(layer).__name__} expects floats of shape (batch..., length, features), but "
            f"the input is {jnp.result_type(x)} {jnp.shape(x)}. Embed the tokens first."
        )


class SinusoidalPositions(Module):
    """y = x + a table of sin(a) and cos(a), for `x` of shape `(batch..., length, features)`.

    Feature pair i has the angle a = position / theta^(2i / features). Sines and cosines alternate,
    or with `interleaved=False` all the sines come first.

    >>> with jnp.printoptions(precision=3):
    ...     print(SinusoidalPositions()(jnp.zeros((1, 2)), offset=1))
    [[0.841 0.54 ]]
    """

    def __init__(self, *, theta: float = 10000.0, interleaved: bool = True) -> None:
        self.theta = theta
        self.interleaved = interleaved

    def __call__(
        self, x: Array, input_positions: Array | None = None, *, offset: ArrayLike | None = None
    ) -> Array:
        """The positions are `input_positions`, by default 0, 1, ..., plus `offset`."""
        _require_sequence(self, x)
        tokens = x.shape[:-1]
        positions = jnp.arange(tokens[-1]) if input_positions is None else input_positions
        given = jnp.shape(positions)
        pairs = zip(reversed(given), reversed(tokens), strict=False)
        if (
            given[-1:] != tokens[-1:]
            or len(given) >= x.ndim
            or any(a not in (1, b) for a, b in pairs)
        ):
            raise ValueError(
                f"input_positions has shape {given}. It must have one entry a token, "
                f"as in {tokens} or {tokens[-1:]}."
            )
        dtype = jnp.result_type(x)
        table = sinusoidal_positions(
            positions,
            x.shape[-1],
            offset=offset,
            theta=self.theta,
            interleaved=self.interleaved,
            dtype=jnp.promote_types(dtype, jnp.float32),
        )
        return ops.add(x, table).astype(dtype)


class RoPE(Module):
    """Rotary positions for `x` of shape `(batch..., length, features)`, as `nnx.RoPE`.

    Feature pair i is rotated by the angle a = position / theta^(2i / features). Feature i pairs
    with i + features / 2, or with `interleaved=True` neighbouring features pair. `scaling`
    divides the angles: one number, or one for each pair.

    Pass one to `MultiHeadAttention(rope=...)`, which applies it to each head. No table is stored,
    so `embedding_size` and `max_seq_len` only check the input. See `ops.rope`.

    >>> with jnp.printoptions(precision=3):
    ...     print(RoPE()(jnp.array([[1.0, 0.0], [1.0, 0.0]])))
    [[1.    0.   ]
     [0.54  0.841]]
    """

    def __init__(
        self,
        theta: float = 10000.0,
        embedding_size: int | None = None,
        max_seq_len: int | None = None,
        *,
        interleaved: bool = False,
        scaling: Scaling = 1.0,
    ) -> None:
        self.theta = theta
        self.scaling = tuple(map(float, np.ravel(scaling))) if np.ndim(scaling) else scaling
        self.embedding_size = embedding_size
        self.max_seq_len = max_seq_len
        self.interleaved = interleaved

    def __call__(
        self, x: Array, input_positions: Array | None = None, *, offset: ArrayLike | None = None
    ) -> Array:
        """The positions are `input_positions`, by default 0, 1, ..., plus `offset`."""
        _require_sequence(self, x)
        return self._rotate_heads(x[..., None, :], input_positions, offset)[..., 0, :]

    def _rotate_heads(self, x: Array, positions: Array | None, offset: ArrayLike | None) -> Array:
        length, _, features = x.shape[-3:]
        if self.embedding_size not in (None, features):
            raise ValueError(
                f"RoPE expects {self.embedding_size} features a head, but got {features}. "
                "Change embedding_size, or leave it out."
            )
        if positions is None and self.max_seq_len is not None and length > self.max_seq_len:
            raise ValueError(
                f"RoPE expects at most {self.max_seq_len} tokens, but got {length}. "
                "Change max_seq_len, or leave it out."
            )
        return rope(
            x,
            positions,
            offset=offset,
            theta=self.theta,
            scaling=self.scaling,
            interleaved=self.interleaved,
        )
