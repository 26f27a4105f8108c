"""Write the exact slopes that `ferrax check --device` compares a device with. Run it for a new op.

python benchmarks/exact_slopes.py
"""

import functools
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import exact
import mpmath as mp
import numpy as np
from exact import FLOOR, FUNCTIONS, allowance, evaluate

from ferrax.cli.device import _slopes

POINTS = 128
_Draw = Callable[[np.random.Generator, int], np.ndarray]


def sizes(low: float, high: float, signs: tuple[int, ...] = (-1, 1)) -> _Draw:
    """Numbers from 10^low to 10^high."""
    return lambda rng, n: rng.choice(signs, n) * 10 ** rng.uniform(low, high, n)


def between(low: float, high: float) -> _Draw:
    return lambda rng, n: rng.uniform(low, high, n)


def any_of(*draws: _Draw) -> _Draw:
    return lambda rng, n: np.choose(rng.integers(len(draws), size=n), [f(rng, n) for f in draws])


WIDE, MILD, POSITIVE = sizes(-35, 38), sizes(-1, 1), sizes(-1, 1, (1,))
TAILS = any_of(between(-90, 90), between(-8, 8), sizes(-4, 0))
ANY = any_of(WIDE, TAILS, TAILS)


class Function(NamedTuple):
    """An op with its options. The slopes are given for one argument, and derived for several."""

    op: str
    options: dict[str, Any]
    draws: dict[str, _Draw]
    slopes: list[Callable[..., Any]]
    ill_conditioned: bool = False  # in its first argument


def derived(op: str, value: Callable[..., Any], ill: bool = False, **draws: _Draw) -> Function:
    def slope(i: int, *xs: Any) -> Any:
        with mp.workprec(900):  # a slope may be 1e-35 of a value of 1e38
            return mp.diff(lambda x: value(*xs[:i], x, *xs[i + 1 :]), xs[i], h=mp.ldexp(1, -300))

    return Function(op, {}, draws, [functools.partial(slope, i) for i in range(len(draws))], ill)


def gated(activation: str, name: str) -> Function:
    # An x of at most 1 cannot lift a slope that has underflowed above the floor.
    value, draws = FUNCTIONS[name].value, {"gate": TAILS, "x": sizes(-2, 0)}
    function = derived("gated_activation", lambda gate, x: value(gate) * x, True, **draws)
    return function._replace(options={"activation": activation})


def squareplus(x: Any, b: Any) -> Any:
    return (x + mp.sqrt(x * x + b)) / 2


def leaky(x: Any, slope: Any) -> Any:
    return x if x > 0 else slope * x


def celu(x: Any, alpha: Any) -> Any:
    return x if x > 0 else alpha * mp.expm1(x / alpha)


SEVERAL = [
    derived("add", mp.fadd, a=WIDE, b=WIDE),
    derived("sub", mp.fsub, a=WIDE, b=WIDE),
    derived("mul", mp.fmul, a=WIDE, b=WIDE),
    derived("div", mp.fdiv, a=WIDE, b=any_of(WIDE, sizes(30, 38))),
    derived("add_scalar", mp.fadd, x=WIDE, k=WIDE),
    derived("mul_scalar", mp.fmul, x=WIDE, k=WIDE),
    derived("maximum", max, a=MILD, b=MILD),
    derived("minimum", min, a=MILD, b=MILD),
    derived("clip", exact.clip, x=MILD, min=MILD, max=MILD),
    derived("pow", mp.power, True, x=any_of(sizes(-35, 38, (1,)), POSITIVE), p=sizes(-3, 1.3)),
    derived("arctan2", mp.atan2, a=any_of(WIDE, MILD), b=any_of(WIDE, MILD)),
    derived("logaddexp", lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), a=TAILS, b=TAILS),
    derived("logaddexp2", lambda a, b: mp.log(2**a + 2**b, 2), a=TAILS, b=TAILS),
    derived("squareplus", squareplus, x=ANY, b=POSITIVE),
    derived("leaky_relu", leaky, x=ANY, negative_slope=MILD),
    derived("prelu", leaky, x=ANY, a=MILD),
    derived("elu", lambda x, alpha: x if x > 0 else alpha * mp.expm1(x), x=TAILS, alpha=POSITIVE),
    derived("celu", celu, True, x=TAILS, alpha=POSITIVE),
    gated("silu", "swish"),
    gated("gelu", "gelu_exact"),
    gated("gelu_tanh", "gelu"),
    # The gradients of these are not their derivatives. They are for a cotangent of 1.
    Function("straight_through", {}, {"x": ANY, "value": ANY}, [lambda *_: 1, lambda *_: 0]),
    Function("scale_gradient", {}, {"x": ANY, "scale": MILD}, [lambda _, s: s, lambda *_: 0]),
    Function("reverse_gradient", {}, {"x": ANY, "scale": MILD}, [lambda _, s: -s, lambda *_: 0]),
    Function(
        "clip_gradient", {}, {"x": ANY, "limit": POSITIVE}, [lambda _, c: min(c, 1), lambda *_: 0]
    ),
]


def _inside(function: exact.Exact) -> _Draw:
    """Any number of the domain, and some near its ends."""

    def draw(rng: np.random.Generator, n: int) -> np.ndarray:
        ends = [end for end in (function.above, function.below) if np.isfinite(end)]
        near = [lambda rng, n, end=end: end + sizes(-7, 0)(rng, n) for end in ends]
        x = any_of(ANY, ANY, ANY, *near)(rng, 20 * n).astype(np.float32)
        return x[(function.above < x) & (x < function.below)][:n]

    return draw


def functions() -> Iterator[Function]:
    for each in FUNCTIONS.values():
        op, options = getattr(each.op, "func", each.op), getattr(each.op, "keywords", {})
        if len(op.rule.grads) == 1:
            draws = {"x": _inside(each)}
            yield Function(op.rule.name, options, draws, [each.slope], each.ill_conditioned)
    yield from SEVERAL


def exact_at(function: Function, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its slopes, and the error that does not count."""
    slopes = np.array([evaluate(slope, *inputs) for slope in function.slopes])
    allowed = FLOOR * ((slopes != 0) & (np.abs(slopes) < FLOOR))
    if function.ill_conditioned:
        allowed += [allowance(f, y, *inputs) for f, y in zip(function.slopes, slopes, strict=True)]
    return slopes, allowed


def case(function: Function) -> _slopes.Case:
    """At points where no slope overflows. They depend on the op's name alone."""
    rng = np.random.default_rng(zlib.crc32(function.op.encode()))
    inputs = np.float32([draw(rng, 2 * POINTS) for draw in function.draws.values()])
    slopes, allowed = exact_at(function, inputs)
    kept = np.flatnonzero((np.abs(slopes) < 1e38).all(0))[:POINTS]
    arrays = inputs[:, kept], slopes[:, kept], allowed[:, kept].astype(np.float32)
    return _slopes.Case(function.op, function.options, list(function.draws), *arrays)


def main() -> None:
    cases = list(map(case, functions()))
    index = json.dumps([each[:3] for each in cases]).encode()
    arrays = {
        name: np.concatenate([getattr(each, name) for each in cases])
        for name in ("inputs", "exact", "allowed")
    }
    path = Path(_slopes.__file__).with_name(_slopes.FILE)
    np.savez_compressed(
        path, version=_slopes.VERSION, index=np.frombuffer(index, np.uint8), **arrays
    )
    print(
        f"Wrote {len(arrays['exact'])} slopes of {len(cases)} calls: {path.stat().st_size:,} bytes"
    )


if __name__ == "__main__":
    main()
