"""The exponentials and logarithms that rules are written in, accurate on a TPU too.

There, XLA's default `exp` may be off by 116 ULP, and its `log` by 4,000. So each function asks for
XLA's most accurate form, which changes nothing on a CPU or a GPU. Only for `exp` is that form known
to be good on every TPU, so code that is traced for one gets the others from `series`.

`sqrt`, `rsqrt`, `sin` and `cos` are not here, as a TPU has one form of each, within 3.5 ULP.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable import series
from ferrax.kernels.portable.numerics import with_tangents_of
from ferrax.rules.arrays import with_weak_type
from ferrax.rules.selection import on_platform, selecting

_Function = Callable[..., Array]


def _highest(function: _Function) -> _Function:
    def call(x: Array) -> Array:
        # A TPU emulates float64, and nothing says that it can then choose a form.
        mode = None if x.dtype == jnp.float64 else jax.lax.AccuracyMode.HIGHEST
        return function(x, accuracy=mode)

    return call


def _on_tpu(built: _Function, elsewhere: _Function) -> _Function:
    def call(*xs: Array) -> Array:
        dtype, weak = jax.dtypes.result_type(*xs, return_weak_type_flag=True)  # type: ignore[call-overload]
        if dtype != jnp.float32:
            return elsewhere(*xs)

        def typed(*xs: Array) -> Array:
            return with_weak_type(built(*(jnp.asarray(x, dtype) for x in xs)), weak)

        with selecting(name=None):  # the portable implementation has to be accurate too
            return on_platform("tpu", with_tangents_of(elsewhere, typed), elsewhere, *xs)

    return call


exp = _highest(jax.lax.exp)
exp2 = _highest(jax.lax.exp2)
expm1 = _on_tpu(lambda x: series.expm1(x, exp), _highest(jax.lax.expm1))
tanh = _on_tpu(lambda x: series.tanh(x, exp), _highest(jax.lax.tanh))
log = _on_tpu(series.log, _highest(jax.lax.log))
log1p = _on_tpu(series.log1p, _highest(jax.lax.log1p))

# XLA makes these two from its default exp and log, and they take no accuracy.
power = _on_tpu(lambda x, p: series.power(x, p, exp), jnp.power)
normal_cdf = _on_tpu(
    lambda x: series.normal_cdf(x, exp), lambda x: jax.lax.erfc(-x * math.sqrt(0.5)) / 2
)


def _scaled_quotient(a: Array, b: Array) -> Array:
    """Up to the v5p, a TPU refines an estimate of 1 / b, and past 2^111 that step underflows."""
    scale = jnp.where(jnp.abs(b) > 2.0**96, 2.0**-32, 1)
    return (a * scale) / (b * scale)


divide = _on_tpu(_scaled_quotient, jnp.divide)  # for a divisor that may be near the largest number
