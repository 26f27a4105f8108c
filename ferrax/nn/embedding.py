"""The embedding layer."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array

from ferrax.nn.module import Module
from ferrax.ops.embedding import embedding
from ferrax.ops.linalg import matmul


class Embed(Module, nnx.Embed):
    """y = embedding[ids], with the arguments and parameters of `nnx.Embed`.

    The table is `(num_embeddings, features)`, and ids `(...)` become `(..., features)`. An id out
    of range, a negative one included, is an error, and under `jit` gives a row of NaN.

    >>> layer = Embed(10, 4, rngs=nnx.Rngs(0))
    >>> vectors = layer(jnp.array([[1, 9, 1]]))
    >>> vectors.shape, layer.attend(vectors).shape
    ((1, 3, 4), (1, 3, 10))
    """

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        if not jnp.issubdtype(given := jnp.asarray(inputs).dtype, jnp.integer):
            raise ValueError(
                f"Embed takes integer ids, but the input is {given}. Convert ids with "
                ".astype(int). For one-hot or continuous inputs, use Linear."
            )
        table, dtype = self.embedding[...], self.dtype
        # The default promote_dtype only casts, so the op does that for just the selected rows.
        if self.promote_dtype is not promote_dtype:
            (table,) = self.promote_dtype((table,), dtype=dtype, inexact=False)
            dtype = table.dtype
        return embedding(table, inputs, dtype=dtype, out_sharding=out_sharding)

    def attend(self, query: Array, out_sharding: Any = None) -> Array:
        """query @ embedding.T: the logits of a model whose output weights are tied to the table."""
        if jnp.shape(query)[-1:] != (self.features,):
            raise ValueError(
                f"Embed({self.num_embeddings}, {self.features}).attend expects {self.features} "
                f"features on the last axis, but the query has shape {jnp.shape(query)}. "
                "Project the query to that size first."
            )
        query, table = self.promote_dtype((query, self.embedding[...]), dtype=self.dtype)
        return matmul(query, table.T, out_sharding=out_sharding)
