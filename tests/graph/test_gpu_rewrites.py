"""The rewrites that apply only to programs for an NVIDIA GPU. The programs run on any device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from rewriting import fired
from support import assert_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax import losses, nn, ops
from ferrax.graph.ir.splicing import rewrites_in
from ferrax.graph.rewrites import _recomputation
from ferrax.ops.fused_norms import rectified_batch_norm
from ferrax.rules.selection import Device, selecting

FUSE, RECOMPUTE = "batch_norm_into_relu", "recompute_activations"
X, W, KERNEL = normal(2, 3, 4), normal(4, 4), normal(2, 4, 4)
SCALE, BIAS = np.float32([1.5, -0.5, 0.0, 2.0]), np.float32([0.1, 0.3, 0.2, -0.4])
KEY = np.array([0, 7], np.uint32)


@pytest.fixture(autouse=True)
def _for_an_h100():
    with selecting(target=Device("cuda", "NVIDIA H100", (9, 0))):
        yield


@pytest.fixture
def _at_any_size(monkeypatch):
    monkeypatch.setattr(_recomputation, "_MIN_BYTES", 0)


at_any_size = pytest.mark.usefixtures("_at_any_size")


def assert_fires_and_matches_jax(name, ours, plain, arrays):
    traced = quick_jit(fx.value_and_grad(ours)).trace(arrays)
    assert name in rewrites_in(traced.jaxpr)
    got, want = traced.lower().compile()(arrays), in_float64(jax.value_and_grad(plain), arrays)
    assert_close(got, want, terms=X.size**0.5)


def total(y):
    return jnp.sum(jnp.sin(y))


def our_norm(x, scale, bias):
    return ops.batch_norm(x, scale, bias, return_statistics=True)


def plain_norm(x, scale, bias):
    mean, var = x.mean((0, 1)), x.var((0, 1))
    return (x - mean) / jnp.sqrt(var + 1e-5) * scale + bias, mean, var


def norm_block(norm, relu, after):
    def loss(arrays):
        y, mean, var = norm(*arrays[:3])
        early = jnp.sum(jnp.sin(mean) * var)  # used before the ReLU is
        return early + total(after(relu(y), *arrays[3:]))

    return loss


@pytest.mark.slow
def test_a_fused_batch_norm_and_relu_give_the_gradients_of_jax():
    ours, plain = norm_block(our_norm, ops.relu, abs), norm_block(plain_norm, nnx.relu, abs)
    assert_fires_and_matches_jax(FUSE, ours, plain, (X, SCALE, BIAS))


def test_the_relu_of_jax_is_fused_in_half_precision_but_not_for_a_cpu():
    def loss(x):
        return jax.nn.relu(ops.batch_norm(x)).sum()

    x = X.astype(jnp.bfloat16)
    assert fired(loss, x) == {FUSE}
    assert fired(loss, x, rewrites={FUSE: False}) == set()
    with selecting(target=Device("cpu")):
        assert fired(loss, x) == set()


@pytest.mark.slow
def test_the_fused_op_passes_the_checker():
    assert fx.check(rectified_batch_norm, quick=True).verdict == "pass"


def printed(y):
    jax.debug.print("{}", y)
    return y


def stored(y):
    """A side effect whose equation has an output, which nothing uses."""
    jax.new_ref(jnp.zeros_like(y))[...] = y
    return y


@pytest.mark.sampled
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: ops.relu(y := ops.batch_norm(x)) + y,
        lambda x: ops.relu(printed(ops.batch_norm(x))),
        lambda x: ops.relu(stored(ops.batch_norm(x, return_statistics=True)[0])),
        lambda x: ops.relu(ops.batch_norm(x) + x),
        lambda x: ops.relu(ops.batch_norm(x, feature_axis=1)),
        lambda x: ops.relu(ops.batch_norm(x, where=x > 0)),
        lambda x: ops.relu(ops.batch_norm(x, None, None, BIAS, abs(BIAS))),
    ],
    ids=["used twice", "printed", "stored", "residual", "axis", "mask", "given statistics"],
)
def test_batch_norm_and_relu_stay_apart(fn):
    assert FUSE not in fired(lambda x: fn(x).sum(), X)


def conv(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))


def group_norm(x):
    groups = x.reshape(2, 3, 2, 2)
    centered = groups - groups.mean((1, 3), keepdims=True)
    return (centered / jnp.sqrt(groups.var((1, 3), keepdims=True) + 1e-6)).reshape(x.shape)


def kept(x):
    """The factors of `ops.dropout`, from a call that no gradient or rewrite reaches."""
    return ops.dropout(np.ones(x.shape, np.float32), KEY, 0.5)


# Each has its weight, the function, and the same function in plain JAX if it is not.
CHAINS = {
    "gelu": (W, lambda x, w: jax.nn.gelu(x) @ w, None),
    "gated": (W, lambda x, w: (jax.nn.silu(x) * jnp.cos(x)) @ w, None),
    "dropout": (
        W,
        lambda x, w: ops.matmul(ops.dropout(ops.elu(x, 0.5), KEY, 0.5).reshape(6, 4), w),
        lambda x, w: (jax.nn.elu(x, 0.5) * kept(x)).reshape(6, 4) @ w,
    ),
    "group norm": (
        KERNEL,
        lambda x, w: ops.conv(ops.swish(ops.group_norm(x, 2)), w, BIAS),
        lambda x, w: conv(jax.nn.silu(group_norm(x)), w) + BIAS,
    ),
    "one activation of another": (W, lambda x, w: ((y := jnp.tanh(x)) * jnp.tanh(y)) @ w, None),
}


@at_any_size
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "gated")) for n in CHAINS]
)
def test_recomputed_activations_give_the_gradients_of_jax(name):
    weight, ours, plain = CHAINS[name]
    functions = (lambda arrays, fn=fn: total(fn(*arrays)) for fn in (ours, plain or ours))
    assert_fires_and_matches_jax(RECOMPUTE, *functions, (X, weight))


@pytest.mark.slow
@at_any_size
def test_a_recomputed_batch_norm_still_gives_its_statistics():
    ours, plain = norm_block(our_norm, ops.relu, conv), norm_block(plain_norm, nnx.relu, conv)
    assert_fires_and_matches_jax(RECOMPUTE, ours, plain, (X, SCALE, BIAS, KERNEL))


@pytest.mark.slow
@at_any_size
def test_layers_update_their_statistics_and_draw_one_key():
    rngs = nnx.Rngs(0)
    norm, dropout = nn.BatchNorm(4, momentum=0, rngs=rngs), nn.Dropout(0.5, rngs=rngs)

    def loss(arrays, norm, dropout):
        return total(dropout(ops.gelu(norm(arrays[0]))) @ arrays[1])

    traced = nnx.jit(fx.grad(loss)).trace((X, W), norm, dropout)
    assert RECOMPUTE in rewrites_in(traced.traced.jaxpr)
    traced.lower().compile()((X, W), norm, dropout)
    assert_close((norm.mean[...], norm.var[...]), (X.mean((0, 1)), X.var((0, 1))), terms=6)
    assert dropout.rngs.count[...] == 1


def large(rows):
    return tuple(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(rows, 1024), (1024, 8)])


def test_an_activation_of_8_mib_is_not_saved():
    def loss(arrays):
        return (jax.nn.gelu(arrays[0]) @ arrays[1]).sum()

    def saved(**options):
        def pullback(arrays):
            return jax.vjp(fx.rewrite(loss, options), arrays)[1]

        shapes = [x.shape for x in jax.tree.leaves(jax.eval_shape(pullback, large(4096)))]
        return shapes.count((4096, 1024))

    assert (saved(), saved(recompute_activations=False)) == (1, 2)
    assert RECOMPUTE not in fired(loss, large(4095))
    with selecting(target=Device("cpu")):
        assert RECOMPUTE not in fired(loss, large(4096))


@at_any_size
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (y := ops.gelu(x)) @ w + y,
        lambda x, w: (y := ops.gelu(x)) @ w + y @ w.T,
        lambda x, w: printed(ops.gelu(x)) @ w,
        lambda x, w: stored(ops.gelu(x)) @ w,
        lambda x, w: ops.gelu(x) @ jax.lax.stop_gradient(w),
        lambda x, w: ops.relu(x) @ w,
        lambda x, w: (ops.gelu(x) * jax.random.bernoulli(KEY, 0.5, x.shape)) @ w,
        lambda x, w: our_norm(x, SCALE, BIAS)[0] @ jnp.sin(w),
        jax.checkpoint(lambda x, w: ops.gelu(x) @ w),
    ],
    ids=[
        "used twice",
        "two products",
        "printed",
        "stored",
        "frozen weight",
        "input not saved",
        "random mask",
        "weight made after the statistics",
        "in a checkpoint",
    ],
)
def test_nothing_is_recomputed(fn):
    assert RECOMPUTE not in fired(lambda arrays: fn(*arrays).sum(), (X, W))


def test_find_nan_does_not_recompute_for_a_cpu():
    def loss(arrays):
        return jnp.log(0 * (ops.gelu(arrays[0]) @ arrays[1])).sum()

    calls = []
    with selecting(target=Device("cpu")), pytest.MonkeyPatch.context() as patch:
        patch.setattr(_recomputation, "_steps_to", lambda *args: calls.append(args))
        assert fx.find_nan(loss, (X, W), rewrites=True).op == "log"
    assert not calls


@pytest.mark.sampled
@pytest.mark.parametrize("logits_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    "loss",
    [losses.cross_entropy, lambda *a: optax.softmax_cross_entropy_with_integer_labels(*a).mean()],
    ids=["ferrax", "optax"],
)
def test_a_fused_cross_entropy_keeps_its_products_in_half_precision(loss, logits_dtype):
    def fn(arrays):
        logits = jnp.matmul(*arrays, preferred_element_type=logits_dtype)
        return loss(logits.astype(jnp.float32), np.arange(512))

    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(512, 8), (8, 4096)]]
    traced = jax.jit(fx.value_and_grad(fn)).trace(arrays)
    assert rewrites_in(traced.jaxpr) == ("linear_into_cross_entropy",)
    assert [x.dtype for x in traced.jaxpr.out_avals] == [jnp.float32, jnp.bfloat16, jnp.bfloat16]

    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    types = r"\(tensor<[\dx]+(\w+)>, tensor<[\dx]+(\w+)>\) -> tensor<[\dx]+(\w+)>"
    logits, *gradients = re.findall(rf"stablehlo\.dot_general.*{types}", text)
    assert logits == ("bf16", "bf16", "bf16" if logits_dtype == jnp.bfloat16 else "f32")
    assert gradients == [("bf16", "bf16", "f32")] * 2


@pytest.mark.parametrize("name", [FUSE, "batch_norm_into_pool"])
def test_a_fused_norm_returns_statistics_with_their_axes(name):
    def loss(x):
        mean = x.mean((0, 1), keepdims=True)
        variance = jnp.square(x - mean).mean((0, 1), keepdims=True)
        y = jax.nn.relu((x - mean) * jax.lax.rsqrt(variance + 1e-3))
        y = y if name == FUSE else nnx.max_pool(y, (2,), (2,))
        return jnp.sin(y).sum(), (mean, variance)

    x = normal(4, 4, 3)
    assert name in fired(loss, x, has_aux=True)
    got, want = (quick_jit(m.value_and_grad(loss, has_aux=True))(x) for m in (fx, jax))
    assert_close(got, want, terms=x.size)
