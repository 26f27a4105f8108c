"""The soft cap on scores and logits, cap * tanh(x / cap), with derivatives that keep the tails."""

import numbers
from typing import Any

import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable import accurate
from ferrax.rules.tangents import with_jvp

# The square roots of float32's range. Towards its ends, x / cap would underflow for an ordinary x.
SMALLEST_CAP, LARGEST_CAP = 1e-19, 1e19


def validate_softcap(cap: Any) -> None:
    is_number = isinstance(cap, numbers.Real) and not isinstance(cap, bool)
    if cap is not None and not (is_number and SMALLEST_CAP <= float(cap) <= LARGEST_CAP):
        raise ValueError(
            f"softcap must be a positive Python number, from {SMALLEST_CAP:g} to {LARGEST_CAP:g}, "
            f"not {cap!r}. For no cap, pass None."
        )


def capped(x: Array, cap: float) -> Array:
    """cap * tanh(x / cap), for x in at least float32."""
    return cap * _tanh(x / cap)


def cap_slope(x: Array, cap: float) -> Array:
    """The derivative of `capped`.

    It is 0 at NaN, so that a masked entry passes nothing back. A NaN that is not masked has already
    reached the gradient that this multiplies, through the softmax.
    """
    return _tanh_slope(_nan_as_infinity(x / cap))


def _nan_as_infinity(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), jnp.inf, x)


def _tanh_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return _tanh(x), dx * _tanh_slope(_nan_as_infinity(x))


def _plain_tanh_slope(x: Array) -> Array:
    e = accurate.exp(-2 * jnp.abs(x))  # 1 - tanh(x)^2 would cancel in the tails
    return 4 * e / jnp.square(1 + e)


def _tanh_slope_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    slope = _tanh_slope(x)
    return slope, dx * (-2 * slope * _tanh(x))


_tanh = with_jvp(accurate.tanh, _tanh_jvp)
_tanh_slope = with_jvp(_plain_tanh_slope, _tanh_slope_jvp)
