"""Running the checks at each probe: first on the whole function, then on each of its rules."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ferrax.graph.ir.jaxprs import CustomRule
from ferrax.verify.checks import _transforms
from ferrax.verify.checks._causes import likely_cause
from ferrax.verify.checks._precision import precision_loss
from ferrax.verify.checks._unit import UnitUnderTest
from ferrax.verify.inputs._call_sites import CallSite, CallSites
from ferrax.verify.inputs._custom_rules import is_declared, is_one_call
from ferrax.verify.numerics._comparison import Mismatch
from ferrax.verify.numerics._derivative import DerivativeComparison
from ferrax.verify.numerics._float64 import FLOAT64_EPSILON
from ferrax.verify.numerics._traced import Probe, TracedFunction
from ferrax.verify.report._finding import Finding

# A rule may be called in many places. It is tested at only this many of them, unless its forward
# pass differs from the function or its gradient differs near the example.
_SITES_PER_RULE = 2
_MASKED_BY_NOISE = (
    "the gradient seems wrong, but one rounding could change it as much, so nothing was compared. "
    "Look for a comparison of two values that are equal but for rounding"
)


class Runner:
    """Runs the checks on one function, and collects the findings and warnings.

    A difference in the gradient of the whole function is not yet an error. At a kink, the chain
    rule need not turn valid subgradients into a valid subgradient, and `stop_gradient` makes a
    gradient differ from finite differences on purpose. So a rule must also be wrong when it is
    tested alone, on the inputs that it gets inside the function.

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
        self.probes = 0
        self._called: set[CustomRule] = set()

    @functools.cached_property
    def _sites(self) -> CallSites | None:
        """`None` if the function is a single rule, or if `shard_map` hides its rules' inputs."""
        if is_one_call(self.traced.forward) or "shard_map" in self.traced.primitives:
            return None
        return CallSites(self.traced, self.targets)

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
            self._units_at = functools.cache(functools.partial(self._units, probe))
            try:
                comparison = DerivativeComparison(self.traced, probe, self.rng)
            except Exception:
                if probe.kind == "example" or self.traced.epsilon == FLOAT64_EPSILON:
                    raise
                continue  # a callback rejected the input, so it is outside the domain
            self.probes += 1
            if probe.like_example and self.targets:
                self._units_at(False)  # records which rules are called, for `untested`
            self.reached = [
                seen or bool(np.any(grad != 0))
                for seen, grad in zip(self.reached, comparison.exact.rule.grads, strict=True)
            ]
            if probe.kind == "example":
                self._check_example(comparison)
            if probe.kind == "generic" and comparison.informative:
                ordinary.append(probe)
            if formula:
                self._check_formula(comparison)
            if precision and self.targets and not self.surrogate:
                self._check_precision(comparison)
        if transforms and ordinary and not self._all_rules_wrong:
            self._check_transforms(ordinary, formula)

    @property
    def untested(self) -> list[CustomRule]:
        """The rules in a branch that was never taken, or that no gradient goes through."""
        if self._sites is None or not self.probes:
            return []
        return [rule for rule in self.targets if rule not in self._called]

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

    def _units(self, probe: Probe, all_sites: bool = False) -> list[tuple[UnitUnderTest, Probe]]:
        """Each rule alone, with the inputs that it gets when the function runs at `probe`."""
        if self._sites is None:
            return [(self.whole, probe)]
        self._sites.record_at(probe)
        self._called |= {site.rule for site in self._sites.all if site.calls}
        seen: collections.Counter[CustomRule] = collections.Counter()

        def wanted(site: CallSite) -> bool:
            seen[site.rule] += 1
            return all_sites or seen[site.rule] <= _SITES_PER_RULE

        return [
            (UnitUnderTest(site.traced, site.rule), inner)
            for site in filter(wanted, self._sites.all)
            for inner in site.probes(probe, self.rng)
        ]

    def _comparisons(
        self, comparison: DerivativeComparison, all_sites: bool, *skip_verdicts: str
    ) -> Iterator[tuple[UnitUnderTest, DerivativeComparison]]:
        """A comparison at the current probe for each rule that has none of `skip_verdicts` yet."""
        for unit, probe in self._units_at(all_sites):
            if not self._has(unit, *skip_verdicts):
                whole = unit is self.whole
                yield (
                    unit,
                    comparison if whole else DerivativeComparison(unit.traced, probe, self.rng),
                )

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
        self._add(Finding("inconclusive", reason))

    def _check_formula(self, comparison: DerivativeComparison) -> None:
        kind = comparison.probe.kind
        if self.surrogate:
            if kind in ("generic", "scaled") and (found := comparison.reference_mismatch()):
                message = "the gradient is not the intended one"
                self._add(
                    self.whole.mismatch_finding(
                        "wrong", message, found, likely_cause(self.traced, found)
                    )
                )
            elif comparison.is_masked_by_noise(DerivativeComparison.reference_mismatch):
                self._add(self.whole.finding("inconclusive", _MASKED_BY_NOISE))
            self.confirmed |= kind == "generic" and comparison.informative
            return
        decided = True
        # At other probes a plain body may overflow, or take another side of a jump.
        against_body = kind in ("example", "generic") and not self.user_reference
        forward_pass = functools.partial(_transforms.forward_pass, against_body=against_body)
        if kind != "extreme" and forward_pass(self.whole, comparison):
            for unit, inner in self._comparisons(comparison, True, "wrong"):
                self._add(forward_pass(unit, inner))
        if comparison.differs_from_reference:
            all_sites = comparison.probe.like_example
            for unit, inner in self._comparisons(comparison, all_sites, "wrong"):
                self._confirm(unit, inner)
                decided &= not inner.undecided
            if (
                self.user_reference
                and self._sites
                and kind == "generic"
                and not self._all_rules_wrong
            ):
                self._confirm(self.whole, comparison)
        self.confirmed |= (
            kind in ("example", "generic", "scaled") and decided and comparison.informative
        )

    def _confirm(self, unit: UnitUnderTest, comparison: DerivativeComparison) -> None:
        found = comparison.mismatch()
        if found is None:
            if not self._has(unit, "inconclusive") and comparison.is_masked_by_noise(
                DerivativeComparison.mismatch
            ):
                self._add(unit.finding("inconclusive", _MASKED_BY_NOISE))
            elif comparison.reference_refuted and comparison.probe.kind == "generic":
                self._add(
                    "the reference disagrees, but finite differences show the rule to be right"
                )
        elif "while" in unit.traced.primitives and not found.probe.like_example:
            self._add(
                "far from the example the rule differs, perhaps as its loop stops early there"
            )
        elif not (found.extreme and self._has(unit, "fragile")):
            self._add(self._finding_for(unit, found))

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

    def _check_precision(self, comparison: DerivativeComparison) -> None:
        for unit, inner in self._comparisons(comparison, False, "wrong", "fragile"):
            if found := precision_loss(inner):
                dtype = unit.traced.types[found.argument].dtype
                how = "loses all its digits" if np.isfinite(found.got) else f"gives {found.got}"
                message = f"the formula is right, but in {dtype} it {how}"
                cause = "cancellation, or an intermediate value that leaves the range"
                self._add(unit.mismatch_finding("fragile", message, found, cause))

    def _check_transforms(self, probes: Sequence[Probe], formula: bool) -> None:
        """Check each rule once. `vmap` needs two probes that reach the same call site."""
        first, second = (self._units(probe) for probe in (probes[0], probes[-1]))
        seen = set()
        for (unit, probe), (other, other_probe) in itertools.product(first, second):
            if other.traced is not unit.traced or unit.rule in seen:
                continue
            seen.add(unit.rule)
            results: list[Finding | str | None] = [_transforms.cotangent_dtypes(unit)]
            if formula and not any(results) and not self._has(unit, "wrong"):
                results += _transforms.under_vmap(unit, [probe, other_probe])
                if unit is self.whole and not (unit.rule and is_declared(unit.rule)):
                    results.append(_transforms.without_jit(unit, probe))
                if not self.surrogate:
                    results += _transforms.second_order(unit, probe, self.rng)
            name = f"{unit.rule.name}: " if unit.rule else ""
            self._add(*(name + r if isinstance(r, str) else r for r in results))
