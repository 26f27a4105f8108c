"""Tails, infinities, zeros and bad input. Expected values are closed forms."""

import functools
import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from devices import as_on_a_gpu, running
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_each_close, in_float64, normal, quick_jit

from ferrax import losses

partial = functools.partial
INF, NAN, LN2, TAIL = math.inf, math.nan, math.log(2), math.exp(-20)
ce, bce = losses.cross_entropy, losses.binary_cross_entropy_with_logits
kl_of_logs = partial(losses.kl_divergence, log_targets=True)


def summed(loss, **options):
    return partial(loss, reduction="sum", **options)


# The loss, its first argument and the others, its value, and the first argument's gradient.
EDGES = {
    "ce-soft-minus-inf": (ce, [-INF, 0, 0], [[0.0, 1, 0]], LN2, [0, -0.5, 0.5]),
    "ce-soft-tail": (ce, [20, 0, -INF], [[1.0, 0, 0]], TAIL, [-TAIL, TAIL, 0]),
    "ce-soft-row-of-zeros": (ce, [NAN, 0, 0], [[0.0, 0, 0]], 0, [0, 0, 0]),
    "ce-soft-at-minus-inf": (ce, [-INF, 0, 0], [[0.5, 0.5, 0]], INF, [-0.5, 0, 0.5]),
    "ce-soft-at-inf": (ce, [INF, 0, 0], [[0.5, 0.5, 0]], INF, [0.5, -0.5, 0]),
    "ce-soft-tie": (ce, [7, 7, -INF], [[0.75, 0.25, 0]], LN2, [-0.25, 0.25, 0]),
    "ce-minus-inf": (ce, [-INF, 0, 0], [1], LN2, [0, -0.5, 0.5]),
    "ce-label-at-minus-inf": (ce, [-INF, 0, 0], [0], INF, [-1, 0.5, 0.5]),
    "ce-all-minus-inf": (ce, [-INF, -INF, -INF], [0], INF, [-1, 0, 0]),
    "ce-label-at-inf": (ce, [INF, 0, 0], [0], 0, [0, 0, 0]),
    "ce-other-at-inf": (ce, [INF, 0, 0], [1], INF, [1, -1, 0]),
    "ce-tail": (ce, [20, 0, -INF], [0], TAIL, [-TAIL, TAIL, 0]),
    "ce-offset": (ce, [1e30, 1e30, -1e30], [0], LN2, [-0.5, 0.5, 0]),
    "ce-all-ignored": (partial(ce, ignore_index=-1), [[1, 2]], [[-1]], 0, [[0, 0]]),
    "ce-ignored-nan": (
        partial(ce, ignore_index=1, label_smoothing=0.5),
        [[0, 0], [NAN, 4]],
        [[0, 1]],
        LN2,
        [[-0.25, 0.25], [0, 0]],
    ),
    "ce-class-of-weight-zero": (
        partial(ce, label_smoothing=0.75, class_weights=np.float32([0, 1, 1])),
        [-INF, 0, 0],
        [1],
        0.75 * LN2,
        [0, -0.125, 0.125],
    ),
    "nll-ignored-inf": (partial(losses.nll, ignore_index=0), [[-INF, -1]], [[0]], 0, [[0, 0]]),
    "kl-zero-target": (losses.kl_divergence, [-INF, -1], [[0.0, 1]], 1, [0, -1]),
    "kl-log-target": (kl_of_logs, [-INF, -1], [[-INF, 0]], 1, [0, -1]),
    "bce-zero": (summed(bce), [0, 0], [[1, 0]], 2 * LN2, [-0.5, 0.5]),
    "bce-tails": (summed(bce), [20, -20], [[1, 0]], 2 * TAIL, [-TAIL, TAIL]),
    "bce-right-at-inf": (summed(bce), [INF, -INF], [[1, 0]], 0, [0, 0]),
    "bce-wrong-at-inf": (summed(bce), [-INF, INF], [[1, 0]], INF, [-1, 1]),
    "p-certain": (summed(losses.binary_cross_entropy), [0, 1], [[0, 1]], 0, [1, -1]),
    "p-wrong": (summed(losses.binary_cross_entropy), [1, -0.0], [[0, 1]], INF, [INF, -INF]),
    "p-tiny": (summed(losses.binary_cross_entropy), [1e-30, 1], [[0, 1]], 1e-30, [1, -1]),
    "focal-tail": (summed(losses.focal), [20, -INF], [[1, 0]], TAIL**3, [-3 * TAIL**3, 0]),
    "focal-wrong-at-inf": (summed(losses.focal), [-INF, INF], [[1, 0]], INF, [-1, 1]),
    "focal-root": (summed(losses.focal, gamma=0.5), [200, -INF], [[1, 0]], 0, [0, 0]),
    "mae-kink": (summed(losses.mae), [0, 1e38], [0.0], 1e38, [0, 1]),
    "mae-sum-overflows": (losses.mae, [3e38, 3e38], [0.0], 3e38, [0.5, 0.5]),
    "mae-tiny": (losses.mae, [2e-38] * 4, [0.0], 2e-38, [0.25] * 4),
    "huber-large": (summed(losses.huber), [1e30, -1], [0.0], 1e30, [1, -1]),
    "huber-inf": (summed(losses.huber), [-INF, 0], [0.0], INF, [-1, 0]),
    "smooth-l1-is-mae": (summed(losses.smooth_l1, beta=0), [-2, 0], [0.0], 2, [-1, 0]),
    "smooth-l1-tiny": (summed(losses.smooth_l1, beta=2e-30), [1e-30, 0], [0.0], 2.5e-31, [0.5, 0]),
    "hinge-inf": (summed(losses.hinge), [INF, 1, 0], [[1, 1, -1]], 1, [0, 0, 1]),
    "dice-empty": (partial(losses.dice, smooth=0), [0, 0], [[0, 0]], 0, [0, 0]),
    "dice-near": (partial(losses.dice, smooth=0), [1, 1e-20], [[1, 0]], 5e-21, [-0.5, 0.5]),
    "gaussian-range": (losses.gaussian_nll, [1e25], [0.0, 1e30], 5e19, [1e-5]),
    "gaussian-zero": (losses.gaussian_nll, [0], [0.0, 0.0], math.log(1e-6) / 2, [0]),
    "poisson-zero-rate": (summed(losses.poisson_nll), [-INF, 1e-9], [[0, 1]], 1, [0, 1e-9]),
    "poisson-inf": (summed(losses.poisson_nll), [INF, -INF], [[2, 2]], INF, [INF, -2]),
    "poisson-rates": (summed(losses.poisson_nll, log_input=False), [0, 2], [[0, 0]], 2, [1, 1]),
    "contrastive-equal": (losses.contrastive, [1, 2], [[1.0, 2], 0], 0.5, [0, 0]),
    "contrastive-far": (losses.contrastive, [1e30, 2], [[1.0, 2], 0], 0, [0, 0]),
    "cosine-zero": (losses.cosine_embedding, [0, 0], [[1.0, 2], 1], 1, [0, 0]),
    "cosine-near": (losses.cosine_embedding, [1, 1e-6], [[1.0, 0], 1], 5e-13, [-1e-12, 1e-6]),
    "cosine-tiny": (losses.cosine_embedding, [1e-30, 0], [[0, 1e30], 1], 1, [0, -1e30]),
    "cosine-huge": (losses.cosine_embedding, [3e38, 3e38], [[1.0, -1], 1], 1, [0, 0]),
    "triplet-equal": (losses.triplet, [1, 2], [[1.0, 2], [1.0, 2]], 1, [0, 0]),
    "triplet-tiny": (losses.triplet, [3e-30, 4e-30], [[0.0, 0], [3e-30, 4e-30]], 1, [0.6, 0.8]),
    "nce-tail": (
        partial(losses.info_nce, temperature=1.0, normalize=False),
        [[20]],
        [[[1.0], [0.0]]],
        TAIL,
        [[-TAIL]],
    ),
}


