"""The instructions that act on each element alone. The interpreter rounds their results."""

import re

import jax.numpy as jnp
import numpy as np
import scipy.special

from hlo.strictness import choose

_ACCURACY = re.compile(r"\{(mode=(default|highest)|tolerance=\{[^{}]*\})\}")
_DIRECTIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


def wide(x):
    """Half precision as float32, which holds it exactly."""
    return x.astype(np.float32) if x.itemsize == 2 and is_float(x.dtype) else x


def _arithmetic(fn):
    return lambda shape, *xs: fn(*map(wide, xs))


def _function(fn):
    """Computed in float64, which meets any accuracy that a narrower dtype can ask for."""

    def run(shape, *xs, result_accuracy="{mode=default}"):
        if not _ACCURACY.fullmatch(result_accuracy):
            raise NotImplementedError(f"the accuracy {result_accuracy}")
        return fn(*(x.astype(np.float64) for x in xs))

    return run


def _divide(a, b):
    if is_float(a.dtype):
        return a / b
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)  # rounded towards 0


def _remainder(a, b):
    return np.fmod(a, b) if is_float(a.dtype) else np.where(b == 0, a, np.fmod(a, b))


def _shift_right(kind):
    """The instruction says whether the sign is extended, and the dtype does not."""

    def shift(x, count):
        dtype = f"{kind}{x.itemsize}"
        return (x.view(dtype) >> count.view(dtype)).view(x.dtype)

    return shift


def _round_away_from_zero(x):
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _compare(shape, a, b, *, direction):
    return choose(_DIRECTIONS, direction, "direction")(wide(a), wide(b))


def _convert(shape, x):
    if is_float(x.dtype) and shape.dtype.kind in "iu":  # XLA saturates, and makes 0 of a NaN
        limits = np.iinfo(shape.dtype)
        return np.clip(np.nan_to_num(x.astype(np.longdouble)), limits.min, limits.max)
    return wide(x)


_ARITHMETIC = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "divide": _divide,
    "floor": np.floor,
    "is-finite": np.isfinite,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "remainder": _remainder,
    "round-nearest-afz": _round_away_from_zero,
    "round-nearest-even": np.rint,
    "select": np.where,
    "shift-left": np.left_shift,
    "shift-right-arithmetic": _shift_right("i"),
    "shift-right-logical": _shift_right("u"),
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}
_FUNCTIONS = {
    "acos": np.arccos,
    "acosh": np.arccosh,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan2": np.arctan2,
    "cosine": np.cos,
    "erf": scipy.special.erf,
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "log": np.log,
    "log-plus-one": np.log1p,
    "power": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sine": np.sin,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}
INSTRUCTIONS = {
    **{name: _arithmetic(fn) for name, fn in _ARITHMETIC.items()},
    **{name: _function(fn) for name, fn in _FUNCTIONS.items()},
    "compare": _compare,
    "convert": _convert,
}
