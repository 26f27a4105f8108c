"""The order of work for one call: screen the whole function, then try its rules one by one."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ferrax.graph.ir.jaxprs import CustomRule
from ferrax.verify.checks import _transforms
from ferrax.verify.checks._causes import likely_cause
from ferrax.verify.checks._precision import precision_loss
from ferrax.verify.checks._unit import Accused
from ferrax.verify.inputs._call_sites import Site, Sites
from ferrax.verify.inputs._custom_rules import is_declared, is_one_call
from ferrax.verify.numerics._comparison import Mismatch
from ferrax.verify.numerics._derivative import Trial
from ferrax.verify.numerics._traced import Probe, Subject
from ferrax.verify.report._finding import Finding

_SITES_PER_RULE = 2  # away from the example, a rule that is used in many places is tried in these
_DROWNED = (
    "the gradient seems wrong, but one rounding could change it as much, so nothing was compared. "
    "Look for a comparison of two values that are equal but for rounding"
)


class Investigation:
    """Gathers findings and warnings about a subject.

    A difference in the whole function is not yet a fault: at a kink, valid subgradients need not
    add up to one, and `stop_gradient` parts a gradient from finite differences on purpose. So a
    rule must also be wrong alone, on the inputs that it gets there.

    Args:
        targets: The rules under test.
        call: See `Accused`.
        believe_reference: The reference is a deliberate gradient, and not a derivative.
        own_reference: The user gave the reference, so the whole function must agree with it.
    """

    def __init__(
        self,
        subject: Subject,
        targets: Sequence[CustomRule],
        call: str | None,
        rng: np.random.Generator,
        *,
        believe_reference: bool = False,
        own_reference: bool = False,
    ) -> None:
        self.subject, self.targets, self.rng = subject, targets, rng
        self.whole = Accused(subject, targets[0] if len(targets) == 1 else None, call)
        self.believe_reference, self.own_reference = believe_reference, own_reference
        self.findings: dict[tuple[str | None, str], Finding] = {}
        self.warnings: list[str] = []
        self.confirmed = False  # some ordinary probe has shown agreement that means something
        self.reached = [False] * len(subject.names)  # which inputs have had a gradient
        self.probes = 0
        self._called: set[CustomRule] = set()

    @functools.cached_property
    def _sites(self) -> Sites | None:
        """`None` if the function is one rule, or if its rules cannot be taken aside."""
        if is_one_call(self.subject.forward) or "shard_map" in self.subject.primitives:
            return None
        return Sites(self.subject, self.targets)

    def run(
        self,
        probes: Iterable[Probe],
        *,
        formula: bool = True,
        precision: bool = True,
        once: bool = True,
    ) -> None:
        """The flags say what to check. `once` stands for the checks of `_transforms`."""
        ordinary = []
        for probe in probes:
            if self._settled or (probe.kind == "extreme" and self.subject.reference is None):
                continue
            self._parts_at = functools.cache(functools.partial(self._parts, probe))
            try:
                trial = Trial(self.subject, probe, self.rng)
            except Exception:
                if probe.kind == "example" or self.subject.precision == 2.0**-52:
                    raise
                continue  # a callback has refused the input, so that is outside the domain
            self.probes += 1
            if probe.typical and self.targets:
                self._parts_at(False)  # notes which rules are reached
            self.reached = [
                seen or bool(np.any(grad != 0))
                for seen, grad in zip(self.reached, trial.exact.rule.grads, strict=True)
            ]
            if probe.kind == "example":
                self._vet_example(trial)
            if probe.kind == "generic" and trial.informative:
                ordinary.append(probe)
            if formula:
                self._check_formula(trial)
            if precision and self.targets and not self.believe_reference:
                self._check_precision(trial)
        if once and ordinary and not self._settled:
            self._check_once(ordinary, formula)

    @property
    def untested(self) -> list[CustomRule]:
        """The rules in a branch that was never taken, or that no gradient goes through."""
        if self._sites is None or not self.probes:
            return []
        return [rule for rule in self.targets if rule not in self._called]

    @property
    def _settled(self) -> bool:
        wrong = {name for name, verdict in self.findings if verdict == "wrong"}
        return None in wrong or (bool(wrong) and wrong >= {rule.name for rule in self.targets})

    def _add(self, *results: Finding | str | None) -> None:
        for result in results:
            if isinstance(result, Finding):
                self.findings.setdefault((result.rule, result.verdict), result)
            elif result and result not in self.warnings:
                self.warnings.append(result)

    def _has(self, accused: Accused, *verdicts: str) -> bool:
        name = accused.rule and accused.rule.name
        return any((name, verdict) in self.findings for verdict in verdicts)

    def _parts(self, probe: Probe, everywhere: bool = False) -> list[tuple[Accused, Probe]]:
        """Each rule with the inputs that it gets at `probe`."""
        if self._sites is None:
            return [(self.whole, probe)]
        self._sites.visit(probe)
        self._called |= {site.rule for site in self._sites.all if site.calls}
        seen: collections.Counter[CustomRule] = collections.Counter()

        def wanted(site: Site) -> bool:
            seen[site.rule] += 1
            return everywhere or seen[site.rule] <= _SITES_PER_RULE

        return [
            (Accused(site.subject, site.rule), inner)
            for site in filter(wanted, self._sites.all)
            for inner in site.probes(probe, self.rng)
        ]

    def _trials(
        self, trial: Trial, everywhere: bool, *done: str
    ) -> Iterator[tuple[Accused, Trial]]:
        for accused, probe in self._parts_at(everywhere):
            if not self._has(accused, *done):
                whole = accused is self.whole
                yield accused, trial if whole else Trial(accused.subject, probe, self.rng)

    def _vet_example(self, trial: Trial) -> None:
        exact = trial.exact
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

    def _check_formula(self, trial: Trial) -> None:
        kind = trial.probe.kind
        if self.believe_reference:
            if kind in ("generic", "scaled") and (found := trial.departure()):
                message = "the gradient is not the intended one"
                self._add(
                    self.whole.about("wrong", message, found, likely_cause(self.subject, found))
                )
            elif trial.is_drowned(Trial.departure):
                self._add(self.whole.finding("inconclusive", _DROWNED))
            self.confirmed |= kind == "generic" and trial.informative
            return
        decided = True
        if kind != "extreme" and _transforms.forward_pass(self.whole, trial):
            for accused, inner in self._trials(trial, True, "wrong"):
                self._add(_transforms.forward_pass(accused, inner))
        if trial.suspect:
            everywhere = trial.probe.typical
            for accused, inner in self._trials(trial, everywhere, "wrong"):
                self._try(accused, inner)
                decided &= not inner.undecided
            if self.own_reference and self._sites and kind == "generic" and not self._settled:
                self._try(self.whole, trial)
        self.confirmed |= kind in ("example", "generic", "scaled") and decided and trial.informative

    def _try(self, accused: Accused, trial: Trial) -> None:
        found = trial.mismatch()
        if found is None:
            if not self._has(accused, "inconclusive") and trial.is_drowned(Trial.mismatch):
                self._add(accused.finding("inconclusive", _DROWNED))
            elif trial.overruled and trial.probe.kind == "generic":
                self._add(
                    "the reference disagrees, but finite differences show the rule to be right"
                )
        elif "while" in accused.subject.primitives and not found.probe.typical:
            self._add(
                "far from the example the rule differs, perhaps as its loop stops early there"
            )
        elif not (found.extreme and self._has(accused, "fragile")):
            self._add(self._conviction(accused, found))

    def _conviction(self, accused: Accused, found: Mismatch) -> Finding:
        if found.extreme:
            message = "the gradient is not the derivative at inputs of extreme size"
            return accused.about("fragile", message, found, "an epsilon or a clamp in the rule")
        message = "the gradient is not the derivative"
        if not np.isfinite(found.got):
            message = f"the gradient is {found.got} where the function has a finite slope"
        return accused.about("wrong", message, found, likely_cause(accused.subject, found))

    def _check_precision(self, trial: Trial) -> None:
        for accused, inner in self._trials(trial, False, "wrong", "fragile"):
            if found := precision_loss(inner):
                dtype = accused.subject.types[found.argument].dtype
                how = "loses all its digits" if np.isfinite(found.got) else f"gives {found.got}"
                message = f"the formula is right, but in {dtype} it {how}"
                cause = "cancellation, or an intermediate value that leaves the range"
                self._add(accused.about("fragile", message, found, cause))

    def _check_once(self, probes: Sequence[Probe], formula: bool) -> None:
        first, second = (self._parts(probe) for probe in (probes[0], probes[-1]))
        seen = set()
        for (accused, probe), (other, twin) in itertools.product(first, second):
            if other.subject is not accused.subject or accused.rule in seen:
                continue
            seen.add(accused.rule)
            results: list[Finding | str | None] = [_transforms.cotangent_dtypes(accused)]
            if formula and not any(results) and not self._has(accused, "wrong"):
                results += _transforms.under_vmap(accused, [probe, twin])
                if accused is self.whole and not (accused.rule and is_declared(accused.rule)):
                    results.append(_transforms.without_jit(accused, probe))
                if not self.believe_reference:
                    results += _transforms.second_order(accused, probe, self.rng)
            name = f"{accused.rule.name}: " if accused.rule else ""
            self._add(*(name + r if isinstance(r, str) else r for r in results))
