"""Telling a wrong rule from the right rule of a solver that has not converged.

An implicit rule is the derivative of a solver's limit, and not of the iterate at which it stops.
So the solver is run on, and the rule is compared with the limit. Only an input at which there is
no limit is left out.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ferrax.verify.numerics._comparison import Mismatch
from ferrax.verify.numerics._derivative import DerivativeComparison
from ferrax.verify.numerics._differences import central_change, scale_at_zero
from ferrax.verify.numerics._loops import iterations, run_on
from ferrax.verify.numerics._traced import Arrays, Probe, TracedFunction, max_abs

# Enough further steps to gain 6 digits at a rate of 0.95 a step. The number is prime, so that an
# iteration that is caught in a cycle does not seem to stand still.
_MORE_STEPS = 307
# A loop is a solver if, at the example, further steps change the results by less than this.
_SOLVED = 1e-2
# A solver has converged if further steps change the results by less than this.
_CONVERGED = 4e-4
# A change this small is rounding in float64, so the solver played no part in a mismatch.
_AT_ITS_LIMIT = 1e-14
# Each loop that is tried alone costs a compilation.
_MAX_LOOPS = 8


@dataclasses.dataclass(frozen=True)
class Shortfall:
    """A difference from the derivative that comes from a solver, and not from the formula.

    Attributes:
        where: The pass whose solver stopped short. `None` if both had converged.
    """

    where: Literal["forward", "backward"] | None


class Solvers:
    """The solvers in a function and in its rules.

    Args:
        example: An input at which the solvers are meant to converge.
    """

    def __init__(self, traced: TracedFunction, example: Probe) -> None:
        self._traced, self._example = traced, example
        self._longer: dict[tuple[int, ...], TracedFunction] = {}

    def review(self, found: Mismatch, rng: np.random.Generator) -> Mismatch | Shortfall:
        """The mismatch that remains once the solvers have converged, or else why none does."""
        if self._is_below_absolute_tolerance(found):
            return Shortfall(None)
        if not self._loops:
            return found
        probe, limit = found.probe, self._limit
        # A derivative depends on the points around the probe, which may be an unstable fixed point.
        scales = (np.where(x == 0, scale_at_zero(x), x) for x in probe.xs)
        moved = zip(probe.xs, scales, strict=True)
        around = probe, probe.at([x + 1e-6 * s * rng.uniform(-1, 1, x.shape) for x, s in moved])
        if all(max(_changes(self._traced, limit, at)) <= _AT_ITS_LIMIT for at in around):
            return found
        settled = max(1e-6, 8 * limit.epsilon)
        if all(max(_changes(limit, self._further, at)) <= settled for at in around):
            if found.extreme:  # the solver is too coarse for inputs of this size, which is fragile
                return found
            again = DerivativeComparison(limit, probe, rng)
            if remaining := again.mismatch_at(found) or again.mismatch():
                return remaining
        return self.shortfall(probe)

    def _is_below_absolute_tolerance(self, found: Mismatch) -> bool:
        """Whether the mismatch is at an exact 0, and a longer step from there confirms the rule.

        Beside 0 all values are below the absolute tolerance of an adaptive solver, so it takes
        steps that are too coarse for their slope.
        """
        traced, probe, i = self._traced, found.probe, found.argument
        is_adaptive = any(loop.primitive.name == "while" for loop in iterations(traced.forward))
        if not is_adaptive or found.index is None or probe.xs[i][found.index] != 0:
            return False
        step = np.zeros(probe.xs[i].shape)
        step[found.index] = 2.0**-8 * scale_at_zero(probe.xs[i])
        slope = central_change(traced, probe, i, step) / step[found.index]
        return bool(abs(slope - found.got) <= traced.tolerance * abs(slope))

    def shortfall(self, probe: Probe) -> Shortfall:
        """Which pass, if any, has a solver that stops short of its answer at `probe`."""
        values, gradients = _changes(self._traced, self._limit, probe) if self._loops else (0, 0)
        if values > _CONVERGED:
            return Shortfall("forward")
        return Shortfall("backward" if gradients > max(_CONVERGED, 100 * values) else None)

    @functools.cached_property
    def _loops(self) -> list[Any]:
        """The loops that converge at the example."""
        loops = [*iterations(self._traced.forward), *iterations(self._traced.rule)]
        if not loops or self._converge(loops):
            return loops
        return [loop for loop in loops[:_MAX_LOOPS] if self._converge([loop])]

    def _converge(self, loops: Sequence[Any]) -> bool:
        longer = self._running_on(loops, _MORE_STEPS)
        return max(_changes(self._traced, longer, self._example)) <= _SOLVED

    @property
    def _limit(self) -> TracedFunction:
        return self._running_on(self._loops, _MORE_STEPS)

    @property
    def _further(self) -> TracedFunction:
        return self._running_on(self._loops, 2 * _MORE_STEPS)

    def _running_on(self, loops: Sequence[Any], steps: int) -> TracedFunction:
        traced, key = self._traced, (steps, *map(id, loops))
        if key not in self._longer:
            jaxprs = (run_on(jaxpr, loops, steps) for jaxpr in (traced.forward, traced.rule))
            self._longer[key] = traced.with_jaxprs(*jaxprs)
        return self._longer[key]


def _changes(a: TracedFunction, b: TracedFunction, probe: Probe) -> tuple[float, float]:
    """The relative differences between the values of two functions, and between their gradients."""
    first, second = a.evaluate(probe), b.evaluate(probe)
    return _change(first.ys, second.ys), _change(first.rule.grads, second.rule.grads)


def _change(old: Arrays, new: Arrays) -> float:
    if any(np.any(np.isfinite(a) != np.isfinite(b)) for a, b in zip(old, new, strict=True)):
        return np.inf
    return max_abs(*(a - b for a, b in zip(old, new, strict=True))) / (max_abs(*old, *new) or 1)
