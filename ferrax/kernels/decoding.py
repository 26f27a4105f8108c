"""The steps of text generation that read a whole vocabulary or stack of kernels."""

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu import decoding as cpu
from ferrax.rules.arrays import accumulator
from ferrax.rules.selection import on_cpu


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
