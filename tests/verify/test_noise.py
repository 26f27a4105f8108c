"""A difference within the rounding noise may pass, but noise must not hide a wrong rule."""

import jax
import jax.numpy as jnp
import pytest

import ferrax as fx

X = jnp.array([0.05, 0.4, 0.9, 1.7])
FLOOR = 0.3


def with_gradient(fn, gradient):
    """`fn`, with the backward pass `gradient(g, x, y)`."""
    op = jax.custom_vjp(lambda x: fn(x))
    op.defvjp(lambda x: (fn(x), (x, fn(x))), lambda saved, g: (gradient(g, *saved),))
    return op


def floored_square(copy, factor, summed=False):
    """max(x, FLOOR)^2, whose rule finds the floored elements by comparing with `copy(x)`."""

    def fn(x):
        y = jnp.maximum(x, FLOOR) ** 2
        return y.sum() if summed else y

    def gradient(g, x, y):
        v = jnp.maximum(copy(x), FLOOR)
        return factor * g * jnp.where(v != x, 0, 2 * v)

    return with_gradient(fn, gradient)


EXACT = {
    "maximum": lambda x: x,
    "times one": lambda x: x * jnp.where(jnp.isnan(x), jnp.nan, 1),
    "plus zero": lambda x: x + jnp.zeros_like(x),
    "doubled and halved": lambda x: x / 2 * 2,
    "sign and size": lambda x: jnp.sign(x) * jnp.abs(x),
    "sum of one term": lambda x: x[..., None].sum(-1),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", EXACT)
def test_a_comparison_with_an_exact_copy_is_not_noise(name):
    assert fx.check(floored_square(EXACT[name], 1), X, quick=True).verdict == "pass"
    assert fx.check(floored_square(EXACT[name], -1), X, quick=True).verdict == "wrong"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (-1, "wrong")])
def test_a_value_that_is_computed_twice_rounds_the_same_way_twice(factor, verdict):
    op = with_gradient(
        lambda x: jnp.max(jnp.sin(0.7 * x)),
        lambda g, x, y: factor * g * (jnp.sin(0.7 * x) == y) * 0.7 * jnp.cos(0.7 * x),
    )
    assert fx.check(op, X, quick=True).verdict == verdict


def through_a_matrix(x):
    """Returns x exactly, but the checker has to assume that a matrix product rounds."""
    return x @ jnp.eye(x.size)


def through_a_tangent(x):
    """Gives x for some inputs, and a neighbour of x for others."""
    return jnp.tan(jnp.arctan(x))


@pytest.mark.slow
@pytest.mark.parametrize("summed", [False, True])
def test_a_gradient_that_is_all_noise_is_inconclusive(summed):
    report = fx.check(floored_square(through_a_matrix, -1, summed), X, quick=True)
    assert report.verdict == "inconclusive", report
    assert "rounding" in report.findings[0].message


def test_noise_does_not_hide_a_difference_from_an_intended_gradient():
    op = with_gradient(jnp.round, lambda g, x, y: jnp.where(through_a_matrix(x) == x, -g, 0))
    assert fx.check(op, X, reference=lambda x: x, quick=True).verdict == "inconclusive"


@pytest.mark.slow
def test_noise_does_not_hide_a_fault_away_from_the_example():
    def gradient(g, x, y):
        return g * jnp.where((x > 8) & (through_a_tangent(x) == x), -1, 1) * jnp.cos(x)

    assert not fx.check(with_gradient(jnp.sin, gradient), X / 4).ok()


@pytest.mark.slow
def test_noise_in_the_function_does_not_hide_a_fault():
    def fn(x):
        return jnp.where(through_a_matrix(x) == x, jnp.maximum(x, FLOOR), FLOOR)

    op = with_gradient(fn, lambda g, x, y: jnp.where(x > FLOOR, -g, 0))
    assert not fx.check(op, X).ok()


@pytest.mark.slow
def test_a_tail_that_cancels_even_in_float64_is_only_fragile():
    op = with_gradient(jax.nn.log_sigmoid, lambda g, x, y: g * (1 - 1 / (1 + jnp.exp(-x))))
    assert fx.check(op, jnp.array([0.5, 30.0, 36.0]), quick=True).verdict == "fragile"


def test_a_right_rule_passes_though_rounding_could_upset_it():
    assert fx.check(floored_square(through_a_matrix, 1), X, quick=True).verdict == "pass"


def test_a_tiny_gradient_in_a_tail_is_not_taken_for_an_unread_cotangent():
    rule = jax.custom_vjp(lambda x: jnp.tanh(x))
    rule.defvjp(lambda x: (jnp.tanh(x), jnp.tanh(x)), lambda y, g: (g * (1 - y),))
    report = fx.check(rule, jnp.array([0.0, 6.0]))
    assert report.verdict == "wrong"
    assert "first element" not in str(report)
