"""Running the checks at each probe: first on the whole function, then on each of its rules."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from ferrax.graph.ir.jaxprs import CustomRule, equations
from ferrax.verify.checks import _transforms
from ferrax.verify.checks._causes import likely_cause
from ferrax.verify.checks._precision import precision_loss
from ferrax.verify.checks._solvers import Shortfall, Solvers
from ferrax.verify.checks._structure import is_unreachable
from ferrax.verify.checks._trials import Trial, Trials
from ferrax.verify.checks._unit import UnitUnderTest
from ferrax.verify.inputs._custom_rules import is_declared
from ferrax.verify.numerics._comparison import Mismatch
from ferrax.verify.numerics._derivative import DerivativeComparison
from ferrax.verify.numerics._float64 import is_opaque
from ferrax.verify.numerics._traced import Probe, TracedFunction
from ferrax.verify.report import progress
from ferrax.verify.report._finding import Finding

_ORDINARY = ("example", "generic", "scaled")
_NOT_CONVERGED = (
    "its solver does not converge at some inputs far from the example, so those were left out"
)
_MASKED_BY_NOISE = (
    "the gradient seems wrong, but one rounding could change it as much, so nothing was compared. "
    "Look for a comparison of two values that are equal but for rounding"
)


class Runner:
    """Runs the checks on one function, and collects the findings and warnings.

    A difference in the gradient of the whole function is not yet an error. At a kink, the chain
    rule need not turn valid subgradients into a valid subgradient, and `stop_gradient` makes a
    gradient differ from finite differences on purpose. So a rule must also be wrong when it is
    tested alone, on the inputs that it gets inside the function. Nor does agreement of the whole
    clear a rule, as what follows it may discard its error. So each is always tested alone.

    Args:
        targets: The rules under test.
        source: See `UnitUnderTest`.
        surrogate: The reference defines an intended gradient, which is not the derivative.
        user_reference: The user gave the reference, so the whole function must agree with it.
    """

    def __init__(
        self,
        traced: TracedFunction,
        targets: Sequence[CustomRule],
        source: str | None,
        rng: np.random.Generator,
        *,
        surrogate: bool = False,
        user_reference: bool = False,
    ) -> None:
        self.traced, self.targets, self.rng = traced, targets, rng
        self.whole = UnitUnderTest(traced, targets[0] if len(targets) == 1 else None, source)
        self.surrogate, self.user_reference = surrogate, user_reference
        self.findings: dict[tuple[str | None, str], Finding] = {}
        self.warnings: list[str] = []
        self.confirmed = False  # whether any ordinary probe gave an informative comparison
        self.reached = [False] * len(traced.names)  # which inputs have had a nonzero gradient
        self.is_undefined = False  # whether there is no gradient to compare with at the example
        self.probes = 0
        self.trials = Trials(self.whole, targets, rng)
        self.exercised: set[Hashable] = set()  # the variants of the rules that were compared
        self._solvers: dict[TracedFunction, Solvers] = {}

    def run(
        self,
        probes: Iterable[Probe],
        *,
        formula: bool = True,
        precision: bool = True,
        transforms: bool = True,
    ) -> None:
        """Check the function at each probe, until every rule is known to be wrong.

        Args:
            formula: Check in float64 that the gradient is the right one.
            precision: Check that it stays accurate in its own dtype.
            transforms: Afterwards, check its dtype, `vmap`, `jit` and the second derivative once.
        """
        ordinary = []
        for probe in probes:
            if self._all_rules_wrong or (probe.kind == "extreme" and self.traced.reference is None):
                continue
            try:
                comparison = DerivativeComparison(self.traced, probe, self.rng)
            except Exception as error:
                if probe.kind == "example" or not any(map(is_opaque, equations(self.traced.rule))):
                    raise
                self._check_refusal(probe, error)
                continue
            self.probes += 1
            self.trials.move_to(comparison)
            self.reached = [
                seen or bool(np.any(grad != 0))
                for seen, grad in zip(self.reached, comparison.exact.rule.grads, strict=True)
            ]
            if probe.kind == "example":
                self._check_example(comparison)
            if probe.kind == "generic" and comparison.informative:
                ordinary.append(probe)
            if formula and self.surrogate:
                self._check_intended_gradient(comparison)
            elif formula:
                self._check_formula(comparison)
            if precision and self.targets and not self.surrogate:
                self._check_precision()
        if transforms and ordinary and not self._all_rules_wrong:
            progress.doing("vmap and the second derivative")
            self._check_transforms(ordinary, formula)

    @property
    def _any_rule_wrong(self) -> bool:
        return any(verdict == "wrong" for _, verdict in self.findings)

    @property
    def _all_rules_wrong(self) -> bool:
        wrong = {name for name, verdict in self.findings if verdict == "wrong"}
        return None in wrong or (bool(wrong) and wrong >= {rule.name for rule in self.targets})

    def _add(self, *results: Finding | str | None) -> None:
        """Keep the first finding of each verdict for each rule. A string is a warning."""
        for result in results:
            if isinstance(result, Finding):
                self.findings.setdefault((result.rule, result.verdict), result)
            elif result and result not in self.warnings:
                self.warnings.append(result)

    def _has(self, unit: UnitUnderTest, *verdicts: str) -> bool:
        name = unit.rule and unit.rule.name
        return any((name, verdict) in self.findings for verdict in verdicts)

    def _open(self, every_site: bool, *settled: str) -> Iterator[Trial]:
        """The trials at the current probe of each rule that has none of these verdicts yet."""
        return (t for t in self.trials.current(every_site) if not self._has(t.unit, *settled))

    def _solvers_of(self, trial: Trial) -> Solvers:
        traced = trial.unit.traced
        if traced not in self._solvers:
            self._solvers[traced] = Solvers(traced, self.trials.examples.get(traced, trial.probe))
        return self._solvers[traced]

    def _check_refusal(self, probe: Probe, error: Exception) -> None:
        """A callback may reject an input as outside its domain, but not in the gradient alone."""
        try:
            values = self.traced.values(probe)
        except Exception:  # the user's callback may raise anything
            return
        if probe.kind in _ORDINARY and all(np.isfinite(y).all() for y in values):
            message = (
                f"the gradient raises where the function does not ({_transforms.brief(error)})"
            )
            inputs = dict(zip(self.traced.names, probe.xs, strict=True))
            self._add(self.whole.finding("wrong", message, inputs=inputs))

    def _check_example(self, comparison: DerivativeComparison) -> None:
        exact = comparison.exact
        if any(np.isnan(y).any() for y in exact.ys):
            reason = "the function gives NaN at the example. Pass an example inside its domain"
        elif exact.reference and any(
            np.any(np.isnan(a) & np.isnan(b))
            for a, b in zip(exact.rule.grads, exact.reference.grads, strict=True)
        ):
            reason = "the gradient is NaN at the example, with the rules and without them"
        else:
            return
        self.is_undefined = True
        self._add(Finding("inconclusive", reason))

    def _check_intended_gradient(self, comparison: DerivativeComparison) -> None:
        kind = comparison.probe.kind
        if kind in ("generic", "scaled") and (found := comparison.reference_mismatch()):
            message, cause = (
                "the gradient is not the intended one",
                likely_cause(self.traced, found),
            )
            self._add(self.whole.mismatch_finding("wrong", message, found, cause))
        elif comparison.is_masked_by_noise(DerivativeComparison.reference_mismatch):
            self._add(self.whole.finding("inconclusive", _MASKED_BY_NOISE))
        self.confirmed |= kind == "generic" and comparison.informative
        if kind in ("generic", "scaled") and comparison.informative:
            self.exercised |= {trial.variant for trial in self.trials.current(False)}

    def _check_formula(self, comparison: DerivativeComparison) -> None:
        probe, differs = comparison.probe, comparison.differs_from_reference
        # At other probes a plain body may overflow, or take another side of a jump.
        against_body = probe.like_example and not self.user_reference
        forward_pass = functools.partial(_transforms.forward_pass, against_body=against_body)
        if probe.kind != "extreme" and forward_pass(self.whole, comparison):
            for trial in self._open(True, "wrong"):
                self._add(forward_pass(trial.unit, trial.comparison))
        decided = True
        for trial in self._open(differs and probe.like_example, "wrong"):
            # Agreeing with a user's reference is enough, as it may hold a deliberate rule too.
            compared = self._confirm(trial) if differs or not self.user_reference else True
            decided &= compared
            if probe.kind in _ORDINARY and compared and trial.comparison.informative:
                self.exercised.add(trial.variant)
        if differs and self.trials.has_sites and not self._all_rules_wrong:
            self._explain_the_whole(comparison)
        self.confirmed |= probe.kind in _ORDINARY and decided and comparison.informative

    def _explain_the_whole(self, comparison: DerivativeComparison) -> None:
        """Follow up a difference in the whole gradient that no rule has accounted for so far.

        Not every call of a rule has been tested alone, as a loop may make thousands.
        """
        whole, kind = (
            Trial(self.whole, comparison.probe, self.rng, comparison),
            comparison.probe.kind,
        )
        if self.user_reference and kind == "generic":
            self._confirm(whole)
            return
        reference = comparison.exact.reference
        if reference is None or kind not in ("generic", "scaled") or self._any_rule_wrong:
            return
        if not self.trials.leaves_calls_out or not comparison.reference_mismatch():
            return
        found = comparison.mismatch()
        if found is None or found.index is None or not np.isfinite(found.got):
            return
        # A stop_gradient makes the reference differ from finite differences as well.
        if np.isclose(reference.grads[found.argument][found.index], found.expected, 1e-3, 0):
            for trial in self._open(True, "wrong"):
                self._confirm(trial)
            if not self._any_rule_wrong:
                self._confirm(whole)

    def _confirm(self, trial: Trial) -> bool:
        """Add what finite differences say about a trial. Returns whether they could decide."""
        unit, comparison = trial.unit, trial.comparison
        found = comparison.mismatch()
        if found is None:
            if not self._has(unit, "inconclusive") and comparison.is_masked_by_noise(
                DerivativeComparison.mismatch
            ):
                self._add(
                    self._unless_unconverged(trial, unit.finding("inconclusive", _MASKED_BY_NOISE))
                )
            elif comparison.reference_refuted and comparison.probe.kind == "generic":
                self._add(
                    "the reference disagrees, but finite differences show the rule to be right"
                )
            return not comparison.undecided
        if found.extreme and self._has(unit, "fragile"):
            return True
        if whole := self.trials.in_context(trial):
            return self._confirm(whole)
        if trial.site and is_unreachable(comparison, found, self.trials.directions(trial)):
            self._add(
                f"{trial.site.rule.name} is the derivative only along the changes of its inputs "
                "that this function can make"
            )
            return True
        reviewed = self._solvers_of(trial).review(found, self.rng)
        if isinstance(reviewed, Shortfall):
            self._add(self._stopping_short(unit, found, reviewed))
            return reviewed.where is None
        self._add(self._finding_for(unit, reviewed))
        return True

    def _unless_unconverged(self, trial: Trial, finding: Finding) -> Finding | str:
        """A solver that has not converged may be chaotic, so that every rounding matters."""
        if not trial.probe.like_example and self._solvers_of(trial).shortfall(trial.probe).where:
            return _NOT_CONVERGED
        return finding

    def _stopping_short(
        self, unit: UnitUnderTest, found: Mismatch, shortfall: Shortfall
    ) -> Finding | str | None:
        if not found.probe.like_example:
            return shortfall.where and _NOT_CONVERGED
        advice = "Allow it more steps, or a smaller tolerance"
        if shortfall.where == "backward":
            cause = f"the solver in the backward pass stops short of its answer. {advice}"
            return unit.mismatch_finding(
                "wrong", "the gradient is not the derivative", found, cause
            )
        message = "the solver stops short of its answer near the example, so the rule differs"
        return shortfall.where and unit.mismatch_finding("inconclusive", message, found, advice)

    def _finding_for(self, unit: UnitUnderTest, found: Mismatch) -> Finding:
        if found.extreme:
            message = "the gradient is not the derivative at inputs of extreme size"
            return unit.mismatch_finding(
                "fragile", message, found, "an epsilon or a clamp in the rule"
            )
        message = "the gradient is not the derivative"
        if not np.isfinite(found.got):
            message = f"the gradient is {found.got} where the function has a finite slope"
        return unit.mismatch_finding("wrong", message, found, likely_cause(unit.traced, found))

    def _check_precision(self) -> None:
        for trial in self._open(False, "wrong", "fragile"):
            if found := precision_loss(trial.comparison):
                dtype = trial.unit.traced.types[found.argument].dtype
                how = "loses all its digits" if np.isfinite(found.got) else f"gives {found.got}"
                message = f"the formula is right, but in {dtype} it {how}"
                cause = "cancellation, or an intermediate value that leaves the range"
                finding = trial.unit.mismatch_finding("fragile", message, found, cause)
                self._add(self._unless_unconverged(trial, finding))

    def _check_transforms(self, probes: Sequence[Probe], formula: bool) -> None:
        """Check each rule once. `vmap` needs two probes that reach the same call site."""

        @functools.cache
        def whole_is_right_twice() -> bool:
            return not any(_transforms.second_order(self.whole, probes[0], self.rng))

        first, second = (self.trials.at(probe) for probe in (probes[0], probes[-1]))
        seen = set()
        for trial, other in itertools.product(first, second):
            unit, probe = trial.unit, trial.probe
            if other.unit.traced is not unit.traced or trial.variant in seen:
                continue
            seen.add(trial.variant)
            results: list[Finding | str | None] = [_transforms.cotangent_dtypes(unit)]
            if formula and not any(results) and not self._has(unit, "wrong"):
                results += _transforms.under_vmap(unit, [probe, other.probe])
                if unit is self.whole and not (unit.rule and is_declared(unit.rule)):
                    results.append(_transforms.without_jit(unit, probe))
                if not self.surrogate:
                    # Alone, a rule is also moved in directions that the function never takes.
                    harmless = whole_is_right_twice if trial.site else lambda: False
                    results += _transforms.second_order(unit, probe, self.rng, harmless)
            name = f"{unit.rule.name}: " if unit.rule else ""
            self._add(*(name + r if isinstance(r, str) else r for r in results))
