"""Checks beyond the first derivative: the forward pass, dtypes, jit, vmap and second order."""

import dataclasses
import itertools
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ferrax.graph.ir.jaxprs import equations
from ferrax.verify.checks._solvers import Shortfall, Solvers
from ferrax.verify.checks._unit import UnitUnderTest
from ferrax.verify.inputs._search import cotangents
from ferrax.verify.numerics._comparison import ABSOLUTE_TOLERANCE, NOISE_MARGIN
from ferrax.verify.numerics._derivative import DerivativeComparison
from ferrax.verify.numerics._float64 import Float64Interpreter, Program
from ferrax.verify.numerics._traced import (
    Arrays,
    Evaluation,
    Probe,
    TracedFunction,
    finfo,
    max_abs,
    pullback_of,
)
from ferrax.verify.report._finding import Finding


def brief(error: BaseException) -> str:
    """The type of an error and the first paragraph of its message.

    XLA reports an error in a callback as a traceback in a message of its own, so that is unwrapped.
    """
    text = f"{type(error).__name__}: {str(error).strip()}"
    if "Traceback (most recent call last)" in text:
        lines = text.rpartition("Traceback (most recent call last)")[2].splitlines()[1:]
        text = "\n".join(itertools.dropwhile(lambda line: line[:1] in ("", " "), lines)) or text
    return textwrap.shorten(re.split(r"\n[\sA-Z]|(?<=\.)\n", text)[0], 400, placeholder=" ...")


def forward_pass(
    unit: UnitUnderTest, comparison: DerivativeComparison, *, against_body: bool
) -> Finding | None:
    """The forward rule must give the function's value, or the value changes under `grad`.

    A declared op computes its value with its forward pass even outside `grad`. `against_body`
    therefore takes the expected value from the reference, in which each op is its plain body.
    """

    def expected(run: Evaluation) -> Arrays:
        return run.reference.ys if against_body and run.reference else run.ys

    pairs = zip(comparison.exact.rule.ys, expected(comparison.exact), strict=True)
    for k, (got, want) in enumerate(pairs):
        slack = (
            comparison.traced.tolerance * (np.abs(want) + max_abs(want) / 100) + ABSOLUTE_TOLERANCE
        )
        gap = np.where(np.isfinite(want), np.abs(got - want), 0)
        if not np.all(gap <= slack, where=np.isfinite(want)):
            noise = expected(comparison.noise)[k] + comparison.noise.rule.ys[k]
            bad = np.isfinite(want) & (np.isnan(got) | (gap > slack + NOISE_MARGIN * noise))
            if bad.any():
                index = tuple(map(int, np.argwhere(bad)[0]))
                return unit.value_finding(comparison.probe, k, index, got[index], want[index])
    return None


def cotangent_dtypes(unit: UnitUnderTest) -> Finding | None:
    traced = unit.traced
    grads = traced.rule.out_avals[-len(traced.types) :]
    for name, grad, like in zip(traced.names, grads, traced.types, strict=True):
        if grad.dtype != like.dtype:
            return unit.finding(
                "wrong",
                f"the gradient is {grad.dtype}, but the argument is {like.dtype}",
                argument=name,
                cause="a missing .astype: JAX accepts this here, and fails on it inside scan",
            )
    return None


def _differ(got: Arrays, want: Arrays, tolerance: float) -> bool:
    return any(
        np.any(np.abs(a - b) > tolerance * max_abs(*want) + 1e-30)
        for a, b in zip(got, want, strict=True)
    )


def without_jit(unit: UnitUnderTest, probe: Probe) -> Finding | None:
    """The eager gradient must match the compiled one.

    All other checks run traced programs, and Python state can make an eager call differ from those.
    """
    traced = unit.traced
    eager, jitted = traced.without_jit(probe).grads, traced.in_working_precision(probe).grads
    tolerance = max(finfo(like)[0] for like in traced.types) ** 0.5 * 4
    # Rounding is ruled out as the cause only if the compiled result is close to the float64 one.
    accurate = not _differ(jitted, traced.evaluate(probe).rule.grads, tolerance / 100)
    if (
        accurate
        and all(np.isfinite(x).all() for x in eager)
        and _differ(eager, jitted, 10 * tolerance)
    ):
        return unit.finding("wrong", "the gradient is not the same with and without jit")
    return None


