"""Arithmetic. Each gradient is summed back to the shape of its operand by `rule`."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.portable import accurate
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
    """a + b.

    Shapes: `a` and `b` broadcast to the shape of the result.

    >>> print(add(jnp.array([1.0, 2.0]), 10.0))
    [11. 12.]
    """
    return jnp.add(a, b)


@rule(
    grads={"a": lambda g: g, "b": lambda g: -g},
    formula="a: g; b: -g",
    elementwise=True,
    integers=True,
)
def sub(a: ArrayLike, b: ArrayLike) -> Array:
    """a - b.

    Shapes: `a` and `b` broadcast to the shape of the result.

    >>> print(sub(jnp.array([5.0, 7.0]), 2.0))
    [3. 5.]
    """
    return jnp.subtract(a, b)


@rule(
    grads={"a": lambda g, b: g * b, "b": lambda g, a: g * a},
    formula="a: g * b; b: g * a",
    elementwise=True,
    integers=True,
)
def mul(a: ArrayLike, b: ArrayLike) -> Array:
    """a * b.

    Shapes: `a` and `b` broadcast to the shape of the result.

    >>> print(mul(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])))
    [3. 8.]
    """
    return jnp.multiply(a, b)


def _quotient(a: Any, b: Any) -> Array:
    """Before jax 0.12, XLA divides by a broadcast array through its reciprocal, which a CPU flushes
    to 0 if it is subnormal. So a divisor that large is scaled down first."""
    limit = 1 / float(jnp.finfo(jnp.result_type(a, b, float)).tiny)
    scale = jnp.where(jnp.abs(b) > limit, 0.25, 1)
    return accurate.divide(a * scale, b * scale)


@rule(
    # b * b overflows or underflows long before the gradient does. (a / b) / b would not help,
    # because XLA rewrites it as a / (b * b).
    grads={
        "a": lambda g, b: _quotient(g, b),
        "b": lambda g, a, b: -_quotient(g, b) * _quotient(a, b),
    },
    formula="a: g / b; b: -(g / b) * (a / b)",
    elementwise=True,
    samples=[{"a": [1e-25, 1e25, 0.0], "b": [1e-25, 1e25, 1e-25]}],
)
def div(a: ArrayLike, b: ArrayLike) -> Array:
    """a / b.

    Shapes: `a` and `b` broadcast to the shape of the result.

    >>> print(div(jnp.array([1.0, 6.0]), 4.0))
    [0.25 1.5 ]
    """
    return _quotient(a, b)


@rule(
    grads={"x": lambda g, k: g * k, "k": lambda g, x: g * x},
    formula="x: g * k; k: g * x",
    elementwise=True,
    integers=True,
)
def mul_scalar(x: ArrayLike, k: ArrayLike) -> Array:
    """x * k. A `k` that is differentiated gets its true gradient.

    Shapes: `x` and `k` broadcast to the shape of the result.

    >>> print(mul_scalar(jnp.array([1.0, 2.0]), 3.0))
    [3. 6.]
    """
    return jnp.multiply(x, k)


@rule(
    grads={"x": lambda g: g, "k": lambda g: g},
    formula="x: g; k: g",
    elementwise=True,
    integers=True,
)
def add_scalar(x: ArrayLike, k: ArrayLike) -> Array:
    """x + k. A `k` that is differentiated gets its true gradient.

    Shapes: `x` and `k` broadcast to the shape of the result.

    >>> print(add_scalar(jnp.array([1.0, 2.0]), 3.0))
    [4. 5.]
    """
    return jnp.add(x, k)


@rule(grads={"x": lambda g: -g}, formula="-g", elementwise=True, integers=True)
def neg(x: ArrayLike) -> Array:
    """-x.

    Shapes: the result has the shape of `x`.

    >>> print(neg(jnp.array([1.0, -2.0])))
    [-1.  2.]
    """
    return jnp.negative(x)
