"""The by-hand pair."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, normal

from ferrax import nn

X, G = normal(5, 4), normal(5, 2)


class Net(nn.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nn.Linear(4, 4, rngs=rngs)
        self.tied = self.first
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.last = nn.Linear(4, 2, rngs=rngs)
        self.calls = 0

    def __call__(self, x, gain=1.0):
        self.calls += 1
        return gain * self.last(self.dropout(self.norm(self.tied(jnp.tanh(self.first(x))))))


@pytest.mark.slow
def test_forward_acts_as_a_call_and_backward_as_grad():
    by_hand, called = Net(), Net()
    for _ in range(2):  # the second round would show gradients that pile up, or a repeated mask
        want = nnx.grad(lambda m, x: (m(x, gain=2.0) * G).sum(), argnums=(0, 1))(called, X)
        by_hand.forward(X, gain=2.0)
        dx = by_hand.backward(G)
        assert jax.tree.structure(by_hand.grads) == jax.tree.structure(want[0])
        assert_close((by_hand.grads, dx), want, terms=20)
    assert_close(*(nnx.state(m, nnx.BatchStat) for m in (by_hand, called)), terms=5)
    assert by_hand.calls == 2
    assert by_hand.tied is by_hand.first


def test_grads_suit_an_optimizer():
    layer = nn.Linear(4, 2, rngs=nnx.Rngs(0))
    optimizer, before = nnx.Optimizer(layer, optax.sgd(1.0), wrt=nnx.Param), layer.kernel[...]
    layer.forward(X)
    layer.backward(G)
    optimizer.update(layer, layer.grads)
    assert_close(layer.kernel[...], before - X.T @ G, terms=5)


def test_the_memory_is_outside_nnx_state_and_causes_no_retrace():
    layer, traces = nn.Sequential(nn.Linear(4, 2, rngs=nnx.Rngs(0)), nn.ReLU()), []
    run = nnx.jit(lambda m: traces.append(1) or m(X))
    run(layer)
    before = nnx.graphdef(layer), jax.tree.structure(nnx.state(layer))
    layer.forward(X)
    layer.backward(G)
    run(layer)
    assert (nnx.graphdef(layer), jax.tree.structure(nnx.state(layer))) == before
    assert len(traces) == 1
    assert nnx.clone(layer).grads is None


def test_the_memory_goes_with_the_module():
    layer = nn.Linear(4, 2, rngs=nnx.Rngs(0))
    layer.backward(layer.forward(X))
    remembered = weakref.ref(layer.grads["bias"].get_value())
    del layer
    gc.collect()
    assert remembered() is None


def test_the_pair_works_inside_jit():
    @nnx.jit
    def by_hand(layer):
        layer.forward(X)
        return layer.backward(G), layer.grads

    layer = nn.Linear(4, 2, rngs=nnx.Rngs(0))
    dx, grads = by_hand(layer)
    assert_close((dx, grads["kernel"][...]), (G @ layer.kernel[...].T, X.T @ G), terms=5)


@pytest.mark.slow
def test_integer_input_and_random_streams_as_arguments():
    model = nn.Sequential(nnx.Embed(3, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5))
    rngs, ids = nnx.Rngs(dropout=1), jnp.array([0, 0])
    first, second = (model.forward(ids, rngs=rngs) for _ in range(2))
    assert not np.array_equal(first, second)
    assert model.backward(jnp.ones_like(second)) is None
    np.testing.assert_array_equal(
        model.grads["layers"][0]["embedding"][0], 2 * (second != 0).sum(0)
    )


def test_backward_needs_a_forward_that_worked():
    layer = nn.Linear(4, 2, rngs=nnx.Rngs(0))
    layer(X)
    with pytest.raises(RuntimeError, match=r"Call y = module.forward\(x\) first"):
        layer.backward(G)
    layer.forward(X)
    with pytest.raises(ValueError, match=r"\(5, 2\), not \(2, 5\)"):
        layer.backward(G.T)
    with pytest.raises(ValueError, match="features"):
        layer.forward(X.T)
    with pytest.raises(RuntimeError, match="no forward pass"):
        layer.backward(G)


@pytest.mark.parametrize("base", [nn.Module, nn.Linear])
def test_overriding_forward_is_explained(base):
    with pytest.raises(TypeError, match="Rename forward to __call__"):

        class Torchlike(base):
            def forward(self, x):
                return x
