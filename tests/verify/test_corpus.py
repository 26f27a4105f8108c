"""Every faulty rule is caught, and no correct one is called wrong."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import CORRECT, FAULTY
from support import OPS, quick_jit

import ferrax as fx
from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import equations
from ferrax.rules.arrays import is_float
from ferrax.rules.signatures import supply
from ferrax.verify.inputs.samples import calls


@pytest.mark.sampled(16)
@pytest.mark.parametrize("name", FAULTY)
def test_faulty(name):
    fn, args, phrase = FAULTY[name]
    report = fx.check(fn, *args)
    assert report.verdict == "wrong", report
    assert phrase in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECT)
def test_correct(name):
    fn, args, verdict = CORRECT[name]
    report = fx.check(fn, *args)
    assert report.verdict == verdict, report


def mutated(op, argument, change):
    """`op` with `change` applied to the function that gives one argument's gradient."""
    rule = op.rule
    original = rule.backward or rule.grads[argument]

    def gradient(**values):
        def run():
            result = supply(original, values)
            return result[argument] if rule.backward else result

        return {**supply(original, values), argument: change(run)} if rule.backward else change(run)

    gradient.__wrapped__ = original  # so that it asks for the same values
    if rule.backward:
        return fx.rules.Op(dataclasses.replace(rule, backward=gradient))
    return fx.rules.Op(dataclasses.replace(rule, grads={**rule.grads, argument: gradient}))


def drop_a_term(skipped, run):
    """Evaluates a formula with one of its sums, counted from the end, cut to the left term."""
    traced = jax.make_jaxpr(run)()
    sums = [
        equation
        for equation in equations(traced, lambda e: e.primitive.name == "jit")
        if equation.primitive.name in ("add", "sub") and equation.outvars[0].aval.dtype.kind == "f"
    ]
    if skipped >= len(sums):
        return 0 * run()

    class Dropping(Interpreter):
        def equation(self, equation, args):
            if equation is sums[-1 - skipped]:
                args = [args[0], jnp.zeros_like(args[1])]
            return super().equation(equation, args)

    return Dropping().run(traced)[0]


def gradient_at_a_sample(op, argument):
    call = next(c for c in calls(op.rule, np.random.default_rng(0)) if is_float(c.get(argument, 0)))

    def loss(x):
        return sum(jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(op(**{**call, argument: x})))

    return quick_jit(jax.grad(loss))(call[argument])


def mutant(op, argument, change):
    if change != "term":
        return mutated(op, argument, lambda run: {"sign": -1, "scale": 1.001}[change] * run())
    # Some terms only correct a rounding, or belong to another argument. Take one that matters.
    original = gradient_at_a_sample(op, argument)
    for skipped in [0, 1, 2, 3, math.inf]:
        candidate = mutated(op, argument, functools.partial(drop_a_term, skipped))
        if not np.allclose(gradient_at_a_sample(candidate, argument), original, rtol=1e-3):
            return candidate
    raise AssertionError("the gradient is zero")


# These gradients are zero, so no change to them is a fault.
ZERO = {
    ("binary_step", "x"),
    ("straight_through", "value"),
    ("scale_gradient", "scale"),
    ("reverse_gradient", "scale"),
    ("clip_gradient", "limit"),
}
GRADIENTS = [(n, a) for n, op in OPS.items() for a in op.rule.grads if (n, a) not in ZERO]


def marks(name):
    if name == "tanh":
        return []
    return [pytest.mark.slow if name in ("div", "softmax", "max_pool") else pytest.mark.exhaustive]


@pytest.mark.sampled
@pytest.mark.parametrize("change", ["sign", "scale", "term"])
@pytest.mark.parametrize(
    ("name", "argument"),
    [pytest.param(*g, marks=marks(g[0])) for g in GRADIENTS],
)
def test_every_mutant_of_a_ferrax_rule_is_caught(name, argument, change):
    with fx.implementation("portable"):  # another implementation has its own, unchanged passes
        report = fx.check(mutant(OPS[name], argument, change))
    assert report.verdict == "wrong", report
    assert report.findings[0].argument == argument
