"""Attention with a soft cap on its scores, against float64 and mpmath."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.test_attention import DROPOUT, assert_matches, draw, small_tiles, temporary_bytes
from support import (
    assert_close,
    assert_each_close,
    both_passes,
    in_float64,
    normal,
    quick_jit,
    wide,
)

from ferrax.kernels.portable import attention as portable
from ferrax.ops import dot_product_attention as attention

PATHS = {
    "saved weights": attention,
    "recomputed": small_tiles(),
    "saved statistics": small_tiles(like=portable.BUDGET),
}


def paths(*in_ci):
    marks = {name: pytest.mark.slow if name in in_ci else pytest.mark.exhaustive for name in PATHS}
    cases = [pytest.param(op, id=name, marks=marks[name]) for name, op in PATHS.items()]
    return pytest.mark.parametrize("op", cases)


def by_hand(q, k, v, bias=0.0, *, softcap, scale=0.5, is_causal=False, mask_value=-np.inf):
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = softcap * jnp.tanh(scale * jnp.einsum("...thd,...shd->...hts", q, k) / softcap) + bias
    if is_causal:
        scores = jnp.where(np.tri(*scores.shape[-2:], dtype=bool), scores, mask_value)
    return jnp.einsum("...hts,...shd->...thd", jax.nn.softmax(scores), v)


@paths("saved statistics")
@settings(max_examples=2)
@given(
    length=st.integers(3, 7),
    softcap=st.sampled_from([0.5, 2, 50.0]),
    scale=st.sampled_from([0.5, -2.0]),
)
def test_the_cap_comes_before_the_bias_and_the_mask(op, length, softcap, scale):
    arrays = draw(length=length, keys=length, key_heads=1, bias=(2, 2, length, length))
    assert_matches(op, by_hand, arrays, softcap=softcap, scale=scale, is_causal=True)


@paths()
def test_a_mask_value_is_not_capped(op):
    arrays = draw(length=9, keys=9)
    assert_matches(op, by_hand, arrays, softcap=0.75, is_causal=True, mask_value=-2.0)


@paths()
def test_with_dropout_and_a_window(op):
    options = {"softcap": 0.75, "local_window_size": (2, 1), **DROPOUT}
    assert_matches(op, attention.rule.body, draw(length=9, keys=9), **options)


@paths()
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_capped_in_float32(op, dtype):
    # Scores near 50 that were rounded to bfloat16 would move their weights by an eighth.
    g, q, k, v = draw()
    arrays = [x.astype(dtype) for x in (g, q + 6, k + 6, v)]
    got = quick_jit(both_passes(op, softcap=50.0))(*arrays)
    want = in_float64(both_passes(by_hand, softcap=50.0), *arrays)
    # The keys' offset cancels in the gradient of q, which costs it digits with or without a cap.
    assert_close([got[0], *got[2:]], [want[0], *want[2:]], dtype=dtype, terms=0.5)


@pytest.mark.parametrize(
    "op", [attention, *(pytest.param(PATHS[n], marks=pytest.mark.exhaustive) for n in [*PATHS][1:])]
)
def test_saturated_scores_keep_their_slope_and_curvature(op):
    scores = np.float32([-60, -20, 3, 20, 60])
    one = np.ones((5, 1, 1, 1), np.float32)
    v = np.broadcast_to(np.float32([1, 0])[:, None, None], (5, 2, 1, 1))

    def total(scores):
        k = jnp.stack([scores, 0 * scores], 1)[..., None, None]
        return op(one, k, v, softcap=2.0).sum()

    def exact(score):
        return 1 / (1 + mpmath.exp(-2 * mpmath.tanh(score / 2)))

    got = jax.jit(lambda s: jax.jvp(jax.grad(total), [s], [jnp.ones_like(s)]))(scores)
    with mpmath.workdps(80):
        for order, derivative in enumerate(got, 1):
            assert_each_close(derivative, [mpmath.diff(exact, float(s), order) for s in scores])


@paths("recomputed")
def test_padding_contributes_nothing_whatever_it_holds(op):
    g, q, k, v = draw(length=5, keys=7)
    want = in_float64(both_passes(by_hand, softcap=1.0), g[:, :3], q[:, :3], k[:, :4], v[:, :4])
    for x in (g, q):
        x[:, 3], x[:, 4] = np.nan, np.inf
    k[:, 4], k[:, 5], k[:, 6] = np.nan, -np.inf, 3e38
    v[:, 4], v[:, 5], v[:, 6] = np.inf, np.nan, 3e38
    seen = (np.arange(5) < 3)[:, None] & (np.arange(7) < 4)
    got = quick_jit(both_passes(op, mask=seen, softcap=1.0))(g, q, k, v)
    for ours, theirs in zip(wide(got), want, strict=True):
        assert_close(ours[:, : theirs.shape[1]], theirs, terms=4)
        assert (ours[:, theirs.shape[1] :] == 0).all()


@paths()
def test_a_nan_reaches_only_the_queries_that_see_it(op):
    g, q, k, v = draw(batch=(4,))
    options = {"is_causal": True, "softcap": 1.0}
    want = in_float64(both_passes(by_hand, **options), *(x[:, :3] for x in (g, q, k, v)))
    v[0, 3], k[1, 3], q[2, 3:], v[3, 3] = np.nan, np.nan, np.nan, np.inf
    run = quick_jit(both_passes(op, **options))
    assert all(np.isnan(x[:, 3]).all() for x in wide(run(g, q, k, v)))
    g[:, 3:] = 0
    y, *grads = wide(run(g, q, k, v))
    assert_close([x[:, :3] for x in (y, *grads)], want, terms=4)
    assert all((x[:, 3:] == 0).all() for x in grads)


@paths()
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_also_at_a_score_of_zero(op, outer):
    g, q, k, v = draw(batch=(), length=3, keys=3, heads=1, key_heads=1)
    q[2] = 0

    def hessian(f, xs):
        loss = lambda xs: jnp.sum(jnp.sin(g * f(*xs, is_causal=True, softcap=0.75)))  # noqa: E731
        return outer(jax.grad(loss))(xs)

    got = quick_jit(functools.partial(hessian, op))((q, k, v))
    assert_close(got, in_float64(functools.partial(hessian, by_hand), (q, k, v)), terms=8)


@paths()
def test_under_vmap_and_on_meshes(op):
    arrays = draw(batch=(4,), length=4, keys=4)
    options = {"is_causal": True, "softcap": 0.75}
    run, want = both_passes(op, **options), in_float64(both_passes(by_hand, **options), *arrays)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))):
        spec = jax.P("data", None, "model")
        for each in (run, jax.shard_map(jax.vmap(run), out_specs=spec)):
            assert_close(quick_jit(each)(*jax.device_put(arrays, spec)), want, terms=4)


@pytest.mark.exhaustive
def test_memory_is_linear_in_the_length():
    short, long = (temporary_bytes(attention, (1, n, 2, 16), softcap=50.0) for n in (4099, 16396))
    assert long < 5 * short  # quadratic would be 16


@pytest.mark.parametrize(
    "cap",
    [
        0,
        -1.0,
        np.inf,
        np.nan,
        1e38,
        True,
        "50",
    ],
)
def test_a_cap_must_be_a_positive_number(cap):
    x = normal(2, 1, 4)
    with pytest.raises(ValueError, match="softcap must be a positive Python number"):
        attention(x, x, x, softcap=cap)


def test_an_array_is_no_cap():
    x = normal(2, 1, 4)
    for run in (lambda f: f, jax.jit):
        with pytest.raises(TypeError, match="softcap is a static option"):
            run(lambda cap: attention(x, x, x, softcap=cap))(np.float32([50]))
