"""Generating, from one example, the inputs at which rules tend to go wrong."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ferrax.graph.ir.jaxprs import RULES, equations, literals
from ferrax.rules.samples import Interval, within
from ferrax.verify.inputs._boundaries import probes_beside_thresholds
from ferrax.verify.numerics._comparison import ORDINARY_SIZES
from ferrax.verify.numerics._float64 import is_inexact
from ferrax.verify.numerics._traced import Arrays, Probe, TracedFunction, as_stored

_Recipe = tuple[str, Callable[[], Probe]]  # the kind of a probe, and a function that makes it

# The input magnitudes of the "scaled" and the "extreme" probes.
_SCALES = (1, 0.1, 4, 20, 1e-3, 100, 1e3)
_EXTREMES = (1e-30, 1e-25, 1e-12, 1e-6, 1e6, 1e12, 1e25, 1e30)
# A constant operand of one of these is a possible kink. "jit" is listed because a jitted function,
# such as jnp.clip, receives its bounds as operands of the call.
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne", "max", "min", "clamp", "jit")
_MAX_THRESHOLDS = 12  # each threshold c adds three probes around c, and three around -c

_MAX_OUTPUTS = 8  # each gets a probe of its own


def cotangents(
    traced: TracedFunction, rng: np.random.Generator, size: float = 1, output: int | None = None
) -> Arrays:
    """Random cotangents of both signs. None is near 0, where every rule would look right.

    With `output`, those of all other outputs are 0.
    """
    gs = [
        as_stored(rng.choice([-size, size], y.shape) * rng.uniform(0.5, 2, y.shape), y)
        for y in traced.output_types
    ]
    return gs if output is None else [g * (i == output % len(gs)) for i, g in enumerate(gs)]


def masked(gs: Arrays, rng: np.random.Generator, *, wholly: bool) -> Arrays:
    """Cotangents with zeros, as a mask or a weight of 0 gives them.

    Unless `wholly`, the first half of each is 0 and a quarter of the rest, but not the last one.
    """

    def kept(g: np.ndarray) -> np.ndarray:
        position = np.arange(g.size).reshape(g.shape)
        return (position >= g.size // 2) & (rng.random(g.shape) > 0.25) | (position == g.size - 1)

    return [np.where(not wholly and kept(g), g, 0) for g in gs]


def thresholds(*jaxprs: Any) -> list[float]:
    """The constants that some jaxprs compare with, and their negatives."""
    found = [
        abs(float(value))
        for jaxpr in jaxprs
        for equation in equations(jaxpr)
        if equation.primitive.name in _COMPARISONS
        and any(is_inexact(v.aval.dtype) for v in equation.invars)
        for value in literals(equation)
        if np.ndim(value) == 0 and np.isrealobj(value)
    ]
    sizes = [t for t in dict.fromkeys(found) if 0 < t < 1e30][:_MAX_THRESHOLDS]
    return [sign * t for t in sizes for sign in (1, -1)]


class Search:
    """The probes for a function, starting with those most like the example.

    Args:
        example: The user's inputs.
        domains: An open interval for each input.
        varied: Which inputs are data. The others, a model's weights or a scalar setting, stay near
            the example. If none is data, all are varied.
        kinks: Thresholds to try in addition to those in the jaxpr.
    """

    def __init__(
        self,
        traced: TracedFunction,
        example: Arrays,
        domains: Sequence[Interval],
        varied: Sequence[bool],
        kinks: Sequence[float],
        rng: np.random.Generator,
    ) -> None:
        self.traced, self.example, self.domains, self.rng = traced, example, domains, rng
        self.varied = [i for i, own in enumerate(varied) if own or not any(varied)]
        self.thresholds = list(dict.fromkeys([*kinks, *thresholds(traced.forward, traced.rule)]))

    def __iter__(self) -> Iterator[Probe]:
        yield Probe("example", self.example, cotangents(self.traced, self.rng))
        yield from (make() for _, make in self._recipes())

    @property
    def kinds(self) -> list[str]:
        """The kind of each probe, without making any."""
        return ["example", *(kind for kind, _ in self._recipes())]

    def _recipes(self) -> Iterator[_Recipe]:
        # Cotangents of several sizes expose a rule that is not linear in the cotangent.
        for size in (1, 1e3, 1e-3):
            yield self._recipe("generic", self._similar, cotangent=size)
        yield "masked", lambda: self._masked(wholly=True)
        yield "masked", lambda: self._masked(wholly=False)
        yield self._recipe("scaled", lambda x: self._similar(x) * self._signs(x))
        for scale in _SCALES:
            yield from self._rescaled("scaled", scale)
        yield from self._zeros_ties_and_thresholds()
        if any(self.traced.elementwise[i] for i in self.varied):
            yield from self._sweep()
        for scale in _EXTREMES:
            yield from self._rescaled("extreme", scale)

    def hidden_terms(self) -> Iterator[Probe]:
        """Probes near the example, for the terms of a gradient that all the others can hide.

        A scalar of 1 or 0 hides a factor that is missing, and a large output hides a small one.
        """
        scalars = [i for i, x in enumerate(self.example) if i not in self.varied and not x.ndim]
        if scalars:
            probe = self._probe("scaled", self._similar)
            xs = list(probe.xs)
            for i in scalars:
                moved = np.where(xs[i] == 0, 0.05, xs[i]) * self.rng.uniform(0.9, 0.98)
                xs[i] = as_stored(within(moved, self.domains[i], self.rng), self.traced.types[i])
            yield probe.at(xs)
        rules = (e for e in equations(self.traced.forward) if e.primitive.name in RULES)
        count = max([len(self.traced.output_types), *(len(rule.outvars) for rule in rules)])
        for output in range(min(count, _MAX_OUTPUTS)) if count > 1 else ():
            gs = cotangents(self.traced, self.rng, output=output)
            yield dataclasses.replace(self._probe("scaled", self._similar), gs=gs, output=output)

    def beside_thresholds(self, ends: Sequence[Probe], within_ferrax: bool) -> Iterator[Probe]:
        """Probes on both sides of each comparison that has another outcome at two of `ends`."""
        large = self._probe("scaled", self._similar, cotangent=1e6)
        yield from probes_beside_thresholds(self.traced, [*ends, large], within_ferrax, self.rng)

    def _masked(self, *, wholly: bool) -> Probe:
        probe = self._probe("generic", self._similar)
        return Probe("masked", probe.xs, masked(probe.gs, self.rng, wholly=wholly))

    def _signs(self, x: np.ndarray) -> np.ndarray:
        return self.rng.choice([-1.0, 1.0], x.shape)

    def _sizes(self, x: np.ndarray) -> np.ndarray:
        return self.rng.uniform(0.1, 1, x.shape)

    def _similar(self, x: np.ndarray) -> np.ndarray:
        """Other values with the same signs and about the same sizes, without zeros or ties."""
        nonzero = np.abs(x[np.isfinite(x) & (x != 0)])
        fill = np.median(nonzero) if nonzero.size else 0.5
        signs = self._signs(x) if (x < 0).any() or not nonzero.size else 1
        return np.where(x == 0, fill * signs, x) * self.rng.uniform(0.5, 1, x.shape)

    def _rescaled(self, kind: str, scale: float) -> Iterator[_Recipe]:
        # The first probe keeps the example's signs. With random signs, a function of many elements
        # may be undefined.
        yield self._recipe(kind, lambda x: scale * self._sizes(x) * np.where(x < 0, -1, 1))
        if kind == "scaled":
            yield self._recipe(kind, lambda x: 2 * scale * self._sizes(x) * self._signs(x))
            for i in self._varied_alone():
                yield self._recipe(kind, lambda x: scale * self._sizes(x) * self._signs(x), only=i)

    def _varied_alone(self) -> Sequence[int]:
        """The inputs that are also varied one at a time: the first three, if there are several."""
        return self.varied[:3] if len(self.varied) > 1 else []

    def _zeros_ties_and_thresholds(self) -> Iterator[_Recipe]:
        def partly_set(x: np.ndarray, value: Any) -> np.ndarray:
            return np.where(self.rng.random(x.shape) < 0.4, value, self._similar(x))

        def zeroed_at(x: np.ndarray, where: Any) -> np.ndarray:
            x = np.array(self._similar(x))
            x[where if x.ndim else ()] = 0
            return x

        zeros: list[Callable[[np.ndarray], np.ndarray]] = [
            lambda x: zeroed_at(x, (0,) * x.ndim),
            lambda x: zeroed_at(x, 0),  # a row
            lambda x: partly_set(x, 0),
            np.zeros_like,
        ]
        for only in (None, *self._varied_alone()):
            for make in zeros:
                yield self._recipe("zeros", make, only=only)
        if any(self.example[i].ndim > 1 for i in self.varied):
            yield self._recipe("zeros", lambda x: zeroed_at(x, (..., 0)))  # a column
        yield self._recipe("ties", lambda x: np.full(x.shape, 0.75))
        yield self._recipe("ties", lambda x: self.rng.choice([0.25, 0.5], x.shape))
        yield self._recipe("ties", lambda x: self.rng.choice([-1.0, 0.5, 1.0], x.shape))
        for t in self.thresholds:
            ordinary = ORDINARY_SIZES[0] <= abs(t) <= ORDINARY_SIZES[1]
            # Try the threshold itself, and about 2% to either side of it.
            for kind, value in (("threshold", t), ("scaled", 1.02 * t), ("scaled", 0.98 * t)):
                spread = 0 if kind == "threshold" else 0.01
                yield self._recipe(
                    kind if ordinary else "extreme",
                    lambda x, v=value, s=spread: partly_set(x, v * (1 + s * self._sizes(x))),  # type: ignore[misc]
                )

    def _sweep(self) -> Iterator[_Recipe]:
        """Probes that together take one input of an elementwise function along the real line."""
        sizes = np.concatenate(
            [np.geomspace(1e-4, 1e6, 41), np.linspace(0.15, 10, 34), [18, 30, 90]]
        )
        near = [t * f for t in self.thresholds for f in (1, 0.999, 1.001, 2)]
        pool = np.concatenate([[0], sizes, -sizes, near])
        count = max(self.example[i].size for i in self.varied)
        for start in range(0, len(pool), max(count, 1)):
            values = np.roll(pool, -start)
            for only in self._varied_alone() or self.varied[:1]:
                yield self._recipe("sweep", lambda x, v=values: np.resize(v, x.shape), only=only)  # type: ignore[misc]

    def _recipe(
        self, kind: str, make: Callable[[np.ndarray], np.ndarray], **options: Any
    ) -> _Recipe:
        return kind, lambda: self._probe(kind, make, **options)

    def _probe(
        self,
        kind: str,
        make: Callable[[np.ndarray], np.ndarray],
        only: int | None = None,
        cotangent: float = 1,
    ) -> Probe:
        """A probe with `make` applied to each varied input, or to the one at position `only`.

        In a generic probe, the arrays that are not varied get noise of 5% of their spread. Elements
        that are not finite in the example, such as a mask's, keep their values.
        """
        xs = []
        for i, (x, like) in enumerate(zip(self.example, self.traced.types, strict=True)):
            if i not in self.varied:
                spread = 0.05 * (np.std(x) or np.max(np.abs(x), initial=0) or 1)
                new = (
                    x + spread * self.rng.normal(size=x.shape)
                    if x.ndim and kind == "generic"
                    else x
                )
            elif only in (None, i) and (kind != "sweep" or self.traced.elementwise[i]):
                new = make(x)
            else:
                new = self._similar(x)
            new = within(np.where(np.isfinite(x), new, x), self.domains[i], self.rng)
            xs.append(as_stored(new, like))
        return Probe(kind, xs, cotangents(self.traced, self.rng, cotangent))
