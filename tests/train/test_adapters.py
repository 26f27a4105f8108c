"""Linen and Equinox models train as in their own libraries' loops."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax import linen
from support import assert_close, normal

import ferrax as fx
from ferrax.train import EquinoxModel, LinenModel

X, T = normal(16, 4), normal(16, 2)
BATCHES = [(X[:8], T[:8]), (X[8:], T[8:])]
KEY = jax.random.key(0)


def mse(predictions, targets):
    return ((predictions - targets) ** 2).mean()


def fit(model, **options):
    defaults = {"loss": mse, "optimizer": optax.sgd(0.1), "epochs": 1, "progress": False}
    return fx.fit(model, BATCHES, **defaults | options)


def descended(params, grads):
    return jax.tree.map(lambda x, g: x - 0.1 * g, params, grads)


class Net(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return linen.Dense(2)(linen.Dropout(self.rate, deterministic=not train)(x))


@pytest.mark.slow
def test_linen_with_batch_norm():
    want = Net().init(KEY, X, False)
    history = fit(model := LinenModel(Net(), want), validation=(X, T))

    def loss(params, statistics, x, t):
        y, changed = Net().apply(statistics | {"params": params}, x, True, mutable="batch_stats")
        return mse(y, t), changed

    for batch in BATCHES:
        grads, changed = jax.jit(jax.grad(loss, has_aux=True))(want["params"], want, *batch)
        want = changed | {"params": descended(want["params"], grads)}
    assert_close(model.variables, want, terms=16)
    assert_close(history["val_loss"][0], mse(Net().apply(want, X, False), T), terms=32)


def equinox_net(rate=0.0):
    layers = [
        eqx.nn.BatchNorm(4, "batch", mode="batch", momentum=0.5),
        eqx.nn.Dropout(rate),
        eqx.nn.Linear(4, 2, key=KEY),
    ]
    return eqx.nn.make_with_state(eqx.nn.Sequential)(layers)


@pytest.mark.slow
def test_equinox_with_batch_norm():
    want, state = equinox_net()
    history = fit(model := EquinoxModel(want, state), validation=(X, T))

    def loss(module, state, x, t):
        y, state = jax.vmap(module, (0, None), (0, None), axis_name="batch")(x, state)
        return mse(y, t), state

    for batch in BATCHES:
        grads, state = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))(want, state, *batch)
        want = eqx.apply_updates(want, jax.tree.map(lambda g: -0.1 * g, grads))
    assert_close(*(eqx.filter(m, eqx.is_array) for m in (model.module, want)), terms=16)
    assert_close(model.state, state, terms=16)
    assert_close(
        history["val_loss"][0], loss(eqx.nn.inference_mode(want), state, X, T)[0], terms=32
    )


@pytest.mark.slow
def test_a_last_batch_of_one_row_does_not_halve_equinoxs_running_variance():
    x = 3 * normal(65, 2)
    module, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema", momentum=0.9)
    model = EquinoxModel(module, state)
    fx.fit(model, (x, x), loss=mse, optimizer=optax.sgd(0.0), epochs=60, progress=False)
    np.testing.assert_allclose(model.state.get(module.ema_state_index)[1], x.var(0), rtol=3 / 65)


class ModeInAField(linen.Module):
    deterministic: bool = True

    @linen.compact
    def __call__(self, x):
        return linen.Dense(2)(linen.Dropout(0.5, deterministic=self.deterministic)(x))


WITH_DROPOUT = {
    "Linen": lambda: LinenModel(Net(0.5), Net().init(KEY, X, False)),
    "Linen field": lambda: LinenModel(ModeInAField(), ModeInAField().init(KEY, X)),
    "Equinox": lambda: EquinoxModel(*equinox_net(0.5)),
}


@pytest.mark.slow
@pytest.mark.parametrize("library", WITH_DROPOUT)
def test_dropout_differs_at_each_step_and_is_off_in_evaluation(library, tmp_path):
    model = WITH_DROPOUT[library]()
    losses = fit(model, optimizer=optax.sgd(0.0), epochs=3)["loss"]
    assert len(set(losses)) == 3
    rows = fx.predict(model, np.ones((8, 4)))
    assert_close(rows, np.tile(rows[0], (8, 1)), terms=4)
    fit(WITH_DROPOUT[library](), checkpoint_dir=tmp_path)
    resumed = fit(WITH_DROPOUT[library](), checkpoint_dir=tmp_path, epochs=2)
    assert resumed["loss"] == fit(WITH_DROPOUT[library](), epochs=2)["loss"]


@pytest.mark.slow
def test_frozen_paths_precision_and_annotations_reach_the_wrapped_model():
    dtypes = []

    class Annotated(linen.Module):
        @linen.compact
        def __call__(self, x):
            init = linen.with_partitioning(linen.initializers.normal(1), (None, "model"))
            y = linen.Dense(2, kernel_init=init, name="values")(x)
            dtypes.append(y.dtype.name)
            return y

    model = LinenModel(Annotated(), Annotated().init(KEY, X))
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))
    fit(model, frozen="params.values.bias", precision="bfloat16", mesh=mesh)
    trained = model.variables["params"]["values"]
    assert (dtypes[-1], trained["kernel"].sharding.spec) == ("bfloat16", jax.P(None, "model"))
    assert not trained["bias"].any()


@pytest.mark.parametrize(
    "module", [linen.Dense(2), eqx.nn.MLP(4, 2, 3, 1, key=KEY)], ids=["Linen", "Equinox"]
)
def test_the_line_in_the_error_works(module):
    with pytest.raises(TypeError, match="Wrap it as model = ") as error:
        fit(module)
    line = str(error.value).split("model = ")[1].partition(", and find")[0]
    first, second = fit(eval(line, {"fx": fx, "module": module, "key": KEY, "x": X}), epochs=2)[
        "loss"
    ]
    assert second < first
