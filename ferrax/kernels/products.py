"""The passes of `matmul`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu.memory import in_memory, is_large
from ferrax.kernels.portable import products as portable
from ferrax.kernels.portable.products import left_gradient, matmul
from ferrax.rules.arrays import accumulator, is_sharded
from ferrax.rules.selection import on_cpu

__all__ = ["left_gradient", "matmul", "right_gradient"]


def right_gradient(g: Array, a: Array, like: Any, precision: Any) -> Array:
    """The gradient of b in a @ b, where b has the type `like`."""
    if like.ndim == 2 and a.ndim > 2 and not any(is_sharded(jax.typeof(x)) for x in (a, g)):
        # With several axes to sum over, XLA's CPU back end transposes both operands first.
        a, g = (jax.lax.collapse(x, 0, x.ndim - 1) for x in (a, g))

    def plain() -> Array:
        return portable.right_gradient(g, a, like, precision).astype(like.dtype)

    def transposed() -> Array:
        # A CPU transposes the left operand first, so let that be the narrower one.
        wide = accumulator(jnp.result_type(a, g))
        grad = jnp.matmul(g.T, a, precision=precision, preferred_element_type=wide)
        return in_memory(in_memory(grad).T).astype(like.dtype)

    simple = a.ndim == g.ndim == like.ndim == 2 and like.sharding.mesh.empty
    if simple and is_large(g) and is_large(a) and len(a) >= a.shape[1] >= 2 * g.shape[1]:
        return on_cpu(transposed, plain)
    return plain()
