"""Complex parameters, 64-bit data, and gradients at the ends of the range."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_each_close, normal

import ferrax as fx
from ferrax.train.loop._narrowing import require_narrowable
from ferrax.train.loop._optimizer import clipped, global_norm

X = normal(8, 3) + 1j * normal(8, 3, seed=1)
W = normal(3, 2) + 1j * normal(3, 2, seed=1)
T = X @ W


def squared_error(predictions, targets):
    return (abs(predictions - targets) ** 2).mean()


def fit(model, data=(X, T), **options):
    loss = {} if "objective" in options else {"loss": squared_error}
    defaults = {**loss, "optimizer": optax.sgd(0.1), "epochs": 1, "progress": False}
    return fx.fit(model, data, **defaults | options)


def parts(z):
    return np.stack([np.real(z), np.imag(z)])


def linear():
    zeros = nnx.initializers.zeros
    return nnx.Linear(
        3, 2, use_bias=False, kernel_init=zeros, param_dtype=jnp.complex64, rngs=nnx.Rngs(0)
    )


def of_linen():
    zeros = linen.initializers.zeros
    dense = linen.Dense(2, use_bias=False, kernel_init=zeros, param_dtype=jnp.complex64)
    return fx.train.LinenModel(dense, dense.init(jax.random.key(0), X))


def of_equinox():
    layer = eqx.nn.Linear(3, 2, use_bias=False, key=jax.random.key(0))
    zeros = jnp.zeros((2, 3), jnp.complex64)
    return fx.train.EquinoxModel(eqx.tree_at(lambda x: x.weight, layer, zeros))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (linear, {"clip_norm": 0.5, "average": 0.9}),
        (linear, {"accumulate": 2, "batch_size": 4, "precision": "float16"}),
        (of_linen, {"precision": "bfloat16"}),
        (of_equinox, {"precision": "bfloat16"}),
    ],
)
def test_a_complex_parameter_descends(build, options):
    history = fit(model := build(), metrics="grad_norm", **options)
    # At w = 0, the derivatives by the real and imaginary parts, as one complex number.
    ascent = -2 * X.conj().T @ T / T.size
    norm = np.linalg.norm(ascent)
    want = -0.1 * ascent * min(1, options.get("clip_norm", np.inf) / norm)
    assert_close(parts(fx.predict(model, np.eye(3))), parts(want), terms=16)
    assert_close(history["grad_norm"][0], norm, terms=16)


@pytest.mark.slow
@pytest.mark.parametrize("search", ["zoom", "backtracking"])
def test_a_line_search_gets_the_slope_of_a_complex_parameter(search):
    # Along the gradient of |w - i|^2 from 0, a step of 1 gains nothing and one of 1/2 is exact.
    searches = {
        "zoom": optax.scale_by_zoom_linesearch(5),
        "backtracking": optax.scale_by_backtracking_linesearch(5, decrease_factor=0.5),
    }
    optimizer = optax.chain(optax.sgd(1.0), searches[search])
    fit(
        model := linear(), objective=lambda m, _: abs(m.kernel[0, 0] - 1j) ** 2, optimizer=optimizer
    )
    assert_close(parts(model.kernel[0, 0]), parts(1j))


@pytest.mark.slow
def test_the_learning_rate_finder_descends_on_a_complex_parameter():
    options = {"loss": squared_error, "optimizer": optax.sgd, "low": 0.05, "high": 0.2, "steps": 4}
    losses = fx.train.find_learning_rate(linear(), (X, T), **options).losses
    assert losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("kind", ["loss", "metrics"])
def test_a_complex_score_is_refused(kind):
    with pytest.raises(TypeError, match="is complex"):
        fx.evaluate(nnx.Sequential(), (X, X), **{kind: lambda p, t: ((p - t) ** 2).mean()})


BIG = np.array([1, 3_000_000_000])
IDENTITY = nnx.Sequential(lambda x: x)
SMALL = np.ones((2, 3)), np.ones((2, 2))


class WithBuffer(nnx.Module):
    def __init__(self):
        self.offset = nnx.Variable(BIG)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: fx.predict(IDENTITY, BIG),
        lambda: fx.predict(IDENTITY, BIG.tolist()),
        lambda: fx.predict(IDENTITY, collections.UserDict(time=-BIG)),
        lambda: fx.predict(IDENTITY, fx.data.batches(BIG[::-1], 1)),
        lambda: fx.predict(IDENTITY, BIG.astype(np.uint64) * 2),
        lambda: fx.predict(IDENTITY, [np.inf, np.nan, -1e39]),
        lambda: fx.predict(IDENTITY, [1e39j]),
        lambda: fx.predict(IDENTITY, [0, 1e-50]),
        lambda: fx.predict(WithBuffer(), [0]),
        lambda: fx.evaluate(IDENTITY, [(*SMALL, 2**31)], objective=lambda m, b: b[2] * 1.0),
        lambda: fit(linear(), (SMALL[0], BIG)),
        lambda: fit(linear(), SMALL, validation=(SMALL[0], BIG)),
        lambda: fx.train.find_learning_rate(linear(), (SMALL[0], BIG), loss=squared_error),
        lambda: fx.train.shard_batch(BIG, jax.make_mesh((1,), ("data",))),
    ],
)
def test_a_number_that_does_not_fit_32_bits_is_refused(mistake):
    with pytest.raises(ValueError, match=r"does not fit.*jax_enable_x64"):
        mistake()


def test_numbers_that_fit_arrive_whole():
    largest = float(np.finfo(np.float32).max)
    for x in [-(2**31), 2**31 - 1], BIG.astype(np.uint64), [largest, -np.inf, np.nan, 0.5]:
        np.testing.assert_array_equal(fx.predict(IDENTITY, x), x)
    assert fx.predict(IDENTITY, [1.0, 1e-50]).tolist() == [1, 0]
    with jax.enable_x64(True):
        np.testing.assert_array_equal(fx.predict(IDENTITY, BIG), BIG)


@given(st.lists(st.integers(-(2**31) - 2, 2**31 + 1) | st.integers(-(2**63), 2**63 - 1)))
def test_integers_are_refused_just_if_they_would_wrap(values):
    x = np.array(values, np.int64)
    if (x.astype(np.int32) == x).all():
        require_narrowable(x, "x")
    else:
        with pytest.raises(ValueError, match="does not fit"):
            require_narrowable(x, "x")


@pytest.fixture
def optimized():
    """XLA's simplifications can undo the scaling of a norm."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


