"""Deciding whether Ferrax's results for a program are right.

An element of a result is accepted if it is within a bound of JAX's in float64, or of JAX's in the
program's own dtypes. The bound is measured, for each element, and is the sum of:

- a few roundings of the largest element of its array, and more for long sums;
- the error that float64 itself has in the slope of a saturated function;
- twice the largest change of the float64 result when every step is rounded, in many ways;
- twice the error of JAX in the program's dtypes, here and at inputs a few roundings away;
- for a gradient of which JAX has no digit right, what underflow can lose;
- where JAX has no number, half of the digits of float32.

Each measurement only widens the bound, so measuring stops once everything is accepted. A slope that
is still not accepted, or that JAX does not give, is compared with finite differences.
"""

import collections
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from devices import refused_attention, unrounded_attention

import ferrax as fx
from generated.bounds import (
    BEYOND_CUDNN,
    BOTH_RAISE,
    BY_CUDNN,
    DIFFERENT,
    FAILED_STEP,
    IDENTICAL,
    MARGIN,
    NO_NUMBER,
    NO_REFERENCE,
    ROUNDINGS,
    Leaf,
    distance,
    largest_finite,
)
from generated.running import References, is_inexact, under_ferrax, widened

_NEARBY_INPUTS, _GRIDS = 8, 48
# A short sum of products of ordinary inputs reaches the first. Only lone elements pass the second.
_USUAL_FACTOR, _EXTREME = 16, 1e7
# Finite differences need a step that is far below the inputs and far above their last digit.
_STEP, _LARGEST_INPUT, _MOST_SLOPES = 2.0**-17, 2.0**10, 16


class Difference(NamedTuple):
    case: int
    kind: str
    detail: str


@dataclasses.dataclass
class Report:
    """The verdicts on one program. `verdicts` counts one for each array of each case's result."""

    seed: int
    fired: set = dataclasses.field(default_factory=set)
    verdicts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    differences: list = dataclasses.field(default_factory=list)


def _nearby(arguments, rng):
    """Inputs that are a few roundings smaller, so that nothing overflows. Ties remain."""

    def scaled(x):
        if not is_inexact(x):
            return x
        factor = 1 - float(jnp.finfo(x.dtype).eps) * rng.uniform(0, 2)
        return (widened(x) * factor).astype(x.dtype)

    return jax.tree.map(scaled, arguments)


def _jittered(arguments, rng, eps):
    """Inputs in float64, each element with a relative error of its own."""

    def moved(x):
        return x * (1 + eps * rng.uniform(-1, 1, x.shape)) if is_inexact(x) else x

    return jax.tree.map(moved, widened(arguments))


def _inexact_leaves(tree):
    return [x for x in jax.tree.leaves(tree) if is_inexact(x)]


def _paired(leaves, result):
    return zip(leaves, widened(_inexact_leaves(result)), strict=True)


def _measure(leaves, judged, references, arguments, rng):
    """Widens the bounds until they accept the `judged` leaves. Cheap measurements come first."""

    def is_accepted():
        return not any((leaf.is_open() & np.isfinite(leaf.wide)).any() for leaf in judged)

    def run_jax_nearby(run=references.narrow):
        if moved := run(_nearby(arguments, rng)).result:
            for leaf, x in _paired(leaves, moved):
                leaf.by_jax = np.maximum(leaf.by_jax, distance(x, leaf.narrow))
                leaf.may_overflow |= ~np.isfinite(x) & np.isfinite(leaf.narrow)

    for _ in range(_NEARBY_INPUTS):
        if all(leaf.is_sharp() for leaf in judged):
            return
        run_jax_nearby()
    for leaf, x in _paired(leaves, references.wide(arguments)):
        leaf.wide, leaf.by_jax = x, np.maximum(leaf.by_jax, distance(x, leaf.narrow))
    for variant in references.corrected:
        if not is_accepted():
            for leaf, x in _paired(leaves, variant(arguments)):
                leaf.alternatives.append(x)
    for _ in range(_GRIDS):
        if is_accepted():
            return
        run_jax_nearby()  # only this shows the rounding within a library's layer
        for leaf, x in _paired(leaves, references.rounded(arguments, rng.uniform(0.5, 1))):
            leaf.by_rounding = np.maximum(leaf.by_rounding, distance(x, leaf.wide))
            leaf.is_fragile |= ~np.isfinite(x)
    for _ in range(_NEARBY_INPUTS):
        if is_accepted():
            return
        run_jax_nearby(references.step_by_step)
    for leaf, x in _paired(leaves, references.underflowing(arguments)):
        leaf.alternatives.append(x)
    for leaf, x in _paired(leaves, references.overflowing(arguments)):
        leaf.needs_the_range = ~np.isclose(x, leaf.wide)
        is_lost = distance(leaf.narrow, leaf.wide) > np.abs(leaf.wide) / 2
        leaf.may_overflow |= is_lost & ~np.isfinite(x)
    # Where JAX overflows, the cotangent of a huge value underflows. A huge input then scales it up.
    largest = max(map(largest_finite, widened(_inexact_leaves(arguments))))
    for leaf in leaves:
        if leaf.param and distance(np.nan_to_num(leaf.narrow), leaf.wide).max() > leaf.size() / 2:
            leaf.by_rounding = leaf.by_rounding + leaf.smallest * largest * leaf.got.size**0.5


