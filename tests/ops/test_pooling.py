"""Pooling against loops over the windows in NumPy, and against Flax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, normal, quick_jit

from ferrax.ops import pooling
from ferrax.ops.pooling import avg_pool, max_pool


def value_and_gradient(fn, x, g):
    def both(x, g):
        y, pullback = jax.vjp(fn, x)
        return y, pullback(g)[0]

    return quick_jit(both)(x, g)


def spans_of(extent, window, strides, padding):
    """Along each axis, the range of the input that each window covers."""
    return [
        [range(max(i, 0), min(i + k, n)) for i in range(-before, n + after - k + 1, s)]
        for n, k, s, (before, after) in zip(extent, window, strides, padding, strict=True)
    ]


def by_loops(kind, x, spans, count=None):
    """The output, a cotangent and the input's gradient, for x of (batch, *spatial, channels)."""
    y = np.full((len(x), *map(len, spans), x.shape[-1]), -np.inf if kind == "max" else 0)
    y, g, dx = y.astype(float), normal(*y.shape, seed=1), np.zeros(x.shape)
    for out in np.ndindex(y.shape):
        ranges = [span[i] for span, i in zip(spans, out[1:-1], strict=True)]
        members = [
            (out[0], *(r[i] for r, i in zip(ranges, index, strict=True)), out[-1])
            for index in np.ndindex(*map(len, ranges))
        ]
        if members and kind == "max":
            members = [members[np.argmax([x[m] for m in members])]]
            y[out] = 0
        for member in members:
            y[out] += float(x[member]) / (count or len(members))
            dx[member] += g[out] / (count or len(members))
    return y, g, dx


def awkward(shape, seed=0):
    """Few values, so that most windows have ties and some hold nothing but -inf."""
    values, odds = [-np.inf, 0, 1, np.inf, np.nan], [0.6, 0.2, 0.16, 0.02, 0.02]
    return np.random.default_rng(seed).choice(values, shape, p=odds).astype(np.float32)


def check_geometry(extent, window, strides, padding):
    spans, terms = spans_of(extent, window, strides, padding), np.prod(window)
    options = {"window_shape": window, "strides": strides, "padding": padding}
    x = awkward((3, *extent, 4))
    x[0], x[1] = normal(*x.shape[1:]), np.where(np.isnan(x[1]), -np.inf, x[1].clip(max=0))
    x[1, ..., 0] = -np.inf
    y, g, dx = by_loops("max", x, spans)
    got = value_and_gradient(functools.partial(max_pool, **options), x, g)
    np.testing.assert_array_equal(got[0], y)
    assert_close(got[1], dx, terms=terms)

    x, include = normal(1, *extent, 2), bool(sum(extent) % 2)
    y, g, dx = by_loops("avg", x, spans, terms if include else None)
    got = value_and_gradient(
        functools.partial(avg_pool, **options, count_include_pad=include), x, g
    )
    assert_close(got, (y, dx), terms=terms)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("extent", "window", "strides", "padding"),
    [
        ((5, 6), (2, 2), (2, 2), ((0, 0), (0, 0))),
        ((6, 5), (3, 3), (2, 2), ((1, 1), (1, 1))),
        ((9,), (2,), (3,), ((3, 3),)),  # gaps, and windows of nothing but padding
        ((8,), (3,), (2,), ((-1, -1),)),
        ((6, 5), (4, 4), (1, 1), ((2, 1), (4, 2))),  # axis by axis, and a scatter
        ((3, 4, 3), (2, 3, 2), (1, 2, 2), ((1, 0), (0, 1), (1, 1))),
        ((34, 5), (33, 4), (3, 2), ((4, 2), (1, 0))),  # a reduction, and 16-bit positions
        ((4, 4), (3, 3), (2, 2), ((0, 0), (0, 0))),  # one window
    ],
)
def test_values_and_gradients_with_ties_nan_and_padding(extent, window, strides, padding):
    check_geometry(extent, window, strides, padding)


