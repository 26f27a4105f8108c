"""The normalization layers against their NNX twins, and the ops at the edges of float32."""

import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import chosen, running
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import assert_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax.nn import normalization as nn
from ferrax.ops.normalization import batch_norm, group_norm, layer_norm, rms_norm

X = normal(4, 3, 6)
MASK = np.broadcast_to(np.arange(12).reshape(4, 3, 1) % 5 > 0, X.shape)
LARGE = (4, 16, 16, 32)  # enough for the passes that only large arrays take
slow = pytest.mark.slow

# Each op, and the shape and axes that give its statistics for an x of (batch, h, w, channels).
NORMS = {
    "layer": (layer_norm, lambda b, h, w, c: (b, h, w, c), (3,)),
    "rms": (lambda x, scale: rms_norm(x, scale), lambda b, h, w, c: (b, h, w, c), (3,)),
    "group": (lambda x, s: group_norm(x, 2, s), lambda b, h, w, c: (b, h * w, 2, c // 2), (1, 3)),
    "batch": (lambda x, s: batch_norm(x, s, epsilon=1e-6), lambda *shape: shape, (0, 1, 2)),
}


def plain(name):
    _, view, axes = NORMS[name]

    def normalize(x, scale):
        v = x.reshape(view(*x.shape))
        if name != "rms":
            v = v - v.mean(axes, keepdims=True)
        return (v / jnp.sqrt((v * v).mean(axes, keepdims=True) + 1e-6)).reshape(x.shape) * scale

    return normalize


def with_gradients(fn):
    def run(g, *xs):
        y, pullback = jax.vjp(fn, *xs)
        return y, *pullback(g)

    return run


def twins(name, features=6, **options):
    ours, theirs = (getattr(lib, name)(features, **options, rngs=nnx.Rngs(0)) for lib in (nn, nnx))
    assert_close(nnx.state(ours), nnx.state(theirs), terms=0)
    state = jax.tree.map(lambda p: p + np.abs(normal(*p.shape)) / 4, nnx.state(theirs))
    for layer in (ours, theirs):
        nnx.update(layer, state)
    return ours, theirs


def step(layer, x, call):
    """The output, the state afterwards, and all gradients."""
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def loss(params, x):
        layer = nnx.merge(graph, params, rest, copy=True)
        y = call(layer, x)
        return (y * normal(*y.shape, seed=1)).sum(), (y, nnx.state(layer))

    return quick_jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "options", "call"),
    [
        ("BatchNorm", {}, {}),
        ("BatchNorm", {"momentum": 0.5, "use_bias": False}, {"mask": MASK}),
        ("BatchNorm", {"features": 3, "axis": 1, "use_scale": False, "epsilon": 0.1}, {}),
        ("BatchNorm", {}, {"use_running_average": True}),
        ("BatchNorm", {"dtype": jnp.bfloat16}, {}),
        ("BatchNorm", {"dtype": jnp.bfloat16, "use_running_average": True}, {}),
        ("RMSNorm", {}, {}),
        ("RMSNorm", {"features": 3, "feature_axes": 1, "reduction_axes": (1, 2)}, {"mask": MASK}),
        ("RMSNorm", {"dtype": jnp.bfloat16}, {}),
        ("GroupNorm", {"num_groups": 2}, {}),
        ("GroupNorm", {"num_groups": None, "group_size": 2, "use_bias": False}, {"mask": MASK}),
        ("GroupNorm", {"num_groups": 6, "dtype": jnp.bfloat16, "epsilon": 0.1}, {}),
    ],
)
def test_twin(name, options, call):
    layers = twins(name, **options)
    assert len({str(inspect.signature(type(layer).__init__)) for layer in layers}) == 1
    got, want = (step(layer, X, lambda m, x: m(x, **call)) for layer in layers)
    assert jax.tree.map(lambda x: x.dtype, got) == jax.tree.map(lambda x: x.dtype, want)
    dtype = options.get("dtype", np.float32)
    assert_close(got, want, dtype=dtype, terms=12 if dtype == np.float32 else 0.5)


@pytest.mark.slow
@settings(max_examples=4)
@given(st.sampled_from(sorted(NORMS)), arrays.array_shapes(min_dims=3, max_dims=3, max_side=3))
def test_any_shape(name, shape):
    shape = (shape[0] + 2, *shape[1:], 6)
    args = normal(*shape, seed=1), normal(*shape), normal(6)
    got = quick_jit(with_gradients(NORMS[name][0]))(*args)
    assert_close(got, in_float64(with_gradients(plain(name)), *args), terms=8)


