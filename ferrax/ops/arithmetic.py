"""Arithmetic. Each gradient is summed back to the shape of its operand by `rule`."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax.rules import rule


@rule(
    grads={"a": lambda g: g, "b": lambda g: g},
    formula="a: g; b: g",
    # Casts to float32 and back would stop XLA from fusing a bias add into the matmul before it.
    widen="if_mixed",
    elementwise=True,
    integers=True,
)
def add(a: ArrayLike, b: ArrayLike) -> Array:
    """a + b."""
    return jnp.add(a, b)


@rule(
    grads={"a": lambda g: g, "b": lambda g: -g},
    formula="a: g; b: -g",
    elementwise=True,
    integers=True,
)
def sub(a: ArrayLike, b: ArrayLike) -> Array:
    """a - b."""
    return jnp.subtract(a, b)


@rule(
    grads={"a": lambda g, b: g * b, "b": lambda g, a: g * a},
    formula="a: g * b; b: g * a",
    elementwise=True,
    integers=True,
)
def mul(a: ArrayLike, b: ArrayLike) -> Array:
    """a * b."""
    return jnp.multiply(a, b)


@rule(
    # b * b overflows or underflows long before the gradient does. (a / b) / b would not help,
    # because XLA rewrites it as a / (b * b).
    grads={"a": lambda g, b: g / b, "b": lambda g, a, b: -(g / b) * (a / b)},
    formula="a: g / b; b: -(g / b) * (a / b)",
    elementwise=True,
    samples=[{"a": [1e-25, 1e25, 0.0], "b": [1e-25, 1e25, 1e-25]}],
)
def div(a: ArrayLike, b: ArrayLike) -> Array:
    """a / b."""
    return jnp.divide(a, b)


@rule(
    grads={"x": lambda g, k: g * k, "k": lambda g, x: g * x},
    formula="x: g * k; k: g * x",
    elementwise=True,
    integers=True,
)
def mul_scalar(x: ArrayLike, k: ArrayLike) -> Array:
    """x * k. A `k` that is differentiated gets its true gradient."""
    return jnp.multiply(x, k)


@rule(
    grads={"x": lambda g: g, "k": lambda g: g},
    formula="x: g; k: g",
    elementwise=True,
    integers=True,
)
def add_scalar(x: ArrayLike, k: ArrayLike) -> Array:
    """x + k. A `k` that is differentiated gets its true gradient."""
    return jnp.add(x, k)


@rule(grads={"x": lambda g: -g}, formula="-g", elementwise=True, integers=True)
def neg(x: ArrayLike) -> Array:
    """-x."""
    return jnp.negative(x)
