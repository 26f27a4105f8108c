"""Equinox modules go through the compiler as they are, with their functions and flags."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, normal

import ferrax as fx

X = normal(3, 2)


class Model(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    order: jax.Array

    def __call__(self, x):
        return self.dropout(self.mlp(x[self.order]))


@pytest.fixture
def model():
    mlp = eqx.nn.MLP(2, 1, 4, 1, jnp.tanh, key=jax.random.key(0))
    return Model(mlp, eqx.nn.Dropout(0.5, inference=True), jnp.array([1, 0]))


def loss(model, x):
    return jnp.mean(jax.vmap(model)(x) ** 2)


@pytest.mark.slow
def test_the_gradient_is_that_of_filter_grad(model):
    got, want = fx.compile(fx.grad(loss))(model, X), eqx.filter_jit(eqx.filter_grad(loss))(model, X)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_close(got, want, terms=X.size)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"donate": True}, {"keep_unused": True}])
def test_a_compiled_step_takes_and_returns_a_module(model, options):
    optimizer = optax.adam(0.1)

    def step(model, state, grad):
        updates, state = optimizer.update(grad(loss)(model, X), state)
        return eqx.apply_updates(model, updates), state

    state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    want = step(*step(model, state, eqx.filter_grad), eqx.filter_grad)
    compiled = fx.compile(lambda *xs: step(*xs, fx.grad), **options)
    got = compiled.lower(model, state).compile()(*compiled(model, state))
    assert (got[0].mlp.activation, compiled.recompiles) == (jnp.tanh, [])
    assert_close(*(eqx.filter(each, eqx.is_array) for each in (got, want)), terms=X.size)


def test_a_changed_flag_compiles_again(model):
    forward = fx.compile(lambda model: model.dropout(jnp.ones(64), key=jax.random.key(0)))
    assert forward(model).min() == 1
    assert forward(eqx.nn.inference_mode(model, False)).min() == 0
    assert_close(fx.compile(model)(X[0]), model(X[0]))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, fx.compile])
def test_explain_and_find_nan(model, wrap):
    assert "tanh" in fx.explain(wrap(fx.grad(loss)), model, X).rewrites
    assert fx.find_nan(wrap(loss), model, X) is None
    broken = eqx.tree_at(lambda m: m.mlp.layers[1].bias, model, jnp.array([np.nan]))
    assert fx.find_nan(wrap(loss), broken, X).within == "model.mlp.layers.1.bias"
    report = fx.find_nan(wrap(lambda m, x: jnp.sqrt(0 * loss(m, x))), model, X)
    assert (report.op, report.phase) == ("sqrt", "backward")
