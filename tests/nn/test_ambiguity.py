"""Masks and weights whose shape has two readings. Any warning that a test does not expect fails."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import ferrax as fx
from ferrax import losses, nn, ops

pytestmark = pytest.mark.slow

N = 4  # the batch, the length and the heads
RNG = np.random.default_rng(0)
X = jnp.asarray(RNG.normal(size=(N, N, 8)), jnp.float32)
Q = X.reshape(N, N, N, 2)
PADDING = np.arange(N) < np.array([[4], [2], [3], [1]])
PER_EXAMPLE = PADDING[:, None] & np.tri(N, dtype=bool)
CAUSAL = np.tri(N, dtype=bool)


def layer(kind=nn.MultiHeadAttention, **options):
    sizes = (N, 8) if kind.__name__ == "MultiHeadAttention" else (8, N)
    return kind(*sizes, rngs=nnx.Rngs(0), **options)


def decode(**options):
    attention = layer()
    attention.init_cache((N, 1, 8))
    attention.extend_cache(N - 1)
    return attention(X, decode=True, **options)


CALLS = {
    "op": lambda **given: ops.dot_product_attention(Q, Q, Q, **given),
    "layer": lambda **given: layer()(X, **given),
    "with key_mask": lambda **given: layer()(X, key_mask=PADDING, **given),
    "cache": decode,
    "encoder": lambda **given: layer(nn.TransformerEncoderBlock)(X, **given),
    "memory": lambda **given: layer(nn.TransformerDecoderBlock)(
        X, X, **{f"memory_{name}": x for name, x in given.items()}
    ),
}


def the_warning(fn):
    with pytest.warns(UserWarning, match="two readings") as caught:
        jax.eval_shape(fn)
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize(
    ("mask", "readings", "fix"),
    [
        (PADDING, "(queries, keys) and (batch, keys)", "[:, None, None]"),
        (PER_EXAMPLE, "(heads, queries, keys) and (batch, queries, keys)", "[:, None]"),
        (PADDING[:, None], "(heads, queries, keys) and (batch, queries, keys)", "[:, None]"),
    ],
)
def test_attention_names_both_readings_and_the_fix(call, name, mask, readings, fix):
    given = mask if name == "mask" else np.where(mask, 0, -np.inf)
    message = the_warning(lambda: CALLS[call](**{name: given}))
    assert readings in message
    assert f"pass {'memory_' * (call == 'memory')}{name}{fix}" in message


@pytest.mark.parametrize("call", ["op", "layer"])
def test_a_traced_mask_warns(call):
    the_warning(lambda: jax.jit(lambda mask: CALLS[call](mask=mask))(PADDING))


def test_several_batch_axes():
    x, attention = X.reshape(N, N, 1, 8).repeat(3, 2), layer()
    message = the_warning(lambda: attention(x, mask=RNG.random((N, N, 3, 3)) < 0.5))
    assert "pass mask[:, :, None]" in message


@pytest.mark.parametrize("call", ["op", "layer"])
@pytest.mark.parametrize(
    "mask",
    [
        CAUSAL,
        CAUSAL & ~np.tri(N, k=-2, dtype=bool),
        np.tri(N, k=1, dtype=bool) & ~np.tri(N, k=-2, dtype=bool),
        np.stack([PADDING] * N),
        PADDING[[1] * N],
        PADDING[:1],
        PADDING[1],
        PADDING[None],
        PADDING[:, None, None],
        PER_EXAMPLE[:, None],
    ],
)
def test_a_mask_with_one_reading_is_quiet(call, mask):
    concrete = jnp.asarray(mask)
    assert jax.eval_shape(lambda: CALLS[call](mask=concrete)).shape[:2] == (N, N)


def test_a_mask_that_warns_is_still_read_as_flax_reads_it():
    theirs = layer(nnx.MultiHeadAttention, decode=False)
    with pytest.warns(UserWarning, match="two readings"):
        y = layer()(X, mask=PADDING)
    np.testing.assert_allclose(y, theirs(X, mask=PADDING[None, None]), atol=1e-5)


def test_a_bias_may_be_a_parameter():
    bias = nnx.Param(jnp.asarray(RNG.normal(size=(N, N, N)), jnp.float32))
    the_warning(lambda: layer()(X, bias=bias))
    jax.eval_shape(lambda: layer()(X[:3], bias=bias))


SQUARE, ROWS, LABELS = X[..., 0], PADDING[1], np.zeros((N, N), int)


@pytest.mark.parametrize(
    ("fn", "given"),
    [
        (lambda w: losses.cross_entropy(X, LABELS, weights=w), ROWS),
        (lambda w: losses.linear_cross_entropy(X, jnp.ones((8, 3)), LABELS, weights=w), ROWS),
        (lambda w: losses.mse(SQUARE, SQUARE, weights=w), ROWS),
        (lambda w: losses.mae(X[..., :N], 0.0, weights=w), PADDING),
        (lambda v: losses.gaussian_nll(SQUARE, SQUARE, v), ROWS + 1.0),
        (lambda m: nn.BatchNorm(N, rngs=nnx.Rngs(0))(SQUARE, mask=m), ROWS),
        (lambda m: nn.LayerNorm(N, rngs=nnx.Rngs(0))(X[..., :N], mask=m), PADDING),
        (lambda m: ops.rms_norm(SQUARE, where=m), ROWS),
        (lambda m: ops.softmax(X[..., :N], where=m), PADDING),
        (lambda p: nn.RoPE()(Q, p), PADDING.cumsum(1)),
    ],
)
def test_other_arguments_warn_and_both_fixes_are_quiet(fn, given):
    fixes = re.findall(r"pass \w+(\[.*?\])", the_warning(lambda: fn(given)))
    assert len(fixes) == 2
    for fix in fixes:
        jax.eval_shape(lambda fix=fix: fn(eval(f"given{fix}", {"given": given})))


def test_what_belongs_to_the_last_axis_is_quiet():
    jax.eval_shape(lambda: ops.softmax(SQUARE, where=ROWS))
    jax.eval_shape(lambda: ops.layer_norm(SQUARE, ROWS + 1.0, ROWS + 1.0))
    jax.eval_shape(
        lambda: losses.binary_cross_entropy_with_logits(SQUARE, 1, pos_weight=ROWS + 1.0)
    )


def test_a_rewrite_of_plain_jax_is_quiet():
    def loss(q, mask):
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, q), where=mask[None, None])
        return jnp.sum(jax.nn.softmax(weights, where=mask) ** 2) + attend(q, mask)

    def attend(q, mask):
        scores = jnp.where(mask, jnp.einsum("bthd,bshd->bhts", q, q), -1e9)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), q).sum()

    with warnings.catch_warnings(record=True) as caught, jax.numpy_rank_promotion("allow"):
        warnings.simplefilter("always")
        assert "dot_product_attention" in str(
            jax.make_jaxpr(fx.grad(loss))(Q, PADDING).pretty_print(name_stack=True)
        )
    assert not caught
