"""Whether a rule that is right in exact arithmetic survives its working precision."""

import functools

import numpy as np

from ferrax.verify.numerics._comparison import Comparison, Mismatch
from ferrax.verify.numerics._traced import Evaluation, finfo, max_abs

_MODERATE = 1e4


def precision_loss(comparison: Comparison) -> Mismatch | None:
    """A gradient that is NaN, infinite or without one right digit, though the answer fits."""
    traced, probe, exact = comparison.traced, comparison.probe, comparison.exact
    working = traced.in_working_precision(probe)

    @functools.cache
    def one_rounding_away() -> list[Evaluation]:
        """At inputs one rounding away: no rule can do better than the differences."""
        moves = [
            finfo(like)[0] * comparison.rng.choice([-1, 1], x.shape) * x
            for x, like in zip(probe.xs, traced.types, strict=True)
        ]
        return [
            traced.evaluate(probe.at([x + sign * m for x, m in zip(probe.xs, moves, strict=True)]))
            for sign in (1, -1)
        ]

    # Where the function itself has given out, the dtype's range ends for the rule too.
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
        sensitivity = np.max([np.abs(run.rule.grads[i] - want) for run in one_rounding_away()], 0)
        sensitivity = sensitivity + comparison.noise.rule.grads[i]
        if not traced.elementwise[i]:
            sensitivity = np.max(sensitivity, keepdims=True)
        bad &= not_finite | (np.abs(got - want) > 32 * sensitivity)
        if bad.any():
            return comparison.simplest_mismatch(i, bad, got, want)
    return None
