"""Confirming the gradient of the whole function at the user's example.

The rules under test can all be right while that gradient is wrong. JAX's rule for `det` gives zeros
at some singular matrices, and the reference uses that rule too. So only finite differences count.
"""

import dataclasses

import numpy as np

from ferrax._util.text import readable
from ferrax.graph.ir.jaxprs import JAX
from ferrax.verify.checks._judge import Judge, stopping_short
from ferrax.verify.checks._solvers import Shortfall
from ferrax.verify.checks._structure import is_unreachable
from ferrax.verify.checks._trials import Trial, Trials
from ferrax.verify.checks._unit import UnitUnderTest
from ferrax.verify.inputs._call_sites import has_arbitrary_phase
from ferrax.verify.inputs._custom_rules import has_surrogate, outer_rules, stopped_gradients
from ferrax.verify.numerics._anchoring import stops
from ferrax.verify.numerics._comparison import Mismatch
from ferrax.verify.numerics._derivative import DerivativeComparison, along_ties
from ferrax.verify.numerics._differences import nudged
from ferrax.verify.numerics._honest_error import Expected, Reference
from ferrax.verify.numerics._traced import Arrays, max_abs
from ferrax.verify.report._finding import Finding

_MESSAGE = "at the example, the gradient of the whole function is not its derivative"
_AT_ONE_POINT = (
    "it is right beside the example, so a where, a max or a rule takes a special branch exactly "
    "there, as relu(x) - relu(-x) does at 0"
)
_POINTS_BESIDE = 16


def confirm_example(
    judge: Judge, whole: UnitUnderTest, comparison: DerivativeComparison, user_reference: bool
) -> None:
    """Add a finding if finite differences contradict the gradient at the example."""
    traced = whole.traced
    # These may change the gradient on purpose, which leaves only an error at this one point.
    deliberate = user_reference or any(map(has_surrogate, outer_rules(traced.forward)))
    found = comparison.mismatch() if deliberate else comparison.mismatch_without_reference()
    if found and not comparison.is_isolated(found):
        if deliberate:
            return
        find = DerivativeComparison.mismatch_without_reference
        comparison, found = comparison.respecting_stops(found, find)
        if found is None and not stopped_gradients(traced.forward):
            place = readable(stops(traced.forward)[0])
            judge.add(f"stop_gradient at {place} cuts part of the gradient")
    if found is None:
        return
    if culprits := _rules_at_fault(whole, comparison):
        judge.add(*culprits)
    else:
        judge.add(
            _without_a_culprit(judge, dataclasses.replace(whole, rule=None), comparison, found)
        )


def check_beside_example(
    whole: UnitUnderTest,
    reference: Reference,
    expected: Expected,
    results: Arrays,
    rng: np.random.Generator,
) -> Finding | None:
    """The same for a kernel, which is too coarse for finite differences.

    Its reference stands in: where that is continuous, and has one gradient at all points beside the
    example, this is the derivative.
    """
    probe, count = expected.probe, len(expected.probe.gs)

    def beside() -> Arrays:
        return reference.exact(*nudged(probe.xs, rng), *probe.gs)[0]

    def differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.abs(a - b) > 1e-3 * max_abs(a, b) + 1e-6 * max_abs(*first[count:])

    first = beside()
    jumps = [i for i, exact in enumerate(expected.exact) if differs(first[i], exact).any()]
    others = [beside() for _ in range(_POINTS_BESIDE)] if jumps and jumps[0] >= count else []
    for i in jumps if others else ():
        gap = np.abs(results[i] - first[i]) - np.abs(results[i] - expected.exact[i])
        bad = differs(first[i], expected.exact[i]) & (gap > 0)
        if bad.any() and not any(differs(first[i], other[i]).any() for other in others):
            index = tuple(map(int, np.argwhere(bad)[0]))
            found = Mismatch(probe, i - count, index, results[i][index], first[i][index])
            message = f"{_MESSAGE}, and nor is that of the reference"
            unit = dataclasses.replace(whole, rule=None)
            return unit.mismatch_finding("inconclusive", message, found, _AT_ONE_POINT)
    return None


def _rules_at_fault(whole: UnitUnderTest, comparison: DerivativeComparison) -> list[Finding]:
    """Test every call of every rule alone, also of those that are otherwise trusted."""
    rules = [rule for rule in outer_rules(whole.traced.forward) if not has_surrogate(rule)]
    judge = Judge(Trials(whole, rules, comparison.rng), comparison.rng)
    if not judge.trials.has_sites:
        return []
    judge.trials.move_to(comparison)
    for trial in judge.open(True, "wrong"):
        judge.confirm(trial)

    def named(finding: Finding) -> Finding:
        is_jax = (finding.location or "").startswith(JAX)
        whose = f"JAX's own rule for {finding.rule}" if is_jax else f"the rule of {finding.rule}"
        return dataclasses.replace(finding, message=f"{_MESSAGE}, as {whose} is wrong there")

    return [named(finding) for finding in judge.findings.values() if finding.verdict == "wrong"]


def _without_a_culprit(
    judge: Judge, whole: UnitUnderTest, comparison: DerivativeComparison, found: Mismatch
) -> Finding | str | None:
    rng, cause = comparison.rng, _AT_ONE_POINT
    if not comparison.is_isolated(found):
        # JAX's rules for cholesky and eigh take the matrix to stay symmetric.
        if _is_tied(found) and is_unreachable(
            comparison, found, (along_ties(found.probe.xs, rng) for _ in range(3))
        ):
            return "the gradient is the derivative only for changes that keep a symmetric input so"
        trial = Trial(whole, found.probe, rng, comparison)
        reviewed = judge.solvers(trial).review(found, rng)
        if isinstance(reviewed, Shortfall):
            return stopping_short(whole, found, reviewed)
        if (found := comparison.graded(reviewed)).slight:
            return None
        cause = "a convention of one of JAX's operations, or an argument of it that is untrue"
        if has_arbitrary_phase(whole.traced):
            cause = "an output with an arbitrary phase. Check a function that cancels the phase"
    message = f"{_MESSAGE}, and no rule was found to be at fault"
    return whole.mismatch_finding("inconclusive", message, found, cause)


def _is_tied(found: Mismatch) -> bool:
    x = np.abs(found.probe.xs[found.argument])
    return found.index is not None and int(np.sum(x == x[found.index])) > 1
