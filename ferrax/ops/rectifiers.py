"""Activations that are defined piece by piece."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.portable import accurate
from ferrax.kernels.portable.numerics import polynomial
from ferrax.ops.elementary import expm1
from ferrax.rules import rule


def _negative_part(x: ArrayLike) -> Array:
    """min(x, 0), with slope 1 at 0, because 0 belongs to the negative piece."""
    return jnp.where(jnp.greater(x, 0), 0, x)


def _leaky(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, slope * jnp.where((slope == 0) & jnp.isinf(x), 0, x))


@rule(
    grads={"x": lambda g, y: jnp.zeros_like(y)},
    value=lambda x: jnp.where(x < 0, 0, jnp.where(x >= 0, 1, x)),  # NaN stays NaN
    formula="0",
    elementwise=True,
    kinks={"x": [0]},
)
def binary_step(x: ArrayLike) -> Array:
    """1 if x >= 0, else 0.

    Shapes: the result has the shape of `x`.

    >>> print(binary_step(jnp.array([-2.0, 0.0, 3.0])))
    [0. 1. 1.]
    """
    return jnp.where(jnp.less(x, 0), jnp.zeros_like(x), jnp.ones_like(x))


@rule(
    # The rule reads y because the next layer saves y anyway. It tests y == 0 because XLA would
    # rewrite y > 0 as x > 0, and then keep x in memory too.
    grads={"x": lambda g, y: jnp.where(y == 0, 0, g)},
    formula="g if x > 0, else 0",
    widen="if_mixed",
    elementwise=True,
    integers=True,
    kinks={"x": [0]},
)
def relu(x: ArrayLike) -> Array:
    """max(x, 0). The slope at 0 is 0.

    Shapes: the result has the shape of `x`.

    >>> print(relu(jnp.array([-2.0, 0.0, 3.0])))
    [0. 0. 3.]
    """
    return jnp.maximum(x, 0)


@rule(
    grads={
        "x": lambda g, x, negative_slope: jnp.where(x > 0, g, g * negative_slope),
        "negative_slope": lambda g, x: jnp.where(x > 0, 0, g * x),
    },
    value=lambda x, negative_slope: _leaky(x, negative_slope),
    formula="x: g if x > 0, else negative_slope * g; negative_slope: g * min(x, 0)",
    elementwise=True,
    kinks={"x": [0]},
)
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.1) -> Array:
    """x if x > 0, else negative_slope * x.

    `negative_slope` defaults to 0.1, and is also the slope at 0. `jax.nn.leaky_relu` defaults to
    0.01, and has the slope 1 at 0.

    Shapes: `x` and `negative_slope` broadcast to the shape of the result.

    >>> print(leaky_relu(jnp.array([-2.0, 3.0])))
    [-0.2  3. ]
    """
    return jnp.where(jnp.greater(x, 0), x, jnp.multiply(negative_slope, x))


@rule(
    grads={
        "x": lambda g, x, a: jnp.where(x > 0, g, g * a),
        "a": lambda g, x: jnp.where(x > 0, 0, g * x),
    },
    value=lambda x, a: _leaky(x, a),
    formula="x: g if x > 0, else a * g; a: g * min(x, 0)",
    elementwise=True,
    kinks={"x": [0]},
)
def prelu(x: ArrayLike, a: ArrayLike) -> Array:
    """x if x > 0, else a * x, for a slope `a` that is learned. The slope at 0 is `a`.

    Shapes: `x` and `a` broadcast to the shape of the result.

    >>> print(prelu(jnp.array([-2.0, -2.0, 3.0]), jnp.array([0.25, 0.5, 0.5])))
    [-0.5 -1.   3. ]
    """
    return jnp.where(jnp.greater(x, 0), x, jnp.multiply(a, x))


def _elu(x: Array, alpha: ArrayLike) -> Array:
    return jnp.where(x > 0, x, alpha * accurate.expm1(_negative_part(x)))


@rule(
    grads={
        # y + alpha would cancel in the tail.
        "x": lambda g, x, alpha: jnp.where(x > 0, g, g * (alpha * accurate.exp(_negative_part(x)))),
        "alpha": lambda g, x: g * expm1(_negative_part(x)),
    },
    value=_elu,
    formula="x: g if x > 0, else g * alpha * exp(x); alpha: g * expm1(min(x, 0))",
    elementwise=True,
    kinks={"x": [0]},
)
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """x if x > 0, else alpha * (exp(x) - 1). The slope at 0 is `alpha`.

    Shapes: `x` and `alpha` broadcast to the shape of the result.

    >>> print(jnp.array_str(elu(jnp.array([-1.0, 3.0])), precision=3))
    [-0.632  3.   ]
    """
    return jnp.where(jnp.greater(x, 0), x, alpha * jnp.expm1(_negative_part(x)))


_SELU_ALPHA = 1.6732632423543772848170429916717
_SELU_SCALE = 1.0507009873554804934193349852946


@rule(
    grads={
        "x": lambda g, x: (
            g * (_SELU_SCALE * jnp.where(x > 0, 1, _SELU_ALPHA * accurate.exp(_negative_part(x))))
        )
    },
    value=lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA),
    formula="g * scale if x > 0, else g * scale * alpha * exp(x)",
    elementwise=True,
    kinks={"x": [0]},
)
def selu(x: ArrayLike) -> Array:
    """scale * elu(x, alpha), with the self-normalizing constants 1.0507... and 1.6732....

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(selu(jnp.array([-1.0, 1.0])), precision=3))
    [-1.111  1.051]
    """
    return _SELU_SCALE * jnp.where(jnp.greater(x, 0), x, _SELU_ALPHA * jnp.expm1(_negative_part(x)))


def _celu_alpha_slope(u: Array) -> Array:
    """exp(u) * (1 - u) - 1. It cancels to -u^2 / 2 near 0, so |u| < 1 uses the Taylor series."""
    near = jnp.where(jnp.abs(u) < 1, u, 0)
    series = polynomial([(n - 1) / math.factorial(n) for n in range(20, 1, -1)], near)
    far = jnp.maximum(u, -1e4)
    return jnp.where(jnp.abs(u) < 1, -near * near * series, accurate.exp(far) * (1 - far) - 1)


@rule(
    grads={
        "x": lambda g, x, alpha: jnp.where(x > 0, g, g * accurate.exp(_negative_part(x) / alpha)),
        "alpha": lambda g, x, alpha: g * _celu_alpha_slope(_negative_part(x) / alpha),
    },
    value=lambda x, alpha: jnp.where(x > 0, x, alpha * accurate.expm1(_negative_part(x) / alpha)),
    formula="x: g * exp(u); alpha: g * (exp(u) * (1 - u) - 1); with u = min(x, 0) / alpha",
    elementwise=True,
    domain={"alpha": (0, math.inf)},
)
def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """x if x > 0, else alpha * (exp(x / alpha) - 1).

    Shapes: `x` and `alpha` broadcast to the shape of the result.

    >>> print(jnp.array_str(celu(jnp.array([-2.0, 3.0]), alpha=2.0), precision=3))
    [-1.264  3.   ]
    """
    return jnp.where(jnp.greater(x, 0), x, alpha * jnp.expm1(_negative_part(x) / alpha))


@rule(
    grads={"x": lambda g, y: jnp.where((y > 0) & (y < 6), g, 0)},
    formula="g if 0 < x < 6, else 0",
    elementwise=True,
    kinks={"x": [0, 6]},
)
def relu6(x: ArrayLike) -> Array:
    """x held between 0 and 6. The slope is 0 at both.

    y = min(max(x, 0), 6).

    Shapes: the result has the shape of `x`.

    >>> print(relu6(jnp.array([-2.0, 3.0, 8.0])))
    [0. 3. 6.]
    """
    return jnp.clip(x, 0, 6)


@rule(
    grads={"x": lambda g, x: jnp.where(jnp.abs(x) < 3, g / 6, 0)},
    formula="g / 6 if -3 < x < 3, else 0",
    elementwise=True,
    kinks={"x": [-3, 3]},
)
def hard_sigmoid(x: ArrayLike) -> Array:
    """relu6(x + 3) / 6. The slope is 0 at -3 and at 3.

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(hard_sigmoid(jnp.array([-4.0, 0.0, 4.0])), precision=3))
    [0.  0.5 1. ]
    """
    return jnp.clip(jnp.add(x, 3), 0, 6) / 6


def _hard_swish_grad(g: Array, x: Array) -> Array:
    ramp = (jnp.where(jnp.abs(x) < 3, x, 0) + 1.5) / 3
    return jnp.where(x >= 3, g, jnp.where(x > -3, g * ramp, 0))


@rule(
    grads={"x": _hard_swish_grad},
    formula="0 if x <= -3, g if x >= 3, else g * (2x + 3) / 6",
    elementwise=True,
    kinks={"x": [-3, 3]},
)
def hard_swish(x: ArrayLike) -> Array:
    """x * hard_sigmoid(x). The slope is 0 at -3 and 1 at 3.

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(hard_swish(jnp.array([-1.0, 1.0, 4.0])), precision=3))
    [-0.333  0.667  4.   ]
    """
    inside = jnp.clip(x, -3, 3)
    return jnp.where(jnp.greater(x, 3), x, inside * (inside + 3) / 6)


@rule(
    grads={"x": lambda g, x: jnp.where(jnp.abs(x) <= 1, g, 0)},
    formula="g if -1 <= x <= 1, else 0",
    elementwise=True,
    kinks={"x": [-1, 1]},
)
def hard_tanh(x: ArrayLike) -> Array:
    """x held between -1 and 1. The slope is 1 at both.

    y = min(max(x, -1), 1).

    Shapes: the result has the shape of `x`.

    >>> print(hard_tanh(jnp.array([-2.0, 0.5, 2.0])))
    [-1.   0.5  1. ]
    """
    return jnp.clip(x, -1, 1)