def test_huge_weights_with_a_constant_factor():
    """XLA would multiply the constant by the scale of the weights first, which underflows."""
    loss = lambda x, weights: losses.mse(x, np.zeros(2), weights=weights * 2.0**-10)  # noqa: E731
    weights = np.float32([3, 1]) * np.float32(2.0**126)
    value, grad = jax.jit(jax.value_and_grad(loss))(np.float32([2, 4]), weights)
    assert (value, *grad) == (7, 3, 2)


@pytest.mark.parametrize(
    "loss",
    [
        ce,
        lambda x, y, **options: ce(x, np.eye(3, dtype=np.float32)[y], **options),
        lambda x, y, **options: losses.nll(jax.nn.log_softmax(x), y, **options),
        lambda x, y, **options: losses.linear_cross_entropy(x, jnp.eye(3), y, **options),
    ],
    ids=["integers", "probabilities", "nll", "linear"],
)
def test_a_mean_does_not_depend_on_the_size_of_the_class_weights(loss):
    """The last row does not count, so its class must not set the scale."""
    x, y, counts = 3 * normal(5, 3), np.int32([0, 1, 1, 0, 2]), np.float32([1, 1, 1, 1, 0])

    def plain(x, class_weights):
        mass = counts * class_weights[y]
        return -jnp.sum(mass * jax.nn.log_softmax(x)[np.arange(5), y]) / jnp.sum(mass)

    ours = jax.jit(jax.value_and_grad(lambda x, w: loss(x, y, class_weights=w, weights=counts)))
    for class_weights in np.float32([[3e38, 1e38, 1], [6e-38, 2e-38, 0], [3e-20, 1e-20, 1e30]]):
        want = in_float64(jax.value_and_grad(plain), x, class_weights)
        assert_close(ours(x, class_weights), want, terms=15)


