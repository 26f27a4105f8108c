"""`fx.compile` splits a model once, and still sees every change to it."""

import gc
import subprocess
import sys
import weakref

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, normal

import ferrax as fx

X = normal(4, 3)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)])
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.gain = 1.0
        self.shifts = [0.0]
        self.offset = jnp.zeros(())
        self.extra = nnx.data({"w": nnx.Param(jnp.ones(()), power=1)})

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        self.layers[0].kernel[...] += 0.01  # a tied kernel changes too
        w = self.extra["w"]
        x = self.gain * self.drop(self.norm(x)) * (1 + w[...]) ** w.power
        return x + sum(self.shifts) + self.offset + getattr(self, "late", 0)


class Doubling(nnx.Dropout):
    def __call__(self, x):
        return 2 * x


CHANGES = {
    "eval": lambda m: m.eval(),
    "train": lambda m: m.train(),
    "assigned weight": lambda m: m.layers[1].bias.set_value(jnp.ones(3)),
    "replaced variable": lambda m: setattr(m.layers[1], "bias", nnx.Param(jnp.full(3, 2.0))),
    "replaced layer": lambda m: m.layers.__setitem__(1, nnx.Linear(3, 3, rngs=nnx.Rngs(7))),
    "added layer": lambda m: m.layers.append(nnx.Linear(3, 3, rngs=nnx.Rngs(8))),
    "tied": lambda m: setattr(m.layers[1], "kernel", m.layers[0].kernel),
    "static attribute": lambda m: setattr(m, "gain", 2.0),
    "added attribute": lambda m: setattr(m, "late", 5),
    "list in place": lambda m: m.shifts.append(3.0),
    "bare array": lambda m: setattr(m, "offset", jnp.ones(())),
    "dict in place": lambda m: m.extra.update(w=nnx.Param(jnp.zeros(()), power=1)),
    "metadata": lambda m: m.extra["w"].set_metadata(power=2),
    "class": lambda m: setattr(m.drop, "__class__", Doubling),
    "reseeded": lambda m: nnx.reseed(m, default=3),
}


def follows_eager_code(changes, **options):
    ours, eager = Net(), Net()
    compiled = fx.compile(lambda m, x: m(x), **options)
    for change in [lambda m: None, *changes]:
        change(ours), change(eager)
        for _ in range(2):
            assert_close(compiled(ours, X), eager(X), terms=100)
    assert_close(*(nnx.state(m, nnx.Not(nnx.RngKey)) for m in (ours, eager)), terms=100)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ferrax.graph.RecompileWarning")
def test_each_change_is_seen():
    follows_eager_code(CHANGES.values())


@pytest.mark.slow
@given(st.lists(st.sampled_from(list(CHANGES)), max_size=3), st.booleans())
def test_changes_in_any_order_are_seen(names, donate):
    follows_eager_code([CHANGES[name] for name in names], donate=donate)


def test_an_unchanged_model_is_not_split_again(monkeypatch):
    model, compiled = Net(), fx.compile(lambda m, x: m(x))
    compiled(model, X)
    monkeypatch.setattr(nnx, "split", None)
    monkeypatch.setattr(nnx, "merge", None)
    compiled(model, X)
    assert model.drop.rngs.count[...] == 2


@pytest.mark.slow
def test_a_rebuilt_model_is_not_traced_again_and_an_old_one_is_freed():
    traces, tx = [], optax.sgd(0.1, momentum=0.9)

    @fx.compile
    def step(model, optimizer):
        traces.append(1)
        optimizer.update(model, fx.grad(lambda m: m(X).sum())(model))

    for seed in range(3):
        model = nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(seed)))
        step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))
    assert len(traces) == 1
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step(model, optimizer)
    kernel = weakref.ref(model.layers[0].kernel.get_raw_value())
    del model, optimizer
    gc.collect()
    assert kernel() is None


def test_a_function_may_restructure_and_return_modules():
    @fx.compile
    def grow(model):
        model.offset += 1
        model.seen = nnx.Intermediate(model.offset * 2)
        return model.norm

    model = Net()
    assert [grow(model), grow(model)] == [model.norm] * 2
    assert (model.offset, model.seen[...]) == (2, 4)
    made = fx.compile(lambda: nnx.Linear(3, 2, rngs=nnx.Rngs(0)))()
    grads = fx.compile(fx.grad(lambda m: m(X).sum()))(made)
    assert_close(grads["bias"][...], np.full(2, 4.0))


def test_under_other_transformations():
    layer, compiled = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), fx.compile(lambda m, x: m(x).sum())
    with jax.checking_leaks():
        assert_close(nnx.jit(nnx.grad(compiled))(layer, X)["bias"][...], np.full(2, 4.0))
    assert_close(jax.vmap(lambda x: compiled(layer, x))(X), layer(X).sum(1), terms=6)


def test_a_tracer_cannot_be_left_in_a_model():
    model, compiled = Net(), fx.compile(lambda m, x: m(x))
    with pytest.raises(flax.errors.TraceContextError):
        jax.vmap(lambda x: compiled(model, x))(X[None])
    assert np.isfinite(model(X)).all()


@pytest.mark.parametrize("donate", [False, True])
def test_an_error_in_tracing_leaves_the_model_usable(donate):
    model = Net()
    with pytest.raises(ZeroDivisionError):
        fx.compile(lambda m: (m(X), 1 / 0), donate=donate)(model)
    assert_close(model(X), Net()(X))