def _slope(loss, x):
    """The slope of a function of one number and its error, or NaN where it is not smooth."""
    far_left, left, middle, right, far_right = values = [loss(x + i * _STEP) for i in range(-2, 3)]
    slope = (right - left) / (2 * _STEP)
    cancelled = ROUNDINGS * np.finfo(float).eps * max(map(abs, values)) / _STEP
    truncated = abs(slope - (far_right - far_left) / (4 * _STEP))
    kink = abs(right - 2 * middle + left) / _STEP
    error = cancelled + truncated + kink
    is_smooth = np.isfinite(error) and error <= _STEP**0.5 * max(abs(slope), _STEP**0.5)
    return (slope, error) if is_smooth else (np.nan, 0)


def _take_finite_differences(leaf, whole_loss, arguments, rng):
    def slope_at(arguments, index):
        p, d = widened(arguments)

        def loss(x):
            changed = p[leaf.param].copy()
            changed[index] = x
            return whole_loss((p | {leaf.param: changed}, d))

        return _slope(loss, p[leaf.param][index])

    wanted = rng.permutation(np.argwhere(leaf.is_open() & np.isfinite(leaf.got)))
    for index in map(tuple, wanted[:_MOST_SLOPES]):
        leaf.slopes[index], leaf.slope_errors[index] = slope, _ = slope_at(arguments, index)
        for _ in range(_GRIDS):  # how far rounding the inputs moves the slope
            if np.isnan(slope) or leaf.matches_the_slope()[index]:
                break
            moved = slope_at(_jittered(arguments, rng, leaf.coarsest_eps), index)[0]
            leaf.slope_errors[index] = np.fmax(leaf.slope_errors[index], abs(moved - slope))
        if np.isfinite(slope) and not leaf.matches_the_slope()[index]:
            return


def _types(tree):
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)


def _is_identical(a, b):
    return np.array_equal(widened(a), widened(b), equal_nan=True)


def _error_of_float64(program, arguments):
    """JAX takes the slope of a saturated function from its value, as in 1 - tanh(x)^2. That leaves
    an absolute error of some roundings, times the factors before and after the function."""
    arrays = widened(arguments[0] | arguments[1])
    kinds = {name: each.kind for group in program.inputs.values() for name, each in group.items()}
    sizes = [np.abs(x) for name, x in arrays.items() if kinds[name] == "real"]
    factor = max(np.max(x, initial=_USUAL_FACTOR, where=x < _EXTREME) for x in sizes)
    return MARGIN * ROUNDINGS * np.finfo(float).eps * factor**2


def _depends_on_nan(references, arguments):
    """Whether a NaN reaches JAX's loss, or a comparison on the way to it. Ferrax may have a number
    for that NaN, and nothing after it is then comparable."""
    loss = jax.tree.leaves(references.wide(arguments))[0]
    numbers = (0.0, -0.75, 0.75)
    others = (jax.tree.leaves(references.without_nan(arguments, x))[0] for x in numbers)
    return not all(np.allclose(x, loss, rtol=1e-9, atol=0) for x in others)


def _depends_on_overflow(references, arguments, loss):
    """Whether a comparison drops a step that overflows in its own dtype, in JAX and in Ferrax. In
    float64 the program is then another function."""
    if not np.isfinite(loss.narrow):
        return False
    wide, overflowing = (references.loss(arguments, overflows) for overflows in (False, True))
    return all(abs(x - overflowing) < abs(x - wide) / 8 for x in (loss.got, loss.narrow))


def _shares_a_wrong_loss(loss):
    """Whether Ferrax has JAX's loss, which has no digit right, and not by rounding. An inner
    `jax.grad` that underflows does that. In float64 the program is then another function."""
    error = distance(loss.narrow, loss.wide)
    is_wrong = error > np.abs(loss.wide) / 2 + MARGIN * loss.by_rounding
    return (is_wrong & (np.abs(loss.got - loss.narrow) < error / 8)).any()


