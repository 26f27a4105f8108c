"""Right rules that look wrong when they are tested alone, or element by element."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import V, custom, normal, rowsum

import ferrax as fx

pytestmark = pytest.mark.slow
Z = normal(3, 3) + 1j * normal(3, 3, seed=1)


def svd(fault=1):
    """Its rule puts the whole change of phase in `u`."""

    def backward(gs, outputs, a):
        (u, s, vh), eye = outputs, jnp.eye(len(a))
        j, k = u.conj().T @ gs[0].conj(), vh @ gs[2].T
        gaps = (1 - eye) / (s[None] - s[:, None] + eye)
        j, k = j - j.conj().T, k - k.conj().T
        shares = s[None] / (s[None] + s[:, None])
        turns = gaps * (fault * shares * j + shares.T * k)
        inner = turns + jnp.diag(gs[1] + jnp.diag(j) / (2 * s))
        return (u @ inner @ vh).conj()

    return custom(lambda a: tuple(jnp.linalg.svd(a)), backward)


def polar(decompose):
    def fn(a):
        u, _, vh = decompose(a)
        return u @ vh

    return fn


def test_a_phase_that_the_function_cancels_is_no_fault():
    report = fx.check(polar(svd()), Z)
    assert report.verdict == "pass", report
    assert "only for the cotangents that this function gives it" in str(report)
    assert fx.check(polar(svd(1.002)), Z).verdict == "wrong"


def test_nan_at_repeated_eigenvalues_is_wrong_where_the_function_is_smooth():
    def exponential(x):
        w, v = jnp.linalg.eigh(x + x.T)
        return v * jnp.exp(w)[None] @ v.T

    rule = custom(exponential, lambda g, y, x: jax.vjp(exponential, x)[1](g))
    (finding,) = fx.check(rule, normal(2, 2)).findings
    assert finding.verdict == "wrong"
    assert np.isnan(finding.got)


def test_a_phase_that_nothing_cancels_cannot_be_judged():
    (finding,) = fx.check(svd(), Z, quick=True).findings
    assert finding.verdict == "inconclusive"
    assert "phase" in finding.cause


def transport_plan(fault=1, refuses=lambda g, cost: False):
    """Sinkhorn's iteration with an implicit rule, which has its own shift of the potentials."""

    def plan(cost, f, g):
        return jnp.exp(f[:, None] + g[None] - cost)

    def iterate(cost):
        def step(state):
            f = -jax.nn.logsumexp(state[1][None] - cost, 1)
            g = -jax.nn.logsumexp(f[:, None] - cost, 0)
            return f, g, state[2] + 1

        zeros = jnp.zeros(len(cost))
        return jax.lax.while_loop(lambda s: s[2] < 60, step, (zeros, zeros, 0))[:2]

    def backward(gs, potentials, cost):
        p, n = plan(cost, *potentials), len(cost)
        shift = jnp.repeat(jnp.array([1.0, -1]), n)
        system = jnp.block([[jnp.eye(n), p], [p.T, jnp.eye(n)]]) + jnp.outer(shift, shift)
        u = jnp.linalg.solve(system, jnp.concatenate(gs))
        u = eqx.error_if(u, refuses(gs[0], cost), "The solver has failed. Try a\nlarger ridge.")
        return fault * p * (u[:n, None] + u[None, n:])

    return lambda cost: plan(cost, *custom(iterate, backward)(cost))


@pytest.mark.parametrize(("fault", "verdict"), [(1, "pass"), (1.05, "wrong")])
def test_a_solver_that_gives_up_at_some_inputs_is_judged_at_the_others(fault, verdict, caplog):
    fn = transport_plan(fault, lambda g, cost: jnp.abs(g).max() > 50)
    report = fx.check(fn, normal(3, 3) / 2, quick=True)
    assert report.verdict == verdict, report
    assert fault != 1 or "The solver has failed. Try a larger ridge.)" in str(report)
    assert not caplog.records


def test_an_error_in_a_perturbed_run_does_not_end_the_check():
    def backward(g, y, x):
        return eqx.error_if(1.05 * g * jnp.cos(x), (x != V).any() & (x - V < 1e-8).all(), "moved")

    assert fx.check(custom(lambda x: jnp.sin(x + x.mean()), backward), V).verdict == "wrong"


def test_an_error_at_the_example_is_given_whole():
    rule = custom(jnp.sin, lambda g, y, x: eqx.error_if(g, x[0] < 9, "It is singular."))
    (finding,) = fx.check(rule, V).findings
    assert finding.verdict == "inconclusive"
    assert finding.message.endswith("It is singular.)")


def attention(epsilon, causal=False, key_scale=1):
    def weights(q, k):
        scores = jnp.where(jnp.tri(len(q), dtype=bool) | (not causal), q @ k.T / 2, -jnp.inf)
        e = jnp.exp(scores - scores.max(-1, keepdims=True))
        return e / (rowsum(e) + epsilon)

    def backward(g, y, q, k, v):
        p = weights(q, k)
        ds = p * (g @ v.T - rowsum(g * y)) / 2
        return ds @ k, key_scale * ds.T @ q, p.T @ g

    return custom(lambda q, k, v: weights(q, k) @ v, backward)


QKV = [normal(8, 4, seed=seed) for seed in range(3)]


def plain_attention(q, k, v):
    return jax.nn.softmax(q @ k.T / 2) @ v


@pytest.mark.parametrize(
    ("epsilon", "causal", "reference"),
    [(1e-10, False, None), (1e-6, False, plain_attention), (1e-8, True, None)],
)
def test_an_epsilon_in_a_divisor_is_fragile_at_worst(epsilon, causal, reference):
    report = fx.check(attention(epsilon, causal), *QKV, reference=reference)
    assert report.ok(), report


def test_a_slight_error_in_one_gradient_hides_none_in_another():
    (finding,) = fx.check(attention(1e-8, causal=True, key_scale=1.001), *QKV).findings
    assert (finding.verdict, finding.argument) == ("wrong", "arg1")


def test_a_stop_gradient_inside_a_solver_is_respected():
    def scaled_root(x):
        def step(state):
            return state[0] + 1, (state[1] + x / jax.lax.stop_gradient(x.sum()) / state[1]) / 2

        return jax.lax.while_loop(lambda s: s[0] < 30, step, (0, np.ones(3, x.dtype)))[1]

    for factor, verdict in ((1, "pass"), (1.01, "wrong")):
        rule = custom(scaled_root, lambda g, y, x, c=factor: c * g / (2 * y * x.sum()))
        assert fx.check(rule, jnp.array([1.0, 2, 3]), quick=True).verdict == verdict
