"""Ops whose gradient differs from their derivative on purpose.

Each declares a `surrogate`: a function whose true gradient is the intended one. The checker tests
the rule against that.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.rules import rule


def _with_dependency(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns `a`, made to depend on `b`.

    Under a vmap over `b` alone, the result is then batched, and each `b` gets its own cotangent.
    """
    return jnp.where(True, a, b)


def _zero_grad(g: Array) -> Array:
    return jnp.zeros_like(g)


@rule(
    grads={"x": lambda g: g, "value": _zero_grad},
    formula="x: g; value: 0",
    surrogate=lambda g, x: g * x,
    elementwise=True,
)
def straight_through(x: ArrayLike, value: ArrayLike) -> Array:
    """`value` in the forward pass, while the gradient goes to `x` as if it had been returned.

    Shapes: `x` and `value` broadcast to the shape of the result.

    >>> print(*jax.value_and_grad(lambda x: straight_through(x, jnp.round(x)))(2.7))
    3.0 1.0
    """
    return _with_dependency(value, x)


@rule(
    grads={"x": lambda g, scale: g * scale, "scale": _zero_grad},
    formula="x: g * scale; scale: 0",
    surrogate=lambda g, x, scale: g * x * jax.lax.stop_gradient(scale),
    elementwise=True,
)
def scale_gradient(x: ArrayLike, scale: ArrayLike) -> Array:
    """`x`, with its gradient multiplied by `scale`.

    Shapes: `x` and `scale` broadcast to the shape of the result.

    >>> print(*jax.value_and_grad(scale_gradient)(3.0, 0.5))
    3.0 0.5
    """
    return _with_dependency(x, scale)


@rule(
    grads={"x": lambda g, scale: -g * scale, "scale": _zero_grad},
    formula="x: -g * scale; scale: 0",
    surrogate=lambda g, x, scale: -g * x * jax.lax.stop_gradient(scale),
    elementwise=True,
)
def reverse_gradient(x: ArrayLike, scale: ArrayLike = 1.0) -> Array:
    """`x`, with its gradient multiplied by `-scale`, as in domain-adversarial training.

    Shapes: `x` and `scale` broadcast to the shape of the result.

    >>> print(*jax.value_and_grad(reverse_gradient)(3.0))
    3.0 -1.0
    """
    return _with_dependency(x, scale)


def _validate_limit(limit: ArrayLike) -> None:
    if not isinstance(limit, jax.core.Tracer) and not np.all(np.asarray(limit) >= 0):
        raise ValueError("limit is a magnitude, and must be 0 or more.")


@rule(
    grads={
        # Forward mode transposes this formula, and straight_through makes that the identity.
        "x": lambda g, limit: straight_through(g, jnp.clip(g, -limit, limit)),
        "limit": _zero_grad,
    },
    formula="x: g held between -limit and limit; limit: 0",
    surrogate=lambda g, x, limit: x * jax.lax.stop_gradient(jnp.clip(g, -limit, limit)),
    elementwise=True,
    validate=_validate_limit,
    domain={"limit": (0, math.inf)},
)
def clip_gradient(x: ArrayLike, limit: ArrayLike = 1.0) -> Array:
    """`x`, with each element of its gradient held between `-limit` and `limit`.

    Clipping is not linear, so it has no counterpart in forward mode, where tangents pass unchanged.

    Shapes: `x` and `limit` broadcast to the shape of the result.

    >>> print(*jax.value_and_grad(lambda x: 10 * clip_gradient(x, 2.0))(3.0))
    30.0 2.0
    """
    return _with_dependency(x, limit)
