"""Under `fx.grad`, a selection silences an infinite slope, and nothing else does."""

import math
import types

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rewriting import NESTINGS, fired
from support import (
    assert_close,
    assert_each_close,
    eager_and_jit,
    in_float64,
    normal,
    quick_jit,
    wide,
)

import ferrax as fx
from ferrax import ops

NAN, INF = math.nan, math.inf
DATA = np.array([1.0, NAN, 3.0], np.float32)


def gradient(fn, x):
    return quick_jit(fx.grad(lambda x: jnp.sum(fn(x))))(np.asarray(x, np.float32))


@jax.custom_vjp
def own_root(x):
    return jnp.sqrt(x)


own_root.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, g: (g / (2 * jnp.sqrt(x)),))


@jax.jit
def first_of_two_sums(x):
    first, _ = jnp.where(x > 0, jnp.sqrt(x), 0).sum(), jnp.where(x > 0, jnp.log(x), 0).sum()
    return first


DROPPED = {
    "both branches": (lambda x: jnp.where(x < 0, (-x) ** 1.5, x**1.5), [4, -4], [3, -3]),
    "an overflow": (lambda x: jnp.where(x > 9, x, jnp.cosh(x) ** 2), [200, 0], [1, 0]),
    "missing data": (lambda x: jnp.where(np.isnan(DATA), 0, (x - DATA) ** 2), [2] * 3, [2, 0, -2]),
    "nansum": (lambda x: jnp.nansum(x * DATA), [2] * 3, [1, 0, 3]),
    "a sum with a mask": (lambda x: jnp.log(x).sum(where=x > 0), [0, 2], [0, 0.5]),
    "a shared scalar": (lambda p: jnp.where(DATA > 2, DATA**p, 0), 1, 3 * math.log(3)),
    "a shared divisor": (lambda b: jnp.where(DATA > 0, DATA / b, 0), 2, -1),
    "a mask from the branch": (lambda x: jnp.where((y := x**0.5) > 0, y, 0), [0, 4], [0, 0.25]),
    "a branch used twice": (
        lambda x: jnp.where(x > 0, y := jnp.sqrt(x), 0) + jnp.where(x > 1, 2 * y, 0),
        [-1, 1, 4],
        [0, 0.5, 0.75],
    ),
    "nested": (
        lambda x: jnp.where(x > 0, jnp.where(x < 2, jnp.log(x), jnp.sqrt(x - 2)), x),
        [0, 1, 6],
        [1, 1, 0.25],
    ),
    "select": (lambda x: jnp.select([x < 0, x > 0], [(-x) ** 0.5, x**0.5]), [0, 4], [0, 0.25]),
    "lax.select": (lambda x: jax.lax.select(x > 0, 1 / x, x), [0, 2], [1, -0.25]),
    "a row": (
        lambda x: jnp.where(DATA > 0, ((x[None] - DATA[:, None]) ** 2).sum(1), 0),
        [0, 1],
        [-8, -4],
    ),
    "a reshape": (lambda x: jnp.where(x[:, None] > 0, jnp.log(x)[:, None], 0), [0, 2], [0, 0.5]),
    "a jit": (lambda x: jnp.where(x > 0, jax.jit(lambda x: x * jnp.log(x))(x), 0), [0, 1], [0, 1]),
    "a custom_jvp": (lambda x: jnp.where(x > 0, special.logit(x), 0), [0, 0.5], [0, 4]),
    "a helper with unused results": (first_of_two_sums, [0, 4], [0, 0.25]),
    "vmap": (jax.vmap(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0)), [-1, 4], [0, 0.25]),
    "an index": (lambda x: jnp.log(x)[1], [0, 2], [0, 0.5]),
    "labels": (lambda x: jnp.take_along_axis(jnp.log(x), np.array([1]), 0), [0, 2], [0, 0.5]),
    "an overwritten element": (lambda x: jnp.log(x).at[0].set(0), [0, 2], [0, 0.5]),
    "maximum": (lambda x: jnp.maximum(jnp.log(x), -9), [0, 2], [0, 0.5]),
    "clip": (lambda x: jnp.clip(jnp.log(x), -9, 9), [0, 2], [0, 0.5]),
    "max": (lambda x: jnp.log(x).max(), [0, 2], [0, 0.5]),
    "a reducing op": (
        lambda x: ops.max(jnp.sqrt(x), 1),
        [[1, 4], [9, 16]],
        [[0, 0.25], [0, 0.125]],
    ),
    "relu": (lambda x: jax.nn.relu(jnp.log(x)), [0, 2], [0, 0.5]),
    "an op": (lambda x: ops.maximum(jnp.log(x), -9.0), [0, 2], [0, 0.5]),
    "a masked softmax": (
        lambda x: jax.nn.softmax(jnp.log(x), where=x > 0)[1],
        [0, 1, 1],
        [0, 0.25, -0.25],
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", DROPPED)
def test_a_dropped_branch_gives_exactly_zero(name):
    fn, x, want = DROPPED[name]
    assert_each_close(gradient(fn, x), want)


@eager_and_jit
def test_derivatives_of_any_order_and_mode_are_masked(run):
    slope = fx.grad(DROPPED["both branches"][0])
    assert_each_close(run(slope)(4.0), 3)
    for second in (jax.grad, jax.jacfwd, fx.grad):
        assert_each_close(run(second(slope))(4.0), 0.375)


@pytest.mark.slow
@pytest.mark.parametrize("nesting", NESTINGS)
def test_masks_reach_inside(nesting):
    fn = NESTINGS[nesting](DROPPED["both branches"][0])
    assert_each_close(gradient(fn, [4, -4]), [3, -3])


LIMITS = {
    "log-weights": (lambda w: jax.nn.logsumexp(jnp.log(w) + np.float32([3, 0])), [0, 1]),
    "exp of log": (lambda x: jnp.exp(jnp.log(x)), [0, 1]),
    "a squared root": (lambda x: jnp.sqrt(x) ** 2, [0, 1]),
    "a saturated quotient": (lambda x: jnp.tanh(1 / x) + 1 / (1 + 1 / x), [0, 1]),
    "a selected branch": (lambda x: jnp.where(x < 2, jnp.exp(jnp.log(x)), 0), [0, 1]),
    "a bound": (lambda x: jax.lax.clamp(0.0, jnp.sqrt(x), 9.0) ** 2, [0, 1]),
    "a rule of the user's": (lambda x: jnp.where(x > 0, own_root(x), 0), [-1, 4]),
    "logits that overflow downward": (lambda x: jax.nn.softmax(-x * x)[0], [1e20, 2e20]),
    "scores that overflow": (
        lambda x: jax.nn.softmax(-x[:, None] @ x[None]) @ x[:, None],
        [1e20, 2e20],
    ),
    "a tie": (lambda x: jax.nn.relu(jnp.sqrt(x)) ** 2, [0, 1]),
    "overflowed logits": (lambda x: jax.nn.softmax(1e30 * x)[0], [1e10, 2e10]),
    "their log": (lambda x: jax.nn.log_softmax(1e30 * x)[0], [1e10, 2e10]),
    "their loss": (
        lambda x: optax.softmax_cross_entropy_with_integer_labels(1e30 * x, np.array(0)),
        [1e10, 2e10],
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", LIMITS)
def test_a_product_of_zero_and_infinity_stays_nan(name):
    assert np.isnan(gradient(*LIMITS[name])[0])


@pytest.mark.parametrize("name", ["sqrt", "log"])
def test_the_masks_of_one_function_can_be_chosen(name):
    def fn(x):
        return jnp.where(x > 0, getattr(jnp, name)(x), 0)

    assert fx.grad(fn, rewrites=[name])(0.0) == 0
    assert np.isnan(fx.grad(fn, rewrites={"sqrt", "log"} - {name})(0.0))


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_rule_of_the_users_may_mix_the_elements_that_are_dropped(wrap, factor):
    centered = jax.custom_vjp(lambda x: x if factor == 1 else factor * x)
    centered.defvjp(lambda x: (factor * x, None), lambda _, g: (factor * (g - g.mean()),))
    got = gradient(wrap(lambda x: jnp.where(x > 0, centered(x), 0)), [-1, 1])
    assert_each_close(got, [-factor / 2, factor / 2])


def test_the_result_of_a_helper_is_the_one_that_it_returns():
    @jax.jit
    def helper(p, mask):
        first, _ = jnp.where(mask, p**2, 0).sum(), jnp.where(mask, abs(p), 0).sum()
        return first

    value, grad = fx.value_and_grad(helper)(np.float32([1, 4, -2, 9]), np.array([1, 1, 0, 1]) > 0)
    assert (value, grad.tolist()) == (98, [2, 8, 0, 18])


HIDDEN_ROWS = {
    "selected": lambda x, seen: jnp.where(seen, x, -INF) / 2,
    "added": lambda x, seen: 2 * x + jnp.where(seen, 0, -INF),
    "passed in": lambda x, seen: x,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", HIDDEN_ROWS)
def test_a_softmax_row_that_the_program_masks_wholly_gives_zeros(name):
    def fn(x, seen):
        y = jax.nn.softmax(HIDDEN_ROWS[name](x, seen))
        return y[:, 0].sum(), y

    seen = np.array([[True, False], [False, False]])
    x = np.where(seen | (name != "passed in"), np.float32(1), -INF)
    grad, y = quick_jit(fx.grad(fn, has_aux=True))(x, seen)
    assert (y.tolist(), grad.tolist()) == ([[1, 0], [0, 0]], [[0, 0], [0, 0]])


def test_an_op_keeps_its_own_convention():
    assert_each_close(
        gradient(lambda x: jnp.where(x < 1, 0 * ops.div(x, x[:1]), 0), [0, 0]), [0, 0]
    )


LOWER = np.tri(3, dtype=bool) & (np.arange(3) > 0)
# The arguments of each op are laid out differently from its result, in arrays of the same sizes.
VMAPPED = {
    "an inner axis": lambda m, x: jnp.where(LOWER, jax.vmap(m.gelu, 1)(x[0]), 0),
    "two layouts": lambda m, x: jnp.where(LOWER, jax.vmap(m.div, (1, 0))(x[0], x[1]), 0),
    "a number for each row": lambda m, x: jnp.where(LOWER.T, jax.vmap(m.div)(x[0], x[1, 0]), 0),
    "a mask for each example": lambda m, x: jax.vmap(
        lambda x, where: m.softmax(jnp.log(x), where=where)
    )(x, np.tri(3, dtype=bool))[..., 0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VMAPPED)
def test_a_mask_follows_the_axes_of_an_op_under_vmap(name):
    plain = types.SimpleNamespace(gelu=jax.nn.gelu, div=jnp.divide, softmax=jax.nn.softmax)
    x = 1 + abs(normal(3, 3, 3))
    want = in_float64(jax.grad(lambda x: VMAPPED[name](plain, x).sum()), x)
    assert_close(gradient(lambda x: VMAPPED[name](ops, x), x), want)


def test_an_op_under_a_plain_vmap_is_masked():
    fn = jax.vmap(lambda x: jnp.where(x > 0, ops.sqrt(x * x * x), 0))
    assert_each_close(gradient(fn, [[-1, 4]]), [[0, 3]])


def test_a_selection_of_linear_or_guarded_functions_is_left_alone():
    for fn in (jax.nn.leaky_relu, jnp.var, lambda x: jnp.where(x > 0, x / 0.9, 0)):
        assert "where" not in fired(lambda x, fn=fn: fn(x).sum(), DATA)
    assert "where" not in fired(lambda x: jax.nn.leaky_relu(x * x).sum(), DATA)


def test_a_long_chain_grows_the_program_linearly():
    def chain(steps):
        def fn(x):
            for _ in range(steps):
                x = jnp.where(x > 1, jnp.sqrt(x - 1), x * x)
            return x

        return len(jax.make_jaxpr(fx.grad(fn))(0.5).eqns)

    assert chain(20) < 2.2 * chain(10)


# Each function with its derivative, both of which NumPy can evaluate.
UNARY = [
    (lambda m, x: m.sqrt(x), lambda x: 0.5 / np.sqrt(x)),
    (lambda m, x: m.log(x), lambda x: 1 / x),
    (lambda m, x: 1 / x, lambda x: -1 / x**2),
    (lambda m, x: m.exp(x), np.exp),
    (lambda m, x: m.arcsin(x), lambda x: (1 - x * x) ** -0.5),
    (lambda m, x: m.tanh(x), lambda x: np.cosh(x) ** -2.0),
    (lambda m, x: x * x, lambda x: 2 * x),
    (lambda m, x: -x, lambda x: -np.ones_like(x)),
]
EXPRESSIONS = st.recursive(
    st.just(()),
    lambda inner: (
        st.tuples(st.sampled_from(UNARY), inner)
        | st.tuples(st.sampled_from([-1.5, 0.0, 0.7]), inner, inner)
    ),
    max_leaves=4,
)
POINTS = np.array([-INF, -1e30, -2, -1, -0.5, 0, 0.5, 1, 2, 100, 1e30, INF], np.float32)


def evaluated(expression, x):
    match expression:
        case ((fn, _), inner):
            return fn(jnp, evaluated(inner, x))
        case (bound, below, above):
            return jnp.where(x < bound, evaluated(below, x), evaluated(above, x))
    return x


def by_the_chain_rule(expression, x):
    """The value and the slope, from the selected branches alone. Both are NaN wherever one of their
    steps is not an ordinary float32 number."""
    match expression:
        case ((fn, derivative), inner):
            u, slope = by_the_chain_rule(inner, x)
            result = np.array([fn(np, u), derivative(u), derivative(u) * slope])
            is_ordinary = (np.abs(result) < 1e4) & ((np.abs(result) > 1e-4) | (u == 0))
            return np.where(is_ordinary.all(0), result[::2], NAN)
        case (bound, below, above):
            return np.where(x < bound, by_the_chain_rule(below, x), by_the_chain_rule(above, x))
    return np.array([x, np.ones_like(x)])


@pytest.mark.slow
@settings(max_examples=25)
@given(EXPRESSIONS)
def test_random_programs_give_the_slope_of_the_selected_branch(expression):
    with jax.enable_x64(True), np.errstate(all="ignore"):
        x = POINTS.astype(np.float64)
        ours = quick_jit(fx.grad(lambda x: evaluated(expression, x).sum()))(x)
        _, want = by_the_chain_rule(expression, x)
    known = np.isfinite(want)
    # Each of up to 8 steps has a condition number below 1e4, in which one rounding is 1e-12.
    np.testing.assert_allclose(np.asarray(ours)[known], want[known], rtol=8e-12)


WEIGHTS = np.float32([1, -2, 3])
INNER = [
    lambda x: x,
    jnp.log,
    jnp.sqrt,
    lambda x: 1 / x,
    lambda x: x * x,
    jnp.exp,
    lambda x: -1 / x,
]
OUTER = [
    *(jax.nn.sigmoid, jnp.tanh, jax.nn.elu, jax.nn.silu, jax.nn.gelu, jax.nn.softplus, jax.nn.mish),
    *(jax.nn.softmax, jax.nn.log_softmax, jax.nn.logsumexp, jnp.linalg.norm, jnp.std, jnp.cumprod),
    *(jax.nn.soft_sign, jax.nn.squareplus, jnp.arcsinh, jax.nn.standardize, jnp.prod),
    lambda x: jnp.log(jax.nn.softmax(x)),
    lambda x: jnp.log(1 - jax.nn.sigmoid(x)),
    lambda x: jnp.log(jnp.exp(x).sum()),
    lambda x: jnp.logaddexp(x, x[::-1]),
    lambda x: x / (1 + x[::-1]),
    lambda x: optax.softmax_cross_entropy_with_integer_labels(x, np.int32(1)),
]
ROWS = np.float32(
    [
        [0, 1, 2],
        [1, 0, 0],
        [0, 0, 0],
        [1, 1, 1],
        [2, 2, 1],
        [100, 1, 2],
        [100, 101, 1],
        [300, 2, 1e-20],
    ]
)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.sampled_from(INNER), st.sampled_from(OUTER))
def test_at_zeros_ties_and_extremes_the_gradient_is_true_or_that_of_jax(inner, outer):
    def gradient(library):
        return jax.vmap(library.grad(lambda x: jnp.sum(outer(inner(x)) * WEIGHTS)))

    ours, plain = wide(quick_jit(lambda x: [gradient(fx)(x), gradient(jax)(x)])(ROWS))
    # A zero is approached from above. Where float64 gives NaN too, the true gradient is not known.
    true = in_float64(gradient(jax), np.where(ROWS == 0, 1e-30, ROWS.astype(np.float64)))
    size = np.max(np.abs(true), 1, keepdims=True, initial=1, where=np.isfinite(true))
    # exp(100) has a condition number of 100, and each of 3 terms is rounded 8 times.
    bound = 100 * 3 * 8 * np.finfo(np.float32).eps * np.where(ROWS == 0, np.abs(true) + 1, size)
    with np.errstate(invalid="ignore"):
        is_true = (np.abs(ours - true) <= bound) | ((np.abs(true) > 1e9) & (ours == np.inf * true))
        is_plain = np.isclose(ours, plain, rtol=0, atol=np.nan_to_num(bound)) | np.isnan(
            ours
        ) & ~np.isfinite(plain).all(1, keepdims=True)
    wrong = ~(is_true | is_plain | np.isnan(true))
    assert not wrong.any(), (ROWS[wrong.any(1)], ours[wrong], plain[wrong], true[wrong])


@pytest.mark.slow
def test_a_step_that_is_computed_twice_is_equal_to_itself():
    """The derivative of `maximum` compares its result with its argument."""

    def inner(x):
        return jnp.maximum((x**2).T.reshape(x.shape), 1e-3).sum()

    def loss(x):
        value, slopes = jax.value_and_grad(inner)(x / (1 + jnp.abs(x).max()))
        return value + slopes.sum(), slopes

    x = normal(16, 8, 2)
    got, want = (jax.vmap(m.grad(loss, has_aux=True), -1)(x)[1] for m in (fx, jax))
    assert_close(got, want)
