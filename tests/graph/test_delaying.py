"""Under `fx.grad` a function runs once, as it does under `jax.grad`, and is still rewritten."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental.ode import odeint
from rewriting import NESTINGS
from support import assert_close, eager_and_jit, normal

import ferrax as fx

TABLE = jnp.array([0.5, 1.0, 2.0])
MAKERS = {
    "arange": lambda: jnp.arange(3.0) + 1,
    "from a list": lambda: jnp.asarray([0.5, 1.0, 2.0]),
    "from an array": lambda: jnp.sqrt(TABLE),
    "random": lambda: jax.random.uniform(jax.random.key(0), (3,)) + 1,
    "custom_jvp": lambda: jax.nn.relu(TABLE),
    "op": lambda: fx.ops.exp(TABLE),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", MAKERS)
def test_the_function_may_cache_an_array_that_it_makes(name):
    weights = functools.cache(MAKERS[name])
    gradient = fx.grad(lambda x: jnp.sum(weights() * jax.nn.sigmoid(x)))
    want = np.asarray(MAKERS[name]()) * math.exp(-20)  # without the rewrite it is 0
    for _ in range(2):
        np.testing.assert_allclose(gradient(jnp.full(3, 20.0)), want, rtol=1e-6)
    np.testing.assert_array_equal(weights(), MAKERS[name]())


@pytest.mark.slow
def test_a_pattern_still_spans_the_steps_that_have_no_gradient():
    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum()

    got = fx.grad(loss, rewrites=["cross_entropy"])(jnp.array([[20.0, 0.0]]), jnp.array([0]))
    np.testing.assert_allclose(got, [[-math.exp(-20), math.exp(-20)]], rtol=1e-6)


def test_an_effect_on_real_arrays_happens_once():
    seen = []

    def fn(x):
        jax.debug.callback(seen.append, TABLE + 1)
        return jax.nn.sigmoid(x)

    assert fx.grad(fn)(20.0) > 0
    jax.effects_barrier()
    assert len(seen) == 1


def test_an_array_that_is_donated_is_used_once():
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    got = fx.grad(lambda x: double(jnp.ones(3)).sum() * jax.nn.sigmoid(x))(20.0)
    np.testing.assert_allclose(got, 6 * math.exp(-20), rtol=1e-6)


@pytest.mark.parametrize("product", [jnp.multiply, jax.lax.mul, fx.ops.mul, lambda x, m: x * m[:]])
def test_a_numpy_array_is_read_when_it_is_used(product):
    def fn(x):
        mask, total = np.zeros(3, np.float32), 0
        for i in range(3):
            mask[:] = np.arange(3) == i
            total += (i + 1) * jnp.sum(product(x, mask))
        return total

    np.testing.assert_array_equal(fx.grad(fn)(TABLE), [1, 2, 3])


def test_what_carries_no_gradient_can_be_kept_and_branched_on():
    log = []

    def fn(x):
        y = jax.nn.relu(fx.ops.add(x, 1.0))
        log.append([jax.lax.stop_gradient(y), y > 0, jnp.floor(y), jnp.argmax(y)])
        return jax.nn.sigmoid(y).sum() if y[0] > 0 else 0.0

    np.testing.assert_allclose(fx.grad(fn)(jnp.array([19.0])), math.exp(-20), rtol=1e-6)
    assert [[x.tolist() for x in entry] for entry in log] == [[[20], [True], [20], 0]]


def test_a_value_that_vmap_or_an_outer_gradient_traces_still_works():
    def fn(x):
        return jax.nn.sigmoid(x) * jax.lax.stop_gradient(x)

    want = 20 * math.exp(-20)
    np.testing.assert_allclose(jax.vmap(fx.grad(fn))(jnp.array([20.0])), want, rtol=1e-6)
    np.testing.assert_allclose(jax.grad(fx.grad(fn))(20.0), -want, rtol=1e-6)


@pytest.mark.sampled
@pytest.mark.parametrize("fn", [jnp.tanh, jax.nn.sigmoid, jax.nn.gelu, lambda x: 2 / x, jnp.expm1])
def test_the_value_and_gradient_of_a_python_scalar_stay_weakly_typed(fn):
    for wrap in (lambda f: f, jax.jit):
        ours, plain = (wrap(m.value_and_grad(fn))(1.0) for m in (fx, jax))
        assert [jax.typeof(x) for x in ours] == [jax.typeof(x) for x in plain]


@pytest.mark.parametrize(
    "forward",
    [
        lambda f: lambda x: jax.jvp(f, [x], [x]),
        lambda f: jax.jit(lambda x: jax.jvp(jax.vmap(f), [x], [x])),
        jax.jacfwd,
        lambda f: lambda x: jax.linearize(f, x)[1](x),
    ],
)
def test_forward_mode_through_an_op_names_the_way_out(forward):
    with pytest.raises(TypeError, match=r"forward-mode.*fx\.forward_mode"):
        forward(fx.ops.tanh)(TABLE)
    own = jax.custom_vjp(jnp.tanh)
    own.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (g,))
    with pytest.raises(TypeError, match=r"forward-mode.*custom_vjp function\.(?! It)"):
        forward(own)(TABLE)


def same_bits(got, want):
    for ours, plain in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_array_equal(ours, plain, strict=True)


def newton_root(a):
    def step(x):
        return (x + a / x) / 2

    return jax.lax.while_loop(lambda x: jnp.abs(x * x - a) > 1e-6, step, a)


@eager_and_jit
def test_a_while_loop_raises_the_error_of_jax(run):
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        run(fx.grad(lambda a: newton_root(a) ** 2))(2.0)


def test_a_while_loop_that_only_tests_a_differentiated_value_gives_an_array():
    def fn(x):
        steps = jax.lax.while_loop(lambda n: n < x, lambda n: n + 1, 0.0)
        return float(steps) * jax.nn.sigmoid(x)

    np.testing.assert_allclose(fx.grad(fn)(20.0), 20 * math.exp(-20), rtol=1e-6)


def quantized(x, call):
    total = 0
    for levels in (2, 16):

        @jax.custom_jvp
        def quantize(x):
            return jnp.round(x * levels) / levels  # noqa: B023

        quantize.defjvp(lambda xs, ts: (jnp.round(xs[0] * levels) / levels, levels * ts[0]))  # noqa: B023
        total += jnp.sum(call(quantize)(x * x) ** 2)
    return total


CALLS = {"plain": lambda f: f, "vmap": jax.vmap, **NESTINGS}


@pytest.mark.sampled
@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("call", CALLS)
def test_a_rule_runs_when_it_is_called(call, run):
    def fn(x):
        return quantized(x, CALLS[call])

    same_bits(*(run(library.value_and_grad(fn))(jnp.array([0.6, 1.3])) for library in (fx, jax)))


@pytest.mark.slow
def test_a_rule_in_the_body_of_a_shard_map_runs_when_it_is_called():
    def fn(x):
        scale = jnp.sin(x[0])  # which the body closes over
        return NESTINGS["shard_map"](lambda x: quantized(x, lambda f: f)[None] * scale)(x).sum()

    same_bits(*(jax.jit(m.value_and_grad(fn))(jnp.array([0.6, 1.3])) for m in (fx, jax)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.relu.fun, jax.nn.softplus, jnp.tanh])
def test_a_rule_of_the_users_for_a_function_of_jax_is_not_taken_for_jaxs(function, wrap):
    leaky = jax.custom_jvp(function)
    leaky.defjvps(lambda tangent, y, x: 3 * tangent)
    fn = wrap(lambda x: leaky(jnp.sqrt(x) - 9) + jnp.log1p(jnp.exp(-x)))
    np.testing.assert_allclose(fx.grad(fn)(4.0), 0.75 - 1 / (1 + math.exp(4)), rtol=1e-6)


def test_a_rule_of_the_users_for_logaddexp_is_kept():
    own = jax.custom_jvp(jnp.logaddexp)
    own.defjvp(lambda xs, ts: (jnp.logaddexp(*xs), 3 * ts[0]))
    assert fx.grad(jax.jit(lambda x: own(x, 1.0)))(0.0) == 3


def test_the_function_runs_once_and_is_rewritten_around_a_branch_and_a_rule():
    draws = iter([1.0, 2.0])

    def fn(x):
        slope = next(draws) + 0 * jax.lax.stop_gradient(x)
        rule = jax.custom_vjp(lambda x: x)
        rule.defvjp(lambda x: (x, None), lambda _, g: (slope * g,))
        inner = jnp.log(x - 20)  # this waits for the `where` while the rule runs
        y = jax.nn.sigmoid(rule(x)) if x else x
        return jnp.where(x > 20, inner, y)

    np.testing.assert_allclose(fx.grad(fn)(20.0), math.exp(-20), rtol=1e-6)
    assert list(draws) == [2]


def test_a_callback_sees_the_loop_variable_as_it_was():
    seen = []

    def fn(x):
        for i in range(2):
            jax.debug.callback(lambda _: seen.append(i), x * x)  # noqa: B023
            x += jax.pure_callback(lambda: np.float32(i), jax.ShapeDtypeStruct((), "f"))  # noqa: B023
        return x * x

    assert (fx.grad(fn)(1.0), seen) == (4, [0, 1])


def test_a_numpy_array_in_a_branch_is_read_when_the_branch_is_called():
    def fn(x):
        weights, total = np.zeros(3, np.float32), 0
        for i in range(2):
            weights[:] = i
            total += jax.lax.cond(x[0] > 0, lambda x: jnp.vdot(x, weights), jnp.sum, x)
        return total

    assert fx.value_and_grad(fn)(TABLE)[0] == 3.5


@pytest.mark.slow
def test_with_nothing_to_rewrite_every_bit_is_that_of_jax():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))

    def fn(x):
        terms = [jnp.sin(x), jnp.cos(x), double(x), jnp.exp(x), double(x * x), jnp.var(x, 0)[None]]
        return sum(jnp.mean(term**2) for term in terms)

    same_bits(*(library.value_and_grad(fn)(normal(50, 7)) for library in (fx, jax)))


@pytest.mark.slow
def test_no_tracer_outlives_the_call():
    with jax.checking_leaks():
        assert jax.jit(fx.grad(lambda x: jax.nn.softmax(x * x)[0]))(TABLE).shape == (3,)
    kept = []
    fx.grad(lambda x: kept.append(2 * x) or x)(1.0)
    with pytest.raises(jax.errors.UnexpectedTracerError):
        kept[0] + 1


def test_a_mutable_array_is_written_and_read_in_order():
    def fn(x):
        ref = jax.new_ref(jnp.zeros(()))
        ref[...] = jax.nn.sigmoid(x)
        first = ref[...]
        ref[...] = 2 * first
        return first + ref[...]

    np.testing.assert_allclose(jax.jit(fx.grad(fn))(20.0), 3 * math.exp(-20), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [np.asarray, lambda x: x])
def test_a_value_that_the_function_looks_at_is_the_one_that_it_computes_with(keep):
    def fn(x):
        y = nnx.LayerNorm(8, rngs=nnx.Rngs(0))(x + 3000)  # of which a rewrite changes every digit
        kept = keep(jax.lax.stop_gradient(y))
        return jnp.abs(jax.jit(lambda y: y - kept)(y)).sum()

    assert fx.value_and_grad(fn)(normal(4, 8))[0] == 0


def test_a_pattern_reaches_past_a_value_that_was_looked_at():
    def fn(x):
        p = jax.nn.softmax(x)
        return jnp.log(p[1]) if jnp.argmax(p) == 0 else p[0]

    assert fx.value_and_grad(fn)(jnp.array([200.0, 0.0]))[0] == -200


@pytest.mark.slow
@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_solver_may_close_over_what_the_function_computed(run):
    def fn(rate):
        half = rate / 2
        return odeint(lambda y, t: half * y, jnp.ones(()), jnp.array([0.0, 1.0]))[1]

    same_bits(*(run(library.value_and_grad(fn))(1.0) for library in (fx, jax)))
    np.testing.assert_allclose(run(fx.rewrite(fn))(jnp.ones(())), math.exp(0.5), rtol=1e-5)


@pytest.mark.slow
def test_the_running_averages_of_a_batch_norm_can_be_looked_at():
    def fn(norm, x):
        y = norm(x)
        return y[0, 0] + np.asarray(norm.mean[...]).sum() * (1 if norm.var[0] > 0 else 0)

    x = normal(4, 2)
    got, want = (m.value_and_grad(fn)(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), x)[0] for m in (fx, nnx))
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.slow
def test_a_product_with_a_mask_drops_the_loss_of_a_padding_label_as_in_jax():
    labels = jnp.array([1, -100, 0])

    def loss(logits):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return (losses * (labels >= 0)).sum()

    logits = jnp.asarray(normal(3, 4))
    assert_close(fx.value_and_grad(loss)(logits), jax.value_and_grad(loss)(logits), terms=12)
    assert np.isfinite(fx.value_and_grad(loss)(logits)[0])


@pytest.mark.sampled
@pytest.mark.parametrize("outer", ["jit", "checkpoint", "cond"])
def test_a_rule_of_jax_in_a_shard_map_that_was_traced_earlier(outer):
    inner = NESTINGS[outer](NESTINGS["shard_map"](lambda x: jax.nn.relu(x) * jax.nn.sigmoid(x)))
    loss, x = lambda x: inner(x).sum(), jnp.array([1.0, -2.0])
    assert "sigmoid" in fx.explain(fx.grad(loss), x).rewrites
    assert_close(jax.jit(fx.grad(loss))(x), jax.jit(jax.grad(loss))(x))