class Weight(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.zeros(()))


def slope_in_the_data(model, batch):
    return (batch * model.w[...]).sum()


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_one_huge_or_tiny_gradient_is_clipped_and_measured():
    slopes, norms, watch = [2e19, 3e38, 1e-30], [], fx.train.Callback()
    watch.on_scores = lambda run, step, scores: norms.append(scores["grad_norm"])
    options = {"objective": slope_in_the_data, "metrics": "grad_norm", "callbacks": [watch]}
    batches = [np.float32([x]) for x in (slopes[0], -slopes[1], slopes[2])]
    fit(model := Weight(), batches[:1], optimizer=optax.sgd(1.0), clip_norm=1, **options)
    assert_each_close(model.w[...], -1)
    fit(model, iter(batches[1:]), optimizer=optax.sgd(1.0), clip_norm=0.5, **options)
    assert_each_close([model.w[...], *norms], [-0.5, *slopes])


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(
    ("size", "dtype"), [(2e38, "complex64"), (1e-30, "bfloat16"), (1e30, "float32"), (1e200, float)]
)
def test_clipping_a_gradient_that_has_a_constant_factor(size, dtype):
    limit = 1e-3 * min(size, 1)

    def run(x):
        tree = [size * x, size * x[0]]
        return clipped(tree, limit)[1], global_norm(tree)

    with jax.enable_x64(dtype is float):
        got, norm = jax.jit(run)(jnp.ones(1, dtype))
    assert_each_close([got.real, norm], [limit / 2**0.5, size * 2**0.5], dtype=dtype)


@pytest.mark.slow
def test_squares_that_overflow_in_the_optimizer_stop_the_run():
    options = {"objective": slope_in_the_data, "optimizer": optax.adam(0.1)}
    with pytest.raises(FloatingPointError, match=r"squared gradients.*step 1.*clip_norm"):
        fit(Weight(), np.float32([1e21]), **options)