@st.composite
def geometries(draw):
    def axis():
        n, padding = draw(st.integers(1, 7)), draw(st.tuples(*[st.integers(0, 3)] * 2))
        return n, draw(st.integers(1, min(n + sum(padding), 5))), draw(st.integers(1, 4)), padding

    return tuple(zip(*(axis() for _ in range(draw(st.integers(1, 2)))), strict=True))


@pytest.mark.slow
@settings(max_examples=10)
@given(geometries())
def test_any_geometry(geometry):
    check_geometry(*geometry)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "args"),
    [
        ((5, 4, 2), ((2, 3),)),
        ((2, 3, 7, 2), ((4,), (2,), "SAME")),
        ((1, 5, 2), ((2,), None, "SAME_LOWER")),
    ],
)
def test_flax_agrees_on_defaults_named_padding_and_batch_axes(shape, args):
    x = normal(*shape)
    for ours, theirs in [(max_pool, nnx.max_pool), (avg_pool, nnx.avg_pool)]:
        g = normal(*jax.eval_shape(lambda x, f=theirs: f(x, *args), x).shape, seed=1)
        got, want = (value_and_gradient(lambda x, f=f: f(x, *args), x, g) for f in (ours, theirs))
        assert_close(got, want, terms=6)


@pytest.mark.parametrize(("window", "dtype"), [((8, 16), np.int8), ((3, 43), np.int16)])
def test_max_pool_saves_only_small_integers(window, dtype):
    x = np.arange(8 * 43, dtype=np.float32).reshape(1, 8, 43, 1)  # the last place always wins
    fn = functools.partial(max_pool, window_shape=window, strides=window)
    y, pullback = quick_jit(lambda x: jax.vjp(fn, x))(x)
    assert [(a.shape, a.dtype) for a in jax.tree.leaves(pullback)] == [(y.shape, dtype)]
    np.testing.assert_array_equal(x[quick_jit(lambda f, g: f(g)[0])(pullback, y) > 0], y.ravel())


@pytest.mark.parametrize("pool", [max_pool, avg_pool])
def test_the_program_does_not_grow_with_a_large_window(pool):
    def lines(size):
        step = jax.jit(jax.value_and_grad(lambda x: pool(x, (size, size)).sum()))
        return step.lower(jax.ShapeDtypeStruct((1, 300, 300, 1), np.float32)).as_text().count("\n")

    assert lines(200) < 1.1 * lines(40) < 400


@pytest.mark.parametrize("pool", [max_pool, avg_pool])
def test_only_accelerators_get_reduce_window(pool):
    step = jax.jit(jax.value_and_grad(lambda x: pool(x, (2, 2), 2).sum()))
    for platform in ["cpu", "cuda", "tpu"]:
        text = jax.export.export(step, platforms=[platform])(normal(1, 4, 4, 1)).mlir_module()
        assert ("stablehlo.reduce_window" in text) == (platform != "cpu")


@pytest.mark.slow
def test_half_precision_sums_in_float32():
    x = jnp.zeros((600, 1), jnp.bfloat16).at[299].set(1)
    g = jnp.ones((301, 1), jnp.bfloat16)
    assert value_and_gradient(lambda x: max_pool(x, (300,)), x, g)[1][299, 0] == 300
    x = np.full((1, 70_000, 1), 2, np.float16)
    assert avg_pool(x, (70_000,)).item() == pooling.global_avg_pool(x).item() == 2


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(("extent", "output"), [((7, 4), (3, 2)), ((3, 5), (5, 3))])
def test_adaptive(kind, extent, output):
    spans = [
        [range(int(np.floor(i * n / m)), int(np.ceil((i + 1) * n / m))) for i in range(m)]
        for n, m in zip(extent, output, strict=True)
    ]
    x = normal(2, *extent, 2).round()
    x[0, 2, 0, 0] = np.inf  # must stay out of the short windows beside it
    y, g, dx = by_loops(kind, x, spans)
    pool = getattr(pooling, f"adaptive_{kind}_pool")
    assert_close(value_and_gradient(lambda x: pool(x, output), x, g), (y, dx), terms=9)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_global(kind):
    x, pool = normal(2, 3, 4, 2).round(), getattr(pooling, f"global_{kind}_pool")
    y, g, dx = by_loops(kind, x, [[range(3)], [range(4)]])
    assert_close(value_and_gradient(pool, x, g[:, 0, 0]), (y[:, 0, 0], dx), terms=12)
    assert_close(pool(x[0], spatial_dims=2, keepdims=True), y[0], terms=12)


