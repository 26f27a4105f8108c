"""Confirming with finite differences that a rule is not the derivative at one probe.

A gradient is wrong only if it lies outside the two one-sided slopes by more than their error, the
tolerance and the measured rounding noise together. So a valid subgradient passes at a kink, and so
does a rule that is more accurate than its reference.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from ferrax.verify.numerics._anchoring import Anchor, is_installed, stops
from ferrax.verify.numerics._comparison import (
    ABSOLUTE_TOLERANCE,
    LARGE_DIFFERENCE,
    NOISE_MARGIN,
    Comparison,
    Mismatch,
)
from ferrax.verify.numerics._differences import Slopes, longest_step, nudged, slopes_of
from ferrax.verify.numerics._screening import find_suspect, is_clearly_right
from ferrax.verify.numerics._traced import Arrays, finfo, max_abs

# Unless a function is elementwise, each element needs its own finite differences, so only this many
# are tested in each input. Four times as many are tested when no reference ranks them.
_MAX_COORDINATES = 2
# Up to this input magnitude, a NaN or infinite gradient is attributed to the formula itself.
# Beyond it, float64 may have overflowed.
_NO_OVERFLOW_SIZE = 30
DECOMPOSITIONS = ("svd", "eig", "eigh", "qr", "schur")
# An error is slight if a relative error of this size in each operation would cause as much. A guard
# of 1e-6 in a divisor near 1 stays below it.
_SLIGHT = NOISE_MARGIN * 2.0**-23


def along_ties(xs: Arrays, rng: np.random.Generator) -> Arrays:
    """A random direction that scales elements of equal magnitude alike, and leaves zeros alone."""
    sizes = np.unique(np.concatenate([np.abs(x).ravel() for x in xs]))
    rates = rng.uniform(-1, 1, sizes.size)
    return [
        np.nan_to_num(x, posinf=0, neginf=0) * rates[np.searchsorted(sizes, np.abs(x))] for x in xs
    ]


class DerivativeComparison(Comparison):
    """A comparison that uses finite differences to decide between the rule and the reference."""

    def mismatch(self) -> Mismatch | None:
        """The first difference from the reference that finite differences confirm as an error."""
        for i in range(len(self.probe.xs)):
            discrepancy = self.discrepancy(i)
            if (
                self.exact.reference is None
                and not self.traced.elementwise[i]
                and discrepancy.any()
            ):
                suspect = find_suspect(self.traced, self.probe, self.exact, i, self.rng)
                if suspect is None:
                    continue
                discrepancy = np.array(discrepancy)
                discrepancy[suspect] += 2  # above every random score
            if discrepancy.any():
                confirm = (
                    self._confirm_elementwise
                    if self.traced.elementwise[i]
                    else self._confirm_by_coordinate
                )
                if found := confirm(i, discrepancy):
                    return found
        return None

    def mismatch_without_reference(self) -> Mismatch | None:
        """The first error that finite differences find, even one that the reference shares."""
        blind, at_a_kink = copy.copy(self), None
        blind.exact = dataclasses.replace(self.exact, reference=None)
        for i, x in enumerate(self.probe.xs):
            if not x.size or not self.in_domain(i).any():
                continue
            if is_clearly_right(self.traced, self.probe, self.exact, i, self.rng):
                continue
            if self.traced.elementwise[i]:
                found = blind._confirm_elementwise(i, self.in_domain(i))
            elif np.isfinite(self.exact.rule.grads[i]).all() and not blind._is_smooth(i):
                found, at_a_kink = None, i
            else:
                suspect = find_suspect(self.traced, self.probe, self.exact, i, self.rng)
                found = None if suspect is None else blind._confirm_at(i, suspect)
            if found:
                return found
        return None if at_a_kink is None else blind._confirm_along_ties(at_a_kink)

    def respecting_stops(
        self, found: Mismatch, find: Callable[[Self], Mismatch | None]
    ) -> tuple[Self, Mismatch | None]:
        """Search again with finite differences in which each `stop_gradient` is a constant.

        Returns the comparison that agrees best with the gradient, and what `find` found in it.
        """
        best = self, found
        for other in self.anchored():
            if (again := find(other)) is None:
                return other, None
            best = min(best, (other, again), key=lambda pair: pair[1].relative_error)
        return best

    def isolated_mismatch(self) -> Mismatch | None:
        """An element that is far from the slope, and from its values at points beside the probe.

        That holds at a kink too, as every subgradient lies among the gradients around it.
        """
        for i, got in enumerate(self.exact.rule.grads):
            clear = 1e-3 * max_abs(got, self._neighbour.rule.grads[i])
            clear += 1e-6 * max_abs(*self._neighbour.rule.grads)
            if not np.any(np.abs(got - self._neighbour.rule.grads[i]) > clear):
                continue
            low, high = self._gradient_bounds[i]
            # Among many ties, a few points seldom make any one element the median.
            sorts = {"sort", "top_k"} & self.traced.primitives
            width = max_abs(high - low) if sorts else high - low
            outside = np.nan_to_num(np.maximum(low - got, got - high) - width) * self.in_domain(i)
            index = tuple(map(int, np.unravel_index(np.argmax(outside), got.shape)))
            for each in [self, *self.anchored()] if outside[index] > clear else ():
                found = each._slopes_at(i, index)
                slope = float(found.low + found.high) / 2
                is_between = low[index] - clear <= slope <= high[index] + clear
                if is_between and each._contradicts(i, found, index):
                    return Mismatch(self.probe, i, index, got[index], slope)
        return None

    def graded(self, found: Mismatch) -> Mismatch:
        """`found`, marked if it is slight. A larger error at this probe then takes its place.

        Where terms cancel, as in a saturated softmax, the gradient is near 0. A guard of 1e-10 in
        a divisor then changes all its digits, and still does less harm than rounding does.
        """
        # Near the example, an error must also be small beside the rest of its gradient.
        near = self.probe.like_example
        limits = [
            self.traced.tolerance * max_abs(g) if near else np.inf for g in self.exact.rule.grads
        ]
        error = abs(found.got - found.expected)
        if found.extreme or not error <= limits[found.argument]:
            return found
        lenient = copy.copy(self)
        terms = self.traced.sensitivity(self.probe, self.exact)
        lenient._leeway = [np.minimum(_SLIGHT * t, c) for t, c in zip(terms, limits, strict=True)]
        if found.index is not None and error > lenient._leeway[found.argument][found.index]:
            return found
        return lenient.mismatch() or dataclasses.replace(found, slight=True)

    def mismatch_at(self, place: Mismatch) -> Mismatch | None:
        """The mismatch, if any, at the element at which another comparison found one."""
        if place.index is None:
            return self._confirm_along_ties(place.argument)
        return self._confirm_at(place.argument, place.index)

    def anchored(self) -> Iterator[Self]:
        """This comparison with the user's stopped values held, and then with all libraries' too."""
        for libraries in sorted(set(map(is_installed, stops(self.traced.forward)))):
            probe = dataclasses.replace(self.probe, anchor=Anchor(self.probe.xs, libraries))
            yield type(self)(self.traced, probe, self.rng)

    def _slopes_at(self, argument: int, index: tuple[int, ...]) -> Slopes:
        x = self.probe.xs[argument]
        direction = np.zeros(x.shape)
        direction[index] = 1
        return self.slopes_along({argument: direction}, longest_step(x)[index], summed=True)

    def _confirm_at(self, argument: int, index: tuple[int, ...]) -> Mismatch | None:
        only = np.zeros(self.probe.xs[argument].shape)
        only[index] = 1
        return self._confirm_by_coordinate(argument, only)

    def _confirm_elementwise(self, argument: int, discrepancy: np.ndarray) -> Mismatch | None:
        """Test all elements of an input at once, as each affects only its own output."""
        x, got = self.probe.xs[argument], self.exact.rule.grads[argument]
        found = self.slopes_along({argument: np.ones(x.shape)}, longest_step(x), summed=False)
        bad = (discrepancy > 0) & self._contradicts(argument, found, ...)
        if len(self.probe.xs) > 1 and bad.any():
            # Where several inputs tie, slopes along the axes do not bound a subgradient. So if the
            # gradient jumps by over 0.1% around the probe, any value within the jump passes.
            low, high = self._gradient_bounds[argument]
            reach = 1e-3 * (high - low)
            kinked = high - low > 1e-3 * np.maximum(np.abs(low), np.abs(high))
            bad &= ~(kinked & (low - reach <= got) & (got <= high + reach))
        if bad.any():
            return self.simplest_mismatch(argument, bad, got, (found.low + found.high) / 2)
        self._record_unconfirmed(argument, found, ..., discrepancy > 0)
        tied = len(self.probe.xs) > 1 and self.probe.kind == "ties"
        return self._confirm_along_ties(argument) if tied else None

    def _confirm_by_coordinate(self, argument: int, discrepancy: np.ndarray) -> Mismatch | None:
        """Test the elements that differ most from the reference, one at a time."""
        x, got = self.probe.xs[argument], self.exact.rule.grads[argument]
        count = _MAX_COORDINATES if self.exact.reference is not None else 4 * _MAX_COORDINATES
        count = min(count, int(np.count_nonzero(discrepancy)))
        worst = list(np.argsort(-discrepancy, axis=None)[:count])
        if self.probe.kind == "generic" and self.exact.reference is not None:
            # Add the largest relative difference. A small element can be far off, and still differ
            # by less than the rounding error of a large one.
            worst.append(np.argmax(discrepancy / (np.abs(np.nan_to_num(got)) + 1e-300)))
        for flat in dict.fromkeys(worst):
            index = tuple(map(int, np.unravel_index(flat, x.shape)))
            if np.isfinite(got[index]) and not self._is_smooth(argument):
                return self._confirm_along_ties(argument)
            found = self._slopes_at(argument, index)
            if self._contradicts(argument, found, index):
                expected = float(found.low + found.high) / 2
                return Mismatch(self.probe, argument, index, got[index], expected, self._extreme)
            self._record_unconfirmed(argument, found, index, np.array(True))
        return None

    def _confirm_along_ties(self, argument: int) -> Mismatch | None:
        """Test the derivative along a direction that keeps every tie and zero.

        All valid subgradients agree along such a direction, so this works at a kink.
        """
        xs, grads = self.probe.xs, self.exact.rule.grads
        if self.probe.kind in ("threshold", "sweep", "extreme") or not all(
            map(np.all, self._finite)
        ):
            return None
        moves = along_ties(xs, self.rng)
        found = self.slopes_along(dict(enumerate(moves)), np.array(0.25), summed=True)
        terms = np.concatenate([(g * move).ravel() for g, move in zip(grads, moves, strict=True)])
        slack = (
            self.traced.tolerance * (found.size + np.abs(terms).sum() / 100) + ABSOLUTE_TOLERANCE
        )
        if self.probe.like_example and found.high - found.low <= 2 * found.error + slack:
            self._masked_by_noise |= bool(found.distance(terms.sum()) > LARGE_DIFFERENCE * slack)
        for noise, leeway, move in zip(self.noise.rule.grads, self._leeway, moves, strict=True):
            slack += np.sum((NOISE_MARGIN * noise + leeway) * np.abs(move))
        if found.high - found.low <= 2 * found.error + slack < found.distance(terms.sum()):
            return Mismatch(self.probe, argument, None, terms.sum(), float(found.low))
        return None

    def slopes_along(
        self, directions: dict[int, np.ndarray], max_step: np.ndarray, summed: bool
    ) -> Slopes:
        return slopes_of(
            self.traced, self.probe, self.exact, self.noise.ys, directions, max_step, summed
        )

    def _contradicts(self, argument: int, found: Slopes, at: Any) -> np.ndarray:
        """Whether the slopes rule out the gradient at an index, or at `...` for every element."""
        got, noise = self.exact.rule.grads[argument][at], self.noise.rule.grads[argument][at]
        allowed = self._allowed_error(argument, found.size)
        known = np.isfinite(found.error) & (found.size <= finfo(self.traced.types[argument])[2])
        if not self.probe.like_example:
            # At a large input, even the shortest step can skip whole periods of a sine. The slopes
            # count only if the steps are short, or if they are precise to 0.1% and match the
            # reference.
            resolved = np.abs(self.probe.xs[argument][at]) * max(self.traced.epsilon, 1e-12) < 1e-4
            if self.exact.reference is not None:
                agreed = found.distance(self.exact.reference.grads[argument][at]) <= allowed
                resolved |= agreed & (found.error <= 1e-3 * found.size)
            known &= resolved
        # The reference's noise includes the effect of the function's rounded constants.
        if self.noise.reference is not None:
            reference_noise = self.noise.reference.grads[argument][at]
            noise = noise + np.where(np.isfinite(reference_noise), reference_noise, 0)
        off = found.distance(got) > allowed + NOISE_MARGIN * noise + self._leeway[argument][at]
        accepted = known & ~off & self.in_domain(argument)[at]
        self._record_if_masked(argument, at, accepted, found.distance(got), found.size)
        if np.all(np.isfinite(got)):
            return known & off
        # In large rounding noise, a jump looks like a huge slope with as large an error.
        has_slope = found.error <= np.maximum(found.size / 10, max_abs(*self.probe.gs))
        is_lost = has_slope & self._should_be_finite(argument, at)
        return known & np.where(np.isfinite(got), off, is_lost)

    def _should_be_finite(self, argument: int, at: Any) -> np.ndarray:
        """Whether a gradient that is not finite, where the slope is, counts against the formula."""
        if self.probe.kind == "example":
            return np.array(True)
        if self.probe.kind == "masked":  # 0 times an infinite slope may be NaN
            gs = [np.where(finite, 1.0, 0) for finite in self._finite]
            unmasked = self.traced.evaluate(dataclasses.replace(self.probe, gs=gs))
            return np.isfinite(unmasked.rule.grads[argument][at])
        if self.is_degenerate:
            return np.array(False)
        if self.traced.elementwise[argument]:
            return np.abs(self.probe.xs[argument]) <= _NO_OVERFLOW_SIZE
        return np.array(not self._extreme and max_abs(*self.probe.xs) <= _NO_OVERFLOW_SIZE)

    @functools.cached_property
    def is_degenerate(self) -> bool:
        """Whether a decomposition jumps here, as the singular vectors of a singular matrix do."""
        if self.traced.primitives.isdisjoint(DECOMPOSITIONS):
            return False
        runs = (
            self.traced.values(self.probe.at(nudged(self.probe.xs, self.rng))) for _ in range(16)
        )
        pairs = (pair for ys in runs for pair in zip(ys, self.exact.ys, strict=True))
        return any(max_abs(a - b) > 1e-2 * max(max_abs(a, b), 1) for a, b in pairs)

    def _record_unconfirmed(
        self, argument: int, found: Slopes, at: Any, differing: np.ndarray
    ) -> None:
        """Record why the slopes did not contradict the rule at the `differing` elements.

        Either the slopes were too imprecise, or they contradict the reference instead. They count
        as precise with an error below 0.1% of the largest gradient or 1e-9 of the largest output. A
        function that iterates is allowed 30 times that, as its result may be a staircase.
        """
        reference = self.exact.reference or self.exact.rule
        level = max(
            1e-3 * max_abs(*self.exact.rule.grads, *reference.grads), 1e-9 * max_abs(*self.exact.ys)
        )
        imprecise = differing & ~(found.error <= level * (30 if self.traced.iterates else 1))
        self.undecided |= bool(imprecise.sum() > self.in_domain(argument)[at].sum() / 2)
        if self._is_value_noisy and self.exact.reference:
            got, want = self.exact.rule.grads[argument][at], reference.grads[argument][at]
            self._record_if_masked(argument, at, imprecise, np.abs(got - want), np.abs(want))
        self.reference_refuted |= bool(
            np.any(differing & (found.distance(reference.grads[argument][at]) > level / 10))
        )

    @property
    def _is_value_noisy(self) -> bool:
        """Whether rounding can move the function's value by 0.1%, at inputs like the example."""
        return self.probe.like_example and max_abs(*self.noise.ys) > 1e-3 * max_abs(*self.exact.ys)

    @functools.cached_property
    def _gradient_bounds(self) -> list[np.ndarray]:
        """For each input, the least and the greatest gradient at random points beside the probe."""
        count = 64 if sum(x.size for x in self.probe.xs) < 1000 else 16
        runs = zip(*(self._nearby().rule.grads for _ in range(count)), strict=True)
        return [np.stack([np.fmin.reduce(grads), np.fmax.reduce(grads)]) for grads in runs]

    def _is_smooth(self, argument: int) -> bool:
        """Whether a gradient varies by at most 0.1% beside the probe, so there is no kink."""
        low, high = self._gradient_bounds[argument]
        level = 1e-9 * max_abs(*self._gradient_bounds)
        return not np.any(high - low > 1e-3 * max_abs(low, high) + level)
