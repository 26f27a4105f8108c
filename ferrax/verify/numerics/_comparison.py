"""Comparing a rule's gradient with the reference at one probe, in float64.

The reference has its own cancellations and its own conventions at kinks, so a difference from it is
only a candidate for an error, which `_derivative` has to confirm. The exception is a surrogate
gradient, such as a straight-through estimator, which only the reference can define.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ferrax.verify.numerics._differences import nudged
from ferrax.verify.numerics._traced import Evaluation, Probe, TracedFunction, finfo, max_abs

# An error that shows only at inputs outside these magnitudes is attributed to a numerical guard,
# such as 1e-12 in a denominator. It makes the rule fragile, not wrong.
ORDINARY_SIZES = (1e-4, 1e7)
# A difference is an error only if it exceeds the tolerance plus this many times the rounding noise.
NOISE_MARGIN = 8
# A difference of this many tolerances must not pass silently, even if it is within the noise.
LARGE_DIFFERENCE = 10
# The absolute part of a tolerance: about 1,000 times the smallest normal float32.
ABSOLUTE_TOLERANCE = 1e-35
# At inputs outside these magnitudes, a correct formula can cancel even in float64.
_WELL_CONDITIONED = (1e-2, 30)
# How many points within 0.1% of a probe are tried, to see if noise masks a difference there too.
_NEARBY_RETRIES = 4


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """A gradient that differs from the expected value.

    Attributes:
        argument: The position of the input in `probe.xs`.
        index: The element of that input. If `None`, the values are directional derivatives.
        extreme: Whether the probe is "extreme", or the inputs are outside `ORDINARY_SIZES`.
        slight: The terms of the gradient cancel here, and the error is no more than their rounding
            in float32.
    """

    probe: Probe
    argument: int
    index: tuple[int, ...] | None
    got: float
    expected: float
    extreme: bool = False
    slight: bool = False

    @property
    def relative_error(self) -> float:
        return abs(self.got - self.expected) / max(abs(self.got), abs(self.expected))


class Comparison:
    """A function's gradient and its reference at one probe.

    Attributes:
        exact: Their values in float64.
        undecided: They differ, and finite differences were too imprecise to tell which is right.
        reference_refuted: They differ, and finite differences contradict the reference.
    """

    def __init__(self, traced: TracedFunction, probe: Probe, rng: np.random.Generator) -> None:
        self.traced, self.rng = traced, rng
        self.exact = traced.evaluate(probe)
        # An output that is infinite in its dtype, like a masked log-probability, gets no cotangent.
        outputs = zip(self.exact.ys, traced.output_types, strict=True)
        finite = [np.abs(y) <= finfo(like)[2] for y, like in outputs]
        if not (all(map(np.all, finite)) or self.exact.rule.error):
            gs = [np.where(ok, g, 0) for ok, g in zip(finite, probe.gs, strict=True)]
            probe = dataclasses.replace(probe, gs=gs)
            self.exact = traced.evaluate(probe)
        self.probe, self._finite = probe, finite
        self.undecided = False
        self.reference_refuted = False
        self._masked_by_noise = False  # a large difference was accepted only because of noise
        self._leeway = [np.zeros(x.shape) for x in probe.xs]  # errors to overlook in the gradients

    def in_domain(self, argument: int) -> np.ndarray:
        """Which elements of an input lie in the function's domain: where its value is finite."""
        shape = self.probe.xs[argument].shape
        if self.traced.elementwise[argument]:
            return self._finite[0]
        # Near the example, an infinite output is taken for a masked value, and only NaN counts.
        is_near = self.probe.like_example or self.probe.kind == "masked"
        masked_only = is_near and not any(np.isnan(y).any() for y in self.exact.ys)
        return np.full(shape, masked_only or all(map(np.all, self._finite)))

    @property
    def informative(self) -> bool:
        """Whether the comparison was decided, on a finite gradient for every input."""
        return not self.undecided and all(
            grad.size == 0 or np.any(self.in_domain(i) & np.isfinite(grad))
            for i, grad in enumerate(self.exact.rule.grads)
        )

    @functools.cached_property
    def noise(self) -> Evaluation:
        return self.traced.noise(self.probe, self.exact)

    def discrepancy(self, argument: int, nearby: bool = True) -> np.ndarray:
        """For each element, how far the rule is from the reference, or 0 if within tolerance.

        With `nearby`, a probe that may lie on a kink is also compared with the reference at a point
        right beside it. A body built on `abs` or `maximum` can share a rule's mistake at exactly 0,
        and only a neighbouring point then shows it. Without a reference, every element in the
        domain gets a random positive score, so that finite differences test a random choice of
        them.
        """
        got = self.exact.rule.grads[argument]
        if self.exact.reference is None:
            return self.in_domain(argument) * self.rng.uniform(1, 2, got.shape)
        references = [self.exact]
        if nearby and self.probe.kind not in ("generic", "masked", "scaled", "extreme"):
            references.append(self._neighbour)
        worst, leeway = np.zeros(got.shape), self._leeway[argument]
        for evaluation in references:
            assert evaluation.reference is not None
            want = evaluation.reference.grads[argument]
            gap = np.abs(got - want)
            close = (gap <= self._allowed_error(argument, np.abs(want)) + leeway) & np.isfinite(gap)
            worst = np.maximum(worst, np.where(close, 0, np.nan_to_num(gap, nan=np.inf)))
        return np.where(self.in_domain(argument), worst, 0)

    @property
    def differs_from_reference(self) -> bool:
        return any(self.discrepancy(i).any() for i in range(len(self.probe.xs)))

    def reference_mismatch(self) -> Mismatch | None:
        """The first difference beyond rounding noise from a reference that defines the gradient."""
        for i, got in enumerate(self.exact.rule.grads):
            if self.discrepancy(i, nearby=False).any():
                assert self.exact.reference
                assert self.noise.reference
                want = self.exact.reference.grads[i]
                noise = np.where(np.isfinite(got), self.noise.rule.grads[i], 0)
                slack = self._allowed_error(i, np.abs(want)) + NOISE_MARGIN * (
                    noise + self.noise.reference.grads[i]
                )
                bad = self.in_domain(i) & np.isfinite(want + slack) & ~(np.abs(got - want) <= slack)
                if bad.any():
                    return self.simplest_mismatch(i, bad, got, want)
                self._record_if_masked(i, ..., self.in_domain(i), np.abs(got - want), np.abs(want))
        return None

    def is_masked_by_noise(self, find_mismatch: Callable[[Self], Mismatch | None]) -> bool:
        """Whether `find_mismatch` found nothing here only because the rounding noise is large.

        That also happens at isolated points, such as a threshold or a zero of the slope. So it
        counts only if a nearby point is masked too, or shows a mismatch.
        """
        if not self._masked_by_noise:
            return False
        for _ in range(_NEARBY_RETRIES):
            xs = [x * self.rng.uniform(0.999, 1, x.shape) for x in self.probe.xs]
            nearby = type(self)(self.traced, self.probe.at(xs), self.rng)
            if find_mismatch(nearby) or nearby._masked_by_noise:
                return True
        return False

    def _record_if_masked(
        self, argument: int, at: Any, among: np.ndarray, gap: np.ndarray, size: np.ndarray
    ) -> None:
        """Record whether any difference that was accepted is far beyond the tolerance.

        Only probes like the example count, and well-conditioned inputs of an elementwise function.

        Args:
            at: The index of the input that the other arrays refer to, or `...` for all of it.
            among: Which elements were accepted.
            gap: Their differences from the expected gradient.
            size: The magnitude of the expected gradient.
        """
        x = np.abs(self.probe.xs[argument])
        well_conditioned = (
            (_WELL_CONDITIONED[0] <= x)
            & (x <= _WELL_CONDITIONED[1])
            & self.traced.elementwise[argument]
        )
        counted = well_conditioned | self.probe.like_example
        # A difference this small beside the largest gradient is cancellation in a tail, which is
        # left to the precision check.
        tail = 1e-9 * max_abs(self.exact.rule.grads[argument][counted])
        allowed = self._allowed_error(argument, size)
        clear = np.isfinite(gap) & (gap > LARGE_DIFFERENCE * allowed + tail)
        self._masked_by_noise |= bool(np.any(among & counted[at] & clear))

    def _allowed_error(self, argument: int, size: np.ndarray) -> np.ndarray:
        """The absolute tolerance for a gradient of magnitude `size`, before rounding noise."""
        floor = min(1024 * finfo(self.traced.types[argument])[1], ABSOLUTE_TOLERANCE)
        # In a tail, a large input may multiply a factor that the rule has let underflow to 0.
        floor *= 1 if self.probe.like_example else 1e5
        # A sum is only as accurate as its terms, so a small element is also allowed an error in
        # proportion to the largest one.
        if not self.traced.elementwise[argument]:
            share = 1e-6 if self.probe.kind == "generic" else 1e-2
            floor += self.traced.tolerance * share * max_abs(self.exact.rule.grads[argument])
        return self.traced.tolerance * size + floor

    def _nearby(self) -> Evaluation:
        return self.traced.evaluate(self.probe.at(nudged(self.probe.xs, self.rng)))

    @functools.cached_property
    def _neighbour(self) -> Evaluation:
        return self._nearby()

    @property
    def _extreme(self) -> bool:
        return self.probe.kind == "extreme"

    def simplest_mismatch(
        self, argument: int, bad: np.ndarray, got: np.ndarray, expected: np.ndarray
    ) -> Mismatch:
        """The `bad` element whose inputs are nearest 1 in magnitude, preferring ordinary sizes."""
        extreme, log_distance = np.full(bad.shape, self._extreme), np.zeros(bad.shape)
        if self.traced.elementwise[argument]:
            sizes = np.abs(
                [x for x, own in zip(self.probe.xs, self.traced.elementwise, strict=True) if own]
            )
            sizes = np.where(sizes == 0, 1, sizes)
            log_distance = np.abs(np.log(sizes)).max(0)
            if not self.probe.like_example:
                extreme |= ((sizes < ORDINARY_SIZES[0]) | (sizes > ORDINARY_SIZES[1])).any(0)
        flat = np.argmin(np.where(bad, log_distance + 1e3 * extreme, np.inf))
        index = tuple(map(int, np.unravel_index(flat, bad.shape)))
        return Mismatch(
            self.probe, argument, index, got[index], expected[index], bool(extreme[index])
        )
