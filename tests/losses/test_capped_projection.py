"""`linear_cross_entropy` with a soft cap on its logits, against float64 and mpmath."""

import contextlib

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from devices import as_on_a_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_each_close, in_float64, normal, quick_jit, wide

from ferrax.losses import linear_cross_entropy

exhaustive = pytest.mark.exhaustive
each_device = pytest.mark.parametrize(
    "device", [contextlib.nullcontext, as_on_a_gpu], ids=["cpu", "gpu"]
)


def with_gradients(loss):
    return jax.value_and_grad(lambda arrays: jnp.sum(loss(*arrays) ** 2))


def by_hand(x, kernel, bias, targets, cap):
    return optax.softmax_cross_entropy(cap * jnp.tanh((x @ kernel + bias) / cap), targets)


@pytest.mark.parametrize(
    ("reduction", "soft", "device"),
    [
        pytest.param("none", False, as_on_a_gpu, marks=pytest.mark.slow),
        *(
            pytest.param(reduction, soft, contextlib.nullcontext, marks=exhaustive)
            for reduction in ("none", "sum", "mean")
            for soft in (False, True)
        ),
        pytest.param("mean", True, as_on_a_gpu, marks=exhaustive),
    ],
)
@settings(max_examples=2)
@given(rows=st.integers(2, 7), cap=st.sampled_from([0.5, 2, 30.0]), tied=st.booleans())
def test_with_smoothing_and_weights(reduction, soft, device, rows, cap, tied):
    labels = np.arange(rows) * 3 % 5
    dense = np.abs(normal(rows, 5)) if soft else np.eye(5, dtype=np.float32)[labels]
    arrays = normal(rows, 3), normal(3, 5), normal(5), np.abs(normal(5, seed=1)), dense[:, 0] + 1

    def ours(x, kernel, bias, class_weights, weights, dense):
        options = {"label_smoothing": 0.2, "class_weights": class_weights, "weights": weights}
        options |= {"reduction": reduction, "chunk_size": 2, "softcap": cap, "tied": tied}
        return linear_cross_entropy(x, kernel, dense if soft else labels, bias, **options)

    def plain(x, kernel, bias, class_weights, weights, dense):
        dense = dense if soft else jax.lax.stop_gradient(dense)
        terms = weights * by_hand(x, kernel, bias, (0.8 * dense + 0.2 / 5) * class_weights, cap)
        mean = terms.sum() / (weights @ dense @ class_weights)
        return {"none": terms, "sum": terms.sum(), "mean": mean}[reduction]

    with device():
        got = quick_jit(with_gradients(ours))((*arrays, dense))
    assert_close(got, in_float64(with_gradients(plain), (*arrays, dense)), terms=5 * rows)


def test_saturated_logits_keep_their_slope_and_curvature():
    logits = np.float32([-60, -20, 3, 20, 60])

    def total(logits):
        options = {"reduction": "sum", "softcap": 2.0}
        return linear_cross_entropy(logits[:, None], jnp.eye(1, 2), np.zeros(5, int), **options)

    def exact(logit):
        return mpmath.log1p(mpmath.exp(-2 * mpmath.tanh(logit / 2)))

    got = jax.jit(lambda z: jax.jvp(jax.grad(total), [z], [jnp.ones_like(z)]))(logits)
    with mpmath.workdps(80):
        for order, derivative in enumerate(got, 1):
            assert_each_close(derivative, [mpmath.diff(exact, float(z), order) for z in logits])


@exhaustive
@each_device
def test_a_confident_row_keeps_its_small_loss(device):
    logits = np.linspace(16, 64, 33, dtype=np.float32)
    options = {"labels": np.zeros(33, int), "reduction": "none", "softcap": 32.0}
    with device():
        got = jax.jit(lambda x: linear_cross_entropy(x, jnp.eye(1, 2), **options))(logits[:, None])
    want = np.log1p(np.exp(-32 * np.tanh(wide(logits) / 32)))
    assert_close(got / want, np.ones(33), terms=32)  # an error of the logit is one of the exponent


@exhaustive
@each_device
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_capped_in_float32(device, dtype):
    # The logits are exact in either dtype, and their tanh would round to 1.
    x, kernel = np.ones((3, 1), dtype), np.array([[120, 126, 132, 150]], dtype)
    labels = np.array([0, 3, 0])

    def ours(kernel):
        return linear_cross_entropy(x, kernel, labels, softcap=30.0, dtype=np.float32)

    with device():
        loss, grad = quick_jit(jax.value_and_grad(ours))(kernel)
    plain = jax.value_and_grad(lambda k: by_hand(x, k, 0, np.eye(4)[labels], 30).mean())
    want = in_float64(plain, kernel)
    assert_close(loss, want[0], terms=30)  # the size of the logits
    assert_close(grad, want[1], dtype=dtype, terms=0.25)


@pytest.mark.slow
def test_an_ignored_row_passes_nothing_back_whatever_it_holds():
    x, kernel, bias = normal(4, 3), normal(3, 5), normal(5)
    labels = np.array([1, 4, -1, -1])
    plain = with_gradients(lambda x, *rest: by_hand(x[:2], *rest, np.eye(5)[[1, 4]], 1.5).mean())
    want = in_float64(plain, (x, kernel, bias))
    x[2], x[3] = np.nan, np.inf
    ours = with_gradients(lambda x, k, b: linear_cross_entropy(x, k, labels, b, -1, softcap=1.5))
    run = quick_jit(ours)
    assert_close(run((x, kernel, bias)), want, terms=5)
    x[0] = np.nan
    loss, (dx, *others) = run((x, kernel, bias))
    assert all(np.isnan(each).all() for each in (loss, dx[0], *others))


@exhaustive
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_logits_are_never_all_in_memory(reduction):
    rows, features, classes = 1999, 16, 8192
    arrays = [jax.ShapeDtypeStruct(s, np.float32) for s in [(rows, features), (features, classes)]]
    options = {"labels": np.arange(rows), "reduction": reduction, "softcap": 30.0}
    step = with_gradients(lambda *xs: linear_cross_entropy(*xs, **options))
    memory = quick_jit(step).lower(arrays).compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes < 4 * rows * classes / 2


@pytest.mark.parametrize("cap", [0, -1.0, np.inf, np.nan])
def test_a_cap_must_be_a_positive_number(cap):
    with pytest.raises(ValueError, match="softcap must be a positive Python number"):
        linear_cross_entropy(normal(2, 3), normal(3, 4), np.arange(2), softcap=cap)