def batched_pullback(traced: TracedFunction, count: int) -> Any:
    """The jaxpr of the pullback of the function under `vmap`."""

    def batched(xs: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
        return jax.vmap(traced.fn, (0, None))(xs, rest)

    xs, gs = (
        [jax.ShapeDtypeStruct((count, *like.shape), like.dtype) for like in types]
        for types in (traced.types, traced.output_types)
    )
    return jax.make_jaxpr(pullback_of(batched))(xs, traced.rest_types, gs)


def stacked(probes: Sequence[Probe]) -> list[Any]:
    """The arguments of `batched_pullback`."""
    xs, gs = (
        [np.stack(arrays) for arrays in zip(*(getattr(p, field) for p in probes), strict=True)]
        for field in ("xs", "gs")
    )
    return [*xs, *probes[0].rest, *gs]


def has_own_batching(traced: TracedFunction) -> bool:
    """Whether the user chose how something is batched. JAX's own primitives batch correctly."""
    used = {equation.primitive.name for equation in equations(traced.rule)}
    return bool(used & {"pure_callback", "ffi_call", "custom_vmap_call"})


def batching_fault(unit: UnitUnderTest) -> Finding:
    return unit.finding(
        "wrong",
        "under vmap the gradient is not that of each example alone",
        cause="a callback's vmap_method, or a custom_vmap rule",
    )


def under_vmap(unit: UnitUnderTest, probes: Sequence[Probe]) -> Iterator[Finding | str]:
    """The batched gradient must equal that of each probe alone. A failure to batch only warns."""
    traced = unit.traced
    try:
        jaxpr = batched_pullback(traced, len(probes))
    except Exception as error:  # the user's rule or a primitive in it may raise anything
        yield f"it does not work under vmap ({brief(error)})"
        return
    if not has_own_batching(traced):
        return
    got = Program((jaxpr, Float64Interpreter()))(*stacked(probes))[0][-len(traced.types) :]
    for k, probe in enumerate(probes):
        alone = traced.evaluate(Probe(probe.kind, probe.xs, probe.gs, probes[0].rest)).rule.grads
        if _differ([x[k] for x in got], alone, traced.tolerance):
            yield batching_fault(unit)
            return


def second_order(
    unit: UnitUnderTest,
    probe: Probe,
    rng: np.random.Generator,
    is_harmless: Callable[[], bool] = lambda: False,
) -> Iterator[Finding | str]:
    """Check the second derivative, by treating the rule's gradient as the function under test.

    A rule that cannot be differentiated twice only gets a warning, as JAX then raises.
    `is_harmless` is asked if there seems to be a difference.
    """
    traced, count = unit.traced, len(probe.rest)

    def gradient(xs: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
        return pullback_of(traced.fn)(xs, rest[:count], rest[count:])[-len(xs) :]

    second = TracedFunction(
        gradient, traced.names, traced.types, [*traced.rest_types, *traced.output_types]
    )
    try:
        second.rule  # noqa: B018
    except Exception as error:  # callbacks and while loops each raise their own type of error
        yield f"it has no second derivative ({brief(error)})"
        return
    at = Probe("generic", probe.xs, cotangents(second, rng), [*probe.rest, *probe.gs])
    # The Hessian is symmetric, so the pullback of the gradient is a Hessian-vector product, and one
    # central difference can confirm it. That usually avoids compiling the full comparison.
    runs, refusal = Program((second.rule, Float64Interpreter())).attempt(*at.xs, *at.rest, *at.gs)
    if refusal:
        yield f"it has no second derivative ({brief(refusal)})"
        return
    product = runs[0][-len(at.xs) :]
    step = 1e-6 * max_abs(*probe.xs)
    ahead, behind = (
        traced.evaluate(probe.at([x + h * v for x, v in zip(at.xs, at.gs, strict=True)])).rule
        for h in (step, -step)
    )
    slopes = [(a - b) / (2 * step) for a, b in zip(ahead.grads, behind.grads, strict=True)]
    if (
        all(
            np.allclose(a, b, 1e-5, 1e-7 * max_abs(b)) for a, b in zip(product, slopes, strict=True)
        )
        or is_harmless()
    ):
        return
    comparison = DerivativeComparison(second, at, rng)
    found = comparison.mismatch()
    reviewed = found and Solvers(second, at).review(found, rng)
    if reviewed is None or isinstance(reviewed, Shortfall) or comparison.graded(reviewed).slight:
        return
    gradient_as_unit = dataclasses.replace(unit, traced=second, source=None)
    if np.isfinite(reviewed.got):
        message = "the first derivative is right, but the second is not"
        cause = "a stop_gradient, a rounding or a mask on a value that the backward pass uses"
        yield gradient_as_unit.mismatch_finding("wrong", message, reviewed, cause)
    else:
        message = f"the first derivative is right, but the second is {reviewed.got}"
        cause = "0 * inf in the derivative of the backward pass, as in a branch that where discards"
        yield gradient_as_unit.mismatch_finding("fragile", message, reviewed, cause)
