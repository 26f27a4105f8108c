"""`fx.check_rewrites` tells gains from losses, and names the rewrite behind each."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import normal

import ferrax as fx
from ferrax.graph.rewrites import rewriter
from ferrax.graph.rewrites._patterns import Call


def summary(report):
    return report.verdict, {(each.outcome, each.rewrites) for each in report.differences}


def test_a_gain_in_one_element_is_named():
    report = fx.check_rewrites(lambda x: jax.nn.sigmoid(x).sum(), np.float32([0, 20]))
    assert summary(report) == ("pass", {("gained", ("sigmoid",))})
    (found,) = report.differences
    assert (found.name, found.jax_error) == ("gradient of x", 1)
    assert found.error < 8 * np.finfo(np.float32).eps
    report.assert_ok(strict=True)


@pytest.mark.slow
def test_a_tail_that_float64_loses_too_is_no_fault():
    assert summary(fx.check_rewrites(jax.nn.sigmoid, 50.0)) == ("pass", set())


class Model(nnx.Module):
    def __init__(self, dtype=None):
        rngs = nnx.Rngs(0)
        self.norm, self.dropout = nnx.LayerNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.top = nnx.Linear(8, 3, dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.top(self.dropout(jnp.tanh(self.norm(x))))


def loss_fn(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


X, Y = normal(16, 8), np.arange(16) % 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_rounding_is_no_difference_and_the_model_does_not_change(dtype):
    model = Model(dtype)
    report = fx.check_rewrites(loss_fn, model, X, Y)
    assert (summary(report), model.dropout.rngs.count[...]) == (("pass", set()), 0)
    assert {"normalization", "tanh", "cross_entropy"} <= set(report.rewrites)


@pytest.mark.slow
def test_among_several_rewrites_the_one_that_gains_is_named():
    report = fx.check_rewrites(loss_fn, Model(), X + 4096, Y)
    assert summary(report) == ("pass", {("gained", ("normalization",))})
    assert "gradient of model.top.kernel" in {each.name for each in report.differences}
    assert "model.top.kernel" in str(report)


FAULTS = {
    "a slope that is 0.1% off": lambda x: fx.ops.scale_gradient(jax.lax.tanh(x), 1.001),
    "another value": lambda x: jax.lax.tanh(x) + 0.01,
    "a NaN": lambda x: jax.lax.tanh(x) + 0 * jnp.sqrt(x - x),
}


@pytest.mark.sampled
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_named(fault, monkeypatch):
    def planted(node):
        return Call(FAULTS[fault], node.args) if node.primitive == "tanh" else None

    monkeypatch.setitem(rewriter._FINDERS, "tanh", planted)
    report = fx.check_rewrites(lambda x: jax.nn.sigmoid(jax.lax.tanh(x)).sum(), X)
    assert summary(report) == ("wrong", {("lost", ("tanh",))})
    with pytest.raises(AssertionError, match=r"rewrites=\{'tanh': False\}"):
        report.assert_ok()


@pytest.mark.slow
def test_a_finite_result_where_jax_overflows_is_a_gain_only_if_it_is_right(monkeypatch):
    def check(x):
        return summary(fx.check_rewrites(lambda x: jnp.log(jnp.exp(x).sum()), np.float32(x)))

    assert check([100, 101]) == ("pass", {("gained", ("log_of_sum_exp",))})
    assert check([1000, 1001])[0] == "inconclusive"  # float64 overflows too
    right = fx.ops.logsumexp
    monkeypatch.setattr(fx.ops, "logsumexp", lambda *args: 3 * right(*args))
    assert check([100, 101]) == ("wrong", {("lost", ("log_of_sum_exp",))})


@pytest.mark.slow
def test_the_true_slope_at_a_kink_of_jax_is_a_gain():
    def fn(w):
        return jnp.sum(jnp.maximum(w, 0) - 0.2 * w + jnp.log1p(jnp.exp(-jnp.abs(w))))

    report = fx.check_rewrites(fn, np.float32([0, 1, -1]))
    assert summary(report) == ("pass", {("gained", ("softplus_kink",))})


def dropped_root(x):
    return jnp.where(x > 0, jnp.sqrt(x), 2 * x).sum()


@pytest.mark.slow
def test_finite_differences_judge_where_float64_gives_nan(monkeypatch):
    x = np.float32([-1, 0, 4])
    assert summary(fx.check_rewrites(dropped_root, x)) == ("pass", {("gained", ("where",))})

    def planted(node):  # it has the same value, and hides the NaN by a wrong slope
        return (
            Call(lambda x: fx.ops.straight_through(x, x - x), node.args[:1])
            if node.primitive == "mul"
            else None
        )

    monkeypatch.setitem(rewriter._FINDERS, "tanh", planted)
    report = fx.check_rewrites(lambda x: jnp.where(x > 0, jnp.sqrt(x), x * 0).sum(), x)
    assert report.verdict == "wrong"


@pytest.mark.slow
def test_what_float64_cannot_judge_is_inconclusive():
    report = fx.check_rewrites(lambda x: jax.nn.softmax(x)[0], np.full(2, -np.inf, np.float32))
    assert summary(report) == ("inconclusive", {("unjudged", ("softmax",))})
    assert not report.ok()


def test_the_options_of_grad_and_a_name_that_stays_text():
    def fn(x, y, *, k):
        return jnp.sum(k * x * y["<b>"]) + jax.nn.sigmoid(y["<b>"]), "aux"

    report = fx.check_rewrites(fn, 0.0, {"<b>": 20.0}, k=2, argnums=(0, 1), has_aux=True)
    assert [each.name for each in report.differences] == ["gradient of y.<b>"]
    assert "y.&lt;b&gt;" in report._repr_html_()


def test_a_function_that_cannot_be_traced_is_refused():
    with pytest.raises(TypeError, match="cannot branch"):
        fx.check_rewrites(lambda x: x if x > 0 else -x, 1.0)
