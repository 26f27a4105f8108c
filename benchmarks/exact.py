"""The one-argument ops in mpmath, and error in units in the last place (ULP).

The accuracy table and the accuracy tests both measure against this. The slopes are the textbook
closed forms, and the tests compare each with mpmath's numerical derivative of the function.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import mpmath as mp
import numpy as np

from ferrax import ops

FLOOR = 1e-35  # XLA flushes subnormal numbers, so nothing is promised near them
NUDGE = 2.0**-21  # the relative change of x that an ill-conditioned float32 slope is allowed


@dataclasses.dataclass(frozen=True)
class Exact:
    op: Callable[..., Any]
    value: Callable[[Any], Any]
    slope: Callable[[Any], Any]
    above: float = -np.inf  # the domain's lower end
    ill_conditioned: bool = False
    below: float = np.inf


def sigmoid(x: Any) -> Any:
    return 1 / (1 + mp.exp(-x))


def sigmoid_slope(x: Any) -> Any:
    return mp.sech(x / 2) ** 2 / 4


def softplus(x: Any) -> Any:
    return mp.log1p(mp.exp(x))


def gelu_argument(x: Any) -> Any:
    return mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)


def gelu_slope(x: Any) -> Any:
    rate = mp.sqrt(8 / mp.pi) * (1 + mp.mpf("0.134145") * x**2)
    u = gelu_argument(x)
    return sigmoid(u) + x * rate * sigmoid_slope(u)


def mish_slope(x: Any) -> Any:
    s = softplus(x)
    return mp.tanh(s) + x * sigmoid(x) * mp.sech(s) ** 2


def sinc_slope(x: Any) -> Any:
    with mp.extraprec(250):  # the difference cancels near 0
        return (mp.cospi(x) - mp.sincpi(x)) / x


def squareplus(x: Any) -> Any:
    return (x + mp.hypot(x, 2)) / 2 if x > 0 else 2 / (mp.hypot(x, 2) - x)


def clip(x: Any, low: float, high: float) -> Any:
    return min(max(x, low), high)


SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

ACTIVATIONS = {
    "sigmoid": Exact(ops.sigmoid, sigmoid, sigmoid_slope),
    "tanh": Exact(ops.tanh, mp.tanh, lambda x: mp.sech(x) ** 2),
    "swish": Exact(
        ops.swish,
        lambda x: x * sigmoid(x),
        lambda x: sigmoid(x) + x * sigmoid_slope(x),
        ill_conditioned=True,
    ),
    "gelu": Exact(
        ops.gelu, lambda x: x * sigmoid(gelu_argument(x)), gelu_slope, ill_conditioned=True
    ),
    "gelu_exact": Exact(
        functools.partial(ops.gelu, approximate=False),
        lambda x: x * mp.ncdf(x),
        lambda x: mp.ncdf(x) + x * mp.npdf(x),
        ill_conditioned=True,
    ),
    "mish": Exact(ops.mish, lambda x: x * mp.tanh(softplus(x)), mish_slope, ill_conditioned=True),
    "softplus": Exact(ops.softplus, softplus, sigmoid),
    "log_sigmoid": Exact(ops.log_sigmoid, lambda x: -softplus(-x), lambda x: sigmoid(-x)),
    "elu": Exact(
        ops.elu, lambda x: x if x > 0 else mp.expm1(x), lambda x: 1 if x > 0 else mp.exp(x)
    ),
    "selu": Exact(
        ops.selu,
        lambda x: SELU_SCALE * (x if x > 0 else SELU_ALPHA * mp.expm1(x)),
        lambda x: SELU_SCALE * (1 if x > 0 else SELU_ALPHA * mp.exp(x)),
    ),
    "celu": Exact(
        functools.partial(ops.celu, alpha=1.5),
        lambda x: x if x > 0 else 1.5 * mp.expm1(x / 1.5),
        lambda x: 1 if x > 0 else mp.exp(x / 1.5),
        ill_conditioned=True,
    ),
    "relu": Exact(ops.relu, lambda x: max(x, 0), lambda x: int(x > 0)),
    "relu6": Exact(ops.relu6, lambda x: clip(x, 0, 6), lambda x: int(0 < x < 6)),
    "leaky_relu": Exact(ops.leaky_relu, lambda x: max(x, x / 10), lambda x: 1 if x > 0 else 0.1),
    "hard_sigmoid": Exact(
        ops.hard_sigmoid, lambda x: mp.mpf(clip(x + 3, 0, 6)) / 6, lambda x: (abs(x) < 3) / 6
    ),
    "hard_swish": Exact(
        ops.hard_swish,
        lambda x: x * clip(x + 3, 0, 6) / 6,
        lambda x: (2 * x + 3) / 6 if abs(x) < 3 else int(x > 0),
    ),
    "hard_tanh": Exact(ops.hard_tanh, lambda x: clip(x, -1, 1), lambda x: int(abs(x) <= 1)),
}

FUNCTIONS = {
    **ACTIVATIONS,
    "binary_step": Exact(ops.binary_step, lambda x: int(x >= 0), lambda x: 0),
    "neg": Exact(ops.neg, lambda x: -x, lambda x: -1),
    "abs": Exact(ops.abs, abs, mp.sign),
    "square": Exact(ops.square, lambda x: x**2, lambda x: 2 * x),
    "sqrt": Exact(ops.sqrt, mp.sqrt, lambda x: 0.5 / mp.sqrt(x), above=0),
    "rsqrt": Exact(ops.rsqrt, lambda x: x**-0.5, lambda x: -0.5 * x**-1.5, above=0),
    "reciprocal": Exact(ops.reciprocal, lambda x: 1 / x, lambda x: -(x**-2)),
    "exp": Exact(ops.exp, mp.exp, mp.exp),
    "expm1": Exact(ops.expm1, mp.expm1, mp.exp),
    "log": Exact(ops.log, mp.log, lambda x: 1 / x, above=0),
    "log1p": Exact(ops.log1p, mp.log1p, lambda x: 1 / (1 + x), above=-1),
    "sin": Exact(ops.sin, mp.sin, mp.cos),
    "cos": Exact(ops.cos, mp.cos, lambda x: -mp.sin(x)),
    "arcsin": Exact(ops.arcsin, mp.asin, lambda x: (1 - x**2) ** -0.5, above=-1, below=1),
    "arccos": Exact(ops.arccos, mp.acos, lambda x: -((1 - x**2) ** -0.5), above=-1, below=1),
    "arcsinh": Exact(ops.arcsinh, mp.asinh, lambda x: (x**2 + 1) ** -0.5),
    "arccosh": Exact(ops.arccosh, mp.acosh, lambda x: (x**2 - 1) ** -0.5, above=1),
    "sinc": Exact(ops.sinc, mp.sincpi, sinc_slope, ill_conditioned=True),
    "i0": Exact(
        ops.i0, lambda x: mp.besseli(0, x), lambda x: mp.besseli(1, x), above=-91, below=91
    ),
    "soft_sign": Exact(ops.soft_sign, lambda x: x / (1 + abs(x)), lambda x: (1 + abs(x)) ** -2),
    "squareplus": Exact(ops.squareplus, squareplus, lambda x: squareplus(x) / mp.hypot(x, 2)),
    "erf": Exact(
        ops.erf, mp.erf, lambda x: 2 / mp.sqrt(mp.pi) * mp.exp(-(x**2)), ill_conditioned=True
    ),
}


def evaluate(fn: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """`fn` in 100-bit arithmetic at each element, rounded to float64."""
    columns = [array.astype(np.float64).tolist() for array in arrays]
    with mp.workprec(100):
        return np.array([float(fn(*map(mp.mpf, row))) for row in zip(*columns, strict=True)])


def inputs(exact: Exact, dtype: Any, count: int) -> np.ndarray:
    """Every half-precision number, or `count` float32 ones, within the domain and above the floor.

    A third of the float32 ones cover all magnitudes, a third the tails and a third the middle.
    """
    if jnp.dtype(dtype).itemsize == 2:
        x = np.arange(2**16, dtype=np.uint16).view(dtype)
    else:
        rng, n = np.random.default_rng(0), count // 3
        wide = rng.choice([-1, 1], n) * 10 ** rng.uniform(-35, 38.5, n)
        x = np.concatenate([wide, rng.uniform(-90, 90, n), rng.normal(0, 4, n)]).astype(dtype)
    with np.errstate(invalid="ignore"):
        value = x.astype(np.float64)
    return x[
        np.isfinite(value) & (np.abs(value) > FLOOR) & (exact.above < value) & (value < exact.below)
    ]


def allowance(fn: Callable[..., Any], want: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    """What a relative change of `NUDGE` in the first argument does to `want = fn(*arrays)`."""
    x = arrays[0].astype(np.float64)
    with np.errstate(invalid="ignore"):
        moved = [np.abs(evaluate(fn, x * (1 + d), *arrays[1:]) - want) for d in (NUDGE, -NUDGE)]
    return np.maximum(*moved)


def ulps(got: Any, want: np.ndarray, dtype: Any, allowed: np.ndarray | float = 0) -> np.ndarray:
    """The error beyond `allowed`, in ULP of `dtype` at `want`. A NaN is infinitely wrong.

    It is 0 where `want` is not a normal number above the floor, unless `got` is NaN.
    """
    info, got = jnp.finfo(dtype), np.asarray(got).astype(np.float64)
    counts = (np.abs(want) >= max(float(info.tiny), FLOOR)) & (np.abs(want) <= float(info.max))
    want = np.where(counts, want, 1)
    spacing = 2.0 ** np.floor(np.log2(np.abs(want))) * float(info.eps)
    error = np.maximum(np.abs(got - want) - np.where(counts, allowed, 0), 0) / spacing
    return np.where(np.isnan(got), np.inf, np.where(counts, error, 0))
