"""Smooth activations.

When a gradient formula calls another op, its own derivative uses that op's rule, which keeps second
derivatives accurate. For that reason, a slope such as sigmoid'(x) is declared as a private op.
`decay(x)` is exp(-|x|), which cannot overflow.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ferrax._util.axes import one_axis
from ferrax.kernels.elementwise import decay
from ferrax.kernels.portable import accurate
from ferrax.kernels.portable.numerics import times
from ferrax.ops._normal import _normal_cdf, _normal_density
from ferrax.rules import rule

# Beyond this |x|, exp(-|x|) is 0 in every dtype. Clipping x to it avoids inf * 0 at infinity, and
# gives the limit, 0.
_SATURATION = 1e4


def _sigmoid_slope_grad(g: Array, x: Array, y: Array) -> Array:
    return -g * y * tanh(x / 2)


@rule(grads={"x": _sigmoid_slope_grad}, elementwise=True)
def _sigmoid_slope(x: Array) -> Array:
    # y * (1 - y) would cancel in the right tail.
    e = decay(x)
    return e / jnp.square(1 + e)


@rule(
    grads={"x": lambda g, x: g * _sigmoid_slope(x)},
    value=lambda x: jnp.where(x > 0, 1, decay(x)) / (1 + decay(x)),
    formula="g * e / (1 + e)^2, with e = exp(-|x|)",
    elementwise=True,
)
def sigmoid(x: ArrayLike) -> Array:
    """1 / (1 + exp(-x)).

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(sigmoid(jnp.array([-2.0, 0.0, 2.0])), precision=3))
    [0.119 0.5   0.881]
    >>> print(f"{jax.grad(sigmoid)(20.0):.4e}")
    2.0612e-09
    """
    return jax.nn.sigmoid(x)


@rule(
    grads={"x": lambda g, x: g * (4 * _sigmoid_slope(2 * x))},
    value=lambda x: accurate.tanh(x),
    formula="g * 4e / (1 + e)^2, with e = exp(-2|x|)",
    elementwise=True,
)
def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent.

    y = (exp(x) - exp(-x)) / (exp(x) + exp(-x)).

    Shapes: the result has the shape of `x`.

    >>> print(f"{tanh(1.0):.4f} {jax.grad(tanh)(10.0):.3e}")
    0.7616 8.245e-09
    """
    return jnp.tanh(x)


@rule(
    grads={"x": lambda g, x: g * _sigmoid_slope(x) * (2 - x * tanh(x / 2))},
    elementwise=True,
)
def _swish_slope(x: Array) -> Array:
    """sigmoid(x) + x * sigmoid'(x), over one denominator."""
    e = decay(x)
    return jnp.where(x > 0, 1 + e + x * e, e * (1 + x + e)) / jnp.square(1 + e)


@rule(
    grads={"x": lambda g, x: g * _swish_slope(jnp.clip(x, -_SATURATION, _SATURATION))},
    value=lambda x: jnp.maximum(x, -_SATURATION) * sigmoid(x),
    formula="g * (sigmoid(x) + x * sigmoid'(x))",
    elementwise=True,
)
def swish(x: ArrayLike) -> Array:
    """x * sigmoid(x), also named `silu`.

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(swish(jnp.array([-1.0, 0.0, 1.0])), precision=3))
    [-0.269  0.     0.731]
    """
    return jnp.multiply(x, jax.nn.sigmoid(x))


silu = swish


@rule(
    grads={"x": lambda g, x: g * sigmoid(x)},
    value=lambda x: jnp.maximum(x, 0) + accurate.log1p(accurate.exp(-jnp.abs(x))),
    formula="g * sigmoid(x)",
    elementwise=True,
)
def softplus(x: ArrayLike) -> Array:
    """log(1 + exp(x)).

    Shapes: the result has the shape of `x`.

    >>> print(f"{softplus(0.0):.4f} {softplus(1000.0)}")
    0.6931 1000.0
    """
    return jax.nn.softplus(x)


