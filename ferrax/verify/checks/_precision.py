"""Whether a rule that is right in exact arithmetic survives its working precision."""

import functools

import numpy as np

from ferrax.verify.numerics._comparison import Comparison, Mismatch
from ferrax.verify.numerics._traced import Evaluation, finfo, peak

_MODERATE = 1e4


def precision_loss(trial: Comparison) -> Mismatch | None:
    """A gradient that is NaN, infinite or without one right digit, though the answer fits."""
    subject, probe, exact = trial.subject, trial.probe, trial.exact
    working = subject.in_working_precision(probe)

    @functools.cache
    def shaken() -> list[Evaluation]:
        """At inputs one rounding away: no rule can do better than the differences."""
        moves = [
            finfo(like)[0] * trial.rng.choice([-1, 1], x.shape) * x
            for x, like in zip(probe.xs, subject.types, strict=True)
        ]
        return [
            subject.evaluate(probe.at([x + sign * m for x, m in zip(probe.xs, moves, strict=True)]))
            for sign in (1, -1)
        ]

    # Where the function itself has given out, the dtype's range ends for the rule too.
    value_holds = [
        ~np.isfinite(want) | (np.abs(got - want) <= 0.1 * np.abs(want) + 16 * finfo(like)[1])
        for got, want, like in zip(working.ys, exact.ys, subject.output_types, strict=True)
    ]
    for i, (got, want) in enumerate(zip(working.grads, exact.rule.grads, strict=True)):
        _, tiny, largest = finfo(subject.types[i])
        floor = max(1024 * tiny, 1e-30)
        if subject.pointwise[i]:
            sound, moderate = value_holds[0], np.abs(probe.xs[i]) <= _MODERATE
            sound = sound & np.isfinite(working.ys[0])
            lost = np.abs(got - want) >= 0.9 * np.abs(want)
            lost &= np.abs(want) >= floor
            fits = np.abs(want) <= largest / 4
        else:
            sound = np.array(all(map(np.all, value_holds)))
            moderate = np.array(probe.kind != "extreme" and peak(*probe.xs) <= _MODERATE)
            gap = np.abs(got - want)
            gone = np.linalg.norm(gap) >= 0.95 * np.linalg.norm(want) and peak(want) >= floor
            lost = gone & (gap >= peak(gap)) & (gap >= 1e-4 * peak(*exact.rule.grads))
            fits = np.array(np.all(np.abs(want) <= largest / 4))
        broken = ~np.isfinite(got)
        bad = trial.inside(i) & fits & ((broken & (sound | moderate)) | (lost & sound))
        if not bad.any():
            continue
        swing = np.max([np.abs(run.rule.grads[i] - want) for run in shaken()], 0)
        swing = swing + trial.noise.rule.grads[i]
        if not subject.pointwise[i]:
            swing = np.max(swing, keepdims=True)
        bad &= broken | (np.abs(got - want) > 32 * swing)
        if bad.any():
            return trial.simplest(i, bad, got, want)
    return None
