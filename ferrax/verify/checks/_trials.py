"""Choosing which calls of which rules to test alone, at each probe of the whole function."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from ferrax.graph.ir.jaxprs import CustomRule, equations
from ferrax.verify.checks._unit import UnitUnderTest
from ferrax.verify.inputs._call_sites import CallSite, CallSites
from ferrax.verify.inputs._custom_rules import is_one_call, is_transparent
from ferrax.verify.numerics._derivative import DerivativeComparison
from ferrax.verify.numerics._traced import Arrays, Probe, TracedFunction

# A rule may be called in many places, and each costs a compilation. It is tested at this many of
# them, and at the others only if the whole function differs from its reference.
_SITES_PER_RULE = 2


class Trial:
    """One rule alone, at the inputs of one of its calls. Or else the whole function at a probe.

    Attributes:
        variant: The `CallSite.variant` that it tests, if the function is more than one rule.
        site: Where the function calls the rule. `None` for the whole function.
        call: The position of this call among those that the site recorded.
        alone: For the whole function in place of a rule that has a gauge, that rule alone.
    """

    def __init__(
        self,
        unit: UnitUnderTest,
        probe: Probe,
        rng: np.random.Generator,
        comparison: DerivativeComparison | None = None,
        variant: Hashable = None,
        site: CallSite | None = None,
        call: int = 0,
    ) -> None:
        self.unit, self.probe, self.site, self.call = unit, probe, site, call
        self.variant, self._rng, self._comparison = variant, rng, comparison
        self.alone: Trial | None = None

    @functools.cached_property
    def comparison(self) -> DerivativeComparison:
        return self._comparison or DerivativeComparison(self.unit.traced, self.probe, self._rng)


class Trials:
    """The trials of a function's rules.

    Attributes:
        examples: For the function and each of its call sites, the latest probe like the example.
    """

    def __init__(
        self, whole: UnitUnderTest, targets: Sequence[CustomRule], rng: np.random.Generator
    ) -> None:
        self._whole, self._targets, self._rng = whole, targets, rng
        self._not_alone: set[CallSite | None] = set()  # these raise if they run alone
        self._gauged: set[CallSite | None] = set()
        self.examples: dict[TracedFunction, Probe] = {}

    @functools.cached_property
    def _sites(self) -> CallSites | None:
        """`None` if the function is a single rule, or if the inputs of its rules are hidden."""
        traced = self._whole.traced
        if not traced.has_jaxprs or is_one_call(traced.forward) or "shard_map" in traced.primitives:
            return None
        return CallSites(traced, self._targets)

    @property
    def traced(self) -> TracedFunction:
        return self._whole.traced

    @property
    def has_sites(self) -> bool:
        return self._sites is not None

    @property
    def variants(self) -> dict[Hashable, CustomRule]:
        """The rules that a gradient can go through, by `CallSite.variant`."""
        return {site.variant: site.rule for site in self._sites.all} if self._sites else {}

    @property
    def without_gradient(self) -> list[CustomRule]:
        """The rules that no gradient can go through, at any input."""
        return [r for r in self._targets if self._sites and r not in self.variants.values()]

    @property
    def leaves_calls_out(self) -> bool:
        """Whether a rule is called in a loop, or in more places than are usually tested."""
        places = (
            collections.Counter(site.variant for site in self._sites.all) if self._sites else {}
        )
        in_a_loop = "scan" in self._whole.traced.primitives
        return in_a_loop or any(count > _SITES_PER_RULE for count in places.values())

    def reached(self, probes: Iterable[Probe]) -> set[Hashable]:
        """The variants that the function calls at any of some probes."""
        steps = equations(self._whole.traced.forward, is_transparent)
        if all(equation.primitive.name != "cond" for equation in steps):
            return set(self.variants)
        return {trial.variant for probe in probes for trial in self.at(probe)}

    def move_to(self, comparison: DerivativeComparison) -> None:
        """Make the probe of a comparison of the whole function the current one."""
        self._comparison = comparison
        self._current: dict[bool, list[Trial]] = {}
        if comparison.probe.like_example:
            self.examples[self._whole.traced] = comparison.probe

    def current(self, every_site: bool) -> list[Trial]:
        probe = self._comparison.probe
        if self._sites is None:
            return [Trial(self._whole, probe, self._rng, self._comparison)]
        if every_site not in self._current:
            self._current[every_site] = list(map(self._runnable, self._at(probe, every_site)))
        return self._current[every_site]

    def at(self, probe: Probe) -> list[Trial]:
        """Each rule alone, with the inputs that it gets when the function runs at `probe`."""
        return [trial for trial in self._at(probe, False) if trial.site not in self._not_alone]

    def _at(self, probe: Probe, every_site: bool) -> list[Trial]:
        if self._sites is None:
            return [Trial(self._whole, probe, self._rng)]
        if self._sites.all:
            self._sites.record_at(probe)
        seen: collections.Counter[Hashable] = collections.Counter()
        trials = []
        for site in (site for site in self._sites.all if site.calls):
            seen[site.variant] += 1
            if every_site or seen[site.variant] <= _SITES_PER_RULE:
                unit = UnitUnderTest(site.traced, site.rule)
                for call, inner in site.probes(probe, self._rng).items():
                    trials.append(Trial(unit, inner, self._rng, None, site.variant, site, call))
                    if probe.like_example:
                        self.examples[site.traced] = inner
        return trials

    def in_context(self, trial: Trial) -> Trial | None:
        """The whole function in the name of a trial's rule, if the rule makes no sense alone."""
        probe = self._comparison.probe
        hidden = self._sites and trial.site and self._sites.has_hidden_inputs(trial.site, probe)
        return self.as_whole(trial) if hidden else None

    def as_whole(self, trial: Trial) -> Trial:
        """The whole function at the current probe, in the name of a trial's rule."""
        unit = dataclasses.replace(self._whole, rule=trial.unit.rule)
        whole = Trial(unit, self._comparison.probe, self._rng, self._comparison, trial.variant)
        whole.alone = trial if trial.site in self._gauged else None
        return whole

    def keep_in_context(self, site: CallSite) -> None:
        """From the next probe on, give a site only the cotangents that the function gives it."""
        self._gauged.add(site)

    def _runnable(self, trial: Trial) -> Trial:
        """A rule may refuse to run alone, as one does that asserts its cotangent to be 0."""
        if trial.site in self._gauged | self._not_alone:
            return self.as_whole(trial)
        try:
            refuses = trial.comparison.exact.rule.error is not None
        except Exception:  # the rule may raise anything
            refuses = True
        if refuses:
            self._not_alone.add(trial.site)
        return self.as_whole(trial) if refuses else trial

    def directions(self, trial: Trial) -> Iterator[Arrays]:
        """Directions in which the function can move the inputs of a trial at the current probe."""
        assert self._sites
        assert trial.site
        return self._sites.directions(trial.site, trial.call, self._comparison.probe, self._rng)
