"""The dropout layer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax.nn.module import Module
from ferrax.ops.dropout import dropout, validate_rate


class Dropout(Module, nnx.Dropout):
    """In training, y = 0 with probability `rate`, else x / (1 - rate), for `x` of any shape.

    After `eval()` it returns `x`. It has the arguments of `nnx.Dropout` and draws the same keys
    from its stream, but a key gives a different mask than in NNX.

    >>> layer = Dropout(0.5, rngs=nnx.Rngs(0))
    >>> print(jnp.unique(layer(jnp.ones(100))))
    [0. 2.]
    >>> layer.eval()
    >>> print(jnp.unique(layer(jnp.ones(100))))
    [1.]
    """

    @functools.wraps(nnx.Dropout.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        validate_rate(self.rate)

    def __call__(
        self,
        inputs: Array,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    ) -> Array:
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError(
                "Dropout does not know whether it is training. "
                "Call model.train() or model.eval(), or pass deterministic=."
            )
        if deterministic or self.rate == 0:
            return inputs
        if self.rate == 1:
            return jnp.zeros_like(inputs)
        source = self.rngs if rngs is None else rngs
        if source is None:
            raise ValueError(
                "Dropout needs random keys in training. Pass rngs=nnx.Rngs(0) to its constructor "
                "or to the call, or switch it off with model.eval()."
            )
        key = next_key(source, self.rng_collection)
        return dropout(inputs, key, self.rate, self.broadcast_dims)


def next_key(source: Any, collection: str) -> Array:
    """The data of a key for dropout, from the `rngs=` of a layer or of a call."""
    if isinstance(source, nnx.Rngs):
        source = source[collection]
    key = source() if isinstance(source, nnx.RngStream) else source
    dtype = getattr(key, "dtype", bool)
    if not jnp.issubdtype(dtype, jax.dtypes.prng_key) and dtype != jnp.uint32:
        raise TypeError(
            f"rngs must be an nnx.Rngs, one of its streams or a key, not {type(key).__name__}. "
            "Make one from a seed, as in rngs=nnx.Rngs(0)."
        )
    return jax.random.key_data(key)
