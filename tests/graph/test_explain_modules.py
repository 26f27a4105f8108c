"""`fx.explain` and `fx.find_nan` name the modules of Linen and Equinox models."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState

import ferrax as fx

X, KEY = np.ones((4, 8), np.float32), jax.random.key(0)
WIDE, NARROW = 2 * 4 * 8 * 8, 2 * 4 * 8 * 2  # the FLOPs of a product with 8 and with 2 outputs
slow = pytest.mark.slow


def products(report):
    """The FLOPs of the matrix products in each module."""
    flops = collections.Counter()
    for step in report.steps:
        if step.name == "dot_general":
            flops[step.module] += step.flops
    return flops


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        return jnp.sin(linen.Dense(8)(x)), None


class Net(linen.Module):
    block: type = Block
    outputs: int = 2

    @linen.compact
    def __call__(self, x):
        for i in range(2):
            x, _ = self.block(name=f"Block_{i}")(x, None)
        return jnp.sqrt(linen.Dense(self.outputs)(x))


def shapes_of(model):
    return jax.eval_shape(model.init, KEY, X)


# The first layer's input needs no gradient.
LINEN = {"Block_0.Dense_0": 2 * WIDE, "Block_1.Dense_0": 3 * WIDE, "Dense_0": 3 * NARROW}


@pytest.mark.parametrize("grad", [jax.grad, pytest.param(fx.grad, marks=slow)])
@pytest.mark.parametrize("wrap", [jax.jit, pytest.param(fx.compile, marks=slow)])
def test_linen(grad, wrap):
    step = wrap(grad(lambda params, x: Net().apply(params, x).sum()))
    report = fx.explain(step, shapes_of(Net()), X)
    assert products(report) == LINEN
    assert {step.module for step in report.steps if step.name == "sqrt"} == {""}
    assert all(row in str(report) for row in ("Block_1.Dense_0: Dense", "(model): Net"))


@slow
def test_traces_that_jit_has_cached():
    forward, params = jax.jit(Net().apply), shapes_of(Net())
    step = jax.jit(fx.grad(lambda params, x: forward(params, x).sum()))
    step.trace(params, X)
    assert [products(fx.explain(step, params, X)) for _ in range(2)] == [LINEN, LINEN]
    assert "module#" not in jax.jit(lambda p: forward(p, X)).lower(params).as_text(debug_info=True)


@slow
def test_a_train_state():
    @jax.jit
    def step(state, x):
        grads = jax.grad(lambda params: state.apply_fn(params, x).sum())(state.params)
        return state.apply_gradients(grads=grads)

    state = TrainState.create(apply_fn=Net().apply, params=Net().init(KEY, X), tx=optax.adam(0.1))
    assert products(fx.explain(step, state, X)) == LINEN


@slow
@pytest.mark.parametrize("grad", [jax.grad, fx.grad])
def test_linen_remat_and_scan(grad):
    def explained(block):
        model = Net(block)
        return products(fx.explain(grad(lambda p, x: model.apply(p, x).sum()), shapes_of(model), X))

    again = collections.Counter({"Block_0.Dense_0": WIDE, "Block_1.Dense_0": WIDE})
    assert explained(linen.remat(Block)) == collections.Counter(LINEN) + again
    scan = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=5)
    assert explained(scan) == {**LINEN, "Block_0.Dense_0": 15 * WIDE, "Block_1.Dense_0": 15 * WIDE}


@slow
def test_several_linen_models():
    models = Net(outputs=8), Net(), Block()

    def forward(params, x):
        return [model.apply(p, x) for model, p in zip(models, params, strict=True)]

    flops = products(fx.explain(forward, [shapes_of(model) for model in models], X))
    assert [flops[f"{name}.Dense_0"] for name in ("Net", "Net#2", "Block")] == [WIDE, NARROW, WIDE]


@slow
def test_a_linen_model_with_several_methods_is_one_model():
    class Pair(linen.Module):
        first: linen.Module
        second: linen.Module

        def __call__(self, x):
            return self.decode(self.first(x)[0])

        def decode(self, x):
            return self.second(x)

    model = Pair(Block(), linen.Dense(2))
    report = fx.explain(model.apply, shapes_of(model), X)
    assert products(report) == {"first.Dense_0": WIDE, "second": NARROW}


@slow
def test_a_near_miss_names_its_module():
    class Attention(linen.Module):
        def __call__(self, x):
            weights = jax.nn.softmax(x @ x.T)
            return (weights @ x).sum() + weights.var()

    model = linen.Sequential([Attention()])
    report = fx.explain(fx.grad(lambda x: model.apply({}, x)), np.ones((1024, 8), np.float32))
    assert [miss.module for miss in report.near_misses] == ["layers_0"]


class Model(eqx.Module):
    mlp: eqx.nn.MLP

    def __init__(self):
        self.mlp = eqx.nn.MLP(8, 2, 8, 3, jnp.sin, key=KEY)

    def __call__(self, x):
        return jnp.sqrt(self.mlp(x))

    def batched(self, x):
        return jax.vmap(self)(x)


@pytest.fixture(scope="module")
def model():
    return eqx.filter_eval_shape(Model)


def loss(model, x):
    return jax.vmap(model)(x).sum()


FORWARD = {f"mlp.layers.{i}": n for i, n in enumerate([WIDE, WIDE, WIDE, NARROW])}
EQUINOX = {path: 3 * n for path, n in FORWARD.items()} | {"mlp.layers.0": 2 * WIDE}


def test_an_equinox_model(model):
    report = fx.explain(model, X[0])
    assert products(report) == {path: n // 4 for path, n in FORWARD.items()}
    assert all(row in str(report) for row in ("mlp.layers.3: Linear", "(model): Model"))
    assert (type(model), type(model.mlp.layers[0])) == (Model, eqx.nn.Linear)


@slow
@pytest.mark.parametrize(
    "wrap", [eqx.filter_vmap, lambda m: m.batched, lambda m: eqx.filter_jit(m.batched)]
)
def test_a_transformed_equinox_model(wrap):
    assert products(fx.explain(wrap(Model()), X)) == FORWARD


@slow
@pytest.mark.parametrize("grad", [eqx.filter_grad, fx.grad])
@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit, fx.compile])
def test_an_equinox_training_step(grad, wrap):
    model, optimizer = Model(), optax.adam(0.1)

    @wrap
    def step(state, model, x):
        updates, state = optimizer.update(grad(loss)(model, x), state)
        return state, eqx.apply_updates(model, updates)

    state = optimizer.init(eqx.filter(model, eqx.is_array))
    step(state, model, X)
    assert [products(fx.explain(step, state, model, X)) for _ in range(2)] == [EQUINOX, EQUINOX]


@slow
def test_equinox_layers_that_a_function_calls_itself():
    def loss(model, x):
        for layer in model.mlp.layers:
            x = eqx.filter_vmap(layer)(x)
        return jnp.sqrt(x).sum()

    def step(model, state, x):
        return optax.adam(0.1).update(eqx.filter_grad(loss)(model, x), state)

    state = optax.adam(0.1).init(eqx.filter(Model(), eqx.is_array))
    assert products(fx.explain(step, Model(), state, X)) == EQUINOX


@slow
def test_two_equinox_models():
    step = eqx.filter_jit(lambda student, teacher, x: loss(student, x) - loss(teacher, x))
    assert products(fx.explain(step, Model(), Model(), X)) == {
        f"{name}.{path}": n for name in ("student", "teacher") for path, n in FORWARD.items()
    }


@pytest.mark.parametrize("is_closed_over", [True, pytest.param(False, marks=slow)])
def test_a_partitioned_model(model, is_closed_over):
    params, static = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    step = jax.grad(lambda params, x, static=static: loss(eqx.combine(params, static), x))
    args = (params, X) if is_closed_over else (params, X, static)
    assert products(fx.explain(step, *args)) == EQUINOX


def test_classes_are_restored_after_an_error(model):
    classes = Model, eqx.nn.MLP, eqx.nn.Linear
    before = [dict(vars(cls)) for cls in classes]

    def step(given, x):
        jax.tree.map(lambda *_: None, given, model)
        if vars(Model)["__call__"] is not before[0]["__call__"]:
            raise KeyboardInterrupt
        return given(x)

    with pytest.raises(KeyboardInterrupt):
        fx.explain(step, model, X[0])
    assert [dict(vars(cls)) for cls in classes] == before


@slow
def test_find_nan():
    params = Net().init(KEY, X)
    params["params"]["Block_1"]["Dense_0"]["kernel"] = jnp.full((8, 8), 3e38)
    params["params"]["Block_0"]["Dense_0"]["kernel"] = jnp.eye(8)
    assert fx.find_nan(Net().apply, params, X).module == "Block_1.Dense_0"
    huge = eqx.tree_at(lambda m: m.mlp.layers[0].weight, Model(), jnp.full((8, 8), 3e38))
    assert fx.find_nan(eqx.filter_jit(loss), huge, X).module == "mlp.layers.0"
