"""Examples that are packed into one row attend as they would alone."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, both_passes, in_float64, normal, quick_jit

import ferrax as fx
from ferrax import nn
from ferrax.ops.attention import dot_product_attention as attention
from ferrax.ops.attention import segment_positions


@pytest.mark.slow
@pytest.mark.parametrize(("name", "length"), [("portable", 9), ("portable", 600), ("cpu", 600)])
def test_values_and_gradients_are_those_of_separate_examples(name, length):
    cuts = [0, length // 3, length // 3 + 1, length]
    ids = np.repeat(np.int32([5, 0, 2]), np.diff(cuts))[None]
    g, q = normal(2, 1, length, 2, 4)
    k, v = normal(2, 1, length, 1, 4)

    def separately(*xs):
        parts = [[x[:, a:b] for x in xs] for a, b in itertools.pairwise(cuts)]
        return jnp.concatenate([attention.rule.body(*p, is_causal=True) for p in parts], 1)

    with fx.implementation(name):
        got = quick_jit(both_passes(attention, segment_ids=ids, is_causal=True))(g, q, k, v)
    assert_close(got, in_float64(both_passes(separately), g, q, k, v), terms=length**0.5)


def test_a_nan_stays_in_its_segment():
    q, k, v = normal(3, 4, 1, 2)
    v[3] = np.nan
    y = quick_jit(lambda: attention(q, k, v, segment_ids=np.int32([1, 1, 2, 2])))()
    assert np.isnan(y).all((1, 2)).tolist() == [False, False, True, True]


@pytest.mark.slow
def test_no_array_has_an_entry_for_each_pair_of_tokens():
    x, ids = jax.ShapeDtypeStruct((1, 8192, 1, 8), "f4"), jax.ShapeDtypeStruct((1, 8192), "i4")

    def passes(x, ids):
        return both_passes(attention, segment_ids=ids)(x, x, x, x)

    with fx.implementation("portable"):
        text = jax.jit(passes).lower(x, ids).as_text()
    assert "1024x8192" in text
    assert "8192x8192" not in text


@settings(max_examples=20)
@given(st.lists(st.integers(0, 2), min_size=6, max_size=6))
def test_positions_restart_at_each_new_id(ids):
    want = [i for _, run in itertools.groupby(ids) for i, _ in enumerate(run)]
    assert POSITIONS(np.int32([ids])).tolist() == [want]


POSITIONS = quick_jit(segment_positions)


@pytest.mark.slow
def test_the_layer_treats_each_segment_as_its_own_row():
    layer = nn.MultiHeadAttention(2, 8, rope=nn.RoPE(), rngs=nnx.Rngs(0))
    x, ids = normal(2, 3, 8), np.int32([[1, 1, 1, 2, 2, 2]])
    packed = quick_jit(lambda: layer(x.reshape(1, 6, 8), segment_ids=ids, is_causal=True))()
    assert_close(packed.reshape(x.shape), quick_jit(lambda: layer(x, is_causal=True))(), terms=8)
    layer.init_cache(x.shape)
    with pytest.raises(ValueError, match="decode without segment_ids"):
        layer(x, segment_ids=ids.reshape(2, 3), decode=True)


def test_bad_segment_ids_are_refused():
    x = normal(2, 4, 1, 2)
    with pytest.raises(ValueError, match=r"one integer a token, in the shape \(2, 4\)"):
        attention(x, x, x, segment_ids=np.int32([1, 1, 2, 2]))
    with pytest.raises(ValueError, match="For cross-attention, pass a mask"):
        attention(x, x[:, :3], x[:, :3], segment_ids=np.ones((2, 4), np.int32))
