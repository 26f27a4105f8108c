"""Each step of `fit` is that of a loop of one's own, whatever the optimizer and the model do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_each_close, normal

import ferrax as fx
from ferrax.train.loop._optimizer import Optimizer, clipped, global_norm

X, T = normal(16, 4), normal(16, 2)
BATCHES = [(X[i : i + 4], T[i : i + 4]) for i in range(0, 16, 4)]


def mse(predictions, targets):
    return ((predictions - targets) ** 2).mean()


def linear():
    return nnx.Linear(4, 2, rngs=nnx.Rngs(0))


def fit(model, data=BATCHES, **options):
    loss = {} if "objective" in options else {"loss": mse}
    defaults = {**loss, "optimizer": optax.sgd(0.1), "epochs": 1, "progress": False}
    return fx.fit(model, data, **defaults | options)


def own_loop(model, optimizer, extra=lambda value, loss: {}, wrt=nnx.Param):
    """`extra` makes the optimizer's keywords from the loss and a function of the parameters."""
    optimizer = nnx.Optimizer(model, optimizer, wrt=wrt)

    @nnx.jit
    def step(model, optimizer, x, t):
        def loss(params):
            return mse(x @ params["kernel"] + params["bias"][None], t)

        gradient = nnx.value_and_grad(lambda m: mse(m(x), t), argnums=nnx.DiffState(0, wrt))
        value, grads = gradient(model)
        optimizer.update(model, grads, **extra(value, loss))

    for batch in BATCHES:
        step(model, optimizer, *batch)
    return nnx.state(model)


class Weight(nnx.Module):
    def __init__(self, dtype):
        self.w = nnx.Param(jnp.zeros(1, dtype))


@pytest.mark.parametrize(
    ("dtype", "slope"), [(jnp.float16, 256), (jnp.float16, 60_000), (jnp.float32, 1e30)]
)
def test_a_norm_whose_square_overflows_still_clips(dtype, slope):
    model = Weight(dtype)
    options = {"optimizer": optax.sgd(1.0), "clip_norm": 1, "metrics": "grad_norm"}
    history = fit(model, BATCHES[:1], objective=lambda m, _: slope * m.w[0], **options)
    assert_each_close([model.w[0], history["grad_norm"][0]], [-1, slope], dtype=dtype)


_clipped_and_norm = jax.jit(lambda tree, limit: (clipped(tree, limit), global_norm(tree)))


@given(st.integers(-15, 36), st.integers(-3, 3), st.integers(0, 99))
def test_clipping_matches_float64_at_any_size(size, limit, seed):
    tree = [normal(n, seed=seed) * np.float32(10.0**size) for n in (3, 5)]
    norm = np.linalg.norm(np.concatenate(tree).astype(float))
    got, got_norm = _clipped_and_norm(tree, 10.0**limit)
    assert_close(got, [x.astype(float) * min(1, 10.0**limit / norm) for x in tree], terms=8)
    assert_close(got_norm, norm, terms=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [nnx.BatchNorm, pytest.param(fx.nn.BatchNorm, marks=pytest.mark.slow)]
)
def test_a_last_batch_of_one_row_does_not_halve_the_running_variance(kind):
    x, model = 3 * normal(65, 2), kind(2, momentum=0.9, rngs=nnx.Rngs(0))
    fit(model, (x, x), epochs=60)
    # The variance of 64 of the rows, weighted 64 to 1 against a single row's 0, is within 3/65.
    np.testing.assert_allclose(model.var[...], x.var(0), rtol=3 / 65)


@pytest.mark.parametrize("ready", [False, True])
def test_drop_last(ready):
    seen, data = [], (X[:14], T[:14])
    watch = fx.train.Callback()
    watch.on_step = lambda run: seen.append(run.step)
    if ready:  # only the last is dropped, and not a short one before it
        data = [BATCHES[0], (X[:2], T[:2]), BATCHES[1], (X[:2], T[:2])]
    fit(linear(), data, batch_size=4, drop_last=True, epochs=2, callbacks=[watch])
    assert seen == [1, 2, 3, 4, 5, 6]


def masked_loss(model, batch):
    x, t, mask = batch
    loss = (((model(x) - t) ** 2).sum(1) * mask).sum() / mask.sum()
    return loss, {"size": (x[:, 0] * mask).sum() / mask.sum()}


@pytest.mark.parametrize(
    ("tokens", "weight"),
    [
        ([1, 6, 2, 3], lambda batch: batch[2].sum()),
        ([0, 6, 0, 3], lambda batch: int(np.count_nonzero(batch[2]))),
    ],
    ids=["traced", "empty batches and NumPy"],
)
def test_accumulation_with_batch_weight_is_one_whole_batch(tokens, weight):
    x, t = normal(4, 6, 4), normal(4, 6, 2)
    mask = np.arange(6)[None] < np.array(tokens)[:, None]
    batches, model = list(zip(x, t, mask, strict=True)), linear()
    w, x, t = np.array(model.kernel[...], float), x[mask], t[mask]
    want = {"loss": ((x @ w - t) ** 2).sum(1).mean(), "size": x[:, 0].mean()}
    options = {"objective": masked_loss, "batch_weight": weight}
    assert_close(fx.evaluate(model, batches, **options), want, terms=24)
    history = fit(model, batches, accumulate=4, **options)
    assert_close({name: values[0] for name, values in history.items()}, want, terms=24)
    assert_close(model.kernel[...], w - 0.2 * x.T @ (x @ w - t) / len(x), terms=24)