def test_a_heavy_row_whose_class_has_no_weight_does_not_hide_the_others():
    options = {"weights": np.float32([1e20, 1e-20]), "class_weights": np.float32([0, 1])}
    assert_close(ce(jnp.zeros((2, 2)), np.array([0, 1]), **options), LN2)


@pytest.mark.slow
def test_a_heavy_row_whose_class_has_no_weight_has_no_gradient():
    options = {"weights": np.float32([1e20, 1e-20]), "class_weights": np.float32([0, 1])}
    for loss in (
        lambda x: ce(x, np.array([0, 1]), **options),
        lambda x: ce(x, jnp.eye(2), **options),
        lambda x: losses.nll(jax.nn.log_softmax(x), np.array([0, 1]), **options),
        lambda x: losses.linear_cross_entropy(x, jnp.eye(2), np.array([0, 1]), **options),
    ):
        assert_close(quick_jit(jax.grad(loss))(jnp.zeros((2, 2))), np.array([[0, 0], [0.5, -0.5]]))


@functools.cache
def compiled(loss):
    return quick_jit(jax.value_and_grad(loss))


def assert_edge(run, name):
    loss, first, rest, value, gradient = EDGES[name]
    got = run(loss)(np.float32(first), *map(np.array, rest))
    assert_each_close(got[0], value)
    assert_each_close(got[1], gradient)


@pytest.mark.sampled
@pytest.mark.parametrize("name", EDGES)
def test_under_jit(name):
    assert_edge(compiled, name)


@pytest.mark.sampled
@pytest.mark.parametrize("name", [n for n in EDGES if n.startswith("ce-") and "soft" not in n])
def test_with_the_one_pass_softmax_of_a_gpu(name):
    with as_on_a_gpu():
        assert_edge(compiled, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EDGES if name.startswith("ce-soft")])
def test_with_the_soft_label_sums_of_a_cpu(name):
    with running("cpu"):
        assert_edge(compiled, name)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [1, 30])
def test_many_soft_labels_have_the_gradients_of_float64_to_second_order(spread):
    logits, direction = spread * normal(40, 900), normal(40, 900, seed=1)
    labels = np.random.default_rng(0).dirichlet(np.ones(900), 40).astype(np.float32)

    def derivatives(loss, *arrays):
        both = jax.value_and_grad(lambda x, t: loss(x, t, label_smoothing=0.1), (0, 1))
        return quick_jit(lambda x, t, v: jax.jvp(lambda x: both(x, t), [x], [v]))(*arrays)

    got = derivatives(ce, logits, labels, direction)
    with jax.enable_x64():
        want = derivatives(ce.rule.body, *map(np.float64, (logits, labels, direction)))
    assert_close(got, want, terms=30)  # the root of the number of classes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bce-zero", "ce-minus-inf", "ce-all-ignored", "triplet-equal"])
def test_eagerly(name):
    assert_edge(jax.value_and_grad, name)


@given(
    st.lists(st.integers(-160, 160), min_size=3, max_size=3),
    st.integers(0, 2),
    st.sampled_from([0, 2**20]),
)
def test_every_digit_of_cross_entropy(quarters, label, offset):
    logits = np.float32(quarters) / 4 + offset
    with mpmath.workdps(60):
        e = [mpmath.exp(mpmath.mpf(q) / 4) for q in quarters]
        value = mpmath.log(sum(e) / e[label])
        gradient = [term / sum(e) - (i == label) for i, term in enumerate(e)]
    got = compiled(ce)(logits, np.array(label))
    assert_each_close(got[0], value)
    assert_each_close(got[1], gradient)


