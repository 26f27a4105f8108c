"""Confirming the gradient of the whole function at the user's example.

The rules under test can all be right while that gradient is wrong. JAX's rule for `det` gives zeros
at some singular matrices, and the reference uses that rule too. So only finite differences count.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from ferrax._util.text import readable
from ferrax.graph.ir.jaxprs import JAX, equations, literals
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
_NO_CULPRIT = f"{_MESSAGE}, and no rule was found to be at fault"
_POINTS_BESIDE = 16
_LARGE_FILL = 1e4


def confirm_example(
    judge: Judge, whole: UnitUnderTest, comparison: DerivativeComparison, user_reference: bool
) -> None:
    """Add a finding if finite differences contradict the gradient at the example."""
    unnamed, traced = dataclasses.replace(whole, rule=None), whole.traced
    if found := comparison.isolated_mismatch():
        finding = unnamed.mismatch_finding("inconclusive", _NO_CULPRIT, found, _AT_ONE_POINT)
        judge.add(*_rules_at_fault(whole, comparison) or [finding])
        return
    # These may change the gradient on purpose. So does the sampler of the gamma distribution.
    has_gamma = "random_gamma" in traced.primitives
    if user_reference or has_gamma or any(map(has_surrogate, outer_rules(traced.forward))):
        return
    find = DerivativeComparison.mismatch_without_reference
    if (found := find(comparison)) is None:
        # Behind straight-through rounding the function is flat, as a lost gradient says too.
        if stopped_gradients(traced.forward) and find(next(comparison.anchored())):
            judge.add(*_rules_at_fault(whole, comparison))
        return
    comparison, found = comparison.respecting_stops(found, find)
    if found is None:
        if not stopped_gradients(traced.forward):
            place = readable(stops(traced.forward)[0])
            judge.add(f"stop_gradient at {place} cuts part of the gradient")
    elif _has_a_large_fill(comparison):
        judge.add(
            "finite differences of the whole function are lost in a large number, such as a "
            "mask's fill, so only its rules were confirmed"
        )
    elif culprits := _rules_at_fault(whole, comparison):
        judge.add(*culprits)
    else:
        judge.add(_without_a_culprit(judge, unnamed, comparison, found))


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
    rng = comparison.rng
    # JAX's rules for cholesky and eigh take the matrix to stay symmetric.
    directions = (along_ties(found.probe.xs, rng) for _ in range(3))
    if _is_tied(found) and is_unreachable(comparison, found, directions, whole.traced):
        return "the gradient is the derivative only for changes that keep a symmetric input so"
    reviewed = judge.solvers(Trial(whole, found.probe, rng, comparison)).review(found, rng)
    if isinstance(reviewed, Shortfall):
        return stopping_short(whole, found, reviewed)
    if (found := comparison.graded(reviewed)).slight:
        return None
    cause = "a convention of one of JAX's operations, or an argument of it that is untrue"
    if has_arbitrary_phase(whole.traced):
        cause = "an output with an arbitrary phase. Check a function that cancels the phase"
    return whole.mismatch_finding("inconclusive", _NO_CULPRIT, found, cause)


def _has_a_large_fill(comparison: DerivativeComparison) -> bool:
    """Whether a constant or an input is so large that a short step is lost when added to it."""
    forward = comparison.traced.forward
    constants = [*forward.consts, *(x for e in equations(forward) for x in literals(e))]
    floats = [x for x in map(jnp.asarray, constants) if jnp.issubdtype(x.dtype, jnp.floating)]
    return max_abs(*comparison.probe.xs, *(np.asarray(x, float) for x in floats)) >= _LARGE_FILL


def _is_tied(found: Mismatch) -> bool:
    x = np.abs(found.probe.xs[found.argument])
    return found.index is not None and int(np.sum(x == x[found.index])) > 1
