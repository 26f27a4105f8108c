"""MultiHeadAttention against its NNX twin, and the position layers."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, join_key_bias, normal, quick_jit

import ferrax as fx
from ferrax.nn.attention import MultiHeadAttention
from ferrax.nn.positions import RoPE, SinusoidalPositions

X, MEMORY = normal(2, 5, 8), normal(2, 3, 6)
TERMS = 10  # the tokens that a weight's gradient sums over
slow = pytest.mark.slow


def build(kind=MultiHeadAttention, **options):
    """A layer with every parameter away from its initial value."""
    layer = kind(2, 8, rngs=nnx.Rngs(0), **{"decode": False, **options})
    state = nnx.state(layer, nnx.Param)
    nnx.update(layer, jax.tree.map(lambda p: np.asarray(p) + normal(*p.shape) / 4, state))
    return layer


def run(f, layer, *xs):
    """`f(layer, *xs)` in one program, on a copy of the layer."""
    return quick_jit(lambda layer, *xs: f(nnx.clone(layer), *xs))(layer, *xs)


def outputs_and_gradients(layer, *xs, **call):
    def loss(layer, xs):
        y = layer(*xs, **call)
        return jnp.sum(y * normal(*y.shape, seed=1)), y

    return run(nnx.grad(loss, argnums=(0, 1), has_aux=True), layer, xs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "inputs", "call"),
    [
        ({}, (X,), {"mask": nnx.make_causal_mask(X[..., 0])}),
        ({"num_kv_heads": 1, "normalize_qk": True}, (X[0],), {"is_causal": True}),
        pytest.param(
            {"in_kv_features": 6, "qkv_features": 4, "out_features": 3, "use_bias": False},
            (X, MEMORY, -MEMORY),
            {"mask": np.array([[1, 1, 0], [0, 1, 0]], bool)[:, None, None]},
            marks=slow,
        ),
        pytest.param({"dtype": jnp.bfloat16}, (X[None],), {}, marks=slow),
    ],
)
def test_twin(options, inputs, call):
    ours, theirs = build(**options), build(nnx.MultiHeadAttention, **options)
    states = [nnx.state(layer, nnx.Param) for layer in (ours, theirs)]
    assert_close(*states, terms=0)
    nnx.update(ours, nnx.state(theirs))
    got, want = (outputs_and_gradients(layer, *inputs, **call) for layer in (ours, theirs))
    assert jax.tree.map(lambda x: x.dtype, got) == jax.tree.map(lambda x: x.dtype, want)
    dtype = options.get("dtype", np.float32)
    for (grads, _), _ in (got, want):
        join_key_bias(grads)
    assert_close(got, want, dtype=dtype, terms=TERMS if dtype == np.float32 else 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("mask", [None, np.tri(2)])
def test_a_key_mask_is_of_the_batch_even_if_that_is_as_long_as_the_queries(mask):
    x, real = X[:, :2], np.array([[1, 0], [1, 1]])
    full = (real[:, None, None] * (1 if mask is None else mask)).astype(bool)
    got = run(lambda layer: layer(x, mask=mask, key_mask=real), build())
    assert_close(got, run(lambda m: m(x, mask=full), build(nnx.MultiHeadAttention)), terms=TERMS)


def test_takes_every_argument_of_its_twin():
    for method in ("__init__", "__call__", "set_view"):
        ours, theirs = (
            inspect.signature(getattr(kind, method)).parameters
            for kind in (MultiHeadAttention, nnx.MultiHeadAttention)
        )
        assert all(ours[name].default == p.default for name, p in theirs.items())


def test_every_product_and_norm_has_a_rule():
    text = str(jax.make_jaxpr(build(normalize_qk=True, rope=RoPE()))(X))
    for name in ("matmul", "layer_norm", "rope", "dot_product_attention"):
        assert f"ferrax.{name}" in text


def test_bias_and_sown_weights():
    bias = normal(1, 2, 5, 5)

    def call(layer, **extra):
        capturing = nnx.capture(layer, nnx.Intermediate)
        y, sown = capturing(X, is_causal=True, sow_weights=True, **extra)
        return y, sown["attention_weights"]

    biased = functools.partial(nnx.dot_product_attention, bias=bias)
    want = run(call, build(nnx.MultiHeadAttention, attention_fn=biased))
    assert_close(run(functools.partial(call, bias=bias), build()), want, terms=TERMS)


def decoded(layer, *lengths, room=6):
    layer.init_cache((2, room, 8))
    return jnp.hstack([layer(x, decode=True) for x in np.split(X, np.cumsum(lengths)[:-1], 1)])


@slow
def test_decoding_fills_the_cache_as_flax_does():
    def call(layer, *lengths):
        return decoded(layer, *lengths), nnx.state(layer, nnx.Cache)

    got = run(lambda layer: call(layer, 4, 1), build(num_kv_heads=1))
    want = run(lambda layer: call(layer, *[1] * 5), build(nnx.MultiHeadAttention, num_kv_heads=1))
    assert_close(got, want, terms=TERMS)


@pytest.mark.slow
def test_decoding_in_pieces_with_rope_is_one_causal_call():
    def both(layer):
        return decoded(layer, 2, 1, 2, room=5), layer(X, is_causal=True)

    assert_close(*run(both, build(rope=RoPE())), terms=TERMS)


@pytest.mark.slow
def test_given_positions_do_not_count_from_the_cached_tokens():
    positions = np.array([0, 1, 3, 4, 9])

    def both(layer):
        layer.init_cache(X.shape)
        cuts = np.s_[:3], np.s_[3:]
        pieces = [layer(X[:, cut], input_positions=positions[cut], decode=True) for cut in cuts]
        return jnp.hstack(pieces), layer(X, input_positions=positions, is_causal=True)

    assert_close(*run(both, build(rope=RoPE())), terms=TERMS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "key_heads"),
    [(X, 2), pytest.param(X[0], 1, marks=slow), pytest.param(X[None], 4, marks=slow)],
)
def test_an_extended_cache_gives_one_causal_call(x, key_heads):
    batch = x.shape[:-2]
    bias, real = normal(*batch, 4, 5, 5), normal(*batch, 5) > -0.5
    real[..., [0, 3]] = False  # one token that is cached before the extension, and one after
    padded = np.where(real[..., None], x, np.nan)

    def both(layer):
        def piece(first, last, room):
            options = {"bias": bias[..., first:last, :room], "key_mask": real[..., :room]}
            return layer(x[..., first:last, :], padded[..., first:last, :], decode=True, **options)

        layer.init_cache((*batch, 2, 8))
        pieces = [piece(0, 2, 2)]
        layer.extend_cache(1)
        layer.extend_cache(2)
        pieces += [piece(2, 4, 5), piece(4, 5, 5)]
        return jnp.concatenate(pieces, -2), layer(x, bias=bias, key_mask=real, is_causal=True)

    layer = MultiHeadAttention(4, 8, num_kv_heads=key_heads, rope=RoPE(), rngs=nnx.Rngs(0))
    assert_close(*run(both, layer), terms=TERMS)


@slow
def test_both_layouts_of_the_cache_drop_sow_and_spread_a_visible_nan_alike():
    values = X.copy()
    values[0, 3, 0] = np.nan

    def call(layer, room, extra):
        layer.init_cache((2, room, 8))
        if extra:
            layer.extend_cache(extra)
        options = {"decode": True, "sow_weights": True, "deterministic": False}
        y, sown = nnx.capture(layer, nnx.Intermediate)(X, X, values, **options)
        return y, sown["attention_weights"][0][1]

    layer = build(dropout_rate=0.5, broadcast_dropout=False, num_kv_heads=1)
    got, want = (run(lambda m, sizes=sizes: call(m, *sizes), layer) for sizes in ((2, 4), (6, 0)))
    for y, _ in (got, want):
        assert np.isnan(y).all(-1).tolist() == [[False] * 3 + [True] * 2, [False] * 5]
    assert_close(*jax.tree.map(np.nan_to_num, (got, want)), terms=TERMS)


def test_mistakes_with_an_extended_cache_are_explained():
    layer = build()
    with pytest.raises(ValueError, match="init_cache"):
        layer.extend_cache(1)
    layer.init_cache((2, 1, 8))
    with pytest.raises(ValueError, match="tokens must be a positive integer"):
        layer.extend_cache(-1)
    layer.extend_cache(3)
    for x, options, message in [
        (X, {}, "room for 4 tokens"),
        (X[:1, :1], {}, r"batch of shape \(2,\)"),
        (X[:, :1], {"mask": np.ones(3, bool)}, r"\(2, 2, 1, 4\)"),
        (X[:, :1], {"bias": np.ones(4, bool)}, "cannot be boolean"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            jax.eval_shape(functools.partial(layer, x, decode=True, **options))
    layer.init_cache((2, 3, 8))
    assert layer.cached_key.shape == (2, 3, 2, 4)


def test_writing_past_the_cache():
    layer = nnx.view(build(), decode=True, batch_size=2, max_length=9)
    step = nnx.jit(lambda layer: layer(X))
    assert np.isfinite(step(layer)).all()
    with pytest.raises(ValueError, match=r"room for 9 tokens.*needs 10"):
        layer(X)
    assert layer.cache_index[...] == 5
    assert np.isnan(step(layer)).all()


@slow
def test_dropout_follows_the_mode_and_the_stream():
    def calls(layer):
        layer.train()
        fresh = layer(X), layer(X)
        given = layer(X, rngs=nnx.Rngs(1)), layer(X, rngs=nnx.Rngs(1).dropout)
        layer.eval()
        return fresh, given, layer(X)

    fresh, given, off = run(calls, build(dropout_rate=0.5))
    assert not np.allclose(*fresh)
    assert not np.allclose(given[0], off)
    assert_close(*given, terms=0)
    assert_close(off, run(lambda layer: layer(X), build(nnx.MultiHeadAttention)), terms=TERMS)


@slow
def test_with_rope_only_distances_matter():
    def calls(layer):
        steps = np.arange(5)
        return [layer(X, input_positions=p) for p in (None, steps + np.c_[[7, 10**8]], 2 * steps)]

    plain, shifted, stretched = run(calls, build(rope=RoPE()))
    assert_close(shifted, plain, terms=TERMS)
    assert not np.allclose(stretched, plain, atol=0.01)


@pytest.mark.skipif(not hasattr(nnx, "RoPE"), reason="this Flax has no RoPE")
def test_rope_agrees_with_flax():
    positions = np.array([3, 0, 1, 9, 2])
    got, want = (run(lambda m: m(X, positions), kind(100.0)) for kind in (RoPE, nnx.RoPE))
    assert_close(got, want, terms=positions.max())  # Flax rounds the angle


def test_sinusoids_are_added_in_the_dtype_of_the_input():
    x = X.astype(jnp.bfloat16)
    angles = (np.arange(5)[:, None] + 1000) / 10000 ** (np.arange(0, 8, 2) / 8)
    table = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(5, 8)
    y = run(lambda layer: layer(x, offset=1000), SinusoidalPositions())
    assert y.dtype == x.dtype
    assert_close(y, x.astype(float) + table, dtype=x.dtype, terms=1 / 16)


@slow
def test_heads_and_batch_on_an_explicit_mesh():
    layer = build(rope=RoPE())
    want = outputs_and_gradients(layer, X, is_causal=True)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))):
        shardings = {"qkv_sharding": jax.P("data", None, "model"), "out_sharding": jax.P("data")}
        x = jax.device_put(X, jax.P("data"))
        assert_close(
            outputs_and_gradients(layer, x, is_causal=True, **shardings), want, terms=TERMS
        )


@slow
def test_passes_the_checker():
    fx.check(nnx.Sequential(build(use_bias=False)), X[0, :3]).assert_ok()


def test_an_additive_mask_is_never_read_as_a_boolean_one():
    layer, additive = build(), np.float32(np.where(np.tri(5), 0, -1e9))
    with pytest.raises(ValueError, match="as bias="):
        layer(X, mask=additive)
    assert np.isnan(run(lambda layer, mask: layer(X, mask=mask), layer, additive)).all()


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"qkv_features": 7}, {}, "7 features among 2 heads"),
        ({"num_kv_heads": 3}, {}, "must divide num_heads=2"),
        ({"dropout_rate": 1.0}, {}, "below 1"),
        ({"attention_fn": lambda *args: None}, {}, "attention_fn="),
        ({"out_dot_general": jax.lax.dot_general}, {}, "out_dot_general="),
        ({"rope": True}, {}, r"rope=nn.RoPE\(\)"),
        ({"rope": RoPE(), "qkv_features": 6}, {}, "a head has 3"),
        ({"rope": RoPE(embedding_size=8)}, {}, "8 features a head, but got 4"),
        ({"rope": RoPE(max_seq_len=4)}, {}, "at most 4 tokens"),
        ({}, {"inputs_k": MEMORY}, r"length, 8\).*\(2, 3, 6\).*in_kv_features"),
        ({}, {"inputs_k": X[:1]}, "Put the batch first"),
        ({}, {"inputs_v": X}, "needs inputs_k"),
        ({}, {"mask": np.ones((2, 5), bool)}, r"\(2, 2, 5, 5\).*key_mask="),
        ({}, {"mask": np.ones((2, 5)), "key_mask": np.ones((2, 5))}, r"\(2, 2, 5, 5\)"),
        ({}, {"mask": -10000 * np.tri(5, dtype=int)}, "as bias="),
        ({}, {"key_mask": np.ones((5, 5), bool)}, r"\(2, 5\), not \(5, 5\)"),
        ({}, {"key_padding_mask": np.ones((2, 5), bool)}, "key_mask=, in which True means attend"),
        ({}, {"input_positions": np.arange(5)}, "rope="),
        ({}, {"decode": True}, "init_cache"),
        ({"dropout_rate": 0.1}, {}, r"train\(\) or eval\(\)"),
        ({"dropout_rate": 0.1, "keep_rngs": False}, {"deterministic": False}, "Pass rngs="),
    ],
)
def test_mistakes_are_explained(options, call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        jax.eval_shape(lambda: MultiHeadAttention(2, 8, rngs=nnx.Rngs(0), **options)(X, **call))


def test_mistakes_with_positions_are_explained():
    with pytest.raises(ValueError, match="Embed the tokens first"):
        SinusoidalPositions()(np.zeros((2, 5), int))
    with pytest.raises(ValueError, match="one entry a token"):
        SinusoidalPositions()(X, np.arange(8))