@rule(
    grads={"x": lambda g, x: g * sigmoid(-x)},
    value=lambda x: -softplus(-x),
    formula="g * sigmoid(-x)",
    elementwise=True,
)
def log_sigmoid(x: ArrayLike) -> Array:
    """log(sigmoid(x)).

    Shapes: the result has the shape of `x`.

    >>> print(f"{log_sigmoid(0.0):.4f} {log_sigmoid(-1000.0)}")
    -0.6931 -1000.0
    """
    return jax.nn.log_sigmoid(x)


# 0.5 * (1 + tanh(u / 2)) is sigmoid(u), which does not cancel in the left tail.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_gate(x: Array, approximate: bool) -> Array:
    if approximate:
        return sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))
    return _normal_cdf(x)


def _gelu_slope(x: Array, approximate: bool) -> Array:
    x = jnp.clip(x, -_SATURATION, _SATURATION)
    if approximate:
        u = x * (_GELU_LINEAR + _GELU_CUBIC * x * x)
        density = (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x) * _sigmoid_slope(u)
    else:
        density = _normal_density(x)
    return _gelu_gate(x, approximate) + x * density


def _validate_gelu(approximate: bool) -> None:
    if isinstance(approximate, str):  # PyTorch's string "none" would be taken as True
        raise TypeError("approximate must be True for the tanh form, or False for the exact one.")


@rule(
    grads={"x": lambda g, x, approximate: g * _gelu_slope(x, approximate)},
    value=lambda x, approximate: jnp.maximum(x, -_SATURATION) * _gelu_gate(x, approximate),
    formula="g * (P(x) + x * P'(x)), with P the normal distribution function or its tanh form",
    elementwise=True,
    validate=_validate_gelu,
    samples=[{"x": (8,), "approximate": False}],
)
def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """x * P(x), with P the normal distribution function or, as in JAX, by default its tanh form.

    The tanh form is P(x) = (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2. With
    `approximate=False`, P(x) = (1 + erf(x / sqrt(2))) / 2.

    Shapes: the result has the shape of `x`.

    >>> print(f"{gelu(1.0):.4f} {gelu(1.0, approximate=False):.4f}")
    0.8412 0.8413
    """
    return jax.nn.gelu(jnp.asarray(x), approximate)


def _mish_gate(x: Array) -> tuple[Array, Array]:
    """Returns `(n, d)` with tanh(softplus(x)) = n / d. Both are polynomials in exp(-|x|)."""
    e = decay(x)
    n = jnp.where(x > 0, 1 + 2 * e, e * (e + 2))
    return n, n + 2 * jnp.where(x > 0, e * e, 1)


def _mish_curvature(x: Array) -> Array:
    t, slope = tanh(softplus(x)), 4 * _sigmoid_slope(2 * softplus(x)) * sigmoid(x)
    return slope * (2 + x * (sigmoid(-x) - 2 * t * sigmoid(x)))


@rule(grads={"x": lambda g, x: g * _mish_curvature(x)}, elementwise=True)
def _mish_slope(x: Array) -> Array:
    e, (n, d) = decay(x), _mish_gate(x)
    right = n * d + 4 * x * e * e * (1 + e)
    # The numerator for x <= 0 is expanded in powers of e, which reduces cancellation.
    left = e * (4 * (x + 1) + e * (4 * x + 6 + e * (4 + e)))
    return jnp.where(x > 0, right, left) / (d * d)


@rule(
    grads={"x": lambda g, x: g * _mish_slope(jnp.clip(x, -_SATURATION, _SATURATION))},
    value=lambda x: jnp.maximum(x, -_SATURATION) * jnp.divide(*_mish_gate(x)),
    formula="g * (t + x * sigmoid(x) * (1 - t^2)), with t = tanh(softplus(x))",
    elementwise=True,
)
def mish(x: ArrayLike) -> Array:
    """x * tanh(softplus(x)).

    Shapes: the result has the shape of `x`.

    >>> print(jnp.array_str(mish(jnp.array([-1.0, 0.0, 1.0])), precision=3))
    [-0.303  0.     0.865]
    """
    return jax.nn.mish(x)


