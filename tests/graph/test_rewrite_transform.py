"""`fx.rewrite` gives the rewrites to any transformation."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_each_close

import ferrax as fx

X = np.float32([0, 20])
SLOPES = [0.25, math.exp(-20) / (1 + math.exp(-20)) ** 2]
DERIVATIVES = {
    "vjp": lambda f: jax.vjp(f, X)[1](jnp.ones(2))[0],
    "jacrev": lambda f: jnp.diag(jax.jacrev(f)(X)),
    "of a jit": lambda f: jnp.diag(jax.jacrev(jax.jit(f))(X)),
    "vmap": lambda f: jax.vmap(jax.grad(f))(X),
    "forward mode": lambda f: jax.jvp(fx.forward_mode(f), [X], [jnp.ones(2)])[1],
    "twice": lambda f: fx.grad(lambda x: fx.rewrite(f)(x).sum())(X),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_derivative_keeps_the_tail(name):
    assert_each_close(DERIVATIVES[name](fx.rewrite(jax.nn.sigmoid)), SLOPES)


def test_a_plain_call_takes_any_arguments_and_returns_any_tree():
    @fx.rewrite(rewrites=["log_of_sigmoid"])
    def fn(name, *, x, count):
        return {name: jnp.log(1 - jax.nn.sigmoid(x)), "rest": [None] * count}

    found = fn("log", x=np.float32([50]), count=1)
    assert (found["log"].tolist(), found["rest"]) == ([-50], [None])


def test_what_the_function_closes_over_is_rewritten_too():
    slopes = jax.grad(lambda w: fx.rewrite(lambda: jax.nn.sigmoid(w))().sum())(X)
    assert_each_close(slopes, SLOPES)


class Counting(nnx.Module):
    def __init__(self, counts):
        self.scale, self.calls, self.counts = nnx.Param(jnp.ones(2)), nnx.Variable(0), counts

    def __call__(self, x):
        if self.counts:
            self.calls.set_value(self.calls.get_value() + 1)
        return jax.nn.sigmoid(self.scale[...] * x)


def test_modules_are_changed_or_only_read():
    student, teacher = Counting(True), Counting(False)
    loss = fx.rewrite(lambda a, b: jnp.sum(a(X) - b(X)))
    grads = nnx.grad(lambda model: loss(model, teacher))(student)
    assert_each_close(grads["scale"][...], X * SLOPES)
    assert student.calls.get_value() == 1
    assert_each_close(DERIVATIVES["vjp"](fx.rewrite(teacher)), SLOPES)
    assert_each_close(DERIVATIVES["vjp"](fx.rewrite(eqx.nn.Lambda(jax.nn.sigmoid))), SLOPES)


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match="Expected a function to rewrite"):
        fx.rewrite(X)
    with pytest.raises(TypeError, match=r"fx\.forward_mode"):
        jax.jacfwd(fx.rewrite(jnp.tanh))(X)
