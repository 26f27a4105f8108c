"""One-sided finite differences, with an error estimate."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np

from ferrax.verify.numerics._traced import Arrays, Evaluation, Probe, TracedFunction, max_abs

# In octaves below the longest step: a flat stretch that is narrower may be a stair of a solver.
_NARROWEST_PLATEAU = 5


@dataclasses.dataclass(frozen=True)
class Slopes:
    """The smaller and the larger of the two one-sided slopes, and an error estimate for both."""

    low: np.ndarray
    high: np.ndarray
    error: np.ndarray

    @property
    def size(self) -> np.ndarray:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    def distance(self, value: np.ndarray | float) -> np.ndarray:
        """How far `value` lies outside the interval of the slopes, widened by their error."""
        return np.maximum(self.low - value, value - self.high) - self.error


def scale_at_zero(x: np.ndarray) -> float:
    """The scale of a step away from an exact 0: the largest magnitude in `x`, at most 1."""
    return min(max_abs(x), 1.0) or 1.0


def nudged(xs: Arrays, rng: np.random.Generator) -> Arrays:
    """A random point at a relative distance of about 1e-9."""
    sizes = (np.where(x == 0, scale_at_zero(x), np.where(np.isinf(x), 0, np.abs(x))) for x in xs)
    return [x + 1e-9 * rng.normal(size=x.shape) * size for x, size in zip(xs, sizes, strict=True)]


def longest_step(x: np.ndarray) -> np.ndarray:
    """For each element, a step of at most half its size. A power of two keeps x + step exact."""
    return np.asarray(2.0 ** np.floor(np.log2(np.where(x == 0, scale_at_zero(x), np.abs(x)))) / 2)


def central_change(traced: TracedFunction, probe: Probe, argument: int, step: np.ndarray) -> float:
    """Half the change in the cotangent times the output, from a step back to a step ahead."""
    before, x, after = probe.xs[:argument], probe.xs[argument], probe.xs[argument + 1 :]
    ahead, behind = (traced.values(probe.at([*before, x + h, *after])) for h in (step, -step))
    outputs = zip(probe.gs, ahead, behind, strict=True)
    return float(sum(np.sum(g * (a - b), where=g != 0) for g, a, b in outputs)) / 2


def slopes_of(
    traced: TracedFunction,
    probe: Probe,
    exact: Evaluation,
    value_noise: Arrays,
    directions: Mapping[int, np.ndarray],
    max_step: np.ndarray,
    summed: bool,
) -> Slopes:
    """The one-sided directional derivatives of the cotangent times the output.

    Args:
        exact: The evaluation at `probe`.
        value_noise: The rounding noise in each output.
        directions: The direction in which each input moves, by position. The others stay fixed.
        max_step: The longest step to take.
        summed: Whether to sum over all outputs. If not, each element of the first has a slope.
    """
    # `exact.ys` come from another program, whose last digits may differ.
    start = traced.values(probe)

    def change(step: np.ndarray) -> np.ndarray:
        xs = [x + step * directions[i] if i in directions else x for i, x in enumerate(probe.xs)]
        outputs = zip(traced.values(probe.at(xs)), start, probe.gs, strict=True)
        terms = [np.where((new == y) | (g == 0), 0, g * (new - y)) for new, y, g in outputs]
        return np.sum([term.sum() for term in terms]) if summed else terms[0]

    def at_epsilon(epsilon: float) -> Slopes:
        errors = [
            np.where(g == 0, 0, np.abs(g) * (noise + epsilon / 2 * np.abs(y)))
            for g, noise, y in zip(probe.gs, value_noise, exact.ys, strict=True)
        ]
        for i, direction in directions.items():  # the inputs are rounded too
            effect = exact.rule.grads[i] * probe.xs[i] * (direction != 0)
            errors.append(epsilon / 2 * np.abs(np.nan_to_num(effect, posinf=0, neginf=0)))
        noise = 2 * np.sqrt(sum(np.sum(e**2) for e in errors)) if summed else np.sum(errors, 0)
        # The shortest step is at least 2^6 epsilons, and 2^-36, of the longest one. But the
        # extrapolation needs five steps, which in half precision come closer to the rounding.
        octaves = min(36, max(4, int(-math.log2(epsilon)) - 6))
        return slopes(change, max_step, noise, octaves, traced.iterates)

    fine = at_epsilon(traced.epsilon)
    if traced.bitcast_epsilon <= traced.epsilon:
        return fine
    # Code that reads a float's bits sees it rounded to its traced dtype, and may have any slope
    # between two neighbouring floats. Where longer steps disagree, they are used instead.
    coarse = at_epsilon(4 * traced.bitcast_epsilon)
    misleading = np.maximum(coarse.distance(fine.low), coarse.distance(fine.high)) > fine.error
    pairs = zip(dataclasses.astuple(coarse), dataclasses.astuple(fine), strict=True)
    return Slopes(*(np.where(misleading, a, b) for a, b in pairs))


def slopes(
    change: Callable[[np.ndarray], np.ndarray],
    max_step: np.ndarray,
    noise: np.ndarray,
    octaves: int,
    allow_staircase: bool,
) -> Slopes:
    """Differentiate `change(t) = f(x + t) - f(x)` at t = 0, element by element.

    Steps double from `max_step * 2^-octaves` up to `max_step`. `noise` is the rounding error of f.
    With `allow_staircase`, a function that is flat at the shortest steps is assumed to be the
    piecewise constant answer of a solver such as bisection, and its smallest jump counts as noise.
    """
    steps = np.stack([max_step * 2.0**k for k in range(-octaves, 1)])
    behind, ahead = (np.stack([change(h) for h in side]) for side in (-steps, steps))
    if allow_staircase:
        jumps = np.abs(np.concatenate([behind, ahead]))
        smallest = np.min(jumps, 0, where=jumps > 0, initial=np.inf)
        # A stretch that is still flat at longer steps is a true plateau, like that of a clip.
        longer = max(octaves - _NARROWEST_PLATEAU, 0)
        flat = np.any([(side[0] == 0) & (side[longer] != 0) for side in (behind, ahead)], 0)
        noise = np.where(flat, np.maximum(noise, smallest), noise)
    left, left_error = _one_side(behind / -steps, steps, noise)
    right, right_error = _one_side(ahead / steps, steps, noise)
    error = np.maximum(left_error, right_error)
    return Slopes(np.minimum(left, right), np.maximum(left, right), error)


def _one_side(
    quotients: np.ndarray, steps: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The slope with the smallest error estimate among all step sizes, and that estimate."""
    for order in (1, 2):  # Richardson's extrapolation removes the terms in h and h^2
        quotients = (2**order * quotients[:-1] - quotients[1:]) / (2**order - 1)
    estimates = quotients[:-1]
    truncation = np.abs(estimates - quotients[1:])
    rounding = 4 * noise / steps[: len(estimates)] + 2.0**-48 * np.abs(estimates)
    error = np.nan_to_num(2 * truncation + rounding, nan=np.inf, posinf=np.inf)

    # Ignore steps beyond the first at which truncation error exceeds rounding error. Longer ones
    # can jump over a feature of the function, and then look exact again.
    truncation_dominates = ~(truncation <= rounding)
    error = np.where(np.cumsum(truncation_dominates, 0) - truncation_dominates > 0, np.inf, error)
    # A slope that still grows by over 1% at the shortest step belongs to a jump or a cusp.
    diverging = np.abs(quotients[1]) < 0.99 * np.abs(quotients[0])
    error = np.where(truncation_dominates[0] & diverging, np.inf, error)

    best = np.argmin(error, 0)[None]
    return np.take_along_axis(estimates, best, 0)[0], np.take_along_axis(error, best, 0)[0]
