"""Checking that a rule which is right in float64 is still accurate in its own dtype."""

import functools

import numpy as np

from ferrax.verify.numerics._comparison import Comparison, Mismatch
from ferrax.verify.numerics._traced import Evaluation, Result, finfo, max_abs

# For inputs up to this size, a gradient that is not finite is reported as fragile even where the
# function's value is inaccurate too.
_MODERATE = 1e4


def precision_loss(comparison: Comparison, working: Result) -> Mismatch | None:
    """A gradient that is NaN, infinite or has no correct digit, though its dtype can hold it.

    An element has no correct digit if it is off by 90%. Unless the function is elementwise, the
    whole gradient must be off by 95% in norm, and its worst element is reported. Gradients that are
    near underflow, or within a factor of 4 of overflow, do not count as lost.
    """
    traced, probe, exact = comparison.traced, comparison.probe, comparison.exact

    @functools.cache
    def one_rounding_away() -> list[Evaluation]:
        """The float64 results with the inputs moved by one rounding, in opposite directions."""
        fixed = 2 * traced.fixed_rounding.roundoff if traced.fixed_rounding else 0
        moves = [
            max(finfo(like)[0], fixed) * comparison.rng.choice([-1, 1], x.shape) * x
            for x, like in zip(probe.xs, traced.types, strict=True)
        ]
        return [
            traced.evaluate(probe.at([x + sign * m for x, m in zip(probe.xs, moves, strict=True)]))
            for sign in (1, -1)
        ]

    # Where the function's own value is off by over 10%, the inputs are beyond what the dtype can
    # handle, and the rule is not expected to do better.
    value_holds = [
        ~np.isfinite(want) | (np.abs(got - want) <= 0.1 * np.abs(want) + 16 * finfo(like)[1])
        for got, want, like in zip(working.ys, exact.ys, traced.output_types, strict=True)
    ]
    for i, (got, want) in enumerate(zip(working.grads, exact.rule.grads, strict=True)):
        _, tiny, largest = finfo(traced.types[i])
        floor = max(1024 * tiny, 1e-30)
        if traced.elementwise[i]:
            value_ok, moderate = value_holds[0], np.abs(probe.xs[i]) <= _MODERATE
            value_ok = value_ok & np.isfinite(working.ys[0])
            lost = np.abs(got - want) >= 0.9 * np.abs(want)
            lost &= np.abs(want) >= floor
            fits = np.abs(want) <= largest / 4
        else:
            value_ok = np.array(all(map(np.all, value_holds)))
            moderate = np.array(probe.kind != "extreme" and max_abs(*probe.xs) <= _MODERATE)
            gap = np.abs(got - want)
            all_lost = np.linalg.norm(gap) >= 0.95 * np.linalg.norm(want) and max_abs(want) >= floor
            lost = all_lost & (gap >= max_abs(gap)) & (gap >= 1e-4 * max_abs(*exact.rule.grads))
            fits = np.array(np.all(np.abs(want) <= largest / 4))
        not_finite = ~np.isfinite(got)
        bad = (
            comparison.in_domain(i)
            & fits
            & ((not_finite & (value_ok | moderate)) | (lost & value_ok))
        )
        if not bad.any():
            continue
        # No rule can be more accurate than its conditioning allows. So the error must be far larger
        # than the effect of rounding the inputs, plus the noise in the float64 result.
        sensitivity = np.max([np.abs(run.rule.grads[i] - want) for run in one_rounding_away()], 0)
        sensitivity = sensitivity + comparison.noise.rule.grads[i]
        if not traced.elementwise[i]:
            sensitivity = np.max(sensitivity, keepdims=True)
        bad &= not_finite | (np.abs(got - want) > 32 * sensitivity)
        if bad.any():
            return comparison.simplest_mismatch(i, bad, got, want)
    return None
