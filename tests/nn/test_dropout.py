"""Dropout: its values, the statistics of its masks, and its streams against NNX's."""

import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import assert_each_close, normal, quick_jit

import ferrax as fx
from ferrax.nn.dropout import Dropout
from ferrax.ops.dropout import dropout

KEY = jax.random.key(0)
SIGMAS = 6  # a normal variable is further out twice in 10^9 draws


@pytest.mark.slow
@settings(max_examples=8)
@given(st.sampled_from([0.0, 0.1, 0.5, 0.9, 1.0]), st.data())
def test_values_and_gradients_share_one_mask(rate, data):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=6))
    shared = data.draw(arrays.valid_tuple_axes(len(shape)))
    x, g = normal(*shape), normal(*shape, seed=1)

    @quick_jit
    def run(x, g):
        y, pullback = jax.vjp(lambda x: dropout(x, KEY, rate, shared), x)
        return y, *pullback(g)

    y, dx = run(x, g)
    keep = np.asarray(y != 0)
    assert_each_close(y, keep * x / (1 - rate or 1))
    assert_each_close(dx, keep * g / (1 - rate or 1))
    assert (keep == keep.any(shared, keepdims=True)).all()
    if rate in (0, 1):
        assert (keep == (rate == 0)).all()


@pytest.mark.sampled
@pytest.mark.parametrize("rate", [5e-6, 0.1, 0.999])
def test_the_share_dropped_is_the_rate(rate):
    n = 2**24  # at the smallest rate, 16 bits an element would drop 0 or 256, and not 84
    count = jax.jit(lambda key: (dropout(jnp.ones((64, n // 64)), key, rate) == 0).sum())(KEY)
    assert abs(count - n * rate) < SIGMAS * math.sqrt(n * rate * (1 - rate))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_are_uncorrelated_at_every_shift_and_between_keys(rate):
    draw = jax.jit(lambda key: dropout(jnp.ones((256, 1024)), key, rate) == 0)
    a, b = (
        np.fft.rfft2((np.asarray(draw(jax.random.key(i))) - rate) / math.sqrt(rate * (1 - rate)))
        for i in range(2)
    )
    own, mutual = (np.fft.irfft2(a * other.conj()).ravel() / 512 for other in (a, b))
    assert np.abs(own[1:]).max() < SIGMAS
    assert np.abs(mutual).max() < SIGMAS


@pytest.mark.slow
def test_what_is_dropped_is_zero_whatever_it_held():
    x = jnp.tile(jnp.array([np.nan, np.inf]), 20)
    keep = dropout(jnp.ones(40), KEY, 0.5) != 0
    y, pullback = jax.vjp(lambda x: dropout(x, KEY, 0.5), x)
    assert 0 < keep.sum() < 40
    np.testing.assert_array_equal([y, *pullback(x)], [np.where(keep, x, 0)] * 2)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) == 8


@pytest.mark.slow
def test_the_mask_depends_on_the_key_and_not_on_its_form_or_the_sharding():
    x = jnp.ones((4, 16))
    want = dropout(x, KEY, 0.5)
    np.testing.assert_array_equal(dropout(x, jax.random.PRNGKey(0), 0.5), want)
    np.testing.assert_array_equal(dropout(x.astype(jnp.bfloat16), KEY, 0.5), want)
    mapped = jax.vmap(lambda key: dropout(x, key, 0.5))(jax.vmap(jax.random.key)(jnp.arange(2)))
    np.testing.assert_array_equal(mapped[0], want)
    assert (mapped[1] != want).any()
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))):
        got = dropout(jax.device_put(x, jax.P("data")), KEY, 0.5)
    np.testing.assert_array_equal(got, want)


def test_a_symbolic_batch():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: dropout(x, KEY, 0.5)))(x)
    np.testing.assert_array_equal(exported.call(normal(3, 5)), dropout(normal(3, 5), KEY, 0.5))


@pytest.mark.slow
def test_the_layer_uses_its_streams_as_nnx_does():
    x = jnp.ones((4, 16))
    ours, theirs = (kind(0.5, rngs=nnx.Rngs(dropout=1)) for kind in (Dropout, nnx.Dropout))
    assert inspect.signature(Dropout.__init__) == inspect.signature(nnx.Dropout.__init__)
    for _ in range(2):
        np.testing.assert_array_equal(ours(x), dropout(x, theirs.rngs(), 0.5))
    ours.eval()
    assert ours(x) is x
    assert ours.rngs.count[...] == 2
    want = dropout(x, nnx.Rngs(3).dropout(), 0.5)
    for rngs in (nnx.Rngs(3), nnx.Rngs(3).dropout, nnx.Rngs(3).dropout()):
        np.testing.assert_array_equal(ours(x, deterministic=False, rngs=rngs), want)
    ours.train()
    np.testing.assert_array_equal(ours.forward(x), ours.backward(x))
    assert Dropout(0.0)(x) is x
    assert not Dropout(1.0)(x).any()


@pytest.mark.slow
def test_the_layer_passes_the_checker():
    fx.check(Dropout(0.3, broadcast_dims=[0], rngs=nnx.Rngs(0)), normal(3, 8)).assert_ok()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: Dropout(10), ValueError, "from 0 to 1, not 10"),
        (lambda x: dropout(x, KEY, math.nan), ValueError, "from 0 to 1"),
        (lambda x: dropout(x, 0, 0.5), TypeError, "one random key"),
        (lambda x: dropout(x, jax.random.split(KEY), 0.5), TypeError, "jax.vmap"),
        (lambda x: dropout(x, KEY, 0.5, (2,)), ValueError, "axis 2 is out of range"),
        (lambda x: Dropout(0.5)(x), ValueError, r"rngs=.*model.eval\(\)"),
        (lambda x: Dropout(0.5, deterministic=None)(x), ValueError, "deterministic="),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(normal(2, 3))
