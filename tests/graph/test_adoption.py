"""Attention and norms, as Flax, Equinox and people write them, become Ferrax's ops."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from rewriting import MESH, fired
from support import assert_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax.graph.rewrites.rewriter import Rewriter
from ferrax.rules.contexts import as_calls

Q, K, V = (normal(2, 6, 4, 8, seed=seed) for seed in range(3))
CAUSAL = np.tri(6, dtype=bool)
PADDING = (np.arange(6) < np.array([[4], [0]]))[:, None, None]  # the second example has no keys
BIAS = normal(1, 4, 6, 6)


@pytest.fixture(autouse=True)
def _as_users_run_it():
    with jax.numpy_rank_promotion("allow"):
        yield


def einsums(q, k, v, change=lambda scores: scores, after=lambda weights: weights):
    scores = jnp.einsum("bthd,bshd->bhts", q, k) / jnp.sqrt(q.shape[-1])
    return jnp.einsum("bhts,bshd->bthd", after(jax.nn.softmax(change(scores))), v)


def matmuls(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = jnp.where(jnp.tril(jnp.ones((6, 6))) == 0, -jnp.inf, q @ k.swapaxes(-1, -2))
    return jax.nn.softmax(0.3 * scores) @ v


def of_equinox(q, k, v):
    layer = eqx.nn.MultiheadAttention(2, 8, dtype="float32", key=jax.random.key(0))
    return jax.vmap(lambda *xs: layer(*xs, mask=jnp.tri(6, dtype=bool)))(
        *(x[:, :, 0] for x in (q, k, v))
    )


def repeated(q, k, v):
    k, v = (jnp.repeat(x[:, :, :2], 2, 2) for x in (k, v))
    return nnx.dot_product_attention(q, k, v, mask=jnp.tri(6, dtype=bool)[None, None])


def changed(change):
    return lambda *qkv: einsums(*qkv, change)


# Each with the arrays that the op gets, or `None` if its mask is causal.
ATTENTIONS = {
    "nnx, grouped heads": (repeated, None),
    "jax.nn": (lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True), None),
    "jax.nn, grouped heads": (
        lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], BIAS),
        4,
    ),
    "linen": (
        lambda q, k, v: linen.dot_product_attention(
            q, k, v, mask=linen.make_causal_mask(q[..., 0, 0])
        ),
        None,
    ),
    "jax.nn, a window": (
        lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True, local_window_size=(2, 0)),
        None,
    ),
    "nnx, padding": (lambda *qkv: nnx.dot_product_attention(*qkv, BIAS, PADDING & CAUSAL), 5),
    "matmuls": (matmuls, None),
    "a NumPy mask": (changed(lambda s: jnp.where(CAUSAL, s, -1e9)), None),
    "an added mask": (changed(lambda s: s + (1.0 - jnp.tri(6)) * -1e10), None),
    "a mask that is not causal": (changed(lambda s: jnp.where(CAUSAL.T, s, -1e9)), 4),
    "a mask for each head": (changed(lambda s: jnp.where(BIAS > 0, s, -1e30)), 4),
    "a scaled bias": (changed(lambda s: (BIAS - s) / 3), 4),
    "one head": (lambda q, k, v: jax.nn.softmax(q[0, :, 0] @ k[0, :5, 0].T) @ v[0, :5, 0, :3], 3),
    "a softmax with where=": (
        lambda q, k, v: jax.nn.softmax(q[:, 0] @ k[:, 0].mT, where=CAUSAL[:4, 2:]) @ v[:, 0],
        4,
    ),
    "vmap over heads": (
        jax.vmap(jax.vmap(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, 1, 1)),
        3,
    ),
    "equinox": (of_equinox, None),
}


def both_gradients(fn, *args):
    """The value and the gradients under `fx.grad`, and under `jax.grad` in float64."""

    def gradient(library):
        return library.value_and_grad(lambda xs: jnp.sum(jnp.sin(fn(*xs))))

    return quick_jit(gradient(fx))(args), in_float64(gradient(jax), args)


@pytest.mark.slow
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_adopted_and_keeps_its_meaning(name):
    fn, arrays = ATTENTIONS[name]
    with as_calls(True):
        traced = jax.make_jaxpr(lambda *qkv: fn(*qkv).sum())(Q, K, V)
    rewritten = Rewriter.of(True).apply(traced, [True] * 3)
    (call,) = (e for e in rewritten.eqns if "dot_product_attention" in e.params.get("name", ""))
    assert len(call.invars) == (arrays or 3)
    if name == "nnx, grouped heads":
        assert [x.aval.shape[2] for x in call.invars] == [2, 4, 2]
    for got, want in zip(*both_gradients(fn, Q, K, V), strict=True):
        assert_close(got, want, terms=8 * 6)


def test_attention_in_half_precision_is_adopted():
    qkv = [x.astype(jnp.bfloat16) for x in (Q, K, V)]
    for name in ("jax.nn", "linen", "nnx, grouped heads", "matmuls"):
        assert fired(lambda *xs, name=name: ATTENTIONS[name][0](*xs).sum(), *qkv) == {"attention"}


def with_weights(q, k, v):
    weights = jax.nn.softmax(q @ k.mT)
    return (weights @ v).sum() + (weights**2).sum()


MISSES = {
    "dropout": lambda *qkv: einsums(*qkv, after=lambda p: jnp.where(BIAS > 0, 2 * p, 0)),
    "tanh": changed(lambda s: 30 * jnp.tanh(s / 30)),
    "too high": changed(lambda s: jnp.where(CAUSAL, s, -10.0)),
    "used elsewhere": with_weights,
    "as low as the fill": changed(lambda s: jnp.where(CAUSAL, s - 1e9 * (BIAS > 0), -1e9)),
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


def test_explain_says_what_kept_the_logits_in_memory():
    def loss(x, kernel):
        logits = x @ kernel
        return fx.losses.cross_entropy(logits, np.zeros(512, int)) + logits.mean()

    (miss,) = fx.explain(fx.grad(loss), normal(512, 2), normal(2, 4096)).near_misses
    assert miss == ("linear_into_cross_entropy", None, "the logits are also used elsewhere")


X = normal(4, 3, 6)
MASK = np.arange(3)[:, None] < 2 + np.zeros((4, 3, 6))
SCALE, SHIFT = 1 + normal(6) / 4, normal(6, seed=1)


def of_nnx(layer, *args, call=(), **options):
    def fn(x):
        norm = layer(6, *args, **options, rngs=nnx.Rngs(0))
        norm.scale[...] = jnp.asarray(SCALE)
        if layer is not nnx.BatchNorm:
            return norm(x)
        norm.mean, norm.var = (nnx.BatchStat(0 * x[0, 0]) for _ in range(2))
        return norm(x, **dict(call)) + 100 * norm.var[...]

    return fn


def of_linen(layer):
    def fn(x):
        variables = {**layer.init(jax.random.key(0), X), "params": {"scale": SCALE, "bias": SHIFT}}
        return layer.apply(variables, x, mutable=["batch_stats"])[0]

    return fn


def of_equinox_norm(layer):
    layer = eqx.tree_at(lambda m: (m.weight, m.bias), layer, (SCALE, SHIFT))
    return lambda x: jax.vmap(jax.vmap(layer))(x)


NORMS = {
    "nnx.LayerNorm": (of_nnx(nnx.LayerNorm), "normalization"),
    "nnx.RMSNorm": (of_nnx(nnx.RMSNorm), "normalization"),
    "nnx.GroupNorm": (of_nnx(nnx.GroupNorm, 2), "variance"),
    "nnx.BatchNorm": (of_nnx(nnx.BatchNorm), "normalization"),
    "nnx.InstanceNorm": (of_nnx(nnx.InstanceNorm), "normalization"),
    "with a mask": (of_nnx(nnx.BatchNorm, call={"mask": MASK}), "normalization"),
    "with two passes": (of_nnx(nnx.LayerNorm, use_fast_variance=False), "normalization"),
    "over two axes": (of_nnx(nnx.LayerNorm, reduction_axes=(1, 2)), "normalization"),
    "after a jit": (
        lambda x: of_nnx(nnx.LayerNorm)(jnp.pad(x, 1)[1:, 1:, 2:].clip(-9e9)),
        "normalization",
    ),
    "linen.LayerNorm": (of_linen(linen.LayerNorm()), "normalization"),
    "linen.BatchNorm": (of_linen(linen.BatchNorm(use_running_average=False)), "normalization"),
    "eqx.LayerNorm": (of_equinox_norm(eqx.nn.LayerNorm(6)), "normalization"),
    "eqx.RMSNorm": (of_equinox_norm(eqx.nn.RMSNorm(6)), "normalization"),
}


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
    for got, want in zip(*both_gradients(fn, X + np.float32(4096)), strict=True):
        assert_close(got, want, terms=4096)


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
    for got, want in zip(*both_gradients(fn, X), strict=True):
        assert_close(got, want, terms=X.size)
