"""The embedding op against NumPy, and its layer against NNX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import assert_close, normal, quick_jit

import ferrax as fx
from ferrax.nn.embedding import Embed
from ferrax.ops.embedding import embedding

IDS = np.array([[0, 4, 4], [2, 0, 4]])


@quick_jit
def rows_and_gradient(table, ids, g):
    y, pullback = jax.vjp(lambda table: embedding(table, ids), table)
    return y, *pullback(g)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from([1, 3, 300]),
    arrays.arrays(
        st.sampled_from(["i1", "u1", "i4", "u4"]),
        arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=4),
    ),
)
def test_traced_ids_give_their_rows_or_nan(rows, ids):
    table, g = normal(rows, 2), normal(*ids.shape, 2, seed=1)
    valid = (ids >= 0) & (ids.astype(int) < rows)
    want, dtable = np.full(g.shape, np.nan, np.float32), np.zeros(table.shape)
    want[valid] = table[ids[valid]]
    np.add.at(dtable, ids[valid], g[valid])
    y, got = rows_and_gradient(table, ids, g)
    np.testing.assert_array_equal(y, want)
    assert_close(got, dtable, terms=ids.size)


def test_traced_ids_neither_wrap_nor_clamp():
    y, dtable = rows_and_gradient(normal(3, 1), np.array([-1, -3, 3, 1]), np.ones((4, 1), "f4"))
    np.testing.assert_array_equal(np.isnan(y[:, 0]), [True, True, True, False])
    np.testing.assert_array_equal(dtable[:, 0], [0, 1, 0])


@pytest.mark.parametrize("bad", [-1, 5, 2**32])
def test_a_concrete_id_out_of_range_is_named(bad):
    with pytest.raises(ValueError, match=f"id {bad} is out of range.*from 0 to 4"):
        Embed(5, 3, rngs=nnx.Rngs(0))(np.array([1, bad]))


@pytest.mark.parametrize(("param_dtype", "n"), [(jnp.bfloat16, 4096), (jnp.float32, 4099)])
def test_repeated_ids_accumulate_in_float32(param_dtype, n):
    layer = Embed(2, 1, dtype=jnp.bfloat16, param_dtype=param_dtype, rngs=nnx.Rngs(0))
    y = layer.forward(np.ones(n, int))
    assert y.dtype == jnp.bfloat16
    assert layer.backward(jnp.ones_like(y)) is None
    np.testing.assert_array_equal(layer.grads["embedding"][...], [[0], [n]])


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": jnp.bfloat16}, {"promote_dtype": lambda xs, **_: [2 * x for x in xs]}],
)
def test_twin(options):
    ours, theirs = (kind(5, 3, **options, rngs=nnx.Rngs(0)) for kind in (Embed, nnx.Embed))
    assert_close(nnx.state(ours), nnx.state(theirs), terms=0)

    def loss(layer):
        logits = layer.attend(y := layer(IDS))
        return (logits * normal(*logits.shape)).sum(), (y, logits)

    got, want = (quick_jit(nnx.grad(loss, has_aux=True))(layer) for layer in (ours, theirs))
    assert jax.tree.map(lambda x: x.dtype, got) == jax.tree.map(lambda x: x.dtype, want)
    dtype = options.get("dtype", np.float32)
    assert_close(got, want, dtype=dtype, terms=IDS.size if dtype == np.float32 else 0.5)


@pytest.mark.parametrize("spec", [jax.P(), jax.P("data"), jax.P(None, "data")])
def test_sharded_ids_on_an_explicit_mesh(spec):
    table, ids, g = normal(8, 4), np.array([1, 7, 1, 2]), normal(4, 4)
    want = np.zeros(table.shape)
    np.add.at(want, ids, g)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))):
        args = jax.device_put((table, ids, g), (spec, jax.P("data"), jax.P("data")))
        assert_close(rows_and_gradient(*args), (table[ids], want), terms=2)


@pytest.mark.slow
def test_the_layer_passes_the_checker():
    fx.check(Embed(5, 3, rngs=nnx.Rngs(0)), IDS).assert_ok()


def test_mistakes_are_explained():
    layer = Embed(5, 3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="integer ids, but the input is float32"):
        layer(normal(2))
    with pytest.raises(ValueError, match=r"expects 3 features.*\(2, 5\)"):
        layer.attend(normal(2, 5))
    for ids in (normal(2), IDS > 0):
        with pytest.raises(TypeError, match="integer"):
            embedding(normal(5, 3), ids)
    with pytest.raises(ValueError, match=r"\(rows, features\)"):
        embedding(normal(5), IDS)
