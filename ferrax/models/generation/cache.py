"""The key-value cache of a model whose blocks are stacked."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from ferrax.kernels.decoding import attend_to_cache, with_finite_values
from ferrax.kernels.portable.tile_attention import Settings


class StackedCache(nnx.Module):
    """The keys and values of all layers, each as `(layers, batch * key_heads, slots, features)`.

    A scan over the layers carries it, and so updates it in place. As an input and an output of the
    scan, it would be copied at every token.
    """

    def __init__(
        self, layers: int, batch: int, slots: int, heads: int, features: int, dtype: DTypeLike
    ) -> None:
        shape = (layers, batch * heads, slots, features)
        self.cached_key = nnx.Cache(jnp.zeros(shape, dtype))
        self.cached_value = nnx.Cache(jnp.zeros(shape, dtype))
        self.cache_index = nnx.Cache(jnp.zeros((), int))

    def extend_cache(self, tokens: int) -> None:
        """Make room for this many more tokens."""
        for cache in (self.cached_key, self.cached_value):
            cache.set_value(jnp.pad(cache[...], ((0, 0), (0, 0), (0, tokens), (0, 0))))

    def write(self, layer: Array, k: Array, v: Array) -> None:
        """Put one layer's `(batch, tokens, key_heads, features)` in the first free slots."""
        caches = (self.cached_key, self.cached_value)
        for cache, x in zip(caches, with_finite_values(k, v), strict=True):
            x = jax.lax.collapse(x.swapaxes(1, 2), 0, 2)[None].astype(cache.dtype)
            start = (layer, 0, self.cache_index[...], 0)
            cache.set_value(jax.lax.dynamic_update_slice(cache[...], x, start))

    def advance(self, tokens: int) -> None:
        """Count the tokens that every layer has now written."""
        self.cache_index.set_value(self.cache_index[...] + tokens)

    def attend(self, layer: Array, q: Array, mask: Array, scale: float) -> Array:
        """Attention from `q`, `(batch, tokens, heads, features)`, to the slots of one layer that
        are true in `mask`, `(batch, 1, tokens, slots)`."""
        batch, tokens, heads, features = q.shape
        k, v = (cache[...][layer][:, :, None] for cache in (self.cached_key, self.cached_value))
        operands = {
            "q": q.swapaxes(1, 2).reshape(len(k), -1, tokens, features).swapaxes(1, 2),
            "k": k,
            "v": v,
            "mask": mask.repeat(len(k) // batch, 0),
        }
        settings = Settings(
            scale, behind=None, ahead=None, dropout_rate=0, broadcast_dropout=False, precision=None
        )
        y = attend_to_cache(operands, settings).astype(q.dtype)
        return y.swapaxes(1, 2).reshape(batch, heads, tokens, features).swapaxes(1, 2)
