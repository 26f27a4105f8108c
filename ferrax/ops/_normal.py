"""The standard normal density and distribution function, for the exact GELU."""

import math

import jax
from jax import Array

from ferrax.kernels.elementwise import decay, normal_cdf
from ferrax.rules import rule


@rule(grads={"x": lambda g, x, y: -g * x * y}, elementwise=True)
def _normal_density(x: Array) -> Array:
    return decay(x * x / 2) / math.sqrt(2 * math.pi)


@rule(grads={"x": lambda g, x: g * _normal_density(x)}, value=normal_cdf, elementwise=True)
def _normal_cdf(x: Array) -> Array:
    return jax.lax.erfc(-x * math.sqrt(0.5)) / 2