POOLS = [
    lambda x: max_pool(x, (3, 3), 2, "SAME"),
    lambda x: max_pool(x, (4, 4)),
    lambda x: avg_pool(x, (3, 3), 2, 1, count_include_pad=False),
    lambda x: pooling.adaptive_max_pool(x, (2, 3)),
    lambda x: pooling.adaptive_avg_pool(x, (2, 3)),
    pooling.global_max_pool,
    pooling.global_avg_pool,
]


def all_pools(x):
    return jax.value_and_grad(lambda x: sum(jnp.sum(pool(x) ** 2) for pool in POOLS))(x)


@pytest.mark.slow
def test_symbolic_empty_and_explicitly_sharded_batches():
    x = normal(4, 5, 5, 2)
    want = quick_jit(all_pools)(x)
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 5, 2"), x.dtype)
    exported = jax.export.export(jax.jit(all_pools))(symbolic)
    assert_close(quick_jit(exported.call)(x), want, terms=25)
    assert_close(quick_jit(all_pools)(x[:0]), (0.0, x[:0]))
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu")
    )
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data", None, None, "model")))
    with jax.set_mesh(mesh):
        assert_close(quick_jit(all_pools)(sharded), want, terms=25)


@pytest.mark.parametrize("pool", [max_pool, avg_pool])
def test_a_window_that_does_not_fit_gives_no_output_as_in_flax(pool):
    x = normal(2, 2, 3)
    y, dx = value_and_gradient(lambda x: pool(x, (3,)), x, x[:, :0])
    assert y.shape == nnx.max_pool(x, (3,)).shape
    assert not dx.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: max_pool(x, 2), r"one size for each spatial axis, such as \(2, 2\)"),
        (lambda x: max_pool(x, (2, 0)), "window_shape must be a positive integer"),
        (lambda x: max_pool(x, (2, 2), (2,)), "strides must be .* each of the 2 spatial axes"),
        (lambda x: avg_pool(x, (2, 2), padding="CIRCULAR"), "padding must be one of 'SAME'"),
        (lambda x: avg_pool(x, (2, 2), padding=((1, 1),)), "padding must be"),
        (lambda x: max_pool(x[0, ..., 0], (2, 2)), r"pass x\[..., None\]"),
        (lambda x: pooling.adaptive_avg_pool(x, 1), "output_shape must have one size"),
        (lambda x: pooling.adaptive_max_pool(x[:, :0], (1, 1)), "empty spatial axis"),
        (lambda x: pooling.global_max_pool(x[0, 0]), "set spatial_dims"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(normal(1, 4, 4, 2))


def test_the_gradient_goes_to_the_maximum_if_xla_rounds_the_input_in_two_ways():
    """Only some of the kernels that compute a * b + c again fuse it into one rounding."""
    a, b, c = normal(3, 2, 16, 8)

    def both(pool, a, b, c):
        y, pullback = jax.vjp(lambda x: pool(x, (3,), (1,), "SAME"), a * b[:1, :1] + c[:1, :1])
        return y, *pullback(jnp.ones_like(y))

    _, got = quick_jit(functools.partial(both, max_pool))(a, b, c)
    np.testing.assert_array_equal(got, both(nnx.max_pool, a, b, c)[1])
