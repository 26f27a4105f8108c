"""Tails, range, infinities, zeros and kinks, eagerly and compiled."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import FUNCTIONS
from jax import grad
from support import OPS, assert_close, assert_each_close, eager_and_jit, in_float64

import ferrax as fx
from ferrax import ops
from ferrax.kernels.portable.numerics import with_tangents_of
from ferrax.rules.tangents import with_jvp

INF, NAN = math.inf, math.nan
LARGEST = float(np.finfo(np.float32).max)
TAIL = math.exp(-20) / (1 + math.exp(-20)) ** 2
MASK = np.array([True, True, False])


def first(op, **options):
    return grad(lambda x: op(x, **options)[0])


def total(op, **options):
    return grad(lambda x: op(x, **options).sum())


def second_argument(op):
    return lambda ab: grad(op, 1)(*ab)


def both_arguments(op):
    return lambda ab: jnp.stack(grad(op, (0, 1))(*ab))


# fmt: off
CASES = {
    "sigmoid_tail": (grad(ops.sigmoid), 20, TAIL),
    "tanh_tail": (grad(ops.tanh), 10, 4 * TAIL),
    "tanh_far_out": (grad(ops.tanh), 100, 0),
    "elu_tail": (grad(ops.elu), -20, math.exp(-20)),
    "expm1_tail": (grad(ops.expm1), -20, math.exp(-20)),
    "softmax_tail": (first(ops.softmax), [20, 0], [TAIL, -TAIL]),
    "softmax_part_way": (
        first(ops.softmax), [12, 0], np.array([1, -1]) * math.exp(-12) / (1 + math.exp(-12)) ** 2),
    "log_softmax_tail": (first(ops.log_softmax), [20, 0], [TAIL, -TAIL]),
    "log_softmax_value": (ops.log_softmax, [20, 0], [-TAIL, -20]),
    "logsumexp_value": (ops.logsumexp, [0, -20], TAIL),
    "logsumexp_large": (grad(ops.logsumexp), [1e10, 1e10], [0.5, 0.5]),
    "softmax_second_tail": (
        jax.hessian(lambda x: ops.softmax(x)[0]), [20, 0], [[-TAIL, TAIL], [TAIL, -TAIL]]),
    "logsumexp_second_tail": (jax.hessian(ops.logsumexp), [20, 0], [[TAIL, -TAIL], [-TAIL, TAIL]]),
    "second_tail_of_a_composition": (
        jax.hessian(lambda x: (ops.sigmoid(x) + 1) ** 2), 20, -4 * TAIL),
    "forward_mode_tail": (
        jax.jacfwd(fx.forward_mode(ops.softmax)), [20, 0], [[TAIL, -TAIL], [-TAIL, TAIL]]),

    "div_small": (second_argument(ops.div), [1e-25, 1e-25], -1e25),
    "div_large": (second_argument(ops.div), [1e25, 1e25], -1e-25),
    "div_by_a_broadcast_near_the_largest": (
        lambda x: ops.div(x[:2], x[2:]), [1e38, -3e38, 2e38], [0.5, -1.5]),
    "div_zero_over_small": (second_argument(ops.div), [0, 1e-25], 0),
    "prod_underflows": (grad(ops.prod), [1e-30, 1e-30], [1e-30, 1e-30]),
    "prod_underflows_halfway": (
        grad(ops.prod), [1e-30, 1e-30, 1e30, 1e30], [1e30, 1e30, 1e-30, 1e-30]),
    "prod_value_underflows_halfway": (ops.prod, [1e-30, 1e-30, 1e30, 1e30], 1),
    "cumprod_underflows_halfway": (
        total(ops.cumprod), [1e-30, 1e-30, 1e30, 1e30], [1e30, 1e30, 1e-30, 1e-30]),
    "cumprod_overflows_after_a_zero": (
        first(ops.cumprod), [2, 0, 1e30, 1e30, 1e30], [1, 0, 0, 0, 0]),
    "mean_whose_sum_overflows": (ops.mean, [3e38, 3e38], 3e38),
    "norm_large": (ops.norm, [3e30, 4e30], 5e30),
    "norm_small": (grad(ops.norm), [3e-30, 4e-30], [0.6, 0.8]),
    "std_large": (ops.std, [1e30, 3e30], 1e30),
    "std_small": (grad(ops.std), [1e-30, 3e-30], [-0.5, 0.5]),
    "var_large_mean": (ops.var, [1e7, 1e7 + 1, 1e7 + 1], 2 / 9),
    "var_whose_squares_overflow": (grad(ops.var), [1e30, 3e30], [-1e30, 1e30]),
    "layer_norm_large_mean": (
        lambda x: ops.layer_norm(x)[0], 1e4 + np.arange(4), -1.5 / math.sqrt(1.25 + 1e-6)),
    "layer_norm_large": (ops.layer_norm, [1e30, 3e30], [-1, 1]),
    "layer_norm_large_and_constant": (ops.layer_norm, [1e30] * 3, [0] * 3),

    "softmax_masked": (first(ops.softmax, where=MASK), [1, 1, 100], [0.25, -0.25, 0]),
    "softmax_masks_nan": (first(ops.softmax, where=MASK), [1, 1, NAN], [0.25, -0.25, 0]),
    "softmax_masks_the_cotangent": (
        grad(lambda x: jnp.sqrt(ops.softmax(x, where=MASK)).sum()), [1, 1, 0], [0, 0, 0]),
    "softmax_all_masked": (lambda x: ops.softmax(x, where=x > 9), [1, 2], [0, 0]),
    "softmax_all_minus_infinity": (first(ops.softmax), [-INF, -INF], [0, 0]),
    "softmax_infinity": (ops.softmax, [INF, 0, INF], [0.5, 0, 0.5]),
    "log_softmax_infinity": (ops.log_softmax, [INF, 0], [0, -INF]),
    "log_softmax_largest": (ops.log_softmax, [LARGEST, 0], [0, -LARGEST]),
    "log_softmax_masked": (first(ops.log_softmax, where=MASK), [1, 1, NAN], [0.5, -0.5, 0]),
    "logsumexp_of_nothing": (grad(ops.logsumexp), [-INF, -INF], [0, 0]),
    "logsumexp_infinity": (grad(ops.logsumexp), [INF, 0], [1, 0]),
    "logsumexp_masked": (total(ops.logsumexp, where=MASK), [1, 1, NAN], [0.5, 0.5, 0]),
    "logaddexp_of_nothing": (both_arguments(ops.logaddexp), [-INF, -INF], [0, 0]),
    "logaddexp_infinity": (both_arguments(ops.logaddexp), [INF, 1], [1, 0]),
    "norm_infinity": (grad(ops.norm), [-INF, 1], [-1, 0]),
    "prelu_flat_at_infinity": (lambda x: ops.prelu(x, 0.0), -INF, 0),
    "glu_closed": (total(ops.glu), [2, -INF], [0, 0]),
    "pow_infinity": (both_arguments(ops.pow), [INF, -1], [0, 0]),

    "prod_one_zero": (grad(ops.prod), [2, 0, 3], [0, 6, 0]),
    "prod_two_zeros": (grad(ops.prod), [0, 0, 3], [0, 0, 0]),
    "prod_second_at_zero": (jax.hessian(ops.prod), [2, 0, 3], [[0, 3, 0], [3, 0, 2], [0, 2, 0]]),
    "cumprod_zero": (total(ops.cumprod), [0, 2, 3], [9, 0, 0]),
    "cumprod_second_at_zero": (
        jax.hessian(lambda x: ops.cumprod(x).sum()), [2, 0, 3], [[0, 4, 0], [4, 0, 2], [0, 2, 0]]),
    "pow_zero_zero": (both_arguments(ops.pow), [0, 0], [0, 0]),
    "pow_zero_one": (both_arguments(ops.pow), [0, 1], [1, 0]),
    "pow_second_at_zero": (jax.hessian(lambda x: ops.pow(x, 2.0)), 0, 2),
    "pow_negative_base": (grad(lambda x: ops.pow(x, 3)), -2, 12),
    "norm_squared_at_origin": (grad(lambda x: ops.norm(x) ** 2), [0, 0], [0, 0]),
    "std_constant": (grad(ops.std), [1, 1], [0, 0]),
    "std_constant_that_rounds": (grad(ops.std), [0.1] * 7, [0] * 7),
    "sqrt_at_zero": (grad(ops.sqrt), 0, INF),
    "sqrt_at_zero_forward": (jax.jacfwd(fx.forward_mode(ops.sqrt)), 0, INF),
    "sqrt_second_at_a_minimum": (grad(grad(lambda x: (ops.sqrt(x) - 2) ** 2)), 4, 0.125),
    "sqrt_hessian_at_a_minimum": (jax.hessian(lambda x: (ops.sqrt(x) - 2) ** 2), 4, 0.125),
    "unselected_second": (grad(grad(lambda x: jnp.where(x < 1, x * x, ops.sqrt(x)))), 0, 2),
    "unselected_hessian": (jax.hessian(lambda x: jnp.where(x < 1, x * x, ops.log(x))), 0, 2),
    "max_ties": (grad(ops.max), [3, 1, 3], [0.5, 0, 0.5]),
    "min_ties": (grad(ops.min), [1, 1, 1, 1], [0.25] * 4),
    "maximum_tie": (both_arguments(ops.maximum), [2, 2], [0.5, 0.5]),
    "minimum_tie": (both_arguments(ops.minimum), [2, 2], [0.5, 0.5]),
    "clip_on_its_bounds": (total(ops.clip, min=0, max=1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "prelu_at_zero": (both_arguments(ops.prelu), [0, 0.25], [0.25, 0]),
    "prelu_slope": (both_arguments(ops.prelu), [-2, 0.25], [0.25, -2]),
    "elu_at_zero": (grad(lambda x: ops.elu(x, 0.5)), 0, 0.5),
    "used_twice": (grad(lambda x: ops.add(ops.mul(x, x), x)), 3, 7),
    "reverse_gradient": (grad(ops.reverse_gradient), 3, -1),
    "scale_gradient": (grad(lambda x: ops.scale_gradient(x, 0.5) ** 2), 3, 3),
    "clip_gradient": (grad(lambda x: ops.clip_gradient(x, 2.0) ** 2), -3, -2),
    "clip_gradient_forward": (
        jax.jacfwd(fx.forward_mode(lambda x: ops.clip_gradient(x, 0.1))), 3, 1),
    "straight_through": (grad(lambda x: ops.straight_through(x, jnp.round(x)) ** 2), 2.7, 6),
}

KINKS = [
    ("binary_step", 0, 1, 0), ("relu", 0, 0, 0), ("leaky_relu", 0, 0, 0.1), ("elu", 0, 0, 1),
    ("selu", 0, 0, 1.7580993408473766), ("abs", 0, 0, 0), ("relu6", 0, 0, 0), ("relu6", 6, 6, 0),
    ("hard_sigmoid", -3, 0, 0), ("hard_sigmoid", 3, 1, 0), ("hard_swish", -3, 0, 0),
    ("hard_swish", 3, 3, 1), ("hard_tanh", -1, -1, 1), ("hard_tanh", 1, 1, 1),
]

# The value and slope at -inf, then at +inf.
RECTIFIED = (0, 0, INF, 1)
LIMITS = {
    "sigmoid": (0, 0, 1, 0), "tanh": (-1, 0, 1, 0), "swish": RECTIFIED, "gelu": RECTIFIED,
    "gelu_exact": RECTIFIED, "mish": RECTIFIED, "softplus": RECTIFIED, "relu": RECTIFIED,
    "hard_swish": RECTIFIED, "log_sigmoid": (-INF, 1, 0, 0), "elu": (-1, 0, INF, 1),
    "celu": (-1.5, 0, INF, 1), "selu": (-1.7580993408473766, 0, INF, 1.0507009873554805),
    "relu6": (0, 0, 6, 0), "hard_sigmoid": (0, 0, 1, 0), "hard_tanh": (-1, 0, 1, 0),
    "leaky_relu": (-INF, 0.1, INF, 1), "erf": (-1, 0, 1, 0), "reciprocal": (0, 0, 0, 0),
    "binary_step": (0, 0, 1, 0), "abs": (INF, -1, INF, 1), "sinc": (0, 0, 0, 0),
    "soft_sign": (-1, 0, 1, 0), "squareplus": (0, 0, INF, 1), "arcsinh": (-INF, 0, INF, 0),
}
# fmt: on


@eager_and_jit
@pytest.mark.parametrize("name", CASES)
def test_case(name, run):
    fn, x, want = CASES[name]
    assert_each_close(run(fn)(jnp.array(x, jnp.float32)), want)


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "x", "value", "slope"), KINKS)
def test_kink(name, x, value, slope):
    assert_each_close(jax.value_and_grad(OPS[name])(float(x)), (value, slope))


@pytest.mark.sampled
@pytest.mark.parametrize("name", LIMITS)
def test_infinities_give_the_limit(name):
    op, x = FUNCTIONS[name].op, jnp.array([-INF, INF])
    first, second = jax.jit(jax.vmap(lambda x: (jax.value_and_grad(op)(x), jax.hessian(op)(x))))(x)
    assert_each_close(np.stack(first, 1).ravel(), LIMITS[name])
    assert_each_close(second, [0, 0])


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"neg"}))
def test_nan_goes_in_and_comes_out(name):
    op = FUNCTIONS[name].op
    results = jax.jit(lambda x: (*jax.value_and_grad(op)(x), jax.jacfwd(fx.forward_mode(op))(x)))
    assert np.isnan(results(NAN)).all()


REDUCTIONS = ["max", "min", "norm", "std", "var", "logsumexp", "prod", "cumprod", "layer_norm"]


@pytest.mark.sampled
@pytest.mark.parametrize("name", [*REDUCTIONS, "softmax", "log_softmax"])
def test_nan_spreads_through_its_row_and_no_further(name):
    x = jnp.array([[1, NAN, 2], [1, 3, 2]])
    dx = jax.jit(grad(lambda x: jnp.square(OPS[name](x, axis=1)).sum()))(x)
    assert np.isnan(dx[0, ::2]).all()
    assert np.isfinite(dx[1]).all()


@pytest.mark.sampled
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_row_with_a_zero_cotangent_gets_zero_whatever_it_holds(name):
    x = jnp.array([[1, NAN, 2], [INF, 0, -INF], [1, 3, 2]])
    dx = jax.jit(grad(lambda x: OPS[name](x, axis=1)[2].sum()))(x)
    np.testing.assert_array_equal(np.asarray(dx)[:2], 0)


@eager_and_jit
@pytest.mark.parametrize(
    "op",
    [
        *(OPS[name] for name in ["sqrt", "rsqrt", "log", "reciprocal"]),
        lambda x: ops.log1p(x - 1),
        lambda x: ops.div(1.0, x),
        lambda x: ops.div(x, x),
        lambda x: ops.pow(x, 0.5),
        lambda x: ops.exp(1000 - x),
        lambda x: ops.mul(x, INF),
    ],
)
def test_an_unselected_branch_contributes_nothing(op, run):
    slopes = run(total(lambda x: jnp.where(x < 1, x, op(x))))(jnp.array([0.0, -1.0]))
    np.testing.assert_array_equal(slopes, [1, 1])


@pytest.mark.sampled
@eager_and_jit
@pytest.mark.parametrize(
    ("fn", "x", "dtype", "want"),
    [
        (grad(ops.tanh), 4, jnp.bfloat16, 1 / math.cosh(4) ** 2),
        (second_argument(ops.div), [2**-10, 2**-10], jnp.float16, -1024),
        (grad(ops.gelu), 300, jnp.float16, 1),
        (ops.mean, np.ones(70_000), jnp.float16, 1),
        (ops.sum, np.ones(4096), jnp.bfloat16, 4096),
        (lambda x: ops.cumsum(x)[-1], np.ones(4096), jnp.bfloat16, 4096),
        (ops.norm, [300, 400], jnp.float16, 500),
        (lambda x: ops.matmul(x, x), np.ones(4096), jnp.bfloat16, 4096),
        (lambda x: grad(lambda b: ops.add(x, b).sum())(x[0]), np.ones(4096), jnp.bfloat16, 4096),
        (lambda x: jax.vjp(ops.exp, x)[1](x / 1536)[0], 12, jnp.float16, math.exp(12) / 128),
    ],
)
def test_half_precision_rounds_once(fn, x, dtype, want, run):
    got = run(fn)(jnp.array(x, dtype))
    assert got.dtype == dtype
    assert float(got) == pytest.approx(want, rel=float(jnp.finfo(dtype).eps))


@pytest.mark.slow
def test_a_long_product_keeps_its_range():
    x = jnp.repeat(jnp.array([0.75, 4 / 3]), 2000)
    want = (0.75 * float(x[-1])) ** 2000 / np.asarray(x, float)
    got = jax.jit(grad(ops.prod))(x)
    np.testing.assert_allclose(got, want, rtol=x.size * np.finfo(np.float32).eps)


SMOOTH = {
    "sigmoid": (ops.sigmoid, lambda x: 1 / (1 + jnp.exp(-x))),
    "softplus": (ops.softplus, lambda x: jnp.log(1 + jnp.exp(x))),
    "log_sigmoid": (ops.log_sigmoid, lambda x: -jnp.log(1 + jnp.exp(-x))),
    "squareplus": (ops.squareplus, lambda x: (x + jnp.sqrt(x * x + 4)) / 2),
    "logaddexp": (lambda x: ops.logaddexp(x, 0.0), lambda x: jnp.log(1 + jnp.exp(x))),
    "logaddexp2": (lambda x: ops.logaddexp2(x, 0.0), lambda x: jnp.log2(1 + 2**x)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SMOOTH)
def test_a_second_derivative_through_a_scan_has_no_kink_at_0(name):
    def second_derivative(fn):
        return jax.grad(jax.grad(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: fn(x), x)))

    op, plain = map(second_derivative, SMOOTH[name])
    assert_close(op(np.float32(0)), in_float64(plain, np.float32(0)), terms=16)


@fx.rule(
    grads={"x": lambda g, x: g * jnp.cos(x)},
    value=lambda x: jax.lax.stop_gradient(jnp.sin(x)),  # as a table or a foreign kernel would be
    elementwise=True,
)
def users_sine(x):
    return jnp.sin(x)


LOOPS = {
    "plain": jax.lax.map,
    "in a checkpoint": lambda f, xs: jax.checkpoint(lambda xs: jax.lax.map(f, xs))(xs),
    "of checkpoints": lambda f, xs: jax.lax.map(jax.checkpoint(f), xs),
    "nested": lambda f, xs: jax.lax.map(lambda xs: jax.lax.map(f, xs), xs[:, None]),
    "of a vmap": lambda f, xs: jax.lax.map(jax.vmap(f), xs[:, None]),
    "in a vmap": lambda f, xs: jax.vmap(lambda xs: jax.lax.map(f, xs))(xs[:, None]),
}
WITH_A_VALUE_OF_THEIR_OWN = {
    "user's": (users_sine, jnp.sin),
    "max_pool": (
        lambda x: ops.max_pool(x.reshape(1, 4, 1), (2,), (2,)),
        lambda x: x.reshape(2, 2).max(1),
    ),
    "scale_gradient": (
        lambda x: ops.scale_gradient(x, 3.0),
        lambda x: 3 * x - jax.lax.stop_gradient(2 * x),
    ),
    "celu": (ops.celu, lambda x: jnp.where(x > 0, x, jnp.expm1(x))),
    "pow": (lambda x: ops.pow(x, 2.0), jnp.square),
}


@pytest.mark.sampled(2, rest="exhaustive")
@pytest.mark.sampled
@pytest.mark.parametrize("name", WITH_A_VALUE_OF_THEIR_OWN)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_second_derivative_through_a_scan_comes_from_the_rule(name, loop):
    def hessian(fn):
        return jax.jit(jax.hessian(lambda xs: LOOPS[loop](lambda x: jnp.sin(fn(x)), xs).sum()))

    op, plain = map(hessian, WITH_A_VALUE_OF_THEIR_OWN[name])
    xs = np.float32([[0, 1, -0.5, 2], [1.5, 0.25, -1, 0]])
    assert_close(op(xs), in_float64(plain, xs), terms=16)


def test_a_linear_function_with_a_rule_can_be_transposed():
    def linear(x, w):
        return jnp.cumsum(x * w), 2 * x

    ruled = with_jvp(linear, lambda primals, tangents: jax.jvp(linear, primals, tangents))
    w, g = np.float32([1, -2, 4]), np.float32([1, 10, 100])
    (got,) = jax.linear_transpose(lambda x: ruled(x, w)[0], w)(g)
    np.testing.assert_array_equal(got, [111, -220, 400])


def test_a_fast_form_may_leave_a_batch_axis_elsewhere_than_its_plain_form():
    fast = with_tangents_of(jnp.sin, lambda x: jnp.sin(x.reshape(1, 3)).reshape(3))
    x, weights = np.arange(18, dtype=np.float32).reshape(2, 3, 3)
    got = grad(lambda x: jnp.sum(jax.jit(jax.vmap(fast, 1, 1))(x) * weights))(x)
    assert_close(got, weights * np.cos(np.float64(x)))


SCALED = {
    "norm": (lambda x: ops.norm(x, 0), lambda x: np.linalg.norm(x, axis=0)),
    "std": (lambda x: ops.std(x, 0), lambda x: x.std(0)),
    "rms_norm": (lambda x: ops.rms_norm(x, axis=0), lambda x: x / np.sqrt((x * x).mean(0))),
    "3-norm": (
        fx.rewrite(lambda x: jnp.linalg.norm(x, 3, axis=0)),
        lambda x: np.linalg.norm(x, 3, axis=0),
    ),
}


@pytest.mark.parametrize("name", SCALED)
def test_a_constant_factor_does_not_push_the_unit_of_a_norm_out_of_range(name):
    op, plain = SCALED[name]
    x = np.tile(np.float32([[1], [LARGEST], [2], [-1]]), 4)
    assert_close(jax.jit(lambda x: op(x * 0.001))(x), plain(np.float64(x) * 0.001), terms=4)
