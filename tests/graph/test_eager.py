"""An eager `fx.grad` runs the code that `jax.grad` runs, and still rewrites it."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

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