@given(st.integers(-320, 320), st.booleans())
def test_every_digit_of_binary_cross_entropy(quarters, target):
    sign = 1 if target else -1
    z = sign * mpmath.mpf(quarters) / 4
    got = compiled(bce)(np.float32(quarters / 4), np.array(target))
    assert_each_close(got, [mpmath.log1p(mpmath.exp(-z)), -sign / (1 + mpmath.exp(z))])


@pytest.mark.slow
def test_second_derivatives_keep_their_tails_and_minima():
    @quick_jit
    def hessians(x, zeros):
        return [
            jax.hessian(ce)(x, 0),
            jax.hessian(ce)(x, 1),
            jax.hessian(summed(bce))(x, jnp.array([0, 1])),
            jax.hessian(summed(losses.huber))(zeros, 0.0),
            jax.hessian(losses.contrastive)(zeros, zeros, 1),
        ]

    want = [*[TAIL * (2 * np.eye(2) - 1)] * 2, np.diag([TAIL, 0.25]), np.eye(2), np.eye(2)]
    assert_each_close(hessians(np.float32([20, 0]), np.zeros(2, np.float32)), want)


def test_the_target_of_a_masked_class_has_no_gradient():
    grad = quick_jit(jax.grad(losses.kl_divergence, 1))(
        np.float32([-INF, -1, -1]), np.float32([0, 0, 1])
    )
    assert_each_close(grad, [0, -INF, 2])


def test_a_long_mean_whose_sum_overflows():
    errors = np.full((2, 2**17), [[2.0**60], [2.0**-60]], np.float32)
    value, grad = quick_jit(jax.vmap(jax.value_and_grad(losses.mse), (0, None)))(errors, 0.0)
    assert_each_close(value, [2.0**120, 2.0**-120])
    assert_each_close(grad, errors / 2**16)
    assert_each_close(losses.mse(errors[0], 0.0), 2.0**120)


@pytest.mark.slow
def test_half_precision_sums_in_float32():
    x = np.full(70_000, 8, np.float16)
    assert losses.mse(x, 0.0) == 64
    assert losses.mae(x, 0.0, weights=x) == 8
    assert_each_close(ce(x, 3), math.log(70_000), dtype=np.float16)


@pytest.mark.parametrize("loss", [ce, losses.nll])
def test_labels_out_of_range(loss):
    scores = np.zeros((2, 3), np.float32)
    for label in (-1, 3, 2**32):
        with pytest.raises(ValueError, match=f"label {label} is outside the range 0 to 2"):
            loss(scores, np.array([0, label]))
    for label in (-1, 3):
        value, grad = compiled(loss)(scores, np.array([0, label]))
        assert np.isnan(value)
        assert np.isnan(grad[1]).any()
        assert np.isfinite(grad[0]).all()


def test_padding_of_weight_zero_may_hold_any_label():
    scores, padded = np.zeros((2, 3), np.float32), np.array([True, False])
    assert_each_close(ce(scores, np.array([0, -7]), weights=padded), math.log(3))
    assert_each_close(bce(scores[:, 0], np.array([0, -7]), weights=padded), LN2)


def test_dice_takes_a_probability_that_has_rounded_past_one():
    p = np.array([[1 + 2**-7, 0]], np.float32)
    assert_each_close(losses.dice(p, np.array([[0, 1]]), smooth=0), 1.0)


def test_narrow_labels_do_not_wrap():
    logits, label = np.arange(300, dtype=np.float32)[None], np.array([156], np.uint8)
    assert losses.nll(logits, label, ignore_index=-100) == -156
    assert_each_close(ce(logits, label, ignore_index=-100), 143 - math.log1p(-math.exp(-1)))
    assert np.isnan(quick_jit(losses.hinge)(1.0, np.uint8(255)))


def test_under_jit_values_out_of_range_give_nan():
    @quick_jit
    def run(x, two):
        return [
            bce(x, two),
            losses.focal(x, two),
            losses.binary_cross_entropy(x + 1, 1),
            losses.dice(x[None], two[None]),
            losses.dice(-x[None], x[None]),
            losses.hinge(x, two - 2),
            losses.contrastive(x[None], x[None], two),
            losses.gaussian_nll(x, x, -x),
            losses.poisson_nll(-x, 0, log_input=False),
        ]

    assert np.isnan(run(np.float32(0.5), np.int32(2))).all()


