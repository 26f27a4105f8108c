"""Qwen3.5's mixer, against a plain one in float64 that takes one example at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from support import assert_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax.models.decoder._recurrence import GatedDeltaNet, Recurrence
from ferrax.ops.short_convolution import _short_convolution

SPEC = Recurrence(key_heads=2, value_heads=4, key_features=3, value_features=5)
FEATURES, EPSILON = 6, 1e-2
TERMS = 20  # the longest sum, in the last projection
ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


def build(spec=SPEC, activation="silu", dtype=None):
    """A function that runs the layer, and parameters for it that are all random."""
    options = {"dtype": dtype, "param_dtype": jnp.float32}
    layer = nnx.eval_shape(
        lambda: GatedDeltaNet(FEATURES, spec, activation, EPSILON, **options, rngs=nnx.Rngs(0))
    )
    graph, state = nnx.split(layer)
    leaves, tree = jax.tree.flatten(nnx.to_pure_dict(state))
    params = tree.unflatten([normal(*x.shape, seed=i) / 2 for i, x in enumerate(leaves)])
    return layer, lambda params, x, *args: nnx.merge(graph, params)(x, jnp.tanh, *args), params


def plain(spec, activation, params, x):
    def project(name, x):
        return x @ params[name]["kernel"]

    def unit(x):
        x = x.reshape(length, spec.key_heads, -1).repeat(spec.value_heads // spec.key_heads, 1)
        return x / jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)

    def step(state, token):
        q, k, v, decay, beta = token
        state = decay[:, None, None] * state
        state += jnp.einsum("h,hk,hv->hkv", beta, k, v - jnp.einsum("hk,hkv->hv", k, state))
        return state, jnp.einsum("hk,hkv->hv", q, state) / np.sqrt(spec.key_features)

    x, length, keys = jnp.tanh(x), len(x), spec.key_heads * spec.key_features
    convolve = jax.vmap(lambda x, taps: jnp.convolve(x, taps[::-1])[:length], 1, 1)
    mixed = convolve(project("in_proj_qkv", x), params["conv1d"]["kernel"][:, 0])
    q, k, v = jnp.split(ACTIVATIONS[activation](mixed), [keys, 2 * keys], 1)
    rate = jnp.exp(params["A_log"]) * jax.nn.softplus(project("in_proj_a", x) + params["dt_bias"])
    beta = jax.nn.sigmoid(project("in_proj_b", x))
    tokens = unit(q), unit(k), v.reshape(length, spec.value_heads, -1), jnp.exp(-rate), beta
    start = jnp.zeros((spec.value_heads, spec.key_features, spec.value_features))
    y = jax.lax.scan(step, start, tokens)[1]
    y = y / jnp.sqrt(jnp.mean(y * y, -1, keepdims=True) + EPSILON) * params["norm"]["scale"]
    return project("out_proj", y.reshape(length, -1) * jax.nn.silu(project("in_proj_z", x)))


def with_gradients(f, params, x):
    y, pullback = jax.vjp(f, params, x)
    return y, pullback(normal(*y.shape).astype(y.dtype))


@pytest.mark.parametrize(
    ("activation", "conv_size", "cuts"),
    [
        pytest.param("silu", 4, [2], marks=pytest.mark.slow),
        pytest.param("gelu", 2, [], marks=pytest.mark.exhaustive),
        pytest.param("gelu_tanh", 1, [5, 6], marks=pytest.mark.exhaustive),
    ],
)
def test_outputs_and_gradients_of_packed_examples(activation, conv_size, cuts):
    spec = Recurrence(2, 4, 3, 5, conv_size)
    _, run, params = build(spec, activation)
    x = normal(9, FEATURES)
    segments = np.searchsorted(cuts, np.arange(9), "right") if cuts else None

    def apart(params, x):
        return jnp.concatenate([plain(spec, activation, params, x) for x in jnp.split(x, cuts)])

    packed = functools.partial(with_gradients, lambda params, x: run(params, x, segments)[0])
    want = in_float64(functools.partial(with_gradients, apart), params, x)
    assert_close(quick_jit(packed)(params, x), want, terms=TERMS)


@pytest.mark.exhaustive
def test_decoding_goes_on_from_the_last_segment():
    """The prompts have 1 and 5 tokens, so the first is shorter than the convolution."""
    _, run, params = build()
    x, run = normal(2, 10, FEATURES), quick_jit(run)
    _, state = run(params, x[:, :5], np.array([[0, 0, 0, 0, 1], [1, 1, 1, 1, 1]]))
    pieces = []
    for start, stop in [(5, 6), (6, 7), (7, 10)]:
        y, state = run(params, x[:, start:stop], np.ones((2, stop - start), int), state)
        pieces.append(y)
    for got, whole in zip(np.concatenate(pieces, 1), (x[0, 4:], x[1]), strict=True):
        want = in_float64(functools.partial(plain, SPEC, "silu"), params, whole)
        assert_close(got, want[-5:], terms=TERMS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("implementation", ["cpu", "portable"])
def test_the_rule_of_the_convolution(implementation):
    """A length of 8 is summed in slices on a CPU, and one of 2 is shorter than the kernel."""
    with fx.implementation(implementation):
        fx.check(_short_convolution).assert_ok()
        for length in (2, 8):
            fx.check(_short_convolution, normal(2, length, 3), normal(4, 3)).assert_ok()


@pytest.mark.exhaustive
def test_the_backward_pass_does_not_run_the_recurrence_again():
    _, run, params = build()
    grad = jax.grad(lambda params, x: run(params, x)[0].sum())
    with fx.implementation("portable"):
        text = jax.jit(grad).lower(params, normal(300, FEATURES)).as_text()
    assert text.count("stablehlo.while") == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_that_is_divided_among_devices(kind):
    _, run, params = build()
    x, segments = normal(2, 8, FEATURES), np.ones((2, 8), int)
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    whole = jax.vmap(functools.partial(plain, SPEC, "silu"), (None, 0))
    want = in_float64(jax.grad(lambda params, x: jnp.sin(whole(params, x)).sum()), params, x)
    with jax.set_mesh(mesh), fx.implementation("cpu"):
        grad = jax.grad(lambda params, *batch: jnp.sin(run(params, *batch)[0]).sum())
        got = quick_jit(grad)(params, *jax.device_put((x, segments), jax.P("data")))
    assert_close(got, want, terms=TERMS)


def test_a_step_keeps_the_types_of_the_empty_state():
    layer, run, params = build(dtype=jnp.bfloat16)
    empty = jax.eval_shape(lambda: layer.empty_state((2,), jnp.bfloat16))
    y, state = jax.eval_shape(run, params, normal(2, 1, FEATURES), None, empty)
    assert (y.shape, y.dtype) == ((2, 1, FEATURES), jnp.bfloat16)
    assert [(x.shape, x.dtype) for x in (*state, *empty)] == 2 * [
        ((2, 3, 32), jnp.bfloat16),
        ((2, 4, 3, 5), jnp.float32),
    ]


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="multiple of key_heads"):
        Recurrence(2, 3, 4, 4)
    with pytest.raises(ValueError, match="conv_size must be a positive integer"):
        Recurrence(2, 2, 4, 4, conv_size=0)
    with pytest.raises(ValueError, match="activation must be one of"):
        build(activation="relu")


@pytest.mark.exhaustive
@pytest.mark.parametrize("implementation", ["cpu", "portable"])
def test_a_nan_reaches_only_the_rest_of_its_example(implementation):
    _, run, params = build()
    x, segments = normal(2, 9, FEATURES), np.tile([1, 1, 2, 2, 2, 3, 3, 3, 3], (2, 1))
    examples = [slice(0, 2), slice(2, 5), slice(5, 9)]
    is_lost = np.array([[0, 0, 0, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 0, 1]], bool)
    g = np.where(is_lost[..., None], 0, normal(*x.shape, seed=1))

    def apart(params, x):
        one = jax.vmap(functools.partial(plain, SPEC, "silu", params))
        y, pullback = jax.vjp(lambda x: jnp.concatenate([one(x[:, i]) for i in examples], 1), x)
        return y, *pullback(g.astype(y.dtype))

    def packed(params, x):
        y, pullback, state = jax.vjp(lambda x: run(params, x, segments), x, has_aux=True)
        return y, *pullback(g), state[1]

    want_y, want_dx = in_float64(apart, params, x)
    x[0, 3] = x[1, 8] = np.nan
    with fx.implementation(implementation):
        y, dx, state = map(np.asarray, quick_jit(packed)(params, x))
    assert np.isnan(y[is_lost]).all()
    assert_close(y[~is_lost], want_y[~is_lost], terms=TERMS)
    is_apart = segments != np.array([[2], [3]])
    assert_close(dx[is_apart], want_dx[is_apart], terms=TERMS)
    assert np.isfinite(state[0]).all()
    assert np.isnan(state[1]).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("argument", ["attention_mask", "segment_ids"])
def test_padding_that_overflows_float16_changes_no_real_token(argument):
    config = fx.models.LlamaConfig(
        9, features=8, mlp_features=8, num_heads=2, num_layers=2, recurrence=(SPEC, None)
    )
    model = fx.models.Llama(config, dtype=jnp.float16, rngs=nnx.Rngs(0))
    ids = np.array([0, 0, 1, 2, 0, 3, 4, 0])
    run = nnx.jit(lambda model: model.features(ids, **{argument: np.sign(ids)})[ids != 0])
    want = run(model)
    model.embed_tokens.embedding[...] = model.embed_tokens.embedding[...].at[0].set(1e5)
    assert np.isfinite(want).all()
    np.testing.assert_array_equal(run(model), want)