def test_a_model_whose_child_points_back_is_freed():
    model, compiled = nnx.Sequential(nnx.Dropout(0.0)), fx.compile(lambda m: 0)
    model.layers[0].parent = model
    compiled(model)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("options", [{}, {"keep_unused": True}], ids=["flat", "nnx.jit"])
def test_donation_keeps_one_copy_and_survives_shared_arrays(options):
    def halve(model, x):
        model.kernel[...] /= 2
        return x.sum()

    layer = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    memory = fx.compile(halve, donate=True).lower(layer, X).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 65 * 64 * 4
    layer.twin = nnx.Param(layer.bias.get_raw_value())
    data = layer.kernel.get_raw_value()
    fx.compile(halve, donate=True, **options)(layer, data)
    assert_close(layer.kernel[...] * 2, data)
    assert_close(layer.twin[...], layer.bias[...])


def test_recompiles_are_explained_and_then_warned_of():
    @fx.compile(static_argnames="mode")
    def step(model, optimizer, x, mode="a"):
        return x

    model = nnx.Dropout(0.5)
    optimizers = [nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param) for _ in range(2)]
    step(model, optimizers[0], X, "a")
    step(model, optimizers[0], X[:2], "a")
    model.eval()
    step(model, optimizers[0], X[:2], "a")
    step(model, optimizers[0], X[:2], mode="b")
    step(model, optimizers[1], X[:2], mode="b")
    assert step.recompiles[:3] == [
        "x changed from float32 (4, 3) to float32 (2, 3)",
        "model.deterministic changed from False to True",
        "mode changed from 'a' to 'b'",
    ]
    assert step.recompiles[3].startswith("optimizer.tx.init is another object")
    with pytest.warns(fx.graph.RecompileWarning, match="step has been compiled 6 times.*x changed"):
        step(model, optimizers[1], X[:1], mode="b")


@pytest.mark.slow
def test_the_persistent_cache_serves_a_second_process(tmp_path):
    code = (
        "import sys, jax, ferrax as fx\n"
        "jax.numpy.ones(3) + 1  # the cache must start even after something was compiled\n"
        "jax.monitoring.register_event_listener(lambda event, **_: print(event))\n"
        "fx.compile(lambda x: x * 3, cache=sys.argv[1])(2.0)"
    )
    command = [sys.executable, "-c", code, str(tmp_path / "cache")]
    runs = [subprocess.run(command, check=True, capture_output=True, text=True) for _ in range(2)]
    assert ["cache_hits" in run.stdout for run in runs] == [False, True]
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="needs a folder"):
        fx.compile(abs, cache=tmp_path / "file")


def test_donating_through_nnx_jit_spares_an_array_that_is_also_data():
    layer, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.ones(2)
    layer.bias.set_value(data)

    @fx.compile(donate=True, inline=False)  # an option that only nnx.jit takes
    def step(layer, x):
        layer.bias[...] += x

    for _ in range(3):
        step(layer, data)
    assert (layer.bias[...].tolist(), data.tolist()) == ([4, 4], [1, 1])


def test_nothing_is_donated_within_another_transformation():
    model, x = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), np.ones((4, 3), np.float32)
    kernel = np.array(model.kernel[...])
    total = fx.compile(lambda m, x: m(x).sum(), donate=True)
    np.testing.assert_array_equal(nnx.grad(total)(model, x)["bias"][...], [4, 4])
    rows = jax.vmap(lambda row: total(model, row))(x)
    np.testing.assert_allclose(rows, np.full(4, kernel.sum()), rtol=1e-6)
    np.testing.assert_array_equal(model.kernel[...], kernel)


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [("a", jnp.sin, jnp.cos), ("a", (1, 2), (5, 2)), ("a", 1, 1.0), ("b", 1, 1)],
)
def test_any_change_within_a_static_container_is_seen(key, old, new):
    model, seen = nnx.Module(), []
    model.options = {"a": old}
    fn = fx.compile(lambda m: seen.append(repr(m.options)))
    fn(model)
    del model.options["a"]
    model.options[key] = new
    fn(model)
    fn(model)
    assert seen == [repr({"a": old}), repr({key: new})]


def test_a_model_on_its_back_end_can_be_closed_over_within_a_transformation():
    model, x = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.ones(3)
    compiled = fx.compile(model, backend=x.device)
    grad = jax.grad(lambda x: compiled(x).sum())(x)
    assert_close(grad, np.sum(model.kernel[...], 1), terms=2)


@pytest.mark.parametrize("donate", [False, True])
def test_state_that_holds_no_tracer_is_updated_from_another_trace(donate):
    @fx.compile(donate=donate)
    def counted(model, x):
        model.calls[...] += 1
        return model.weight[...] * x

    def build():
        model = nnx.Module()
        model.weight, model.calls = nnx.Param(jnp.array(3.0)), nnx.Variable(jnp.array(0))
        return model

    model = build()
    assert jax.grad(lambda x: counted(model, x))(1.0) == 3
    assert jax.vmap(lambda x: counted(model, x))(jnp.arange(2.0)).tolist() == [0, 3]
    assert model.calls[...] == 2

    built_in_a_trace = []
    jax.grad(lambda x: built_in_a_trace.append(build()) or x)(1.0)
    (model,) = built_in_a_trace
    assert [counted(model, 2.0), model.weight[...], model.calls[...]] == [6, 3, 1]
