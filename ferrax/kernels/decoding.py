"""The steps of text generation that read a whole cache, vocabulary or stack of kernels."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu import decoding as cpu
from ferrax.kernels.portable import attention
from ferrax.kernels.portable.tile_attention import Settings
from ferrax.kernels.portable.tiles import Arrays
from ferrax.rules.arrays import accumulator
from ferrax.rules.selection import on_cpu

# No backward pass follows. The CPU's own budget loops over heads, which would copy the cache.
_BUDGET = dataclasses.replace(attention.BUDGET, saves_statistics=False)


def with_finite_values(k: Array, v: Array) -> tuple[Array, Array]:
    """Keys and values in which a value that is not finite has become 0, and its key NaN.

    A matrix product cannot skip a masked value, and 0 * NaN is NaN. A key reaches only the queries
    that see it. Done as tokens enter a cache, this saves each step a pass over the whole of it.
    """
    finite = jnp.isfinite(v)
    return jnp.where(finite.all(-1, keepdims=True), k, jnp.nan), jnp.where(finite, v, 0)


def attend_to_cache(operands: Arrays, settings: Settings) -> Array:
    """The forward pass of attention, for keys and values that came from `with_finite_values`."""
    return attention.forward(operands, settings, _BUDGET, guarded=False)[0]


def vocabulary_logits(x: Array, table: Array) -> Array:
    """x @ table.T in at least float32, for a few tokens and a table `(vocabulary, features)`."""

    def portable(rows: Array, table: Array) -> Array:
        return jnp.matmul(rows, table.T, preferred_element_type=accumulator(table.dtype))

    logits = on_cpu(cpu.vocabulary_logits, portable, jax.lax.collapse(x, 0, x.ndim - 1), table)
    return logits.reshape(*x.shape[:-1], len(table))


def sliced_product(row: Array, kernel: Array) -> Array:
    """row @ kernel, for one row `(1, features)` and a kernel that a scan slices from a stack."""
    return on_cpu(cpu.sliced_product, jnp.matmul, row, kernel)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """The k largest values of each row in falling order, and their indices."""
    values, indices = on_cpu(lambda x: cpu.top_k(x, k), lambda x: tuple(jax.lax.top_k(x, k)), x)
    return values, indices
