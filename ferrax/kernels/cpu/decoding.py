"""Steps of text generation, with barriers against rewrites that slow XLA's CPU back end."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.rules.arrays import accumulator

_SLABS = 8  # of 4, 8 and 16 on 576 x 1,536 kernels, where it takes 0.74 of a plain product's time


def vocabulary_logits(rows: Array, table: Array) -> Array:
    # For a few rows, table @ rows.T is up to several times as fast as rows @ table.T. The barrier
    # keeps XLA from turning one into the other.
    columns = jnp.matmul(table, rows.T, preferred_element_type=accumulator(table.dtype))
    return jax.lax.optimization_barrier(columns).T


def sliced_product(row: Array, kernel: Array) -> Array:
    # XLA copies a slice before a matrix product reads it, but fuses it into elementwise ops. So
    # those reduce the kernel to a slab that stays in the cache, and the product sums the slab.
    count, wide = math.gcd(len(kernel), _SLABS), accumulator(kernel.dtype)
    size = len(kernel) // count
    slabs = [slice(i * size, (i + 1) * size) for i in range(count)]
    first, *others = (row[0, at, None].astype(wide) * kernel[at].astype(wide) for at in slabs)
    slab = jax.lax.optimization_barrier(sum(others, first))
    return (jnp.ones((1, size), wide) @ slab).astype(row.dtype)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    # If XLA merges a later slice into the top_k, it sorts the whole of each row.
    values, indices = jax.lax.optimization_barrier(jax.lax.top_k(x, k))
    return values, indices
