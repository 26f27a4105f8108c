"""Steps of text generation, with barriers against rewrites that slow XLA's CPU back end."""

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.rules.arrays import accumulator


def vocabulary_logits(rows: Array, table: Array) -> Array:
    # For a few rows, table @ rows.T is up to several times as fast as rows @ table.T. The barrier
    # keeps XLA from turning one into the other.
    columns = jnp.matmul(table, rows.T, preferred_element_type=accumulator(table.dtype))
    return jax.lax.optimization_barrier(columns).T


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    # If XLA merges a later slice into the top_k, it sorts the whole of each row.
    values, indices = jax.lax.optimization_barrier(jax.lax.top_k(x, k))
    return values, indices