def _validate_halves(x: Array, axis: int) -> None:
    one_axis(x, axis)
    if jnp.shape(x)[axis] % 2:
        raise ValueError(f"axis {axis} is split into values and gates, so its size must be even.")


def _glu(x: Array, axis: int) -> Array:
    a, b = jnp.split(x, 2, axis)
    return a * (1 / (1 + accurate.exp(-b)))


def _glu_grad(g: Array, x: Array, axis: int) -> Array:
    a, b = jnp.split(x, 2, axis)
    return jnp.concatenate([times(g, sigmoid(b)), times(g, a * _sigmoid_slope(b))], axis)


@rule(
    grads={"x": _glu_grad},
    value=_glu,
    formula="[g * sigmoid(b), g * a * sigmoid'(b)], with x = [a, b]",
    validate=_validate_halves,
    samples=[{"x": (3, 4)}, {"x": (4, 4), "axis": 0}, {"x": [1.0, -2.0, 20.0, -20.0]}],
)
def glu(x: ArrayLike, axis: int = -1) -> Array:
    """a * sigmoid(b), where a and b are the two halves of `x` along `axis`.

    Shapes: with the default axis, `x` is `(..., 2 * n)` and the result is `(..., n)`.

    >>> print(glu(jnp.array([2.0, 6.0, 0.0, 0.0])))
    [1. 3.]
    """
    a, b = jnp.split(x, 2, axis)
    return a * jax.nn.sigmoid(b)


def _soft_sign(x: Array) -> Array:
    return jnp.where(jnp.isinf(x), jnp.sign(x), jax.nn.soft_sign(x))


# The quotient rule would cancel in both tails.
@rule(
    grads={"x": lambda g, x: g * jnp.square(1 / (1 + jnp.abs(x)))},
    value=_soft_sign,
    formula="g / (1 + |x|)^2",
    elementwise=True,
    kinks={"x": [0]},
)
def soft_sign(x: ArrayLike) -> Array:
    """x / (1 + |x|).

    Shapes: the result has the shape of `x`.

    >>> print(soft_sign(jnp.array([-3.0, 1.0])))
    [-0.75  0.5 ]
    """
    return jax.nn.soft_sign(x)


def _root_and_tail(x: Array, b: Array) -> tuple[Array, Array]:
    """r = sqrt(x^2 + b), which does not overflow, and (r - |x|) / 2, which does not cancel."""
    size, is_large = jnp.where(x < 0, -x, x), jnp.abs(x) > 2.0**60
    small = jnp.where(is_large, 0, x)
    root = jnp.where(is_large, size, jnp.sqrt(small * small + b))
    return root, (b / 4) / (root / 2 + size / 2)


def _squareplus(x: Array, b: Array) -> Array:
    return jnp.maximum(x, 0) + jnp.where(b == 0, 0, _root_and_tail(x, b)[1])


def _squareplus_grad(g: Array, x: Array, b: Array) -> Array:
    root, tail = _root_and_tail(x, b)
    # XLA would turn tail / root into one quotient, whose divisor can overflow.
    share = tail * (1 / root)
    return g * jnp.where(x < 0, share, 1 - share)


@rule(
    grads={
        "x": _squareplus_grad,
        "b": lambda g, x, b: accurate.divide(g, 4 * _root_and_tail(x, b)[0]),
    },
    value=_squareplus,
    formula="x: g * y / sqrt(x^2 + b); b: g / (4 * sqrt(x^2 + b))",
    elementwise=True,
    domain={"b": (0, math.inf)},
)
def squareplus(x: ArrayLike, b: ArrayLike = 4.0) -> Array:
    """(x + sqrt(x^2 + b)) / 2, a smooth ReLU with no exponential.

    Shapes: `x` and `b` broadcast to the shape of the result.

    >>> print(squareplus(jnp.array([0.0, 1.5])))
    [1. 2.]
    """
    return jax.nn.squareplus(x, b)
