"""The mixture of experts against every expert applied to every token, in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from support import assert_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax.models import _blocks
from ferrax.models.decoder._experts import Experts, MixtureOfExperts

WIDTH = 6
SPEC = Experts(count=5, active=2, features=4)
TERMS = 8  # three products in a row, of up to 8 terms each


def built(spec=SPEC, dtype=None):
    options = {"dtype": dtype, "param_dtype": jnp.float32}
    make = functools.partial(MixtureOfExperts, WIDTH, spec, "silu", **options)
    return nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0)))


def weights(spec=SPEC):
    return {
        "gate": {"kernel": normal(WIDTH, spec.count)},
        "experts": {
            "gate_up_proj": {"kernel": normal(spec.count, WIDTH, 2 * spec.features) / 2},
            "down_proj": {"kernel": normal(spec.count, spec.features, WIDTH) / 2},
        },
    }


def sparse(block, params, x, real=None):
    graph, state = nnx.split(block)
    nnx.replace_by_pure_dict(state, params)
    return nnx.merge(graph, state)(x, real)


def dense(spec, params, x, real=None):
    p = jax.nn.softmax(x @ params["gate"]["kernel"])
    is_chosen = (p[..., None, :] > p[..., None]).sum(-1) < spec.active
    share = p * is_chosen
    share = share / share.sum(-1, keepdims=True) if spec.normalize else share
    both = jnp.einsum("...i,eih->...eh", x, params["experts"]["gate_up_proj"]["kernel"])
    hidden = jax.nn.silu(both[..., : spec.features]) * both[..., spec.features :]
    each = jnp.einsum("...eh,eho->...eo", hidden, params["experts"]["down_proj"]["kernel"])
    counted = 1 if real is None else real[..., None]
    load = [(counted * v).reshape(-1, spec.count).sum(0) for v in (is_chosen, p)]
    return (share[..., None] * each).sum(-2), jnp.stack(load)


def with_gradients(fn, params, x, real=None):
    def loss(params, x):
        y, load = fn(params, x, real)
        return jnp.sum(y * normal(*y.shape, seed=1)) + load[0] @ load[1] / x.size, (y, load)

    return jax.grad(loss, (0, 1), has_aux=True)(params, x)


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        pytest.param(SPEC, (3, 47), marks=pytest.mark.exhaustive),
        pytest.param(Experts(5, 3, 4, normalize=False), (2, 4), marks=pytest.mark.exhaustive),
        pytest.param(Experts(7, 2, 3), (1, 1), marks=pytest.mark.exhaustive),
        pytest.param(Experts(3, 3, 1), (9,), marks=pytest.mark.exhaustive),
    ],
)
def test_output_load_and_gradients(spec, shape):
    inputs = weights(spec), normal(*shape, WIDTH), normal(*shape) < 1
    ours = functools.partial(with_gradients, functools.partial(sparse, built(spec)))
    plain = functools.partial(with_gradients, functools.partial(dense, spec))
    assert_close(quick_jit(ours)(*inputs), in_float64(plain, *inputs), terms=TERMS)


@pytest.mark.exhaustive
def test_a_token_that_is_nan_changes_no_other_and_padding_adds_no_load():
    x, real = normal(7, WIDTH), np.arange(7) != 2
    want, load = in_float64(functools.partial(dense, SPEC), weights(), x[real])
    x[2, 0] = np.nan
    y, got = quick_jit(functools.partial(sparse, built()))(weights(), x, real)
    assert np.isnan(y[2]).all()
    assert_close((np.asarray(y)[real], got), (want, load), terms=TERMS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["portable", "cpu"])
def test_no_token_is_dropped_when_all_choose_the_same_experts(form):
    params, x = weights(), normal(200, WIDTH)
    x[:, 0], params["gate"]["kernel"][0] = 4, [0, 8, 0, 8, 0]
    with fx.implementation(form):
        ours = functools.partial(with_gradients, functools.partial(sparse, built()))
        (grads, _), (y, load) = quick_jit(ours)(params, x)
    plain = functools.partial(with_gradients, functools.partial(dense, SPEC))
    (want, _), (want_y, _) = in_float64(plain, params, x)
    assert load[0].tolist() == [0, 200, 0, 200, 0]
    assert_close((grads["experts"], y), (want["experts"], want_y), terms=TERMS)


@pytest.mark.exhaustive
def test_the_load_of_half_precision_is_counted_in_float32():
    x = normal(3000, WIDTH).astype(jnp.bfloat16)
    y, load = quick_jit(functools.partial(sparse, built(dtype=jnp.bfloat16)))(weights(), x)
    assert (y.dtype, load.dtype) == (jnp.bfloat16, np.float32)
    assert_close(load.sum(1), np.array([6000.0, 3000.0]))


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(AxisType.Auto, marks=pytest.mark.slow),
        pytest.param(AxisType.Explicit, marks=pytest.mark.exhaustive),
    ],
)
def test_each_device_of_a_mesh_routes_its_own_tokens(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    inputs = weights(), normal(4, 3, WIDTH), normal(4, 3) < 1
    shardings = tuple(NamedSharding(mesh, jax.P(*spec)) for spec in ([], ["data"], ["data"]))
    placed = jax.device_put(inputs, shardings)
    ours = functools.partial(with_gradients, functools.partial(sparse, built()))
    step = quick_jit(ours).lower(*placed).compile()
    plain = functools.partial(with_gradients, functools.partial(dense, SPEC))
    assert_close(step(*placed), in_float64(plain, *inputs), terms=TERMS)
    assert "all-gather" not in step.as_text()


@pytest.mark.exhaustive
def test_jitter_is_bounded_new_at_each_call_and_off_in_evaluation():
    def make(jitter, rngs):
        spec = dataclasses.replace(SPEC, jitter=jitter)
        return MixtureOfExperts(WIDTH, spec, "silu", dtype=None, param_dtype=jnp.float32, rngs=rngs)

    @nnx.jit
    def through(blocks, x):
        return _blocks.scan([blocks], lambda block, x, *_: (x, block(x)[0]), x)[1][0]

    blocks, x = _blocks.stacked(functools.partial(make, 0.1), 2, nnx.Rngs(0)), normal(9, WIDTH)
    first, second = through(blocks, x), through(blocks, x)
    blocks.eval()
    params = nnx.to_pure_dict(nnx.state(blocks, nnx.Param))
    plain = jax.vmap(lambda params: dense(SPEC, params, x)[0])
    assert_close(still := through(blocks, x), in_float64(plain, params), terms=TERMS)
    assert (first != second).all()
    assert (first != still).all()

    factors = make(0.1, nnx.Rngs(0)).jitter(jnp.ones(1000))
    assert 0.9 <= factors.min() < 0.91
    assert 1.09 < factors.max() <= 1.1
    assert not nnx.state(make(0.0, nnx.Rngs(0)), nnx.RngState)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 0}, "count must be a positive integer"),
        ({"features": 2.0}, "features must be a positive integer"),
        ({"active": 6}, "active=6 of count=5"),
        ({"jitter": 1.0}, "jitter must be at least 0 and below 1"),
        ({"jitter": np.nan}, "jitter must be at least 0 and below 1"),
    ],
)
def test_a_bad_specification_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(SPEC, **change)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["portable", "cpu"])
def test_an_export_takes_any_batch(form):
    def step(run, x):
        y, pullback = jax.vjp(lambda params, x: run(params, x)[0], weights(), x)
        return y, pullback(jnp.cos(y))

    ours = functools.partial(step, functools.partial(sparse, built()))
    with fx.implementation(form):
        exported = fx.export(ours, normal(2, 3, WIDTH), symbolic_batch=True, platforms=["cpu"])
    for batch in (1, 90):
        x = normal(batch, 3, WIDTH)
        want = in_float64(functools.partial(step, functools.partial(dense, SPEC)), x)
        assert_close(exported.call(x), want, terms=max(TERMS, 3 * batch))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_inside_a_shard_map_over_some_of_the_axes(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    inputs, rows = (weights(), normal(4, 3, WIDTH), normal(4, 3) < 1), jax.P("data")
    specs, block = (jax.P(), rows, rows), built()

    @jax.shard_map(mesh=mesh, axis_names={"data"}, in_specs=specs, out_specs=(rows, jax.P()))
    def local(params, x, real):
        y, load = sparse(block, params, x, real)
        return y, jax.lax.psum(load, "data")

    placed = jax.device_put(inputs, tuple(NamedSharding(mesh, spec) for spec in specs))
    got = quick_jit(functools.partial(with_gradients, local))(*placed)
    plain = functools.partial(with_gradients, functools.partial(dense, SPEC))
    assert_close(got, in_float64(plain, *inputs), terms=TERMS)
