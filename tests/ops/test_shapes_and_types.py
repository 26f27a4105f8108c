"""Broadcasting, axes, promotion and errors, against NumPy and plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import OPS, assert_close, in_float64, normal

from ferrax import ops

BINARY = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "maximum": jnp.maximum,
    "logaddexp": jnp.logaddexp,
}
REDUCTIONS = {
    **{name: getattr(jnp, name) for name in ["sum", "mean", "prod", "max", "min", "var", "std"]},
    "logsumexp": jax.nn.logsumexp,
    "norm": lambda x, axis, keepdims: jnp.sqrt(jnp.sum(x * x, axis, keepdims=keepdims)),
}
WITH_AXIS = [name for name, op in OPS.items() if "axis" in op.rule.signature.parameters]


def assert_same_as(op, plain, *xs):
    g = normal(*jax.eval_shape(op, *xs).shape, seed=9)

    def both(fn):
        def run(xs, g):
            y, pullback = jax.vjp(fn, *xs)
            return y, pullback(g)

        return run

    got, want = jax.jit(both(op))(xs, g), in_float64(both(plain), xs, g)
    assert_close(got, want, terms=max(1, g.size, *(x.size for x in xs)))


@pytest.mark.slow
@given(
    st.sampled_from(sorted(BINARY)),
    arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=3),
)
def test_broadcasting(name, shapes):
    a, b = shapes.input_shapes
    assert_same_as(OPS[name], BINARY[name], normal(*a), np.abs(normal(*b, seed=1)) + np.float32(1))


@pytest.mark.slow
@given(arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3))
def test_matmul_shapes(shapes):
    a, b = shapes.input_shapes
    assert_same_as(ops.matmul, jnp.matmul, normal(*a), normal(*b, seed=1))


@pytest.mark.slow
@given(st.sampled_from(sorted(REDUCTIONS)), st.booleans(), st.data())
def test_any_axes(name, keepdims, data):
    shape = data.draw(arrays.array_shapes(min_dims=1, max_dims=3, min_side=2, max_side=3))
    axis = data.draw(st.none() | arrays.valid_tuple_axes(len(shape), min_size=1))
    assert_same_as(
        lambda x: OPS[name](x, axis, keepdims),
        lambda x: REDUCTIONS[name](x, axis=axis, keepdims=keepdims),
        normal(*shape),
    )


@pytest.mark.sampled
@pytest.mark.parametrize("axis", [0, 1, -1, (0, 2), None, ()])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_on_any_axis(name, axis):
    plain = getattr(jax.nn, name)
    assert_same_as(lambda x: OPS[name](x, axis) + x, lambda x: plain(x, axis) + x, normal(3, 3, 3))


@pytest.mark.slow
@pytest.mark.parametrize("axis", [None, 0, -2])
@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_running_reductions(name, axis):
    plain = getattr(jnp, name)
    assert_same_as(lambda x: OPS[name](x, axis), lambda x: plain(x, axis), normal(2, 3, 2))


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(set(WITH_AXIS) - {"glu", "max", "min"}))
def test_rank_zero_and_empty(name):
    op, shapes = OPS[name], [(), (0,), (2, 0), (0, 2)]
    axes = [axis for shape in shapes for axis in [None, *range(len(shape))]]
    xs = [np.full(shape, 2, np.float32) for shape in shapes for _ in range(len(shape) + 1)]

    def results(x, axis):
        y, pullback = jax.vjp(lambda x: op(x, axis=axis), x)
        want = op.rule.body(x, axis=axis) if x.size or "softmax" not in name else x
        return y, want, *pullback(jnp.ones_like(y))

    every = jax.jit(lambda xs: list(map(results, xs, axes)))(xs)
    for x, (y, want, dx) in zip(xs, every, strict=True):
        assert (y.shape, dx.shape) == (want.shape, x.shape)
        np.testing.assert_allclose(y, want, rtol=1e-6)


VALUES = [True, 2, 2.0, np.float32(2), *(np.ones(2, t) for t in (bool, "i1", "i4", "f2", "f4"))]
VALUES += [np.ones(2, jnp.bfloat16), np.ones(2)]


def kind(fn, *args):
    result = jax.eval_shape(fn, *args)
    return result.dtype, result.weak_type


@pytest.mark.sampled
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", ["add", "mul", "div", "maximum"])
def test_two_operands_promote_as_in_jax(name, x64):
    with jax.enable_x64(x64):
        for a, b in itertools.product(VALUES, repeat=2):
            assert kind(OPS[name], a, b) == kind(BINARY[name], a, b), (a, b)


@pytest.mark.sampled
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", ["tanh", "exp", "sum", "mean", "prod", "abs", "cumsum", "var"])
def test_one_operand_promotes_as_in_jax(name, x64):
    with jax.enable_x64(x64):
        for x in VALUES:
            assert kind(OPS[name], x)[0] == kind(getattr(jnp, name), x)[0], x


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.rule.elementwise])
def test_python_scalars_and_empty_arrays(name):
    op, half = OPS[name], jnp.ones((2, 0), jnp.bfloat16)
    extra = [0.5] * (len(op.rule.grads) - 1)
    assert kind(lambda: op(2.0, *extra) * half)[0] == jnp.bfloat16
    assert kind(op, half, *extra)[0] == jnp.bfloat16
    assert jax.eval_shape(jax.grad(lambda x: op(x, *extra).sum()), half).shape == (2, 0)
    assert float(op(2, *extra)) == pytest.approx(float(op(2.0, *extra)), nan_ok="arc" in name)


@pytest.mark.slow
def test_each_gradient_has_its_own_operands_dtype():
    a, b = jnp.ones(3, jnp.float16), jnp.ones((2, 3))
    grads = jax.grad(lambda a, b: ops.mul(ops.mul(a, b), jnp.arange(3)).sum(), (0, 1))(a, b)
    assert [g.dtype for g in grads] == [a.dtype, b.dtype]
    np.testing.assert_array_equal(grads[0], [0, 2, 4])


@pytest.mark.parametrize("name", WITH_AXIS)
def test_a_bad_axis_is_named(name):
    with pytest.raises(ValueError, match=rf"{name}\(x: float32 \(2, 4\), axis=2.*out of range"):
        OPS[name](jnp.ones((2, 4)), axis=2)


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.add(X, X.T), ValueError, r"add\(.*\(2, 3\).*\(3, 2\).*do not broadcast"),
        (lambda: ops.matmul(X, X), ValueError, r"matmul\(.*3 columns but b has 2 rows"),
        (lambda: ops.matmul(X, 2.0), ValueError, "at least one axis"),
        (lambda: ops.matmul(np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "batch shapes"),
        (lambda: ops.sum(X, (0, -2)), ValueError, "twice"),
        (lambda: ops.sum(X, 1.0), TypeError, "an axis is an integer"),
        (lambda: ops.cumsum(X, (0, 1)), TypeError, "one axis"),
        (lambda: ops.max(X[:0], 0), ValueError, "size 0"),
        (lambda: ops.glu(X), ValueError, "must be even"),
        (lambda: ops.softmax(X, where=X.T > 0), ValueError, r"where has shape \(3, 2\)"),
        (lambda: ops.softmax(X, where=X), TypeError, "integer or boolean"),
        (lambda: ops.layer_norm(X, X[:, 0]), ValueError, r"scale has shape \(2,\)"),
        (lambda: ops.relu([1.0]), TypeError, r"relu\(x: list.*jnp.asarray"),
        (lambda: ops.pow(np.arange(3), -1), TypeError, "negative powers"),
        (lambda: ops.relu(), TypeError, "relu: missing"),
        (lambda: ops.clip_gradient(X, -1.0), ValueError, "0 or more"),
        (lambda: jax.jit(ops.sum)(X, 0), TypeError, "static_argnames"),
    ],
)
def test_errors_name_the_op_and_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_gradient_of_a_narrowing_kernel_over_many_rows():
    x, kernel, g = (np.round(normal(*shape)) for shape in [(2, 1024, 40), (40, 16), (2, 1024, 16)])
    grad = jax.jit(lambda k: jax.vjp(lambda k: ops.matmul(x, k), k)[1](g)[0])(kernel)
    np.testing.assert_array_equal(grad, np.einsum("brm,brn->mn", x, g))
