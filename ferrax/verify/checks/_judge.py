"""Deciding what a difference from the derivative means, and keeping the findings."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from ferrax.verify.checks._causes import likely_cause
from ferrax.verify.checks._solvers import Shortfall, Solvers
from ferrax.verify.checks._structure import is_unreachable
from ferrax.verify.checks._trials import Trial, Trials
from ferrax.verify.checks._unit import UnitUnderTest
from ferrax.verify.inputs._call_sites import has_arbitrary_phase
from ferrax.verify.numerics._comparison import Mismatch
from ferrax.verify.numerics._derivative import DerivativeComparison
from ferrax.verify.numerics._traced import TracedFunction
from ferrax.verify.report._finding import Finding

_NOT_CONVERGED = (
    "its solver does not converge at some inputs far from the example, so those were left out"
)
MASKED_BY_NOISE = (
    "the gradient seems wrong, but one rounding could change it as much, so nothing was compared. "
    "Look for a comparison of two values that are equal but for rounding"
)
_ARBITRARY_PHASE = (
    "its complex outputs may have an arbitrary phase, which has no derivative. Check the rule "
    "inside a function that cancels the phase, such as u @ vh"
)


class Judge:
    """Turns the trials of some rules into findings and warnings.

    Attributes:
        findings: The first finding of each verdict for each rule, by rule and verdict.
    """

    def __init__(self, trials: Trials, rng: np.random.Generator) -> None:
        self.trials, self._rng = trials, rng
        self.findings: dict[tuple[str | None, str], Finding] = {}
        self.warnings: list[str] = []
        self._solvers: dict[TracedFunction, Solvers] = {}

    @property
    def wrong(self) -> set[str | None]:
        """The names of the rules that are known to be wrong."""
        return {name for name, verdict in self.findings if verdict == "wrong"}

    def add(self, *results: Finding | str | None) -> None:
        """A string is a warning."""
        for result in results:
            if isinstance(result, Finding):
                self.findings.setdefault((result.rule, result.verdict), result)
            elif result and result not in self.warnings:
                self.warnings.append(result)

    def has(self, unit: UnitUnderTest, *verdicts: str) -> bool:
        name = unit.rule and unit.rule.name
        return any((name, verdict) in self.findings for verdict in verdicts)

    def open(self, every_site: bool, *settled: str) -> Iterator[Trial]:
        """The trials at the current probe of each rule that has none of these verdicts yet."""
        return (t for t in self.trials.current(every_site) if not self.has(t.unit, *settled))

    def confirm(self, trial: Trial) -> bool:
        """Add what finite differences say about a trial. Returns whether they could decide."""
        unit, comparison = trial.unit, trial.comparison
        found = comparison.mismatch()
        if found is None:
            return self._note_agreement(trial)
        if found.extreme and self.has(unit, "fragile"):
            return True
        # A rule is not at fault where it has no derivative itself, as an SVD has none at a tie.
        if trial.alone and not (trial.probe.like_example or trial.alone.comparison.mismatch()):
            return True
        if whole := self.trials.in_context(trial):
            return self.confirm(whole)
        # A reference has already taken each stop_gradient into account.
        if comparison.exact.reference is None:
            comparison, found = comparison.respecting_stops(found, DerivativeComparison.mismatch)
            if found is None:
                return not comparison.undecided
        if trial.site and is_unreachable(
            comparison, found, self.trials.directions(trial), self.trials.traced
        ):
            self.add(
                f"{trial.site.rule.name} is the derivative only along the changes of its inputs "
                "that this function can make"
            )
            return True
        if trial.site and trial.site.may_have_a_gauge:
            return self._confirm_in_context(trial)
        reviewed = self.solvers(trial).review(found, self._rng)
        if isinstance(reviewed, Shortfall):
            self.add(stopping_short(unit, found, reviewed))
            return reviewed.where is None
        self.add(_finding_for(unit, comparison, comparison.graded(reviewed)))
        return True

    def solvers(self, trial: Trial) -> Solvers:
        traced = trial.unit.traced
        if traced not in self._solvers:
            self._solvers[traced] = Solvers(traced, self.trials.examples.get(traced, trial.probe))
        return self._solvers[traced]

    def unless_unconverged(self, trial: Trial, finding: Finding) -> Finding | str:
        """A solver that has not converged may be chaotic, so that every rounding matters."""
        if not trial.probe.like_example and self.solvers(trial).shortfall(trial.probe).where:
            return _NOT_CONVERGED
        return finding

    def _note_agreement(self, trial: Trial) -> bool:
        unit, comparison = trial.unit, trial.comparison
        if not self.has(unit, "inconclusive") and comparison.is_masked_by_noise(
            DerivativeComparison.mismatch
        ):
            self.add(self.unless_unconverged(trial, unit.finding("inconclusive", MASKED_BY_NOISE)))
        elif comparison.reference_refuted and comparison.probe.kind == "generic":
            self.add("the reference disagrees, but finite differences show the rule to be right")
        return not comparison.undecided

    def _confirm_in_context(self, trial: Trial) -> bool:
        """Alone, the rule also gets cotangents on a part of its outputs that has no slope."""
        assert trial.site
        whole = self.trials.as_whole(trial)
        decided = self.confirm(whole)
        if decided and not self.has(whole.unit, "wrong"):
            self.trials.keep_in_context(trial.site)
            self.add(
                f"{trial.site.rule.name} is the derivative only for the cotangents that this "
                "function gives it"
            )
        return decided


def stopping_short(
    unit: UnitUnderTest, found: Mismatch, shortfall: Shortfall
) -> Finding | str | None:
    if not found.probe.like_example:
        return shortfall.where and _NOT_CONVERGED
    advice = "Allow it more steps, or a smaller tolerance"
    if shortfall.where == "backward":
        cause = f"the solver in the backward pass stops short of its answer. {advice}"
        return unit.mismatch_finding("wrong", "the gradient is not the derivative", found, cause)
    message = "the solver stops short of its answer near the example, so the rule differs"
    return shortfall.where and unit.mismatch_finding("inconclusive", message, found, advice)


def _finding_for(unit: UnitUnderTest, comparison: DerivativeComparison, found: Mismatch) -> Finding:
    message = "the gradient is not the derivative"
    if found.slight:
        message += " where its terms cancel, but the error is no more than their float32 rounding"
        return unit.mismatch_finding("fragile", message, found, "an epsilon in a divisor")
    if found.extreme:
        is_narrow = found.probe.beside_threshold
        message += " very near a threshold" if is_narrow else " at inputs of extreme size"
        return unit.mismatch_finding("fragile", message, found, "an epsilon or a clamp in the rule")
    if not np.isfinite(found.got):
        message = f"the gradient is {found.got} where the function has a finite slope"
    elif has_arbitrary_phase(unit.traced) and _jax_differs_too(comparison):
        return unit.mismatch_finding("inconclusive", message, found, _ARBITRARY_PHASE)
    return unit.mismatch_finding("wrong", message, found, likely_cause(unit.traced, found))


def _jax_differs_too(comparison: DerivativeComparison) -> bool:
    """Whether finite differences contradict the reference, so that JAX has its own convention."""
    traced = comparison.traced
    if traced.reference is None:
        return False
    plain = traced.with_jaxprs(traced.forward, traced.reference)
    probe = dataclasses.replace(comparison.probe, kind="generic")
    return DerivativeComparison(plain, probe, comparison.rng).mismatch() is not None
