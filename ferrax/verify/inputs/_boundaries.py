"""Steering the inputs to where a comparison with a constant changes its outcome.

A rule that tests `p > 1e-3` in place of `p > 0` is wrong only in a thin band of inputs, and `p` may
be any function of them. So two probes are found at which the test has different outcomes, and the
line between them is bisected. The band then lies on one side of that point.
"""

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ferrax
from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import CALLS, JAX, RULES, body, frames_of, scan_layout
from ferrax.verify.numerics._float64 import Float64Interpreter, Program, is_inexact, names
from ferrax.verify.numerics._traced import Arrays, Probe, TracedFunction, as_stored

_COMPARISONS = names("lt le gt ge max min clamp")
# A constant still sets the threshold after these, as in `x > 1e-3 * top` or `x - 1e-3 > 0`.
_KEEP_A_CONSTANT = names("add sub mul div neg abs broadcast_in_dim convert_element_type reshape")
_OPS = tuple(os.path.join(ferrax.__path__[0], name, "") for name in ("ops", "kernels", "losses"))
_MAX_BOUNDARIES = 8
# A point between two probes is given by the logit of its share of the way, so that points near
# either one are resolved. Past the first of these limits, the boundary is a guard, such as 1e-6
# beside a norm of 0. Past the second, it is left to the probes of extreme size.
_ORDINARY_LOGIT, _LARGEST_LOGIT = 9, 14
# How far to each side the probes lie. A band that only the last one finds is about 1e-6 wide.
_OFFSETS = {3e-2: "scaled", 2e-4: "scaled", 3e-6: "extreme"}


def probes_beside_thresholds(
    traced: TracedFunction, ends: Sequence[Probe], within_ferrax: bool, rng: np.random.Generator
) -> Iterator[Probe]:
    """Probes on both sides of up to 8 comparisons, starting with those of the backward pass.

    Args:
        ends: Probes to start from. Each line runs from the first to one of the others.
        within_ferrax: Whether to include the comparisons in Ferrax's own ops.
    """
    finder = _Finder()
    finder.run(traced.rule, *(False for _ in traced.rule.in_avals))
    chosen = {id(e) for e in finder.found if within_ferrax or not _is_in_an_op(e)}
    if not chosen:
        return
    sides = _Sides(traced, chosen)
    start = sides.at(ends[0])
    pending, count = list(reversed(range(len(start)))), 0
    for end in ends[1:]:
        there = sides.at(end) if pending and start else []
        for k in [k for k in pending if there and np.any(start[k] * there[k] < 0)]:
            if k not in pending:
                continue
            element = rng.choice(np.flatnonzero(start[k] * there[k] < 0))
            line = _Line(sides, ends[0], end, k, element)
            if (logit := line.boundary()) is None:
                continue
            yield from line.beside(logit)
            # A forward pass and its backward pass often make the same comparison.
            around = zip(*(sides.at(line.at(logit + h)) for h in (-1e-6, 1e-6)), strict=False)
            same = {j for j, (before, after) in enumerate(around) if np.any(before * after < 0)}
            pending, count = [j for j in pending if j not in {k, *same}], count + 1
            if count == _MAX_BOUNDARIES:
                return


def _is_in_an_op(equation: Any) -> bool:
    frames = frames_of(equation)
    files = (frame.file_name for frame in frames if not frame.file_name.startswith(JAX))
    return next(files, "").startswith(_OPS)


class _Finder(Interpreter):
    """Finds the comparisons with a constant other than 0. A value is whether it holds one."""

    def __init__(self) -> None:
        self.found: list[Any] = []

    def constant(self, value: Any) -> bool:
        return is_inexact(value.dtype) and bool(np.any(np.isfinite(value) & (value != 0)))

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in CALLS or name in RULES:
            return self.run(body(equation), *args)
        if name == "scan":
            self.run(equation.params["jaxpr"], *args)
        elif name in _COMPARISONS and any(args):
            is_real = jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)
            self.found += [equation] * is_real
        return [name in _KEEP_A_CONSTANT and any(args)] * len(equation.outvars)


