"""Faults that random inputs and cotangents do not show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import M, V, custom, in_scan, normal, on_host, rowsum, sine
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrax as fx

pytestmark = pytest.mark.slow
A, B = jnp.array([[3.0, 1], [0.5, 2]]), jnp.array([1.0, 2])


def rescaling_solver(guard=lambda n: n):
    def backward(g, x, a, b):
        n = guard(jnp.linalg.norm(g))
        u = n * jnp.linalg.solve(a.T, g / n)
        return -jnp.outer(u, x), u

    return custom(jnp.linalg.solve, backward)


def rescaling_sine(size):
    return custom(jnp.sin, lambda g, y, x: size(g) * (g / size(g) * jnp.cos(x)))


BY_ROW = rescaling_sine(lambda g: jnp.abs(g).max(-1, keepdims=True))
AT_ZERO_COTANGENTS = {
    "a solver": (rescaling_solver(), A, B),
    "large inputs": (rescaling_solver(), 100 * A, 100 * B),
    "by row": (BY_ROW, M),
    "inside a function": (lambda x: jnp.sum(BY_ROW(2 * x) ** 2), M),
    "without a reference": (custom(on_host(np.sin), lambda g, y, x: g * g / g * jnp.cos(x)), V),
    "an early exit": (custom(jnp.sin, lambda g, y, x: g * jnp.cos(x) * (g[0] != 0)), V),
}


@pytest.mark.parametrize("name", AT_ZERO_COTANGENTS)
def test_a_rule_must_take_zero_cotangents(name):
    (finding,) = fx.check(*AT_ZERO_COTANGENTS[name], quick=True).findings
    assert finding.verdict == "wrong"
    assert "the cotangent is 0" in finding.cause
    assert not finding.cotangents[0].all()


def test_a_guard_for_a_zero_cotangent_passes():
    solver = rescaling_solver(lambda n: jnp.where(n == 0, 1, n))
    assert fx.check(solver, A, B, quick=True).verdict == "pass"


def test_a_kernel_must_take_zero_cotangents():
    rule = custom(on_host(np.sin), lambda g, y, x: g * g / g * jnp.cos(x))
    (finding,) = fx.check(rule, V, reference=jnp.sin, quick=True).findings
    assert finding.verdict == "wrong"
    assert "the cotangent is 0" in finding.cause


def sparsemax(in_support):
    def forward(z):
        ordered, k = jnp.sort(z)[::-1], jnp.arange(1, z.size + 1)
        sums = jnp.cumsum(ordered)
        count = jnp.sum(1 + k * ordered > sums)
        return jnp.maximum(z - (sums[count - 1] - 1) / count, 0)

    def backward(g, p, z):
        support = in_support(p)
        return support * (g - jnp.sum(support * g) / jnp.sum(support))

    return custom(forward, backward)


SPELLINGS = {
    "p > c": lambda p: p > 1e-3,
    "p - c > 0": lambda p: p - 1e-3 > 0,
    "relative": lambda p: p > 1e-3 * p.max(),
    "isclose": lambda p: ~jnp.isclose(p, 0, atol=1e-3),
    "in a loop": lambda p: jax.lax.map(lambda each: each > 1e-3, p),
}


@pytest.mark.sampled(3, rest="exhaustive")
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_constant_in_the_backward_pass_guides_the_search(name):
    rule = sparsemax(SPELLINGS[name])
    (finding,) = fx.check(rule, jnp.array([0.1, 0.5])).findings
    assert finding.verdict == "wrong"
    (z,), (g,) = finding.inputs.values(), finding.cotangents
    assert 0 < rule(z).min() < 1.1e-3
    # With two entries in the support, p is 1/2 + (z - z.mean()).
    assert finding.expected == pytest.approx((g - g.mean())[finding.index], rel=1e-4)


@settings(max_examples=3)
@given(st.floats(2e-4, 2e-2), st.integers(2, 6), st.integers(0, 100))
def test_any_small_threshold_is_found(threshold, size, seed):
    report = fx.check(sparsemax(lambda p: p > threshold), normal(size), seed=seed)
    assert report.verdict == "wrong", report


def test_a_threshold_is_found_inside_a_function_and_a_right_one_passes():
    def model(in_support):
        return lambda x: in_scan(sparsemax(in_support))(jnp.sin(x))

    assert fx.check(model(SPELLINGS["p > c"]), M).verdict == "wrong"
    assert fx.check(sparsemax(lambda p: p + 1 > 1), V).ok()


def test_a_limit_on_the_cotangent_is_found():
    rule = custom(jnp.sin, lambda g, y, x: jnp.clip(g, -3e4, 3e4) * jnp.cos(x))
    assert fx.check(rule, V).verdict == "wrong"


def test_two_spellings_of_one_threshold_are_no_fault():
    def huber(x):
        return jnp.where(rowsum(x * x) > 0.09, 0.3 * jnp.sqrt(rowsum(x * x)), rowsum(x * x))

    def backward(g, y, x):
        norm = jnp.sqrt(rowsum(x * x))
        return g * x * jnp.where(norm > 0.3, 0.3 / jnp.maximum(norm, 0.3), 2)

    assert fx.check(custom(huber, backward), M, domain=(-9, 9)).verdict == "pass"


DOUBLE = custom(lambda x: 2 * x, lambda g, y, x: 2 * g)
SINGULAR = jnp.array([[0.0, 1, 2, 0], [0, 2, 1, 1], [0, 1, 1, 3], [0, 0, 2, 1]])


@pytest.mark.parametrize("m", [jnp.array([[0.0, 1], [0, 2]]), SINGULAR], ids=["2x2", "4x4"])
def test_a_wrong_rule_of_jaxs_is_named(m):
    def fn(m):
        return jnp.linalg.det(DOUBLE(m))

    cofactor = 2 ** len(m) * np.linalg.det(np.asarray(m, float)[1:, 1:])

    def rounded(m):
        return fn(m + jax.lax.stop_gradient(jnp.round(m) - m))

    report = fx.check(fn, m, quick=True)
    assert len(m) > 2 or fx.check(rounded, m, quick=True).verdict == report.verdict
    if np.isclose(jax.grad(fn)(m)[0, 0], cofactor):  # some versions of JAX are right here
        assert report.verdict == "pass", report
    else:
        (finding,) = report.findings
        assert finding.verdict == "wrong"
        assert "JAX's own rule" in finding.message
        assert "det" in finding.rule


def wrong_at_zero(x):
    return jax.nn.relu(x) - jax.nn.relu(-x)


@pytest.mark.parametrize(
    ("rule", "reference"),
    [
        (DOUBLE, None),
        (DOUBLE, lambda x: wrong_at_zero(2 * x)),
        (custom(on_host(lambda x: 2 * x), lambda g, y, x: 2 * g), lambda x: wrong_at_zero(2 * x)),
    ],
    ids=["alone", "with a reference", "a kernel"],
)
def test_the_whole_gradient_is_confirmed_at_the_example(rule, reference):
    def check(x):
        return fx.check(lambda x: wrong_at_zero(rule(x)), x, reference=reference, quick=True)

    (finding,) = check(V.at[2].set(0)).findings
    assert (finding.verdict, finding.index, finding.got) == ("inconclusive", (2,), 0)
    assert finding.expected == pytest.approx(2 * finding.cotangents[0][2], rel=1e-4)
    assert check(V).verdict == "pass"


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: wrong_at_zero(DOUBLE(x)) + 0.1 * jnp.abs(x),
        lambda x: wrong_at_zero(DOUBLE(x + jax.lax.stop_gradient(jnp.round(x) - x))),
    ],
    ids=["a kink", "rounding"],
)
def test_an_error_at_one_point_is_not_hidden_by(fn):
    assert fx.check(fn, jnp.array([0.0, 1, 2]), quick=True).verdict == "inconclusive"


def test_a_stop_gradient_excuses_only_what_it_cuts():
    def fn(a, b, symmetric):
        solve = jax.lax.custom_linear_solve(
            lambda x: a @ x, DOUBLE(b), lambda _, r: jnp.linalg.solve(a, r), symmetric=symmetric,
            transpose_solve=None if symmetric else lambda _, r: jnp.linalg.solve(a.T, r),
        )  # fmt: skip
        return solve * jax.lax.stop_gradient(b)

    assert fx.check(fn, A, B, False, quick=True).verdict == "pass"
    assert fx.check(fn, A, B, True, quick=True).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: jax.nn.relu(sine()(x) @ normal(6, 3)), jnp.zeros(6)),
        (lambda x: jnp.median(DOUBLE(x)), jnp.ones(7)),
        (lambda x: jax.scipy.linalg.cholesky(DOUBLE(x)), jnp.eye(2) + 1),
        (lambda x: fx.ops.reverse_gradient(DOUBLE(x)), V),
        (jax.vmap(lambda x: DOUBLE(x) * jax.lax.stop_gradient(x)), V),
        (lambda x: DOUBLE(x) * jax.jit(jax.lax.stop_gradient)(x), V),
        (lambda x: jax.nn.softmax(DOUBLE(x) - 1e30 * np.float32([[0], [0], [1]])), M),
        (lambda x: jax.random.gamma(jax.random.key(0), DOUBLE(x)), 1 + V[:2] ** 2),
    ],
    ids=["kink", "ties", "symmetric", "deliberate", "vmap", "jit", "masked row", "gamma"],
)
def test_an_example_with_no_plain_derivative_is_no_fault(fn, x):
    report = fx.check(fn, x, quick=True)
    assert report.verdict == "pass", report


def test_nan_at_a_large_example_is_wrong():
    rule = custom(lambda x: x * x, lambda g, y, x: 2 * g * x * (x - 77) / (x - 77))
    assert fx.check(rule, jnp.array([1.0, 77]), quick=True).verdict == "wrong"


@pytest.mark.parametrize("step", [jnp.round, jnp.sign])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "wrong")])
def test_a_rule_behind_a_straight_through_step_is_tested(step, factor, verdict):
    def fn(x):
        return sine(factor)(x + jax.lax.stop_gradient(step(x) - x))

    assert fx.check(fn, V, quick=True).verdict == verdict


def test_a_rule_behind_a_declared_straight_through_is_tested():
    def fn(x):
        return sine(2)(fx.ops.straight_through(x, jnp.round(x)))

    assert fx.check(fn, V, quick=True).verdict == "wrong"


def test_a_rule_may_be_wrong_at_a_point_that_no_change_leaves():
    guard = custom(lambda x: x, lambda g, y, x: jnp.where(x == 0, 0, g))
    assert fx.check(lambda x: guard(jnp.abs(x).max()), V).verdict == "pass"
