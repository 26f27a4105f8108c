"""The padding and masking around cuDNN's attention, with a stand-in where there is no GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import as_on_a_gpu, chosen, strict_attention, xla_attention
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from support import assert_close, both_passes, in_float64, normal, quick_jit, wide

import ferrax as fx
from ferrax.kernels.gpu.attention import _Cudnn
from ferrax.ops import dot_product_attention as attention
from ferrax.verify.inputs.samples import choice_for

plain = attention.rule.body
slow = pytest.mark.slow
HALF = np.float16


def draw(batch=(2,), queries=6, keys=6, heads=2, key_heads=2, features=8, dtype=HALF):
    """A cotangent, then q, k and v."""
    rows, columns = (*batch, queries, heads, features), (*batch, keys, key_heads, features)
    return [normal(*s, seed=i, dtype=dtype) for i, s in enumerate([rows, rows, columns, columns])]


def with_cudnn(fn, *args, kernel=strict_attention):
    with as_on_a_gpu(kernel):
        assert chosen(fn, *args) == {"cudnn"}
        return quick_jit(fn)(*args)


def assert_all_close(got, want):
    # The weights, the output and the results are each rounded once.
    assert_close(got, want, dtype=HALF, terms=0.5)


def assert_matches(arrays, kernel=strict_attention, **options):
    got = with_cudnn(both_passes(attention, **options), *arrays, kernel=kernel)
    want = in_float64(both_passes(plain, **options), *arrays)
    for ours, exact in zip(wide(got), wide(want), strict=True):
        if exact.any():
            assert_all_close(ours, exact)
        else:  # with one key a query, float32 sums of 8 products cancel, and leave their rounding
            g, _, _, v = (np.abs(x).max().astype(float) for x in arrays)
            assert np.abs(ours).max() <= 8 * np.finfo(np.float32).eps * g * v


def lengths(queries, keys):
    return {"query_seq_lengths": np.int32(queries), "key_value_seq_lengths": np.int32(keys)}


CALLS = {
    "plain": ({}, {}),
    "odd": ({"queries": 5, "keys": 7}, {"scale": 0.5}),
    "odd queries": ({"queries": 5}, {}),
    "odd and causal": ({"queries": 7, "keys": 7, "key_heads": 1}, {"is_causal": True}),
    "causal with more keys": ({"queries": 3, "keys": 7}, {"is_causal": True}),
    "causal with more queries": ({"queries": 8, "keys": 3}, {"is_causal": True}),
    "window": ({"queries": 7, "keys": 7}, {"is_causal": True, "local_window_size": 2}),
    "window past the keys": ({"queries": 9, "keys": 3}, {"local_window_size": (1, 0)}),
    "two-sided window": ({"keys": 5}, {"local_window_size": (1, 2)}),
    "lengths": ({"batch": (4,), "keys": 5}, lengths([6, 0, 3, 2], [2, 4, 0, 5])),
    "window past the lengths": ({}, {"local_window_size": (1, 0), **lengths([6, 5], [2, 6])}),
    "key mask": ({"keys": 5}, {"mask": normal(2, 1, 1, 5) > 0, "is_causal": True}),
    "mask for each head": ({"heads": 4, "queries": 5}, {"mask": normal(4, 5, 6) > 0.8}),
    "offset": ({"queries": 17, "keys": 20}, {"is_causal": True, "query_offset": 2}),
    "segments": ({}, {"segment_ids": np.int32([[1, 1, 2, 2, 2, 0], [1] * 6]), "is_causal": True}),
    "no batch": ({"batch": ()}, {"mask": np.tri(6, k=-1, dtype=bool)}),
    "two batch axes": ({"batch": (2, 3)}, {"mask": normal(3, 1, 6, 6) > 0}),
}
ALWAYS = ("odd", "window", "lengths", "mask for each head")


@pytest.mark.sampled(3, rest="exhaustive")
@pytest.mark.slow
@pytest.mark.parametrize("kernel", [strict_attention, pytest.param(xla_attention, marks=slow)])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] * (n not in ALWAYS)) for n in CALLS])
def test_agrees_with_the_declared_body(name, kernel, monkeypatch):
    sizes, options = CALLS[name]
    if kernel is xla_attention:  # it does not give the divisor, by which a mask is guarded
        monkeypatch.setattr(_Cudnn, "highest_masked_score", lambda *_: None)
    assert_matches(draw(**sizes), kernel, **options)


@slow
@pytest.mark.parametrize("name", ["odd and causal", "lengths", "mask for each head"])
def test_with_a_mask_value_a_query_that_sees_nothing_gets_the_mean(name):
    sizes, options = CALLS[name]
    assert_matches(draw(**sizes), **options, mask_value=-6e4)


@slow
def test_a_query_whose_scores_are_as_low_as_the_mask_value_gets_nan():
    g, q, k, v = draw(batch=())
    q[0, 0], k[0, 0] = 200, -200
    options = {"is_causal": True, "mask_value": -6e4}
    y, dq, _, _ = wide(with_cudnn(both_passes(attention, **options), g, q, k, v))
    assert np.isnan([y[0, 0], dq[0, 0]]).all()
    assert np.isfinite(y[:, 1]).all()
    with as_on_a_gpu():
        assert chosen(functools.partial(attention, mask_value=-9.0), q, k, v) == {"portable"}
        assert chosen(functools.partial(attention, mask_value=-6e4), q, k, v) == {"cudnn"}


@slow
@pytest.mark.parametrize(("dtype", "size"), [(np.float16, 200), (jnp.bfloat16, 2e6)])
def test_a_query_that_would_see_through_a_mask_gets_nan(dtype, size):
    g, q, k, v = draw(batch=(), dtype=dtype)
    q[0, 0], k[1, 0] = size, size
    options = {"mask": np.tri(6, dtype=bool)}
    y, dq, _, _ = wide(with_cudnn(both_passes(attention, **options), g, q, k, v))
    assert np.isnan([y[0, 0], dq[0, 0]]).all()
    assert np.isfinite(y[1:]).all()


@pytest.mark.sampled(2, rest="exhaustive")
@slow
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (192, 192, {"mask": np.tri(192, dtype=bool)}),
        (63, 63, {"segment_ids": np.arange(63) // 20}),
        (64, 64, {}),
        (64, 64, {"is_causal": True, "local_window_size": 9}),
        (64, 70, {"is_causal": True, "local_window_size": 9}),
        (70, 64, {"is_causal": True}),
        (6, 64, {"key_value_seq_lengths": np.int32(60)}),
    ],
    ids=["mask", "segments", "plain", "window", "window and more keys", "causal", "lengths"],
)
def test_low_scores_beside_half_a_tile_of_keys_give_no_nan(queries, keys, options):
    g, q, k, v = draw((), queries, keys, heads=1, key_heads=1)
    q[..., 0], k[..., 0] = 128, -2.75  # every score is near -124
    assert_matches([g, q, k, v], **options)


@slow
def test_the_stand_in_has_the_fault_of_half_a_tile():
    g, q, k, v = draw((1,), 2, 64, heads=1, key_heads=1)
    q[..., 0], k[..., 0] = 128, -2.75
    run = both_passes(strict_attention, scale=8**-0.5, is_causal=False)
    assert np.isnan(wide(quick_jit(run)(g, q, k, v))[1]).all()


@slow
@pytest.mark.parametrize(
    ("generation", "widest"),
    [((8, 0), 128), ((8, 9), 128), ((9, 0), 256), ((10, 0), 128), ((12, 0), 128)],
    ids=str,
)
def test_only_hopper_gets_wide_heads(generation, widest):
    with as_on_a_gpu(generation=generation):
        names = [choice_for(attention, drawn_heads(n)).name for n in (widest, widest + 8)]
    assert names == ["cudnn", "portable"]


def drawn_heads(features):
    return dict(zip("qkv", draw(features=features)[1:], strict=True))


@slow
@settings(max_examples=12)
@given(
    queries=st.integers(1, 7),
    keys=st.integers(1, 7),
    is_causal=st.booleans(),
    window=st.none() | st.tuples(st.integers(0, 4), st.integers(0, 1)),
    given=st.sets(st.sampled_from(["query_seq_lengths", "key_value_seq_lengths"])),
)
def test_any_small_call(queries, keys, is_causal, window, given):
    rows, columns = np.divmod(np.arange((queries + 1) * (keys + 1)), keys + 1)  # every pair
    options = {name: n for name, n in lengths(rows, columns).items() if name in given}
    arrays = draw(rows.shape, queries, keys, key_heads=1)
    assert_matches(arrays, is_causal=is_causal, local_window_size=window, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [lengths([3, 3], [4, 4]), {"mask": (np.arange(5) < 3)[:, None] & (np.arange(7) < 4)}],
    ids=["lengths", "mask"],
)
def test_padding_contributes_nothing_whatever_it_holds(options):
    g, q, k, v = draw(queries=5, keys=7)
    want = in_float64(both_passes(plain), g[:, :3], q[:, :3], k[:, :4], v[:, :4])
    for x in (g, q):
        x[:, 3], x[:, 4] = np.nan, np.inf
    k[:, 4], k[:, 5], k[:, 6] = np.nan, -np.inf, 6e4
    v[:, 4], v[:, 5], v[:, 6] = np.inf, np.nan, 6e4
    got = wide(with_cudnn(both_passes(attention, **options), g, q, k, v))
    assert_all_close([x[:, : y.shape[1]] for x, y in zip(got, want, strict=True)], want)
    assert all((x[:, y.shape[1] :] == 0).all() for x, y in zip(got, want, strict=True))


@pytest.mark.slow
def test_a_padded_query_that_only_a_key_mask_describes_passes_nothing_back():
    g, q, k, v = draw()
    want = in_float64(both_passes(plain), *(x[:, :4] for x in (g, q, k, v)))
    q[:, 4:] = k[:, 4:] = v[:, 4:] = np.nan
    run = both_passes(attention, mask=np.arange(6) < 4)
    assert np.isnan(wide(with_cudnn(run, g, q, k, v))[2][:, :4]).all()  # its output was used
    g[:, 4:] = 0
    y, *grads = wide(with_cudnn(run, g, q, k, v))
    assert np.isnan(y[:, 4:]).all()
    assert_all_close([x[:, :4] for x in (y, *grads)], want)


@slow
def test_vmap_with_shared_keys_and_a_mask_for_each():
    g, q, k, v = draw(batch=(3, 2), queries=5)
    masks = normal(3, 5, 6) > 0

    def mapped(f, g, q, k, v):
        return jax.vmap(lambda g, q, mask: both_passes(f, mask=mask)(g, q, k, v))(g, q, masks)

    got = with_cudnn(functools.partial(mapped, attention), g, q, k[0], v[0])
    assert_all_close(got, in_float64(functools.partial(mapped, plain), g, q, k[0], v[0]))


@slow
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_a_mesh_over_examples_and_heads(kind, key_heads):
    if jax.default_backend() != "cpu":
        pytest.skip("it needs four devices that run cuDNN or its stand-in")
    arrays = draw(batch=(4,), queries=5, keys=5, heads=4, key_heads=key_heads)
    options = {"is_causal": True, "mask": np.arange(5) != 2}
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2
    mesh, spec = jax.make_mesh((2, 2), ("data", "model"), types), jax.P("data", None, "model")
    run = both_passes(attention, **options)
    if kind == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh), as_on_a_gpu():
        sharded = jax.device_put(arrays, spec)
        assert chosen(run, *sharded) == {"cudnn"}
        compiled = quick_jit(run).lower(*sharded).compile()
        got = compiled(*sharded)
    assert "all-gather" not in compiled.as_text()
    assert_all_close(got, in_float64(both_passes(plain, **options), *arrays))


@slow
def test_second_derivatives_and_forward_mode():
    g, q, k, v = draw(batch=(), queries=4, keys=4)

    def derivatives(f, forward_mode, g, q, k, v):
        call = lambda q: f(q, k, v, is_causal=True)  # noqa: E731
        curvature = jax.jvp(jax.grad(lambda q: jnp.sum(jnp.sin(call(q)))), [q], [g])[1]
        return curvature, jax.jvp(forward_mode(call), [q], [g])[1]

    with as_on_a_gpu():
        got = quick_jit(functools.partial(derivatives, attention, fx.forward_mode))(g, q, k, v)
    want = in_float64(functools.partial(derivatives, plain, lambda f: f), g, q, k, v)
    assert_close(got, want, dtype=HALF)


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({"dtype": np.float32}, {}, "float16 or bfloat16, not float32"),
        ({"features": 12}, {}, "multiple of 8"),
        ({"features": 264}, {}, "not 264"),
        ({}, {"dropout_rate": 0.1, "dropout_rng": np.uint32([1, 2])}, "no dropout"),
        ({}, {"bias": np.zeros((6, 6), HALF)}, "bias"),
        ({}, {"scale": -1.0}, "positive scale"),
        ({}, {"softcap": 50.0}, "no soft cap"),
        ({"queries": 1}, {"is_causal": True, "query_offset": 3}, "decoding"),
    ],
)
def test_other_calls_fall_back_and_say_why(sizes, options, reason):
    _, *xs = draw(**sizes)
    with as_on_a_gpu():
        text = jax.jit(functools.partial(attention, **options)).lower(*xs).as_text(debug_info=True)
    assert "implementation=cudnn" not in text
    assert reason in text.partition("implementation=portable[cudnn: ")[2].partition("]")[0]


@pytest.mark.slow
def test_a_jax_that_raises_for_cudnn_gives_the_portable_result():
    def missing(*args, **options):
        raise RuntimeError("cuDNN is not detected.")

    arrays = draw()
    with as_on_a_gpu(missing):
        assert chosen(both_passes(attention), *arrays) == {"portable"}
        got = quick_jit(both_passes(attention))(*arrays)
    assert_all_close(got, in_float64(both_passes(plain), *arrays))
