"""Rules that cannot be traced, but work under an eager `jax.grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import M, V, custom, normal

import ferrax as fx

pytestmark = pytest.mark.slow


def in_numpy(fn):
    return lambda *xs: jax.tree.map(jnp.asarray, fn(*map(np.asarray, xs)))


def sine(c):
    return custom(in_numpy(np.sin), in_numpy(lambda g, y, x: c * g * np.cos(x)))


def only_backward(c):
    return custom(jnp.sin, in_numpy(lambda g, y, x: c * g * np.cos(x)))


def product(c):
    return custom(in_numpy(np.matmul), in_numpy(lambda g, y, a, b: (g @ b.T, c * a.T @ g)))


def single_precision(c):
    def narrow(x):
        return x + np.tanh(x.astype(np.float32))

    return custom(in_numpy(narrow), in_numpy(lambda g, y, x: c * g * (1 + np.cosh(x) ** -2)))


def branching(c):
    rule = custom(jnp.sin, lambda g, y, x: c * g * jnp.cos(x))
    return lambda x: rule(x) if x[0] > -100 else x


CASES = {
    "NumPy": (sine, V),
    "only the backward pass": (only_backward, V),
    "inside a function": (lambda c: lambda x: jnp.sum(sine(c)(x @ x.T) ** 2), M),
    "two arguments": (product, M, normal(4, 5)),
    "float32 inside": (single_precision, V[:5]),
    "a Python branch": (branching, V),
}


@pytest.mark.parametrize("name", CASES)
def test_finite_differences_decide(name):
    make, *args = CASES[name]
    with np.errstate(all="ignore"):
        right, wrong = (fx.check(make(c), *args, quick=name != "NumPy") for c in (1, 1.001))
    assert right.verdict == "pass", right
    assert "only without jit" in str(right)
    assert wrong.verdict == "wrong", wrong


def test_the_report_names_the_rule_and_its_code_runs(capsys):
    report = fx.check(sine(2), normal(100))
    (finding,) = report.findings
    assert "corpus.py" in finding.location
    exec(finding.reproduce, {"jax": jax, "report": report})
    assert float(capsys.readouterr().out) == pytest.approx(finding.got, rel=1e-5)


def test_a_reference_and_sizes_are_used():
    rounding = custom(in_numpy(np.round), lambda g, y, x: g)
    assert fx.check(rounding, V, reference=lambda x: x, quick=True).verdict == "pass"
    assert not fx.check(rounding, V, reference=lambda x: 2 * x, quick=True).ok()
    assert fx.check(sine(1), examples=normal, sizes=[3, 5], quick=True).verdict == "pass"


def test_numpy_without_a_rule_has_no_gradient():
    (finding,) = fx.check(in_numpy(np.sin), V).findings
    assert finding.verdict == "inconclusive"
    assert "cannot be differentiated" in finding.message


def test_a_mask_is_varied():
    rule = custom(in_numpy(np.multiply), lambda g, y, x, mask: (g, None))
    assert fx.check(lambda x, mask: rule(x, mask), V[:3], np.ones(3, bool)).verdict == "wrong"


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (lambda y: y * jax.lax.stop_gradient(y), "the stop_gradient at"),
        (lambda y: y.astype(jnp.bfloat16).astype(jnp.float32), "half precision"),
    ],
)
def test_what_finite_differences_cannot_see_is_inconclusive(after, words):
    report = fx.check(lambda x: after(sine(1)(x)), V, quick=True)
    assert report.verdict == "inconclusive", report
    assert words in str(report)