@pytest.fixture
def implementation(request):
    with running(request.param) if request.param else contextlib.nullcontext():
        yield request.param


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "implementation"),
    [
        ("batch", LARGE, "cpu"),
        ("batch", (2, 4, 4, 8), "gpu"),  # few terms, as a CPU adds them one by one in this form
        ("layer", LARGE, "portable"),
        pytest.param("group", (2, 2, 2, 4), None, marks=slow),
        pytest.param("group", (2, 2, 2, 8), "gpu", marks=slow),
        *(pytest.param(name, LARGE, "cpu", marks=slow) for name in ("layer", "rms", "group")),
        *(pytest.param(name, LARGE, "portable", marks=slow) for name in ("batch", "rms", "group")),
    ],
    indirect=["implementation"],
)
def test_large_means_and_ranges_lose_no_digits(name, shape, implementation):
    noise, g, scale = normal(*shape), normal(*shape, seed=1), normal(shape[-1])
    outlier = noise.copy()
    outlier[0, 0, 0, 0] = 1e3
    cases = [noise, noise + 1e6, noise * 1e30, (noise + 100) * 1e28, noise * 1e-30, outlier]
    run = jax.jit(with_gradients(NORMS[name][0]))
    assert not implementation or chosen(run, g, noise, scale) == {implementation}
    wanted = in_float64(
        jax.vmap(with_gradients(plain(name)), (None, 0, None)), g, np.stack(cases), scale
    )
    for i, x in enumerate(cases):
        for got, want in zip(run(g, x, scale), wanted, strict=True):
            assert_close(got, want[i], terms=np.log2(x.size))  # sums go pairwise or in blocks
    extreme = np.sign(noise) * np.float32(3e38)
    assert_close(run(g, extreme, scale)[0], in_float64(plain(name), extreme, scale), terms=2)
    if name != "rms":
        assert not run(g, np.full(shape, 1e30, np.float32), scale)[0].any()


@pytest.mark.parametrize("implementation", ["portable", "gpu"], indirect=True)
def test_one_pass_survives_an_outlier_at_any_place(implementation):
    # Channel i has its outlier in row i, so some lie where the pivot's candidates do.
    x, scale = normal(64, 1, 1, 64) + 1e3 + 1e5 * np.eye(64)[:, None, None], np.ones(64, np.float32)
    x = x.astype(np.float32)
    assert_close(
        jax.jit(NORMS["batch"][0])(x, scale), in_float64(plain("batch"), x, scale), terms=6
    )


@pytest.mark.sampled
@pytest.mark.parametrize("implementation", [None, "portable", "cpu"], indirect=True)
def test_tiny_values_without_epsilon(implementation):
    x = np.float32([1, 2, 3]) * 2.0**-100
    assert_close(layer_norm(x, epsilon=0), np.array([-1, 0, 1]) * 1.5**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "portable"], indirect=True)
