"""The float32 gradient of each real function of `jax.numpy` and `jax.nn`, against mpmath.

python benchmarks/sweep.py [names]

Each cell is the largest error under `jax.grad` and `fx.grad`, in units in the last place. The true
gradient is a central difference of the function's definition, in 600 bits.
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from harness import markdown

import ferrax as fx

# An error above this has lost two of the seven digits.
MOST_ULP = 100


class Case(NamedTuple):
    """`fn` and `exact` take the same numbers: as separate arguments, or as one vector if `rows`."""

    fn: Callable[..., Any]
    exact: Callable[..., Any]
    count: int = 1
    rows: bool = False


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + mp.exp(-x))


def _softplus(x: Any) -> Any:
    return x + mp.log1p(mp.exp(-x)) if x > 0 else mp.log1p(mp.exp(x))


def _logsumexp(*xs: Any) -> Any:
    return max(xs) + mp.log(sum(mp.exp(x - max(xs)) for x in xs))


def _mean(xs: Sequence[Any]) -> Any:
    return sum(xs) / len(xs)


def _var(*xs: Any) -> Any:
    return _mean([(x - _mean(xs)) ** 2 for x in xs])


def _norm(*xs: Any, p: int = 2) -> Any:
    return mp.root(sum(abs(x) ** p for x in xs), p)


def _elu(x: Any) -> Any:
    return x if x > 0 else mp.expm1(x)


def _clip(x: Any, low: Any, high: Any) -> Any:
    return min(max(x, low), high)


def _sparse_plus(x: Any) -> Any:
    return 0 * x if x <= -1 else x if x >= 1 else (x + 1) ** 2 / 4


_NUMPY = {
    **{name: getattr(mp, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp")},
    **{name: getattr(mp, name) for name in ("expm1", "log", "log1p", "log10", "sqrt")},
    **{
        f"arc{name}": getattr(mp, f"a{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{"abs": abs, "fabs": abs, "negative": lambda x: -x, "nan_to_num": lambda x: x},
    **{"square": lambda x: x * x, "reciprocal": lambda x: 1 / x, "exp2": lambda x: 2**x},
    **{"log2": lambda x: mp.log(x, 2), "deg2rad": mp.radians, "rad2deg": mp.degrees},
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "sinc": mp.sincpi,
    "i0": lambda x: mp.besseli(0, x),
}
_NN = {
    **{"sigmoid": _sigmoid, "softplus": _softplus, "log_sigmoid": lambda x: -_softplus(-x)},
    **{"elu": _elu, "celu": _elu, "relu": lambda x: max(x, 0), "relu6": lambda x: _clip(x, 0, 6)},
    "selu": lambda x: 1.0507009873554805 * (x if x > 0 else 1.6732632423543772 * mp.expm1(x)),
    "leaky_relu": lambda x: x if x > 0 else x / 100,
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * mp.tanh(_softplus(x)),
    "gelu": lambda x: x * _sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
    "soft_sign": lambda x: x / (1 + abs(x)),
    "squareplus": lambda x: (x + mp.sqrt(x * x + 4)) / 2,
    "hard_tanh": lambda x: _clip(x, -1, 1),
    "hard_sigmoid": lambda x: _clip(x + 3, 0, 6) / 6,
    "hard_silu": lambda x: x * _clip(x + 3, 0, 6) / 6,
    "sparse_plus": _sparse_plus,
    "sparse_sigmoid": lambda x: _clip(x + 1, 0, 2) / 2,
    "log1mexp": lambda x: mp.log(-mp.expm1(-x)),
}
_BINARY = {
    **{"add": lambda a, b: a + b, "subtract": lambda a, b: a - b, "multiply": lambda a, b: a * b},
    **{"divide": lambda a, b: a / b, "arctan2": mp.atan2, "hypot": _norm, "logaddexp": _logsumexp},
    **{"maximum": max, "minimum": min, "fmax": max, "fmin": min},
    **dict.fromkeys(("power", "float_power"), lambda a, b: a**b),
    "logaddexp2": lambda a, b: _logsumexp(a * mp.ln2, b * mp.ln2) / mp.ln2,
    "copysign": lambda a, b: abs(a) * mp.sign(b),
}
_REDUCTIONS = {
    **dict.fromkeys(("sum", "nansum"), lambda *xs: sum(xs)),
    **dict.fromkeys(("mean", "nanmean", "average"), lambda *xs: _mean(xs)),
    **dict.fromkeys(("prod", "nanprod"), lambda *xs: mp.fprod(xs)),
    **dict.fromkeys(("var", "nanvar"), _var),
    **dict.fromkeys(("std", "nanstd"), lambda *xs: mp.sqrt(_var(*xs))),
    **{"max": max, "nanmax": max, "min": min, "nanmin": min},
    **{"ptp": lambda *xs: max(xs) - min(xs), "median": lambda *xs: sorted(xs)[1]},
}
_OF_A_ROW: dict[str, tuple[Any, Any]] = {
    "cumsum": (lambda x: jnp.cumsum(x)[-1], lambda *xs: sum(xs)),
    "cumprod": (lambda x: jnp.cumprod(x)[-1], lambda *xs: mp.fprod(xs)),
    "linalg.norm": (jnp.linalg.norm, _norm),
    "linalg.vector_norm": (jnp.linalg.vector_norm, _norm),
    "linalg.matrix_norm": (lambda x: jnp.linalg.matrix_norm(x[None]), _norm),
    "linalg.norm(ord=3)": (lambda x: jnp.linalg.norm(x, 3), lambda *xs: _norm(*xs, p=3)),
    "nn.logsumexp": (jax.nn.logsumexp, _logsumexp),
    "nn.logmeanexp": (jax.nn.logmeanexp, _logsumexp),
    "nn.softmax": (lambda x: jax.nn.softmax(x)[0], lambda *xs: mp.exp(xs[0] - _logsumexp(*xs))),
    "nn.log_softmax": (lambda x: jax.nn.log_softmax(x)[0], lambda *xs: xs[0] - _logsumexp(*xs)),
    "nn.glu": (lambda x: jax.nn.glu(x[:2])[0], lambda a, b, _: a * _sigmoid(b)),
    "nn.standardize": (
        lambda x: jax.nn.standardize(x)[:2] @ np.float32([1, 3]),
        lambda *xs: (
            (xs[0] + 3 * xs[1] - 4 * _mean(xs)) / mp.sqrt(_var(*xs) + float(np.float32(1e-5)))
        ),
    ),
}
CASES = {
    **{name: Case(getattr(jnp, name), exact) for name, exact in _NUMPY.items()},
    **{f"nn.{name}": Case(getattr(jax.nn, name), exact) for name, exact in _NN.items()},
    "nn.gelu(approximate=False)": Case(lambda x: jax.nn.gelu(x, False), lambda x: x * mp.ncdf(x)),
    **{name: Case(getattr(jnp, name), exact, 2) for name, exact in _BINARY.items()},
    **{name: Case(getattr(jnp, name), exact, 3, True) for name, exact in _REDUCTIONS.items()},
    **{name: Case(*pair, 3, True) for name, pair in _OF_A_ROW.items()},
}


def points(count: int) -> np.ndarray:
    """Rows of `count` numbers: tiny, huge, near 1, and close together. None is at a kink."""
    if count == 1:
        near_one = 1 + np.outer([-1, 1], 1.1 * 2.0 ** -np.arange(3, 23, 2)).ravel()
        sizes = [*np.geomspace(1.1e-30, 1.1e38, 35), *np.geomspace(1.1e-4, 88, 40), *near_one]
        return np.outer([-1, 1], sizes).reshape(-1, 1).astype(np.float32)
    scales = [1e-30, 1e-22, 1e-12, 1e-3, 1, 7, 25, 1e4, 1e12, 1e19, 1e30]
    shapes = np.array([[3, 4, 0.5], [-1.5, 0.25, 2], [1, 1.0007, 0.9996], [2, -3, -0.7]])
    rows = [scale * shape for scale, shape in itertools.product(scales, shapes)]
    rows += [[1e-20, 1e20, 2], [1e20, 1e-20, 2], [1e-25, 2e-25, 1e30], [1e25, 2e25, 1e-30]]
    return np.array(rows, np.float32)[:, :count]


def true_gradient(exact: Callable[..., Any], row: Sequence[float]) -> list[float]:
    """NaN if the function is not real there, or if float32 cannot hold its value."""

    def slope(i: int) -> Any:
        step = abs(xs[i]) * mp.mpf(2) ** -200
        above, below = (exact(*xs[:i], xs[i] + h, *xs[i + 1 :]) for h in (step, -step))
        return (above - below) / (2 * step)

    with mp.workprec(600):
        xs = list(map(mp.mpf, row))
        try:
            value = exact(*xs)
        except OverflowError:
            value = mp.inf
        if isinstance(value, mp.mpc) or abs(value) > 3e38:
            return [np.nan] * len(xs)
        return [float(slope(i)) for i in range(len(xs))]


def errors(
    case: Case, libraries: Sequence[Any] = (jax, fx), jit: Any = jax.jit
) -> list[np.ndarray]:
    """For each library, the error at each of `points`. NaN and infinity count as infinite.

    A gradient may also move as far as it would if the inputs were off by one rounding, unless that
    is large because they are close to each other or to 1. So a slope that crosses zero is not
    blamed. The entries of a reduction's gradient are measured against its largest.
    """
    x = points(case.count)
    want, nudged = (
        np.array([true_gradient(case.exact, row) for row in (x.astype(float) * by).tolist()])
        for by in (1, 1 + 2.0**-23)
    )
    allowed = np.nan_to_num(np.abs(nudged - want)) * (np.abs(np.abs(x) - 1) > 0.2)
    size = np.abs(want).max(1, keepdims=True) if case.rows else np.abs(want)
    unit = 2.0**-23 * np.maximum(size, 1e-35) + 1e-35
    counts = np.abs(want).max(1) < 3e38

    def fn(row: Any) -> Any:
        return case.fn(row) if case.rows else case.fn(*row)

    found = []
    for library in libraries:
        got = np.asarray(jit(jax.vmap(library.grad(fn)))(x), float)
        with np.errstate(invalid="ignore"):
            error = np.nan_to_num(np.abs(got - want) / (unit + allowed), nan=np.inf, posinf=np.inf)
        found.append(np.where(counts, error.max(1), 0))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default all")
    rows = []
    for name in parser.parse_args().names or CASES:
        plain, ours = errors(CASES[name])
        cells = [f"{error.max():.2g}" for error in (plain, ours)]
        at = points(CASES[name].count)[(ours if ours.max() > MOST_ULP else plain).argmax()]
        rows.append([name, *cells, str(at) if max(plain.max(), ours.max()) > MOST_ULP else ""])
    print(f"jax {jax.__version__}\n")
    print(markdown(["Function", "jax.grad", "fx.grad", "Worst at"], rows))


if __name__ == "__main__":
    main()
