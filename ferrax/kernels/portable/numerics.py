"""Arithmetic that keeps its range: products that respect zero, and exact powers of two."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.rules.contexts import inside_a_rule
from ferrax.rules.tangents import with_jvp

T = TypeVar("T")


def times(weight: Array, slope: Array) -> Array:
    """`weight * slope`, but 0 where the weight is 0 and the slope is infinite or NaN.

    Masking wherever the weight is 0 would also erase the second derivative at a minimum.
    """
    return weight * jnp.where((weight == 0) & ~jnp.isfinite(slope), 0, slope)


def exponent(x: Array) -> Array:
    """The integer e with 2^(e-1) <= |x| < 2^e, and 0 for zero, infinity and NaN."""
    x, info = jnp.abs(jax.lax.stop_gradient(x)), jnp.finfo(x.dtype)
    biased = jax.lax.bitcast_convert_type(x, f"int{info.bits}") >> info.nmant
    return jnp.where((x > 0) & (x < jnp.inf), biased + info.minexp, 0).astype(jnp.int32)


def power_of_two(k: Array, dtype: jnp.dtype) -> Array:
    """2^k exactly, with k held to the range in which both 2^k and 2^-k are normal numbers."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(k, info.minexp, -info.minexp) + (1 - info.minexp)
    return jax.lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, dtype)


def unit_for(size: Array, dtype: jnp.dtype) -> Array:
    """The power of two that brings a number with the `exponent` `size` to between 1/2 and 8.

    XLA moves a constant factor of that number into the unit, where it could underflow. So a large
    one is left near 8.
    """
    return power_of_two(jnp.minimum(3 - size, jnp.maximum(-size, 0)), dtype)


def times_unit(x: Array, unit: Array) -> Array:
    """`x * unit`, for a power of two that may be near the end of the range.

    XLA would move a constant factor of x into a unit that is broadcast, where it can underflow.
    """
    return x * jnp.where(jnp.isnan(x), 1, unit)


def scaled(x: Array, k: Array) -> Array:
    """`x * 2^k` exactly, for any integer k. Three factors span the whole range of a dtype."""
    third = k // 3
    for part in (third, third, k - 2 * third):
        x = x * power_of_two(part, x.dtype)
    return x


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Horner's rule, unrolled, with the highest power first."""
    total = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def with_tangents_of(plain: Callable[..., T], fast: Callable[..., T]) -> Callable[..., T]:
    """`fast`, differentiated as `plain`, which computes the same from the same arrays."""

    def jvp(primals: Any, tangents: Any) -> Any:
        with inside_a_rule(True):  # JAX may trace this after the pass has returned
            return ruled(*primals), jax.jvp(plain, primals, tangents)[1]

    ruled = with_jvp(fast, jvp)
    return ruled
