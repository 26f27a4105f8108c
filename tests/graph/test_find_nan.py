import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ferrax as fx
from ferrax import losses, nn, ops

X = np.array([0, 1, 2], np.float32)
MASK = np.array([True, True, False])


@jax.custom_vjp
def faulty(x):
    return x


faulty.defvjp(lambda x: (x, x), lambda x, g: (g / x,))


def masked_softmax(scores, mask=MASK):
    return jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))


def through_a_ref(x):
    total = jax.new_ref(jnp.zeros(3))
    total[...] = jnp.log(x)  # overwritten, so its -inf never arrives
    jax.lax.fori_loop(0, 3, lambda i, _: total.__setitem__(i, jnp.sqrt(x[i])), None)
    return jax.freeze(total).sum()


CASES = {
    "log of 0": (lambda x: jnp.log(x).sum(), "log", "forward"),
    "overflow, then NaN": (lambda x: (jnp.exp(99 * x) / jnp.exp(99 * x)).sum(), "exp", "forward"),
    "slope": (lambda x: jnp.sqrt(x).sum(), "sqrt", "backward"),
    "unselected branch": (lambda x: jnp.where(x > 1, jnp.sqrt(x - 1), 0).sum(), "sqrt", "backward"),
    "a harmless one first": (
        lambda x: jnp.where(x > 0, jnp.log(x), 0).sum() + jnp.arccos(x).sum(),
        "acos",
        "forward",
    ),
    "two in one array": (
        lambda x: jnp.concatenate([jnp.log(x), jnp.sqrt(-x)])[1:].sum(),
        "sqrt",
        "forward",
    ),
    "beside a mask": (lambda x: masked_softmax(x + jnp.log(MASK) + 1 / x)[0], "div", "forward"),
    "a ferrax op": (lambda x: ops.log(x).sum(), "log", "forward"),
    "a rule of one's own": (lambda x: faulty(x).sum(), "faulty", "backward"),
    "cond": (lambda x: jax.lax.cond(x[1] > 0, jnp.sqrt, jnp.log, x).sum(), "sqrt", "backward"),
    "checkpoint": (lambda x: jax.jit(jax.checkpoint(jnp.cbrt))(x).sum(), "cbrt", "backward"),
    "while": (lambda x: jax.lax.while_loop(jnp.isfinite, jnp.square, x[2]), "square", "forward"),
    "half precision": (lambda x: (x * 1e5).astype(jnp.float16), "convert_element_type", "forward"),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_the_op_and_the_pass_are_named(name):
    fn, op, phase = CASES[name]
    report = fx.find_nan(fn, X)
    assert (report.op, report.phase) == (op, phase)
    assert report.location.startswith(__file__)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: masked_softmax(x)[0],
        lambda x: jnp.where(MASK, x, -jnp.inf),
        lambda x: jax.nn.softmax(x + np.where(MASK, 0, -np.inf))[0],
        lambda x: jax.nn.softmax(x + jnp.log(MASK))[0],
        lambda x: ops.log_softmax(x, where=MASK)[0],
        lambda x: jnp.sqrt(jax.lax.stop_gradient(x)).sum() + x.sum(),
        lambda x: jnp.where(x < 1, x, ops.sqrt(x)).sum(),
    ],
)
def test_masks_and_what_never_arrives_are_not_reported(fn):
    assert fx.find_nan(fn, X) is None


def test_a_minus_infinity_that_becomes_the_loss_is_reported():
    assert fx.find_nan(lambda w, x: (w * x).sum(), X + 1, X - np.inf).within == "x"


def test_a_function_that_asks_for_the_class_of_a_layer():
    def fn(m):
        return jnp.log(0 * m(X)).sum() if type(m) is nnx.Linear else m(X).sum()

    assert fx.find_nan(fn, nnx.Linear(3, 1, rngs=nnx.Rngs(0))).op == "log"


def test_a_row_with_everything_masked_is_reported():
    assert fx.find_nan(lambda x: masked_softmax(x, np.zeros(3, bool)), X).phase == "forward"


@pytest.mark.slow
def test_module_line_and_ranges():
    class Head(nnx.Module):
        def __call__(self, x):
            return jnp.log(x - 1)

    model = nn.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nn.Sequential(Head()))
    report = fx.find_nan(lambda m, x: m(x).sum(), model, X[None])
    assert report.module == "layers.1.layers.0"
    assert report.location == f"{__file__}:{Head.__call__.__code__.co_firstlineno + 1}"
    assert "return jnp.log(x - 1)" in str(report)
    assert "float32 (1, 3) equal to -1" in report.inputs[0]
    assert not model.layers[0].mean[...].any()


@pytest.mark.parametrize(("step", "reverse", "backward"), [(3, False, False), (1, True, True)])
def test_the_step_of_a_scan(step, reverse, backward):
    def fn(xs):
        return jax.lax.scan(lambda c, x: (c + jnp.sqrt(x), c), 0.0, xs, reverse=reverse)[0]

    xs = np.ones(5, np.float32)
    xs[step] = 0 if backward else -1
    report = fx.find_nan(fn, xs)
    assert (report.op, report.iterations) == ("sqrt", (step,))
    assert report.phase == ("backward" if backward else "forward")


@pytest.mark.slow
def test_a_whole_step_and_bad_data():
    model = nn.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @fx.compile
    def step(model, optimizer, x, y):
        grads = fx.grad(lambda m: losses.cross_entropy(jnp.cbrt(m(x)), y))(model)
        optimizer.update(model, grads)

    x, y = X[None], np.array([1])
    assert fx.find_nan(step, model, optimizer, x, y) is None
    assert fx.find_nan(step, model, optimizer, 0 * x, y).phase == "backward"
    assert "labels    int32 (1,) equal to 5" in str(fx.find_nan(step, model, optimizer, x, y * 5))
    report = fx.find_nan(step, model, optimizer, x * np.nan, y)
    assert (report.op, report.within) == ("input", "x")


@pytest.mark.slow
def test_refs():
    assert fx.find_nan(through_a_ref, X, argnums=None) is None
    report = fx.find_nan(through_a_ref, X)
    assert (report.op, report.phase, report.iterations) == ("sqrt", "backward", (0,))

    def fn(x, ref):
        ref[...] -= 1
        return jnp.log(x + ref[...]).sum()

    ref = jax.new_ref(jnp.ones(3))
    assert fx.find_nan(fn, X, ref).op == "log"
    np.testing.assert_array_equal(ref[...], np.ones(3))


def test_arguments():
    assert fx.find_nan(lambda a, b: a @ jnp.sqrt(b), X, X) is None
    assert fx.find_nan(lambda x, scale: scale * x, X, float("nan")).within == "scale"
    with pytest.raises(TypeError, match="Pass that argument by position"):
        fx.find_nan(lambda x: jnp.sqrt(x), x=X)
    with pytest.raises(TypeError, match="x is a shape"):
        fx.find_nan(lambda x: x, jax.ShapeDtypeStruct((3,), jnp.float32))


def test_rewrites_and_argnums():
    def fn(w, x):
        return w * jnp.log(jax.nn.sigmoid(x))

    assert fx.find_nan(fn, 1.0, np.float32(-200), argnums=1).op == "log"
    assert fx.find_nan(fn, 1.0, -200.0, argnums=1, rewrites=True) is None
    assert fx.find_nan(jnp.sqrt, 0.0, argnums=None) is None