class _Watcher(Float64Interpreter):
    """Returns, in place of the outputs, the differences that the chosen equations compare."""

    def __init__(self, chosen: Collection[int]) -> None:
        self._chosen = chosen
        self._seen: list[Any] = []

    def run(self, jaxpr: Any, *args: Any, consts: Sequence[Any] | None = None) -> list[Any]:
        outputs = super().run(jaxpr, *args, consts=consts)
        return outputs if consts is None else self._taken(0)  # only the outermost call has consts

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        name, start = equation.primitive.name, len(self._seen)
        if name == "scan":
            return self._scan(equation, args)
        outputs = super().equation(equation, args)
        if name not in CALLS and name not in RULES:
            self._taken(start)  # what a while_loop or a cond computes cannot leave it
        if id(equation) in self._chosen:
            self._seen += [jnp.subtract(a, b) for a, b in itertools.pairwise(args)]
        return outputs

    def _scan(self, equation: Any, args: list[Any]) -> list[Any]:
        params, (first, count) = equation.params, scan_layout(equation)

        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], Any]:
            start = len(self._seen)
            outputs = self.run(params["jaxpr"], *args[:first], *carry, *xs)
            return outputs[:count], (outputs[count:], self._taken(start))

        initial, scanned = args[first : first + count], args[first + count :]
        carry, (ys, seen) = jax.lax.scan(
            step, initial, scanned, params["length"], params["reverse"]
        )
        self._seen += seen
        return [*carry, *ys]

    def _taken(self, start: int) -> list[Any]:
        taken, self._seen = self._seen[start:], self._seen[:start]
        return taken


class _Sides:
    """On which side of each comparison a probe lies."""

    def __init__(self, traced: TracedFunction, chosen: Collection[int]) -> None:
        self.traced = traced
        self._program = Program((traced.rule, _Watcher(chosen)))

    def at(self, probe: Probe) -> Arrays:
        """-1, 0, 1 or NaN for each element of each comparison. Nothing if a callback refuses."""
        runs, error = self._program.attempt(*probe.xs, *probe.rest, *probe.gs)
        return [] if error else [np.sign(difference).ravel() for difference in runs[0]]


@dataclasses.dataclass(frozen=True)
class _Line:
    """The probes between two at which one element of one comparison has different outcomes."""

    sides: _Sides
    start: Probe
    end: Probe
    comparison: int
    element: int

    def at(self, logit: float) -> Probe:
        def between(first: Arrays, second: Arrays) -> Arrays:
            return [
                np.where(a == b, a, a / (1 + np.exp(logit)) + b / (1 + np.exp(-logit)))
                for a, b in zip(first, second, strict=True)
            ]

        xs, gs = between(self.start.xs, self.end.xs), between(self.start.gs, self.end.gs)
        return Probe("scaled", xs, gs, beside_threshold=True)

    def boundary(self) -> float | None:
        """The logit at which the outcome changes, unless the line leaves the function's domain."""
        low, high = -float(_LARGEST_LOGIT), float(_LARGEST_LOGIT)
        first = self._side(self.at(low))
        if not first * self._side(self.at(high)) < 0:
            return None
        while high - low > min(_OFFSETS) / 8:
            middle = (low + high) / 2
            if np.isnan(side := self._side(self.at(middle))):
                return None
            low, high = (middle, high) if side == first else (low, middle)
        return (low + high) / 2

    def beside(self, logit: float) -> Iterator[Probe]:
        for offset, kind in _OFFSETS.items():
            # Within a rounding of the boundary, two spellings of one threshold can disagree.
            closer = [self._side(self._stored(logit + h / 4)) for h in (-offset, offset)]
            for h in (-offset, offset) if closer[0] * closer[1] < 0 else ():
                is_guard = abs(logit) > _ORDINARY_LOGIT
                yield dataclasses.replace(
                    self._stored(logit + h), kind="extreme" if is_guard else kind
                )

    def _stored(self, logit: float) -> Probe:
        probe, traced = self.at(logit), self.sides.traced
        xs = list(map(as_stored, probe.xs, traced.types))
        return dataclasses.replace(
            probe, xs=xs, gs=list(map(as_stored, probe.gs, traced.output_types))
        )

    def _side(self, probe: Probe) -> float:
        sides = self.sides.at(probe)
        return sides[self.comparison][self.element] if sides else np.nan
