"""Attention and norms, as Flax, Equinox and people write them, become Ferrax's ops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from rewriting import MESH, fired
from spellings.attention import (
    ATTENTIONS,
    BIAS,
    CAUSAL,
    HALF_MASK,
    LEFT_PADDING,
    K,
    Q,
    V,
    capped,
    changed,
    einsums,
)
from spellings.losses import CROSS_ENTROPIES
from spellings.norms import NORMS, X, of_nnx
from support import assert_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax.graph.ir.jaxprs import equations, without_dead_code
from ferrax.graph.ir.splicing import rewrites_in
from ferrax.graph.rewrites import _cross_entropy
from ferrax.graph.rewrites.rewriter import Rewriter
from ferrax.rules.contexts import as_calls


@pytest.fixture(autouse=True)
def _as_users_run_it():
    with jax.numpy_rank_promotion("allow"):
        yield


def both_gradients(fn, *args):
    """The value and the gradients under `fx.grad`, and under `jax.grad` in float64."""

    def gradient(library):
        return library.value_and_grad(lambda xs: jnp.sum(jnp.sin(fn(*xs))))

    return quick_jit(gradient(fx))(args), in_float64(gradient(jax), args)


@pytest.mark.sampled(2, rest="exhaustive")
@pytest.mark.slow
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_adopted_and_keeps_its_meaning(name):
    fn, arrays = ATTENTIONS[name]
    with as_calls(True):
        traced = jax.make_jaxpr(lambda *qkv: fn(*qkv).sum())(Q, K, V)
    rewritten = Rewriter.of(True).apply(traced, [True] * 3)
    (call,) = (e for e in rewritten.eqns if "dot_product_attention" in e.params.get("name", ""))
    assert len(call.invars) == (arrays or 3)
    if name in ("nnx, grouped heads", "gemma"):
        assert [x.aval.shape[2] for x in call.invars] == [2, 4, 2]
    assert_close(*both_gradients(fn, Q, K, V), terms=8 * 6)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name",
    [
        *("gemma", "jax.nn", "linen", "a float32 bias", "nnx, grouped heads", "matmuls"),
        *("a float32 softmax", "a float32 mask", "summed in float32", "a left-padding bias"),
        *("a cap, gemma", "a cap in float32", "a cap that is cast back"),
    ],
)
def test_attention_in_half_precision_keeps_its_products_in_half_precision(name):
    qkv = [x.astype(jnp.bfloat16) for x in (Q, K, V)]
    gradient = fx.grad(lambda qkv: ATTENTIONS[name][0](*qkv).sum())
    traced = without_dead_code(jax.make_jaxpr(gradient)(qkv))
    assert rewrites_in(traced) == ("attention",)
    products = [e for e in equations(traced) if e.primitive.name == "dot_general"]
    assert {v.aval.dtype for e in products for v in e.invars} == {np.dtype(jnp.bfloat16)}


def with_weights(q, k, v):
    weights = jax.nn.softmax(q @ k.mT)
    return (weights @ v).sum() + (weights**2).sum()


MISSES = {
    "dropout": lambda *qkv: einsums(*qkv, after=lambda p: jnp.where(BIAS > 0, 2 * p, 0)),
    "bias comes before the cap": changed(lambda s: capped(s + BIAS)),
    "a mask or a bias comes before": changed(lambda s: capped(jnp.where(CAUSAL, s, -jnp.inf))),
    "capped twice": changed(lambda s: capped(capped(s))),
    "cap is out of range": changed(lambda s: capped(s, 1e30)),
    "scaled by an array": lambda q, k, v: einsums(q, k, v, lambda s: capped(s, q[0, 0, 0, 0])),
    "after a mask": changed(lambda s: jnp.where(CAUSAL, s, -1e9) + BIAS),
    "scaled up": changed(lambda s: (s + BIAS) / 0.5),
    "not a constant": lambda q, k, v: einsums(q, k, v, lambda s: s * q[0, 0, 0, 0]),
    "used elsewhere": with_weights,
    "different values": changed(lambda s: jnp.where(BIAS > 0, jnp.where(CAUSAL, s, -9), -1e9)),
    "cumsum": changed(lambda s: jnp.cumsum(s, -1)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("reason", MISSES)
def test_explain_says_what_stopped_attention(reason):
    report = fx.explain(fx.grad(lambda *qkv: MISSES[reason](*qkv).sum(), (0, 1, 2)), Q, K, V)
    (miss,) = report.near_misses
    assert (miss.rewrite, reason in miss.reason) == ("attention", True)
    assert f"Not rewritten: attention, as {miss.reason}" in str(report)
    assert "softmax" in report.rewrites


@pytest.mark.slow
def test_a_padding_bias_as_low_as_the_fill_keeps_the_weights_of_jax():
    def fn(q, k, v, is_padding):
        bias = jnp.where(is_padding, -1e9, 0)
        return einsums(q, k, v, lambda s: jnp.where(CAUSAL, s + bias, -1e9))[:, 0].sum()

    # The first query sees only padding, so all its scores round to -1e9.
    value, _ = quick_jit(fx.value_and_grad(fn))(Q, K, V, np.arange(6) < 2)
    assert_close(value, V.astype(float).mean(1).sum(), terms=V.size)


def assert_same_as_jax(fn, *args, terms):
    """For scores whose rounding is the point, so that float64 is no judge."""
    got, want = quick_jit(lambda *xs: [m.value_and_grad(fn)(*xs) for m in (fx, jax)])(*args)
    assert_close(got, want, terms=terms)


@pytest.mark.sampled
@pytest.mark.parametrize("fill", [-1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_bias_that_is_an_argument_may_be_as_low_as_the_fill(wrap, fill):
    @wrap
    def fn(qkv, bias):
        return jnp.sin(einsums(*qkv, lambda s: jnp.where(CAUSAL, s + bias, fill))).sum()

    assert fired(fn, (Q, K, V), LEFT_PADDING) == {"attention"}
    assert_same_as_jax(fn, (Q, K, V), LEFT_PADDING, terms=V.size**0.5)


def test_a_mask_that_is_cast_up_does_not_overflow_when_it_is_scaled():
    def fn(qkv, mask):
        return einsums(*qkv, lambda s: (s + mask.astype(jnp.float32)) / 0.5).sum()

    assert fired(fn, (Q, K, V), HALF_MASK) == {"attention"}
    # The scores of a hidden row are rounded at the size of the mask, 2^17 times their own.
    assert_same_as_jax(fn, (Q, K, V), HALF_MASK, terms=2**17 / 8)


@pytest.mark.slow
def test_long_causal_attention_gives_masked_keys_their_weight_where_the_scores_are_lower():
    q, k, v = (normal(1, 640, 2, 2, seed=seed) for seed in range(3))
    q[:, 0], k[:, 0] = 1e5, -1e5  # the first query's only score is below the fill

    def fn(v):
        return einsums(q, k + 0 * v, v, lambda s: jnp.where(jnp.tri(640), s, -1e9))[:, 0].sum()

    assert fired(fn, v) == {"attention"}
    value, grad = quick_jit(fx.value_and_grad(fn))(v)
    assert_close(value, v[:, 1:].astype(float).mean(1).sum(), terms=640)
    assert_close(grad[0, :, 0, 0], (np.arange(640) > 0) / 639, terms=4)


@pytest.mark.sampled(2, rest="exhaustive")
@pytest.mark.sampled
@pytest.mark.parametrize("name", CROSS_ENTROPIES)
def test_a_cross_entropy_joins_its_layer_however_it_is_spelled(name, monkeypatch):
    monkeypatch.setattr(_cross_entropy, "LARGE_LOGITS", 0)
    labels = np.array([[0, 4, 2], [1, 3, 3]], np.int32)

    def fn(x, kernel, bias, labels):
        return CROSS_ENTROPIES[name](x @ kernel + bias, labels)

    arrays = normal(2, 3, 4), normal(4, 5), normal(5)
    assert "linear_into_cross_entropy" in fired(lambda xs, y: fn(*xs, y).sum(), arrays, labels)
    assert_close(*both_gradients(lambda *xs: fn(*xs, labels), *arrays), terms=5 * 6)


@pytest.mark.sampled(4, rest="exhaustive")
@pytest.mark.sampled(20)
@pytest.mark.parametrize("name", CROSS_ENTROPIES)
@pytest.mark.parametrize("large", [0, 2**21])
@pytest.mark.parametrize("reduce", [jnp.mean, lambda rows: (rows * normal(*rows.shape)).sum()])
def test_a_label_out_of_range_has_the_gradient_of_jax(name, large, reduce, monkeypatch):
    monkeypatch.setattr(_cross_entropy, "LARGE_LOGITS", large)

    def loss(arrays, labels):
        return reduce(CROSS_ENTROPIES[name](arrays[0] @ arrays[1], labels))

    args = (normal(2, 3, 4), normal(4, 5)), np.array([[0, 5, 2], [-100, 3, -1]], np.int32)
    got = jax.tree.leaves(quick_jit(fx.value_and_grad(loss))(*args))
    want = jax.tree.leaves(in_float64(jax.value_and_grad(loss), *args))
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
        assert_close(np.nan_to_num(a), np.nan_to_num(b), terms=5 * 6)


@pytest.mark.slow
def test_a_broadcast_that_transposes_is_no_reshape(monkeypatch):
    monkeypatch.setattr(_cross_entropy, "LARGE_LOGITS", 0)

    def fn(x):
        def transposed(y):
            return jax.lax.broadcast_in_dim(y, (1, 4, 4), (2, 1))

        seen = transposed(jnp.tri(4, dtype=bool))
        attended = jax.nn.softmax(transposed(x @ x**2)) @ x
        masked = jax.nn.softmax(jnp.where(seen, (x @ x**2)[None], -1e9)) @ x
        return attended + masked + CROSS_ENTROPIES["optax"](transposed(x @ x), np.arange(4)[None])

    assert_close(*both_gradients(fn, normal(4, 4)), terms=16)


def test_explain_says_what_kept_the_logits_in_memory():
    def loss(x, kernel):
        logits = x @ kernel
        return fx.losses.cross_entropy(logits, np.zeros(512, int)) + logits.mean()

    (miss,) = fx.explain(fx.grad(loss), normal(512, 2), normal(2, 4096)).near_misses
    assert miss == ("linear_into_cross_entropy", None, "the logits are also used elsewhere")


@pytest.mark.sampled
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_adopted_and_survives_a_large_mean(name):
    fn, rewrite = NORMS[name]
    assert rewrite in fired(lambda x: fn(x).sum(), X)
    offset = 0 if name == "after a jit" else 4096
    for got, want in zip(*both_gradients(fn, X + np.float32(offset)), strict=True):
        # Flax's group norm subtracts a mean that is rounded at the size of the offset.
        assert_close(got, want, terms=X.size if rewrite == "normalization" else offset)


@pytest.mark.slow
def test_a_batch_norm_over_devices_gets_the_stable_variance():
    norm = of_nnx(nnx.BatchNorm, axis_name="data")
    fn = jax.shard_map(norm, mesh=MESH, in_specs=jax.P("data"), out_specs=jax.P("data"))
    assert "variance" in fired(lambda x: fn(x).sum(), X)
    assert_close(*both_gradients(fn, X + np.float32(4096)), terms=4096)


@pytest.mark.slow
def test_a_batch_norm_gets_the_stable_variance_if_the_gradient_is_inside_the_vmap():
    norm = of_nnx(nnx.BatchNorm, axis_name="data")

    def gradient(library):
        return jax.vmap(library.grad(lambda x: jnp.sin(norm(x)).sum()), axis_name="data")

    x = X.reshape(2, 2, 3, 6) + np.float32(4096)
    assert_close(quick_jit(gradient(fx))(x), in_float64(gradient(jax), x), terms=4096)


def test_a_sum_over_devices_is_no_mean():
    def fn(x):
        mean, squares = (jax.lax.psum(y.mean(), "data") / 3 for y in (x, x * x))
        return squares - mean**2

    got, want = (jax.vmap(m.value_and_grad(fn), axis_name="data")(X) for m in (fx, jax))
    np.testing.assert_array_equal(got[0], want[0])
    assert fired(lambda x: jax.vmap(fn, axis_name="data")(x).sum(), X) == set()


def test_a_mean_along_another_axis_is_no_norm():
    def fn(x):
        return ((x - x.mean(1)) * jax.lax.rsqrt(x.var(1) + 0.1)).sum()

    assert "normalization" not in fired(fn, normal(4, 4))


ROWS = normal(3, 3, 3) * np.float32([[1], [30], [900]])
# Each is close to a pattern of `norm`, and is not that function.
ALMOST_NORMS = {
    "repeated squares": (lambda x: jnp.sqrt(jnp.broadcast_to(x**2, (3, 4)).sum(1)), normal(3, 1)),
    "repeated deviations": (
        lambda x: jnp.sqrt(jnp.broadcast_to((x - x.mean()) ** 2, (2, 4)).sum() / 7),
        normal(1, 4),
    ),
    "a p-norm under vmap": (jax.vmap(lambda x: jnp.linalg.norm(x, 3, 1, True), 1), ROWS),
    "nanstd under vmap": (jax.vmap(lambda x: jnp.nanstd(x, 1), 1), ROWS),
    "a given mean": (lambda x: jnp.nanstd(x, mean=5.0), 10 * normal(4)),
    "a hidden outlier": (
        lambda x: jnp.nanstd(x, where=np.arange(4) > 0),
        np.float32([1e19, 1e-3, 2e-3, 4e-3]),
    ),
    "a high power": (lambda x: 3 * jnp.linalg.norm(x, 200), np.float32([1.01, 1, 0.99])),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ALMOST_NORMS)
def test_what_is_almost_a_norm_keeps_its_meaning(name):
    fn, x = ALMOST_NORMS[name]

    def gradient(library):
        return library.value_and_grad(lambda x: jnp.sum(jnp.log(fn(x))))

    for got, want in zip(quick_jit(gradient(fx))(x), in_float64(gradient(jax), x), strict=True):
        assert_close(got, want, terms=x.size)


@pytest.mark.slow
def test_nanstd_in_float16_takes_a_scaled_loss():
    x = np.float16([-8, 8])
    assert_close(quick_jit(fx.grad(lambda x: 2**13 * jnp.nanstd(x)))(x), np.float32([-4096, 4096]))


def test_nanstd_is_rescaled_with_ddof_and_under_a_plain_vmap():
    assert fired(lambda x: jax.vmap(lambda x: jnp.nanstd(x, 0, ddof=1))(x).sum(), X) == {"norm"}


@pytest.mark.slow
def test_a_batch_norm_of_flax_joins_its_pool_and_keeps_its_running_statistics():
    def fn(x):
        norm = nnx.BatchNorm(6, rngs=nnx.Rngs(0))
        norm.mean, norm.var = (nnx.BatchStat(0 * x[0, 0]) for _ in range(2))
        return nnx.max_pool(nnx.relu(norm(x)), (2,)) + 100 * (norm.mean[...] + norm.var[...])

    assert fired(lambda x: fn(x).sum(), X) == {"batch_norm_into_pool"}
    assert_close(*both_gradients(fn, X), terms=X.size)


@pytest.mark.slow
@pytest.mark.parametrize("large", [0, 2**21])
def test_a_masked_padding_label_has_a_second_derivative(large, monkeypatch):
    monkeypatch.setattr(_cross_entropy, "LARGE_LOGITS", large)
    labels = jnp.array([1, -100, 0])

    def penalty(library, x):
        def loss(x):
            losses = optax.softmax_cross_entropy_with_integer_labels(x @ normal(4, 5), labels)
            return jnp.where(labels >= 0, losses, 0).sum()

        return jnp.sum(library.grad(loss)(x) ** 2)

    got, want = (jax.grad(penalty, 1)(m, jnp.asarray(normal(3, 4))) for m in (fx, jax))
    assert_close(got, want, terms=20)
