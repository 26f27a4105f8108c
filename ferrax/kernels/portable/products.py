"""Matrix products and their gradients."""

import string
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.rules.arrays import accumulator, is_sharded
from ferrax.rules.selection import on_cpu


def rounded_once(product: Callable[[Any], Array], dtype: Any) -> Array:
    """A product or convolution, summed in at least float32 and returned in `dtype`.

    `product` takes the dtype to ask XLA for. Accelerators sum in float32 whatever that is, and a
    float32 result would cost a pass to round it, or make a convolution run in float32. A CPU may
    sum in the dtype that it is asked for.
    """
    wide = accumulator(dtype)
    if wide == dtype:
        return product(dtype)
    return on_cpu(lambda: product(wide).astype(dtype), lambda: product(dtype), required=True)


def matmul(
    a: Array, b: Array, precision: Any, preferred_element_type: Any, out_sharding: Any
) -> Array:
    def product(dtype: Any) -> Array:
        return jnp.matmul(
            a, b, precision=precision, preferred_element_type=dtype, out_sharding=out_sharding
        )

    dtype = jnp.dtype(preferred_element_type or a.dtype)
    if dtype.itemsize < a.dtype.itemsize:  # XLA would round the operands first
        return product(accumulator(dtype)).astype(dtype)
    return rounded_once(product, dtype)


def _subscripts(a_rank: int, b_rank: int) -> tuple[str, str, str]:
    """Einsum subscripts for a, b and a @ b."""
    batch = string.ascii_uppercase[: max(a_rank, b_rank, 2) - 2]
    m, n = "m" * (a_rank > 1), "n" * (b_rank > 1)
    return (batch + m + "k")[-a_rank:], (batch + "k" + n)[-b_rank:], batch + m + n


def _contract(u: Array, v: Array, inputs: str, output: str, like: Any, precision: Any) -> Array:
    """One gradient as one contraction: the axes that its operand was broadcast along are summed
    inside it, so a weight shared by a batch never has a gradient for each example."""
    full = [i for i, size in enumerate(like.shape) if size != 1]
    sharding = None
    if is_sharded(like):
        sharding = like.sharding.update(spec=jax.P(*(like.sharding.spec[i] for i in full)))

    def product(dtype: Any) -> Array:
        return jnp.einsum(
            f"{inputs}->{''.join(output[i] for i in full)}",
            u,
            v,
            precision=precision,
            preferred_element_type=dtype,
            out_sharding=sharding,
        )

    dtype = jnp.result_type(u, v)
    grad = rounded_once(product, dtype) if dtype == like.dtype else product(accumulator(dtype))
    return jnp.expand_dims(grad, [i for i in range(like.ndim) if i not in full])


def left_gradient(g: Array, b: Array, like: Any, precision: Any) -> Array:
    """The gradient of a in a @ b, where a has the type `like`."""
    of_a, of_b, of_y = _subscripts(like.ndim, b.ndim)
    return _contract(g, b, f"{of_y},{of_b}", of_a, like, precision)


def right_gradient(g: Array, a: Array, like: Any, precision: Any) -> Array:
    """The gradient of b in a @ b, where b has the type `like`."""
    of_a, of_b, of_y = _subscripts(a.ndim, like.ndim)
    return _contract(a, g, f"{of_a},{of_y}", of_b, like, precision)
