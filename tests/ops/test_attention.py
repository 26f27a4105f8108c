"""Attention, against jax.nn, float64 and mpmath."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_close,
    assert_each_close,
    both_passes,
    in_float64,
    normal,
    quick_jit,
    wide,
)

from ferrax.kernels.cpu import attention as cpu
from ferrax.kernels.portable import attention as portable
from ferrax.kernels.portable import tiles
from ferrax.ops._attention_passes import passes
from ferrax.ops.attention import dot_product_attention as attention
from ferrax.ops.positions import rope
from ferrax.rules import Op

plain = attention.rule.body
KEY = np.array([3, 4], np.uint32)
slow = pytest.mark.slow


def small_tiles(tile=40, like=cpu.BUDGET):
    """An op that cuts tiny inputs as long ones are cut: into bands, loops and remainders."""
    sizes = {"whole": 0, "tile": tile, "rows": 2, "most_rows": 2, "kept": 0}
    budget = dataclasses.replace(like, **sizes)
    forward, backward = (
        functools.partial(each, budget=budget) for each in (portable.forward, portable.backward)
    )
    return Op(dataclasses.replace(attention.rule, **passes(forward, backward), implementations=[]))


def one_tile():
    return attention


def draw(batch=(2,), length=5, keys=5, heads=2, key_heads=2, bias=None):
    """A cotangent, then q, k, v and perhaps a bias."""
    rows, columns = (*batch, length, heads, 4), (*batch, keys, key_heads, 4)
    shapes = [rows, rows, columns, columns] + [bias] * (bias is not None)
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def assert_matches(op, reference, arrays, **options):
    got = quick_jit(both_passes(op, **options))(*arrays)
    want = in_float64(both_passes(reference, **options), *arrays)
    assert_close(got, want, terms=max(arrays[2].shape[-3], 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"batch": (), "keys": 3, "key_heads": 1}, {"scale": 0.3}),
        ({"heads": 6, "keys": 7, "bias": (6, 1, 7)}, {"is_causal": True}),
        ({"bias": (2, 1, 5, 5)}, {"mask": np.tri(5, k=1, dtype=bool), "local_window_size": (1, 2)}),
        ({}, {"query_seq_lengths": np.int32([5, 2]), "key_value_seq_lengths": np.int32([3, 4])}),
    ],
)
def test_agrees_with_jax(sizes, options):
    assert_matches(attention, jax.nn.dot_product_attention, draw(**sizes), **options)


@pytest.mark.sampled(2, rest="exhaustive")
@pytest.mark.slow
@pytest.mark.parametrize("budget", [cpu.BUDGET, portable.BUDGET], ids=["cpu", "portable"])
@pytest.mark.parametrize(("behind", "fill"), [(9, -1.0), (1, 0.5), (9, -1e9)])
def test_keys_that_tiles_skip_get_the_weight_of_the_mask_value(budget, behind, fill):
    def filled(q, k, v, bias, **_):
        seen = np.tri(9, dtype=bool) & ~np.tri(9, k=-1 - behind, dtype=bool)
        scores = jnp.where(seen, jnp.einsum("bthd,bsd->bhts", q, k[:, :, 0]) / 2 + bias, fill)
        return jnp.einsum("bhts,bsd->bthd", jax.nn.softmax(scores), v[:, :, 0])

    # One bias for a whole row matters only against a fill that has a weight.
    arrays = draw(length=9, keys=9, key_heads=1, bias=(9, 1) if fill > -9 else (9, 9))
    options = {"local_window_size": (behind, 0), "mask_value": fill}
    assert_matches(small_tiles(like=budget), filled, arrays, **options)


def test_a_mask_value_must_be_finite():
    with pytest.raises(ValueError, match="For -inf, leave it out"):
        attention(*draw()[1:], mask_value=-np.inf)


DROPOUT = {"dropout_rate": 0.3, "dropout_rng": KEY}


each_budget = pytest.mark.parametrize(
    "like", [cpu.BUDGET, portable.BUDGET], ids=["cpu", "portable"]
)


@pytest.mark.sampled(2, rest="exhaustive")
@pytest.mark.slow
@each_budget
@pytest.mark.parametrize(
    ("tiles", "sizes", "options"),
    [
        ({}, {"length": 5, "heads": 4, "bias": (4, 1, 5)}, {"is_causal": True, **DROPOUT}),
        pytest.param(
            {},
            {"length": 13, "keys": 11, "bias": (13, 11)},
            {"local_window_size": (2, 1)},
            marks=slow,
        ),
        pytest.param(
            {"tile": 80},
            {"batch": (7,), "length": 3, "bias": (7, 1, 3, 5)},
            {"key_value_seq_lengths": np.arange(7) % 6, "is_causal": True, "query_offset": 1},
            marks=slow,
        ),
        pytest.param(
            {"tile": 10},
            {"batch": (2, 3), "length": 4, "bias": (2, 1, 1, 4, 5)},
            {"mask": normal(3, 2, 1, 5) > 0, "broadcast_dropout": True, **DROPOUT},
            marks=slow,
        ),
        pytest.param(
            {},
            {"length": 17, "keys": 7, "key_heads": 1},
            {"is_causal": True, "local_window_size": 4},
            marks=slow,
        ),
    ],
)
def test_tiles_add_up_to_the_whole(tiles, sizes, options, like):
    assert_matches(small_tiles(**tiles, like=like), plain, draw(**sizes), **options)


@settings(max_examples=150)
@given(
    length=st.integers(1, 3000),
    keys=st.integers(1, 3000),
    behind=st.none() | st.integers(0, 3000),
    ahead=st.integers(0, 200),
    budget=st.sampled_from([cpu.BUDGET, portable.BUDGET]),
)
def test_every_query_is_in_one_tile_with_all_its_keys(length, keys, behind, ahead, budget):
    q, k = (jax.ShapeDtypeStruct(s, np.float32) for s in [(99, length, 3, 2, 8), (99, keys, 3, 8)])
    plan = tiles.plan(q, k, behind, ahead, budget)
    done = 0
    for band in plan.bands:
        assert band.first == done
        for start in range(band.first, band.last, band.rows):
            done = min(start + band.rows, band.last)
            first = 0 if behind is None else np.clip(start - behind, 0, keys - band.width)
            assert first <= (0 if behind is None else max(start - behind, 0))
            assert min(done + ahead, keys) <= first + band.width <= keys
    assert done == (length if plan.bands else 0)


@slow
@each_budget
@settings(max_examples=2)
@given(
    length=st.integers(1, 7),
    keys=st.integers(1, 7),
    key_heads=st.integers(1, 2),
    is_causal=st.booleans(),
    window=st.none() | st.integers(0, 3),
)
def test_any_small_shape_in_tiles(length, keys, key_heads, is_causal, window, like):
    arrays = draw((2,), length, keys, 2, key_heads, bias=(1, length, keys))
    assert_matches(
        small_tiles(16, like), plain, arrays, is_causal=is_causal, local_window_size=window
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "tiling"),
    [
        ("mask", one_tile),
        ("bias", one_tile),
        pytest.param("lengths", small_tiles, marks=slow),
        ("lengths", functools.partial(small_tiles, like=portable.BUDGET)),
    ],
)
def test_padding_contributes_nothing_whatever_it_holds(way, tiling):
    g, q, k, v = draw(length=5, keys=7)
    want = in_float64(
        both_passes(jax.nn.dot_product_attention), g[:, :3], q[:, :3], k[:, :4], v[:, :4]
    )
    for x in (g, q):
        x[:, 3], x[:, 4] = np.nan, np.inf
    k[:, 4], k[:, 5], k[:, 6] = np.nan, -np.inf, 3e38
    v[:, 4], v[:, 5], v[:, 6] = np.inf, np.nan, 3e38
    seen = (np.arange(5) < 3)[:, None] & (np.arange(7) < 4)
    options = {
        "mask": {"mask": seen, "bias": np.float32(np.where(seen, 0, np.nan))},
        "bias": {"bias": np.float32(np.where(seen, 0, -np.inf))},
        "lengths": {"query_seq_lengths": np.full(2, 3), "key_value_seq_lengths": np.full(2, 4)},
    }[way]
    got = quick_jit(both_passes(tiling(), **options))(g, q, k, v)
    for ours, theirs in zip(wide(got), want, strict=True):
        assert_close(ours[:, : theirs.shape[1]], theirs, terms=4)
        assert (ours[:, theirs.shape[1] :] == 0).all()


@pytest.mark.slow
def test_a_nan_reaches_only_the_queries_that_see_it():
    g, q, k, v = draw(batch=(3,))
    want = in_float64(
        both_passes(jax.nn.dot_product_attention, is_causal=True), *(x[:, :3] for x in (g, q, k, v))
    )
    v[0, 3], k[1, 3], q[2, 3:] = np.nan, np.nan, np.nan
    run = quick_jit(both_passes(attention, is_causal=True))
    used = wide(run(g, q, k, v))
    g[:, 3:] = 0
    y, *grads = wide(run(g, q, k, v))
    assert all(np.isnan(x[:, 3]).all() for x in used)
    assert_close([x[:, :3] for x in (y, *grads)], want, terms=4)
    assert all((x[:, 3:] == 0).all() for x in grads)


def test_one_query_against_a_long_cache_with_garbage_behind_it():
    _, q, k, v = draw(length=1, keys=64)
    want = in_float64(jax.nn.dot_product_attention, q, k[:, :9], v[:, :9])
    step = quick_jit(functools.partial(attention, is_causal=True, query_offset=8))
    assert_close(step(q, k, v), want, terms=9)
    k[:, 9], v[:, 10] = np.nan, np.inf
    assert_close(step(q, k, v), want, terms=9)


@slow
def test_second_derivatives_with_a_blind_query_and_a_lone_key():
    g, q, k, v = draw(batch=(), length=3, keys=3, heads=1, key_heads=1)

    def hessian(f, xs):
        return jax.hessian(lambda xs: jnp.sum(jnp.sin(g * f(*xs, mask=np.tri(3, k=-1) > 0))))(xs)

    got = quick_jit(functools.partial(hessian, attention))((q, k, v))
    assert_close(got, in_float64(functools.partial(hessian, plain), (q, k, v)), terms=8)


def test_a_window_wider_than_any_sequence_hides_nothing():
    _, *xs = draw()
    got = quick_jit(functools.partial(attention, local_window_size=2**31 - 1))(*xs)
    assert_close(got, in_float64(jax.nn.dot_product_attention, *xs), terms=5)


def test_a_bias_that_every_key_shares_has_no_gradient():
    assert (quick_jit(both_passes(attention))(*draw(bias=(5, 1)))[-1] == 0).all()


def test_a_nearly_one_hot_softmax_keeps_its_small_gradients():
    gaps = np.float32([10, 20, 40, 80])
    one, k = np.ones((4, 1, 1, 1), np.float32), np.float32([[gap, 0] for gap in gaps])
    v = np.broadcast_to(np.float32([3, 1])[:, None, None], (4, 2, 1, 1))
    bias = np.zeros((4, 1, 1, 2), np.float32)
    _, dq, dk, _, dbias = jax.jit(both_passes(attention))(one, one, k[..., None, None], v, bias)
    slope = np.array([float(2 / (2 * mpmath.cosh(float(gap) / 2)) ** 2) for gap in gaps])
    assert_each_close(dq.ravel(), slope * gaps)
    for grad in (dk, dbias):
        assert_each_close(grad.reshape(4, 2), np.outer(slope, [1, -1]))


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "mask_value": -1e9}])
def test_offsets_of_the_keys_and_of_the_values_do_not_multiply_in_the_error(options):
    g, q, k, v = (normal(16, 1, 4, seed=seed) for seed in range(4))
    q, k, v = 0 * q, k + 1024, v + 1024
    dq = jax.jit(both_passes(functools.partial(attention, **options)))(g, q, k, v)[1]
    want = in_float64(both_passes(functools.partial(plain, **options)), g, q, k, v)[1]
    # Each offset costs its own 10 bits. Their product would cost 20.
    np.testing.assert_allclose(dq, want, atol=8 * 1024 * np.finfo(np.float32).eps)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [pytest.param(jnp.bfloat16, marks=slow), jnp.float16])
def test_half_precision_sums_in_float32(dtype):
    # The scores, 180,000, overflow float16. In either dtype a running sum stalls before 4096.
    length = 4096
    q, k = np.full((length, 1, 4), 300, dtype), np.full((256, 1, 4), 300, dtype)
    y, *_, dv = quick_jit(both_passes(attention))(np.ones_like(q), q, k, np.ones_like(k))
    assert y.dtype == dv.dtype == dtype
    assert (wide(y) == 1).all()
    assert (wide(dv) == length / 256).all()


def weights_under_dropout(key, **options):
    zeros, values = np.zeros((2, 128, 2, 1), np.float32), np.eye(128, dtype=np.float32)[:, None]
    values = np.broadcast_to(values, (2, 128, 2, 128))
    y = attention(zeros, zeros, values, dropout_rate=0.25, dropout_rng=key, **options)
    return np.asarray(y).swapaxes(1, 2)


@pytest.mark.slow
def test_dropout_keeps_weights_independently_and_scales_them():
    weights, other = (weights_under_dropout(jax.random.PRNGKey(seed)) for seed in (0, 1))
    assert_each_close(np.unique(weights), [0, 1 / 128 / 0.75])
    z = ((weights > 0) - 0.75) / np.sqrt(0.25 * 0.75)  # mean 0 and variance 1
    pairs = [z * np.roll(z, 1, axis) for axis in range(4)]
    corners = pairs[2] * np.roll(pairs[2], 1, 3)
    for product in (z, *pairs, corners, z * ((other > 0) - 0.75) / np.sqrt(0.25 * 0.75)):
        assert abs(product.mean()) < 5 / np.sqrt(z.size / 2)
    np.testing.assert_array_equal(weights_under_dropout(jax.random.key(0)), weights)
    shared = weights_under_dropout(KEY, broadcast_dropout=True)
    assert (shared == shared[0, 0]).all()
    assert (shared == 0).any()


def temporary_bytes(f, shape, **options):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    compiled = quick_jit(both_passes(f, **options)).lower(x, x, x, x).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@slow
def test_memory_is_linear_in_the_length():
    options = {"is_causal": True, **DROPOUT}
    short, long = (temporary_bytes(attention, (1, n, 2, 16), **options) for n in (4099, 4 * 4099))
    assert long < 5 * short  # quadratic would be 16
    assert long < (4 * 4099) ** 2 * 4 / 16


@slow
def test_a_gpt_layer_takes_under_half_the_memory_of_jax():
    ours, theirs = (
        temporary_bytes(f, (8, 256, 4, 64), is_causal=True)
        for f in (attention, jax.nn.dot_product_attention)
    )
    assert ours < theirs / 2


@slow
def test_8192_tokens():
    g, q, k, v = draw(batch=(), length=8192, keys=8192, heads=1, key_heads=1)
    rows = np.array([0, 2047, 2048, 5000, 8191])
    g[np.setdiff1d(np.arange(8192), rows)] = 0
    y, dq, dk, dv = wide(jax.jit(both_passes(attention, is_causal=True))(g, q, k, v))
    reference = both_passes(jax.nn.dot_product_attention, mask=np.arange(8192) <= rows[:, None])
    want = in_float64(reference, g[rows], q[rows], k, v)
    for ours, theirs in zip((y[rows], dq[rows], dk, dv), want, strict=True):
        assert_close(ours, theirs, terms=np.log2(8192))


@slow
@each_budget
def test_tiles_under_vmap_hessian_and_meshes(like):
    arrays = g, q, k, v = draw(batch=(4,), length=4, keys=4)
    want = in_float64(both_passes(plain, is_causal=True), *arrays)

    def curvature(f, q):
        loss = lambda q: jnp.sum(jnp.sin(f(q, k[0], v[0])))  # noqa: E731
        return jax.jvp(jax.grad(loss), [q], [g[0].astype(q.dtype)])[1]

    tiled = small_tiles(8, like)
    run = both_passes(tiled, is_causal=True)
    got = quick_jit(functools.partial(curvature, tiled))(q[0])
    assert_close(got, in_float64(functools.partial(curvature, plain), q[0]), terms=8)
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        spec = jax.P("data", None, "model")
        sharded = jax.device_put(arrays, spec)
        got = quick_jit(run)(*sharded)
        assert_close(got, want, terms=4)
        assert {jax.typeof(x).sharding for x in got} == {jax.typeof(sharded[0]).sharding}
        manual = jax.shard_map(jax.vmap(run), out_specs=spec)
        assert_close(quick_jit(manual)(*sharded), want, terms=4)


@pytest.mark.parametrize("sizes", [{"batch": (0,)}, {"length": 0}, {"keys": 0}])
def test_empty_input_gives_zeros(sizes):
    arrays = draw(**sizes)
    got = quick_jit(both_passes(attention, is_causal=True, **DROPOUT))(*arrays)
    assert_close(got, [np.zeros_like(x) for x in arrays], terms=0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["b, 600, 2, 4", "b, t, 2, 4"])
def test_symbolic_sizes(shape):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    f = lambda q, k, v: attention(rope(q), k, v, is_causal=True, **DROPOUT)  # noqa: E731
    assert {y.shape for y in jax.eval_shape(both_passes(f), x, x, x, x)} == {x.shape}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((5, 4))}, "add its axis"),
        ({"q": np.ones((3, 5, 2, 4))}, r"batch shape \(3,\)"),
        ({"q": np.ones((2, 5, 3, 4))}, "3 query heads are not a multiple of the 2"),
        ({"q": np.ones((2, 5, 2, 3))}, "3 features a head and k has 4"),
        ({"v": np.ones((2, 4, 2, 4))}, "k and v must have the same"),
        ({"mask": np.ones((2, 5), bool)}, r"\(2, 5\).*\(2, 2, 5, 5\).*None, None"),
        ({"mask": np.zeros((5, 5))}, "mask must be integer or boolean"),
        ({"bias": np.ones((5, 5), bool)}, "Pass it as mask="),
        ({"bias": np.ones((1, 1, 1, 5, 5))}, "does not broadcast"),
        ({"key_value_seq_lengths": np.array([1, 6])}, "holds 6.*0 to 5"),
        ({"query_seq_lengths": np.array([1])}, "one integer an example"),
        ({"local_window_size": (1, -1)}, "before, after"),
        ({"query_offset": np.array([1, 2])}, "one integer"),
        ({"dropout_rate": 0.1}, "Pass dropout_rng"),
        ({"dropout_rate": 1.0, "dropout_rng": KEY}, "below 1"),
    ],
)
def test_mistakes_are_explained(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attention(**{**dict(zip("qkv", draw()[1:], strict=True)), **change})