def _compared(program, references, arguments, got, narrow):
    """Yields a verdict for each array, and the kind and the numbers of a difference."""
    terms = max(x.size for x in jax.tree.leaves(arguments))
    rng, floor = np.random.default_rng(program.seed), _error_of_float64(program, arguments)
    ours = [(path, x) for path, x in jax.tree.leaves_with_path(got) if is_inexact(x)]
    theirs = _inexact_leaves(narrow) if narrow else [None] * len(ours)
    sizes = terms, floor, references.coarsest_eps()
    leaves = [Leaf(*a, b, *sizes) for a, b in zip(ours, theirs, strict=True)]
    largest_slope = max(largest_finite(leaf.got) for leaf in leaves if leaf.param)
    for leaf in leaves:
        leaf.largest_slope = largest_slope
        # In a step that fails under JAX, Ferrax may give NaN where JAX has a number.
        leaf.may_overflow |= bool(narrow) and not np.isfinite(leaves[0].narrow).all()
    has_no_loss = (~np.isfinite(leaves[0].got) & ~np.isfinite(leaves[0].narrow)).any()
    has_nan = any(np.isnan(x).any() for x in (leaves[0].got, *(leaf.narrow for leaf in leaves)))
    has_failed = narrow and has_no_loss and has_nan
    judged = [leaf for leaf in leaves if not (has_failed and leaf.param)]
    yield from [(FAILED_STEP, None)] * (len(leaves) - len(judged))
    if narrow:
        _measure(leaves, judged, references, arguments, rng)
    is_moderate = max(map(largest_finite, widened(_inexact_leaves(arguments)))) <= _LARGEST_INPUT
    is_open = program.is_calculus and any(leaf.is_open().any() for leaf in judged)
    overflows = is_open and _depends_on_overflow(references, arguments, leaves[0])
    loss = functools.partial(references.loss, overflows=overflows)
    for leaf in judged:
        if overflows:
            leaf.wide = np.full_like(leaf.wide, np.nan)
        if leaf.param and not np.iscomplexobj(leaf.got) and program.is_calculus and is_moderate:
            _take_finite_differences(leaf, loss, arguments, rng)
        verdict, wrong = leaf.verdict()
        if verdict == DIFFERENT and narrow:
            is_moot = _shares_a_wrong_loss(leaves[0]) or _depends_on_nan(references, arguments)
            verdict = NO_REFERENCE if is_moot else verdict
        yield verdict, leaf.describe(wrong) if verdict == DIFFERENT else None


def _verdicts(program, ferrax, references, arguments):
    theirs, ours = references.narrow(arguments), ferrax(arguments)
    for warning in sorted(ours.warnings - theirs.warnings):
        yield DIFFERENT, ("a warning", warning)
    if ours.error:
        raised = f"{type(ours.error).__name__}: {ours.error}"[:400]
        yield (BOTH_RAISE, None) if theirs.error else (DIFFERENT, ("only Ferrax raises", raised))
        return
    got, narrow = ours.result, theirs.result
    if narrow and _types(got) != _types(narrow):
        yield DIFFERENT, ("other types", f"Ferrax {_types(got)}, JAX {_types(narrow)}")
    elif narrow and all(map(_is_identical, jax.tree.leaves(got), jax.tree.leaves(narrow))):
        yield from [(IDENTICAL, None)] * len(jax.tree.leaves(got))
    elif narrow and ferrax.fired(arguments) == set():
        pairs = zip(jax.tree.leaves(widened(got)), jax.tree.leaves(widened(narrow)), strict=True)
        largest = max(distance(a, b).max() for a, b in pairs)
        yield DIFFERENT, ("not JAX's bits, with no rewrite", f"by up to {largest:.6g}")
    else:
        for verdict, found in _compared(program, references, arguments, got, narrow):
            if found and theirs.error:
                found = "a wrong number where JAX raises", found[1]
            yield verdict, found


def _judged(program, value_and_grad):
    ferrax, references = under_ferrax(program, value_and_grad), References(program)
    report = Report(program.seed)
    with np.errstate(all="ignore"):
        for case in range(len(program.hazards)):
            verdicts = list(_verdicts(program, ferrax, references, program.arguments(case)))
            report.verdicts.update(verdict for verdict, _ in verdicts)
            report.differences += [Difference(case, *found) for _, found in verdicts if found]
    report.fired = ferrax.fired(program.arguments(0)) or set()
    return report


def _may_be_beyond_cudnn(program, differences):
    """cuDNN gives NaN for scores as low as a mask's fill. Such a program is judged without it."""
    cases = {each.case for each in differences}
    is_large = {program.hazards[i] for i in cases} <= {"huge", "extremes", "tails", "offset"}
    with_nan = {each.case for each in differences if each.kind == NO_NUMBER}
    return program.on_gpu and is_large and cases == with_nan


def judge(program, value_and_grad=fx.value_and_grad):
    """The report on a program. A difference counts only if it remains with XLA's optimizations.

    XLA computes a * b + c again in each kernel that reads it. Without optimizations only some of
    them fuse the multiply-add, so that even in JAX no element may be equal to the maximum.
    cuDNN's backward pass reads its rounded output, which leaves an error as large as a rounding of
    the terms that cancel. So a difference must also remain with a stand-in that does not.
    """
    report = _judged(program, value_and_grad)
    if report.differences and program.on_gpu and "attention" in report.fired:
        program, first = dataclasses.replace(program, cudnn=unrounded_attention), report
        report = _judged(program, value_and_grad)
        report.verdicts[BY_CUDNN] += len(report.differences) < len(first.differences)
    if report.differences and not program.eager:
        program = dataclasses.replace(program, optimized=True)
        report = _judged(program, value_and_grad)
    if report.differences and _may_be_beyond_cudnn(program, report.differences):
        report = _judged(dataclasses.replace(program, cudnn=refused_attention), value_and_grad)
        report.verdicts[BEYOND_CUDNN] += 1
    return report