X, V, Y = np.ones((4, 3), np.float32), np.ones(4, np.float32), np.array([0, 1, 2, 1])
ELEMENTWISE = [
    *("mse", "mae", "huber", "smooth_l1", "binary_cross_entropy", "focal", "hinge", "dice"),
    *("binary_cross_entropy_with_logits", "poisson_nll", "kl_divergence"),
]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_mistakes_that_any_loss_refuses(name):
    loss = getattr(losses, name)
    for first, second in [(V[:, None], V), (V, V[:, None])]:
        with pytest.raises(ValueError, match=rf"^{name}.*same shape"):
            loss(first, second)
    with pytest.raises(ValueError, match="reduction must be"):
        loss(X, X, "avg")
    with pytest.raises(ValueError, match=r"weights has shape \(5,\), which does not broadcast"):
        loss(X, X, weights=np.ones(5))
    with pytest.raises(TypeError, match=r"jnp\.asarray"):
        loss(X, X.tolist())
    with pytest.raises(TypeError, match=rf"^{name}.*real"):
        loss(X * 1j, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ce(X, Y * 1.0), "integers of shape"),
        (lambda: ce(X, Y[:, None]), "integers of shape"),
        (lambda: ce(X, X, 0), "ignore_index needs integer"),
        (lambda: ce(X, Y, "sum"), "ignore_index must be an integer"),
        (lambda: ce(1.0, 0), "last axis"),
        (lambda: ce(V[:, None], V[:, None]), "single class.*binary_cross_entropy_with_logits"),
        (lambda: ce(X, Y, label_smoothing=2), "from 0 to 1"),
        (lambda: ce(X, Y, class_weights=V), r"class_weights must have shape \(3,\)"),
        (lambda: ce(X, Y, weights=X[0]), "does not broadcast"),
        (lambda: losses.nll(X, X), "labels must be integers"),
        (lambda: losses.linear_cross_entropy(X, X, Y), "Transpose"),
        (lambda: losses.linear_cross_entropy(X, X.T, Y, X[0]), r"bias must have shape \(4,\)"),
        (lambda: losses.linear_cross_entropy(X, X.T, Y + 2), "label 4 is outside"),
        (lambda: losses.linear_cross_entropy(X, X.T, Y, chunk_size=0), "chunk_size"),
        (lambda: losses.kl_divergence(X, -X, weights=V), "log_targets=True"),
        (lambda: losses.huber(V, V, delta=0), "delta must be"),
        (lambda: losses.smooth_l1(V, V, beta=-1), "beta must be"),
        (lambda: bce(V, Y), "target 2 is outside the range 0 to 1"),
        (lambda: bce(X, X, pos_weight=V), "pos_weight has shape"),
        (lambda: losses.binary_cross_entropy(3 * V, V), "probability 3.0.*with_logits"),
        (lambda: losses.focal(V, V, gamma=-1), "gamma must be"),
        (lambda: losses.focal(V, V, alpha=2), "alpha must be"),
        (lambda: losses.hinge(V, Y), "target 0 is neither -1 nor 1"),
        (lambda: losses.hinge(V, 0 * V), "target 0.0 is neither"),
        (lambda: losses.margin_ranking(V, V[:, None], V), "same shape"),
        (lambda: losses.dice(X, X.astype(int) * 255, weights=V), "target 255.*0 and 255"),
        (lambda: losses.dice(3 * X, X), "probability 3.0.*ops.sigmoid"),
        (lambda: losses.dice(X, X, axis=2), "axis 2 is out of range"),
        (lambda: losses.gaussian_nll(V, V[:, None], V), "same shape"),
        (lambda: losses.gaussian_nll(V, V, V[:, None]), "variances has shape"),
        (lambda: losses.gaussian_nll(V, V, -V), "variance -1.0 is negative"),
        (lambda: losses.poisson_nll(-V, V, log_input=False), "rate -1.0 is negative"),
        (lambda: losses.contrastive(X, X, V[:, None]), "same shape"),
        (lambda: losses.contrastive(X, X, -Y), "target -1 is outside"),
        (lambda: losses.cosine_embedding(X, X, Y), "neither -1 nor 1"),
        (lambda: losses.triplet(X, X, X[:1]), r"negatives \(1, 3\) must have the same shape"),
        (lambda: losses.info_nce(X, X[:2]), "at least 4 keys"),
        (lambda: losses.info_nce(X[:2], X, symmetric=True), "exactly 2 keys"),
        (lambda: losses.info_nce(X, X.T), "must have the shapes"),
        (lambda: losses.info_nce(X, X, temperature=0), "temperature must be"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
def test_a_traced_temperature_below_zero_gives_nan():
    loss = quick_jit(lambda temperature: losses.info_nce(X, X, temperature=temperature))
    assert np.isnan(loss(-0.1))