def spectral():
    return nnx.SpectralNorm(linear(), rngs=nnx.Rngs(1))


class Shrinking(nnx.Module):
    def __init__(self):
        self.layer, self.gain = linear(), nnx.Param(jnp.ones(()))

    def __call__(self, x):
        self.gain[...] *= 0.5
        return self.layer(x) * self.gain[...]


def rematerialized():
    return type("Rematerialized", (Shrinking,), {"__call__": nnx.remat(Shrinking.__call__)})()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "frozen"),
    [
        (spectral, None),
        pytest.param(Shrinking, "gain", marks=pytest.mark.slow),
        pytest.param(rematerialized, None, marks=pytest.mark.slow),
        pytest.param(rematerialized, "gain", marks=pytest.mark.slow),
    ],
)
def test_a_call_that_assigns_to_a_parameter(build, frozen):
    fit(model := build(), frozen=frozen or ())
    trained = nnx.All(nnx.Param, nnx.Not(nnx.PathContains(frozen)))
    assert_close(nnx.state(model), own_loop(build(), optax.sgd(0.1), wrt=trained), terms=16)


@pytest.mark.slow
def test_assignments_survive_accumulation_and_half_precision():
    fit(model := Shrinking(), optimizer=optax.sgd(0.0), accumulate=2, precision="bfloat16")
    assert model.gain[...] == 1 / 16


def sam(**options):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    return optax.contrib.sam(optax.sgd(0.1), ascent, **options)


@pytest.mark.slow
def test_a_run_does_not_end_on_weights_that_sam_has_perturbed():
    history = fit(model := linear(), BATCHES[:1], optimizer=sam(), epochs=3, validation=BATCHES)
    fit(want := linear(), BATCHES[:1], optimizer=sam(), epochs=2)
    assert_close(nnx.state(model), nnx.state(want))
    assert history["val_loss"][0] != history["val_loss"][1] == history["val_loss"][2]


def on_plateau():
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1, rtol=0.9)
    return optax.MultiSteps(optax.chain(optax.sgd(0.1), plateau), 2)


def by_value(updates, state, params, *, value):
    return jax.tree.map(lambda g: -0.1 * g / value, updates), state


OPTIMIZERS = {
    "MultiSteps": (on_plateau, lambda value, loss: {"value": value}),
    "Sophia": (lambda: optax.contrib.sophia(0.01), lambda value, loss: {"obj_fn": loss}),
    "SAM": (sam, lambda value, loss: {}),
    "opaque SAM in a chain": (
        lambda: optax.chain(optax.identity(), sam(opaque_mode=True)),
        lambda value, loss: {"grad_fn": lambda params, _: jax.grad(loss)(params)},
    ),
    "only a value": (
        lambda: optax.chain(optax.GradientTransformationExtraArgs(lambda _: (), by_value)),
        lambda value, loss: {"value": value},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_gets_the_keywords_that_it_takes(name):
    build, extra = OPTIMIZERS[name]
    fit(model := linear(), optimizer=build(), clip_norm=1e9)
    assert_close(nnx.state(model), own_loop(linear(), build(), extra), terms=16)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: optax.MultiSteps(optax.chain(x), 2)])
def test_an_optimizer_for_per_example_gradients_is_refused(wrap):
    with pytest.raises(ValueError, match="a gradient for each example"):
        fit(linear(), optimizer=wrap(optax.contrib.dpsgd(0.1, 1.0, 1.0, key=0)), clip_norm=1)


def rate_of(given):
    optimizer, params = Optimizer(given, None), {"a": jnp.ones((2, 2)), "b": jnp.ones(2)}
    before = optimizer.init(params)
    after = optimizer.update(params, before, params, value=jnp.ones(()))[1]
    return optimizer.learning_rate(before, after)


def schedule(count):
    return 0.25 / (1 + count)


ALIASES = "adabelief adafactor adagrad adam adamw lamb lars lion novograd radam rmsprop sgd sm3"
RATES = {
    **{name: functools.partial(getattr(optax, name), 0.25) for name in ALIASES.split()},
    "schedule": lambda: optax.adamw(schedule),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(schedule),
    "injected scale": lambda: optax.inject_hyperparams(optax.scale)(-0.25),
    "by hand": lambda: optax.chain(
        optax.scale_by_adam(), optax.scale_by_schedule(schedule), optax.scale(-1)
    ),
    "named": lambda: optax.named_chain(("a", optax.clip(1)), ("b", optax.sgd(0.25))),
    "wrapped": lambda: optax.MultiSteps(optax.apply_if_finite(optax.sgd(schedule), 3), 1),
    "groups": lambda: optax.partition({0: optax.sgd(0.1), 1: optax.adam(0.25)}, {"a": 0, "b": 1}),
    "optimistic": lambda: optax.optimistic_gradient_descent(0.5, alpha=0.5),
    "muon": lambda: optax.contrib.muon(0.25),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", RATES)
def test_the_learning_rate_is_read_from_the_optimizer(name):
    assert jax.jit(lambda: rate_of(RATES[name]()))() == 0.25


@pytest.mark.parametrize(
    "given",
    [
        optax.rprop(0.25),
        optax.contrib.schedule_free_sgd(0.25),
        optax.contrib.prodigy(),
        optax.identity(),
    ],
)
def test_a_learning_rate_that_cannot_be_read_is_not_guessed(given):
    with pytest.raises(ValueError, match="inject_hyperparams"):
        jax.eval_shape(lambda: rate_of(given))
