"""Batch norm, ReLU and max pooling give the same results when the compiler joins them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax import nn, ops
from ferrax.ops.fused_norms import _pooled_batch_norm

SCALE, BIAS = np.float32([1.5, -0.5, 0.0, 2.0]), np.float32([0.1, 0.3, 0.2, -0.4])
POOLS = [((2, 2), (2, 2), "VALID"), ((3, 3), (2, 2), "SAME"), ((2, 3), (1, 2), ((1, 0), (2, 1)))]


def is_joined(fn, *args):
    return "_pooled_batch_norm" in str(jax.make_jaxpr(fx.grad(fn))(*args))


def loss_with(norm, relu, max_pool, pool):
    def loss(arrays):
        y, mean, var = norm(*arrays)
        early = jnp.sum(jnp.sin(mean) * var)  # used before the pooling is
        return early + jnp.sum(jnp.sin(3 * max_pool(relu(y), *pool)))

    return loss


def our_norm(*arrays):
    return ops.batch_norm(*arrays, return_statistics=True)


def plain_norm(x, scale, bias):
    mean, var = x.mean((0, 1, 2)), x.var((0, 1, 2))
    return (x - mean) / jnp.sqrt(var + 1e-5) * scale + bias, mean, var


@pytest.mark.slow
@pytest.mark.parametrize(
    "pool", [*(pytest.param(p, marks=pytest.mark.slow) for p in POOLS[:2]), POOLS[2]], ids=str
)
@pytest.mark.parametrize("offset", [0, pytest.param(1e4, marks=pytest.mark.slow)])
def test_with_ties_a_large_mean_and_scales_of_each_sign(pool, offset):
    arrays = np.round(2 * normal(3, 7, 6, 4)) / 2 + np.float32(offset), SCALE, BIAS
    ours = loss_with(our_norm, ops.relu, ops.max_pool, pool)
    if offset:  # sin(mean) would magnify the rounding of the mean itself
        ours = loss_with(lambda *a: (our_norm(*a)[0], 0.0, 0.0), ops.relu, ops.max_pool, pool)
    norm = (lambda *a: (plain_norm(*a)[0], 0.0, 0.0)) if offset else plain_norm
    want = in_float64(jax.value_and_grad(loss_with(norm, nnx.relu, nnx.max_pool, pool)), arrays)
    traced = quick_jit(fx.value_and_grad(ours)).trace(arrays)
    assert "_pooled_batch_norm" in str(traced.jaxpr)
    value, grads = traced.lower().compile()(arrays)
    for got, expected in zip((value, *grads), (want[0], *want[1]), strict=True):
        assert_close(got, expected, terms=12)  # the root of the 126 terms of a channel


@pytest.mark.slow
def test_second_derivatives():
    arrays = normal(2, 4, 4, 4), SCALE + 0.25, BIAS

    def penalty(grad, loss):
        return lambda arrays: sum(jnp.sum(g * g) for g in grad(loss)(arrays))

    ours = penalty(fx.grad, loss_with(our_norm, ops.relu, ops.max_pool, POOLS[0]))
    plain = penalty(jax.grad, loss_with(plain_norm, nnx.relu, nnx.max_pool, POOLS[0]))
    assert_close(quick_jit(jax.grad(ours))(arrays), in_float64(jax.grad(plain), arrays), terms=32)


@pytest.mark.slow
def test_the_joined_op_passes_the_checker():
    assert fx.check(_pooled_batch_norm).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch(axis_type):
    def loss(x):
        return jnp.sum(jnp.sin(ops.max_pool(ops.relu(ops.batch_norm(x)), (2, 2), 2)))

    x = normal(4, 4, 4, 2)
    mesh = jax.make_mesh((4,), ("batch",), (axis_type,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        got = quick_jit(fx.grad(loss))(jax.device_put(x, jax.P("batch")))
    assert_close(got, in_float64(jax.grad(loss), x), terms=8)


@pytest.mark.slow
def test_it_lowers_for_accelerators_in_half_precision():
    arrays = [x.astype(jnp.bfloat16) for x in (normal(2, 4, 4, 4), SCALE, BIAS)]
    loss = loss_with(our_norm, ops.relu, ops.max_pool, POOLS[1])
    exported = jax.export.export(jax.jit(fx.grad(loss)), platforms=("cuda", "tpu"))(arrays)
    assert "_pooled_batch_norm" in exported.mlir_module()
    assert {x.dtype for x in exported.out_avals} == {jnp.dtype(jnp.bfloat16)}


@pytest.mark.slow
def test_a_layer_still_updates_its_statistics():
    x = normal(3, 4, 4, 2) + 1
    ours, theirs = (m.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)) for m in (nn, nnx))
    loss = lambda m: ops.max_pool(ops.relu(m(x)), (2, 2), 2).sum()  # noqa: E731
    nnx.jit(lambda ours, theirs: (fx.grad(loss)(ours), theirs(x)))(ours, theirs)
    assert_close((ours.mean[...], ours.var[...]), (theirs.mean[...], theirs.var[...]), terms=7)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: ops.max_pool(y := ops.batch_norm(x), (2, 2)).sum() + y.sum(),
        lambda x: ops.max_pool(y := ops.relu(ops.batch_norm(x)), (2, 2)).sum() + y.sum(),
        lambda x: ops.max_pool(ops.gelu(ops.batch_norm(x)), (2, 2)).sum(),
        lambda x: ops.max_pool(ops.batch_norm(x, feature_axis=1), (2, 2)).sum(),
        lambda x: ops.max_pool(ops.batch_norm(x, where=x > 0), (2, 2)).sum(),
        lambda x: ops.max_pool(ops.batch_norm(x, None, None, BIAS, abs(BIAS)), (2, 2)).sum(),
        lambda x: ops.max_pool(ops.relu(ops.batch_norm(x)), (2, 2), padding=2).sum(),
    ],
    ids=["used twice", "relu used twice", "not monotone", "axis", "mask", "given", "empty window"],
)
def test_it_stays_apart_where_pooling_first_would_be_wrong_or_wasted(fn):
    assert not is_joined(fn, normal(2, 4, 4, 4))
