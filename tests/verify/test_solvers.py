"""Only a solver that does not converge is excused, however its loop is written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import custom, normal
from jax.experimental import pallas as pl
from jax.experimental.ode import odeint

import ferrax as fx

exhaustive = pytest.mark.exhaustive
W, X = 0.1 * normal(3, 3), normal(3)


def with_fori(step, z, steps):
    return jax.lax.fori_loop(0, steps, lambda _, z: step(z), z)


def with_while(step, z, steps):
    return jax.lax.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, step(s[1])), (0, z))[1]


def with_scan(step, z, steps):
    return jax.lax.scan(lambda z, _: (step(z), None), z, jnp.arange(steps))[0]


def fixed_point(loop, steps=100, adjoint_steps=None, fault=lambda x: 1):
    """z = tanh(w @ z + x), with the implicit rule times `fault(x)`."""

    def backward(g, z, w, x):
        slope = 1 - z * z
        if adjoint_steps:
            u = slope * loop(lambda u: g + w.T @ (slope * u), g, adjoint_steps)
        else:
            u = slope * jnp.linalg.solve(jnp.eye(3) - w.T * slope[None], g)
        return jnp.outer(u, z), u * fault(x)

    def iterate(w, x):
        return loop(lambda z: jnp.tanh(w @ z + x), jnp.zeros(3), steps)

    solve = custom(iterate, backward, forward=lambda w, x: solve(w, x))
    return solve


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=exhaustive) for s in (1, 2, 3))])
def test_a_right_implicit_rule_gets_one_verdict_however_its_loop_is_written(seed):
    reports = [fx.check(fixed_point(loop), W, X, seed=seed) for loop in (with_fori, with_while)]
    # It may be fragile, as 1 - z * z cancels where tanh saturates.
    assert reports[0].ok(), reports
    assert reports[0].verdict == reports[1].verdict, reports


@pytest.mark.slow
@pytest.mark.parametrize("loop", [pytest.param(with_fori, marks=exhaustive), with_while])
@pytest.mark.parametrize(
    "fault", [lambda x: 1.0003, lambda x: jnp.where(jnp.abs(x) > 3, 2, 1)], ids=["near", "far"]
)
def test_a_wrong_implicit_rule_is_wrong_wherever_its_solver_converges(loop, fault):
    assert fx.check(fixed_point(loop, fault=fault), W, X).verdict == "wrong"


@pytest.mark.slow
def test_a_solver_that_stops_short_near_the_example_is_named():
    forward = fx.check(fixed_point(with_while, steps=3), W, X, quick=True)
    assert forward.verdict == "inconclusive", forward
    assert "stops short" in forward.findings[0].message
    backward = fx.check(fixed_point(with_scan, adjoint_steps=1), W, X, quick=True)
    assert backward.verdict == "wrong", backward
    assert "in the backward pass stops short" in backward.findings[0].cause


def prefix_sums_in_a_kernel(term):
    def kernel(x, y):
        count = pl.program_id(0) + 1
        y[0] = jax.lax.fori_loop(0, count, lambda j, total: total + term(x[j]), jnp.float32(0))

    whole, one = pl.BlockSpec((3,), lambda i: (0,)), pl.BlockSpec((1,), lambda i: (i,))
    like = jax.ShapeDtypeStruct((3,), jnp.float32)
    return pl.pallas_call(kernel, like, grid=(3,), in_specs=[whole], out_specs=one, interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slope", "verdict"),
    [(lambda x: 1, "wrong"), pytest.param(lambda x: abs(x) < 5, "pass", marks=pytest.mark.slow)],
)
def test_a_loop_with_a_varying_bound_in_a_kernel_is_no_solver(slope, verdict):
    sums = prefix_sums_in_a_kernel(lambda x: jnp.clip(x, -5, 5))
    rule = custom(sums, lambda g, y, x: slope(x) * jnp.cumsum(g[::-1])[::-1])
    assert fx.check(rule, X).verdict == verdict


@pytest.mark.slow
def test_a_loop_over_data_is_no_solver_though_it_stands_still_near_the_example():
    def excess(x):
        def add(state):
            return state[0] + 1, state[1] + jnp.maximum(x[state[0]] - 5, 0)

        return x.sum() + jax.lax.while_loop(lambda state: state[0] < 1, add, (0, 0.0))[1]

    assert fx.check(custom(excess, lambda g, y, x: g * jnp.ones(1)), X[:1]).verdict == "wrong"


def library_cg(a, b):
    return jax.scipy.sparse.linalg.cg(a, b)[0]


def written_out_cg(a, b):
    def step(state):
        x, r, p = state
        size = r @ r / (p @ a @ p)
        new = r - size * a @ p
        return x + size * p, new, new + new @ new / (r @ r) * p

    return jax.lax.while_loop(lambda s: s[1] @ s[1] > 1e-12 * (b @ b), step, (0 * b, b, b))[0]


def through_a_symmetric_matrix(method, factor=1.0, second_order=lambda x: x):
    def backward(g, x, a, b):
        u = solve(a, g)
        return -factor * jnp.outer(u, second_order(x)), u

    solve = custom(method, backward, forward=lambda a, b: solve(a, b))
    return lambda m, b: solve(m @ m.T + jnp.eye(3), b)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", [library_cg, pytest.param(written_out_cg, marks=exhaustive)])
def test_a_rule_may_rely_on_a_structure_that_the_function_keeps(method):
    report = fx.check(through_a_symmetric_matrix(method), normal(3, 3), X)
    assert report.verdict == "pass", report
    assert fx.check(through_a_symmetric_matrix(method, 1.001), normal(3, 3), X).verdict == "wrong"


@exhaustive
def test_a_wrong_second_derivative_is_found_through_the_structure(capsys):
    fn = through_a_symmetric_matrix(library_cg, second_order=jax.lax.stop_gradient)
    report = fx.check(fn, normal(3, 3), X)
    assert "the second is not" in report.findings[0].message
    exec(report.findings[0].reproduce, {"jax": jax, "report": report})
    np.testing.assert_allclose(float(capsys.readouterr().out), report.findings[0].got, 1e-3, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong")])
def test_a_rule_may_be_given_its_answer_without_a_gradient(factor, verdict):
    attach = custom(lambda a, root: root, lambda g, y, a, root: (factor * g / (2 * root), None))
    report = fx.check(lambda a: attach(a, jax.lax.stop_gradient(jnp.sqrt(a))), X**2, quick=True)
    assert report.verdict == verdict, report


@exhaustive
def test_an_adaptive_integrator_is_not_wrong_below_its_absolute_tolerance():
    report = fx.check(
        lambda y: odeint(lambda y, t: -jnp.sin(y), y, jnp.array([0.0, 1.0])), normal(2)
    )
    assert report.verdict == "pass", report
