import copy
import gc
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import OPS, assert_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax import nn, ops


def saved_bytes(fn, *args):
    return sum(x.nbytes for x in jax.tree.leaves(jax.vjp(fn, *args)[1]))


def test_the_formula_is_used_and_not_the_body():
    op = fx.rule(grads={"x": lambda g: 7 * g})(lambda x: x)
    assert jax.grad(op)(1.0) == 7


def test_only_what_the_formulas_name_is_saved():
    x = jnp.ones(100)
    assert saved_bytes(ops.add, x, x) == 0
    assert saved_bytes(ops.mean, x) == 0
    assert saved_bytes(ops.gelu, x) == x.nbytes
    assert saved_bytes(ops.exp, x.astype(jnp.bfloat16)) == x.nbytes / 2


def test_a_shared_weight_gets_no_gradient_for_each_example():
    grad = jax.grad(lambda w, x: ops.matmul(x, w).sum())
    assert "7,5,3]" not in str(jax.make_jaxpr(grad)(jnp.ones((5, 3)), jnp.ones((7, 2, 5))))


def test_an_op_looks_like_its_function():
    assert ops.leaky_relu.__name__ == "leaky_relu"
    assert inspect.signature(ops.leaky_relu).parameters["negative_slope"].default == 0.1
    assert copy.deepcopy(ops.relu) is ops.relu
    assert ops.silu is ops.swish


def test_variables_are_operands():
    assert ops.mul(nnx.Param(jnp.array(2.0)), 3.0) == 6


def test_every_public_op_is_registered_with_a_formula():
    everything = [
        getattr(package, name) for package in (ops, fx.losses) for name in package.__all__
    ]
    public = {x for x in everything if isinstance(x, fx.rules.Op)}
    assert public == set(OPS.values())
    assert all(op.rule.formula for op in public)


def test_a_users_op_does_not_replace_a_built_in_one_and_is_not_kept_alive():
    @fx.rule(grads={"x": lambda g: g})
    def tanh(x):
        return x

    label = tanh.rule.label
    assert fx.rules.registry()[label] is tanh
    assert fx.rules.registry()["ferrax.tanh"] is ops.tanh
    del tanh
    gc.collect()
    assert label not in fx.rules.registry()


def test_an_argument_may_be_named_y():
    op = fx.rule(grads={"x": lambda g, y: g * y, "y": lambda g, x: g * x}, elementwise=True)(
        lambda x, y: x * y
    )
    assert jax.grad(op, (0, 1))(jnp.float16(2), jnp.float16(3)) == (3, 2)


@pytest.mark.slow
def test_the_long_form_may_return_a_pytree():
    @fx.rule(
        grads=["x"],
        forward=lambda x: ({"max": x.max(), "at": x.argmax()}, x.argmax()),
        backward=lambda g, saved, like: {"x": g["max"] * jax.nn.one_hot(saved, like["x"].size)},
    )
    def largest(x):
        return {"max": x.max(), "at": x.argmax()}

    x = jnp.array([1, 3, 2], jnp.bfloat16)
    assert largest(x)["max"].dtype == x.dtype
    hessian = jax.hessian(lambda x: largest(x)["max"] ** 2)(x)
    np.testing.assert_array_equal(hessian, np.diag([0, 2, 0]))


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"grads": {}}, "must name the arguments"),
        ({"grads": {"z": lambda g: g}}, "names 'z'"),
        ({"grads": {"x": lambda grad: grad}}, "names 'grad', which is not one of: g, y, like, x"),
        ({"grads": {"x": None}}, "must be a function"),
        ({"grads": ["x"]}, "both forward= and backward="),
        ({"grads": {"x": lambda g: g}, "forward": lambda x: x}, "not both"),
        ({"grads": ["x"], "forward": lambda x: x, "backward": lambda g, x: g}, "saved values"),
        ({"grads": {"x": lambda g: g}, "samples": [{"w": (2,)}]}, "a sample names 'w'"),
    ],
)
def test_a_bad_declaration_says_how_to_fix_it(declaration, message):
    with pytest.raises(TypeError, match=message):
        fx.rule(**declaration)(lambda x: x)


def test_a_gradient_of_the_wrong_shape_names_the_op():
    @fx.rule(grads={"x": lambda g: g.T})
    def flipped(x):
        return x

    with pytest.raises(ValueError, match=r"flipped: the gradient of x has shape \(3, 2\)"):
        jax.grad(lambda x: flipped(x).sum())(jnp.ones((2, 3)))


def test_a_float_array_never_gets_a_silent_zero():
    op = fx.rule(grads={"x": lambda g, w: g * w})(lambda x, w: x * w)
    with pytest.raises(TypeError, match="add it to grads="):
        op(1.0, jnp.ones(()))


def test_forward_mode_through_any_custom_vjp_with_static_and_integer_arguments():
    double = jax.custom_vjp(lambda x: x)
    double.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def fn(tree, mode):
        assert mode == "static"
        return {"y": double(tree["x"]) * tree["n"], "n": tree["n"]}

    def y(x):
        return fx.forward_mode(fn)({"x": x, "n": jnp.array(3)}, mode="static")["y"]

    assert jax.jvp(y, (1.0,), (1.0,)) == (3, 6)


@pytest.mark.slow
def test_a_physics_informed_loss_reaches_closed_over_parameters():
    def loss(params, tanh, forward_mode):
        u = forward_mode(lambda t: tanh(t * params["a"]) @ params["b"])
        residual = jax.vmap(lambda t: jax.jacfwd(jax.jacfwd(u))(t) + jax.jacfwd(u)(t) + u(t))
        return jnp.mean(residual(jnp.linspace(0, 1, 4)) ** 2)

    params = {"a": normal(3), "b": normal(3, seed=1)}
    got = jax.jit(jax.grad(lambda p: loss(p, ops.tanh, fx.forward_mode)))(params)
    want = in_float64(jax.grad(lambda p: loss(p, jnp.tanh, lambda f: f)), params)
    assert_close(got, want, terms=12)


@pytest.mark.slow
def test_forward_mode_sees_a_change_to_a_closed_over_module():
    layer = nn.Linear(1, 1, rngs=nnx.Rngs(0))
    slope = jax.jacfwd(fx.forward_mode(layer))
    for weight in (2.0, 3.0):
        layer.kernel[...] = jnp.full((1, 1), weight)
        assert slope(jnp.ones(1)) == weight


@pytest.mark.slow
@pytest.mark.parametrize("order", ["ff", "fr", "rf", "rr", "frr", "rfr", "fff", "frf"])
def test_mixed_partial_derivatives_in_any_order_of_modes(order):
    def derivative(fn):
        for i, mode in enumerate(order):
            fn = (jax.jacfwd if mode == "f" else jax.grad)(fn, i % 2)
        return fn

    ours = fx.forward_mode(lambda t, x: ops.tanh(ops.sigmoid(t) * ops.swish(x)))
    plain = lambda t, x: jnp.tanh(jax.nn.sigmoid(t) * jax.nn.swish(x))  # noqa: E731
    point = np.float32(0.3), np.float32(0.8)
    assert_close(
        quick_jit(derivative(ours))(*point), in_float64(derivative(plain), *point), terms=16
    )
