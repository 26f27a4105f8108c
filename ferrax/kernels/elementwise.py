"""The elementwise functions that activations are built on."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu import elementwise as cpu
from ferrax.kernels.portable import accurate
from ferrax.rules.selection import on_cpu

_Function = Callable[[Array], Array]


def _in_float32_on_cpu(tuned: _Function, portable: _Function, x: Array) -> Array:
    if x.dtype != jnp.float32 or jax.typeof(x).weak_type:  # a bitcast would lose the weak type
        return portable(x)
    return on_cpu(tuned, portable, x)


def decay(x: Array) -> Array:
    """exp(-|x|)."""
    return _in_float32_on_cpu(cpu.exp_of_negative, accurate.exp, -jnp.abs(x))


def normal_cdf(x: Array) -> Array:
    """The distribution function of the standard normal."""
    return _in_float32_on_cpu(cpu.normal_cdf, accurate.normal_cdf, x)
