"""What a stack of blocks remembers between the steps of `generate`.

Each array has a leading axis for the layer. The scan over the layers carries the cache, and so
updates it in place. As an input and an output of the scan, it would be copied at every token.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ferrax.nn import cache


class KeyValueCache(nnx.Module):
    """Each token's keys and values. Beams share it, and a mask tells them apart."""

    def __init__(self, shape: tuple[int, int, int, int], dtype: Any) -> None:
        self.cached_key = cache.HeadMajorCache(jnp.zeros(shape, dtype))
        self.cached_value = cache.HeadMajorCache(jnp.zeros(shape, dtype))

    def extend_cache(self, tokens: int) -> None:
        """Make room for this many more tokens."""
        self.cached_key, self.cached_value = cache.extended(*self._both, tokens)

    def read(self, layer: Array) -> list[Array]:
        return [x[...][layer] for x in self._both]

    def write(self, layer: Array, offset: Array, k: Array, v: Array) -> None:
        """Put `(batch, tokens, key_heads, features)` in the slots from `offset` on."""
        for x, new in zip(self._both, cache.written(*self._both, k, v, offset, layer), strict=True):
            x.set_value(new)

    @property
    def _both(self) -> tuple[Any, Any]:
        return self.cached_key, self.cached_value


class StateCache(nnx.Module):
    """The arrays that sum up a recurrence's past, as `(layers, batch * beams, ...)`."""

    def __init__(self, layers: int, state: Sequence[Array]) -> None:
        self.arrays = nnx.List(nnx.Cache(jnp.zeros((layers, *x.shape), x.dtype)) for x in state)

    def follow_beams(self, parents: Array) -> None:
        """Give each beam the state of the one that it continues, for `parents` `(batch, beams)`."""
        for x in self.arrays:
            by_prompt = x[...].reshape(len(x), len(parents), -1, *x.shape[2:])
            chosen = by_prompt[:, jnp.arange(len(parents))[:, None], parents]
            x.set_value(jax.lax.collapse(chosen, 1, 3))

    def read(self, layer: Array) -> Any:
        return tuple(x[...][layer] for x in self.arrays)

    def write(self, layer: Array, state: Sequence[Array]) -> None:
        for x, new in zip(self.arrays, state, strict=True):
            x.set_value(jax.lax.dynamic_update_index_in_dim(x[...], new.astype(x.dtype), layer, 0))