def test_half_precision_statistics_are_float32(implementation):
    x = np.resize(np.float16([0, 1000]), (70_000, 1))
    layer = nn.BatchNorm(1, momentum=0.0, dtype=jnp.float16, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(layer(x)[:2, 0], [-1, 1])
    assert_close(layer.mean[...], np.array([500.0]), terms=17)
    assert_close(layer.var[...], np.array([250_000.0]), terms=17)
    layer.eval()
    np.testing.assert_array_equal(layer(x)[:2, 0], [-1, 1])


@pytest.mark.slow
def test_masked_nan_reaches_nothing():
    layer = twins("BatchNorm")[0]
    call = lambda m, x: jnp.where(MASK, m(x, mask=MASK[..., :1]), 0)  # noqa: E731
    got, want = (step(layer, np.where(MASK, X, filler), call) for filler in (np.nan, 0))
    assert_close(got, want, terms=0)
    assert not got[0][1][~MASK].any()


@pytest.mark.parametrize(("x", "mask"), [(X[:0], None), (X, np.zeros((4, 1, 1), bool))])
def test_a_batch_without_data_leaves_the_running_statistics(x, mask):
    layer, untouched = twins("BatchNorm")
    assert_close(step(layer, x, lambda m, x: m(x, mask=mask))[1][1], nnx.state(untouched), terms=0)


@pytest.mark.sampled
@pytest.mark.parametrize("name", NORMS)
def test_a_symbolic_or_empty_batch(name):
    run = with_gradients(NORMS[name][0])
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2, 2, 4"), jnp.float32)
    assert jax.eval_shape(run, like, like, normal(4))[1].shape == like.shape
    _, dx, dscale = quick_jit(run)(normal(0, 2, 2, 4), normal(0, 2, 2, 4), normal(4))
    assert dx.shape == (0, 2, 2, 4)
    assert not dscale.any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vmap", pytest.param("shard_map", marks=slow)])
def test_axis_name_gives_the_statistics_of_the_whole_batch(kind):
    graph = nnx.graphdef(twins("BatchNorm", axis_name="data", momentum=0.5)[0])

    def on_part(state, x, mask):
        layer = nnx.merge(graph, state, copy=True)
        return layer(x, mask=mask), nnx.state(layer, nnx.BatchStat)

    whole, part = jax.P(), jax.P("data")
    mapped = jax.vmap(on_part, (None, 0, 0), (0, None), axis_name="data")
    if kind != "vmap":
        mapped = jax.shard_map(
            on_part,
            mesh=jax.sharding.Mesh(jax.devices("cpu"), ("data",)),
            in_specs=(whole, part, part),
            out_specs=(part, whole),
        )

    def call(layer, x):
        y, statistics = mapped(nnx.state(layer), x, MASK)  # the parts have unequal counts
        nnx.update(layer, statistics)
        return y

    ours, theirs = twins("BatchNorm", momentum=0.5)
    assert_close(step(ours, X, call), step(theirs, X, lambda m, x: m(x, mask=MASK)), terms=12)


@slow
def test_axis_index_groups_keep_their_own_statistics():
    def on_part(x):
        layer = nn.BatchNorm(6, axis_name="i", axis_index_groups=[[0, 1], [2, 3]], rngs=nnx.Rngs(0))
        return layer(x)

    def halves(x):
        return jax.vmap(lambda x: nnx.BatchNorm(6, rngs=nnx.Rngs(0))(x))(x.reshape(2, 6, 6))

    mesh, part = jax.sharding.Mesh(jax.devices("cpu"), ("i",)), jax.P("i")
    mapped = jax.shard_map(on_part, mesh=mesh, in_specs=part, out_specs=part, check_vma=False)
    got, want = (
        quick_jit(with_gradients(fn))(normal(*X.shape, seed=1), X)
        for fn in (mapped, lambda x: halves(x).reshape(X.shape))
    )
    assert_close(got, want, terms=6)


@slow
def test_large_arrays_under_sharding_vmap_and_a_second_derivative():
    x, g, scale = normal(*LARGE), normal(*LARGE, seed=1), normal(LARGE[-1])

    def curvature(fn):
        slope = jax.grad(lambda x, scale: jnp.sin(fn(x, scale)).sum())
        return lambda g, x, scale: jax.jvp(lambda x: slope(x, scale), (x,), (g,))

    want = in_float64(curvature(plain("batch")), g, x, scale)
    run = curvature(NORMS["batch"][0])
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))):
        got = quick_jit(run)(*jax.device_put((g, x), jax.P("data")), scale)
    assert_close(got, want, terms=np.log2(x.size))
    got = quick_jit(jax.vmap(run))(g[None], x[None], scale[None])
    assert_close([v[0] for v in got], want, terms=np.log2(x.size))


@slow
def test_a_layer_with_running_statistics_passes_the_checker():
    fx.check(nnx.Sequential(twins("BatchNorm")[0]), X, quick=True).assert_ok()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: twins("BatchNorm", 3)[0](X), r"expects 3 features.*\(4, 3, 6\).*channels come"),
        (lambda: nn.GroupNorm(8, rngs=nnx.Rngs(0)), "num_groups=32.*by default"),
        (lambda: nn.GroupNorm(2, 8, rngs=nnx.Rngs(0)), "num_features=2.*second argument"),
        (lambda: twins("GroupNorm", 3, num_groups=3)[0](X), "channels come first"),
        (lambda: twins("RMSNorm", 5)[0](X), "expects 5 features.*change num_features"),
        (lambda: twins("BatchNorm", use_running_average=None)[0](X), r"model.train\(\)"),
        (lambda: group_norm(X, 4), "must divide the 6 channels"),
        (lambda: group_norm(X, 2, reduction_axes=1), "include the last axis"),
        (lambda: batch_norm(X, normal(3)), r"scale must have shape \(6,\)"),
        (lambda: batch_norm(X, mean=normal(6)), "both mean and var"),
        (lambda: batch_norm(X, where=MASK[..., 0]), "does not broadcast"),
        (lambda: rms_norm(X, epsilon=-1.0), "0 or more"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ["RMSNorm", "GroupNorm"])
def test_what_is_not_supported_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"{name} does not support axis_name"):
        twins(name, 32, axis_name="data")
