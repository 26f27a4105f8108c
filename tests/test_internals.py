"""If JAX, Flax or optax changes what Ferrax relies on, that costs speed or a feature, and says so.

Each test imitates such a change, and then checks the message and the results.
"""

import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from rewriting import fired
from support import assert_close

import ferrax as fx
from ferrax._util import internals
from ferrax.graph.ir import delaying
from ferrax.graph.jit._snapshot import snapshots_are_reliable
from ferrax.rules._batch_axes import with_batch_axes_of
from ferrax.verify.inputs._custom_rules import applied_rules_show

GUARDS = {name: x for name, x in vars(internals).items() if isinstance(x, internals.Guard)} | {
    "delaying": delaying.delaying_is_transparent,
    "snapshots": snapshots_are_reliable,
    "applied rules": applied_rules_show,
}
X = np.float32([-1.0, 0.5, 2.0])


@pytest.fixture(autouse=True)
def _repeat_the_self_tests(monkeypatch):
    for guard in GUARDS.values():
        monkeypatch.setattr(guard, "_passed", None)
        monkeypatch.setattr(guard, "_has_warned", False)


@pytest.mark.parametrize("name", GUARDS)
def test_the_installed_versions_pass_in_any_context(name):
    def traced(x):
        assert GUARDS[name].holds()
        return x

    mesh = jax.make_mesh((1,), ("a",))
    with jax.set_mesh(mesh), jax.checking_leaks(), jax.transfer_guard("disallow"):
        mapped = jax.shard_map(jax.vmap(traced), in_specs=jax.P(), out_specs=jax.P())
        jax.eval_shape(mapped, jax.ShapeDtypeStruct((2,), np.float32))


def test_a_self_test_that_raises_has_failed_and_warns_once():
    guard = internals.Guard(lambda: 1 / 0, "jax", "something is lost")
    with pytest.warns(RuntimeWarning, match=f"jax {jax.__version__} .* something is lost") as seen:
        assert [guard.holds(), guard.holds()] == [False, False]
    assert len(seen) == 1
    with pytest.raises(RuntimeError, match="something is lost"):
        guard.require()


AFTER_MAIN = """
import threading
from ferrax._util.internals import origins

def later():
    threading.main_thread().join()
    print(origins.holds())

threading.Thread(target=later).start()
"""


def test_a_self_test_runs_after_the_main_thread_has_ended():
    done = subprocess.run([sys.executable, "-c", AFTER_MAIN], capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


# Flax


def assert_compile_follows_a_counter(**options):
    @fx.compile(**options)
    def add(model):
        model.count.set_raw_value(model.count.get_raw_value() + model.count.step)

    model = nnx.Module()
    model.count = nnx.Variable(jnp.array(0), step=1)
    for step, want in [(1, 1), (1, 2), (10, 12)]:
        model.count.set_metadata(step=step)
        add(model)
        assert model.count.get_value() == want


@pytest.mark.parametrize("donate", [False, True])
def test_a_flax_whose_split_copies_variables(monkeypatch, donate):
    split = nnx.split
    monkeypatch.setattr(nnx, "split", lambda node: split(nnx.clone(node)))
    with pytest.warns(RuntimeWarning, match="flax .* overhead of nnx.jit"):
        assert_compile_follows_a_counter(donate=donate)


def test_a_flax_that_hands_out_one_dict_of_metadata(monkeypatch):
    dicts, get = {}, nnx.Variable.get_metadata

    def shared_get(variable, *args):
        if args:
            return get(variable, *args)
        shared = dicts.setdefault(id(variable), (variable, {}))[1]
        shared.update(get(variable))
        return shared

    monkeypatch.setattr(nnx.Variable, "get_metadata", shared_get)
    with pytest.warns(RuntimeWarning, match="flax .* overhead of nnx.jit"):
        assert_compile_follows_a_counter()


# JAX


def loss(x):
    return jnp.sum(jnp.tanh(jax.nn.relu(x)))


def assert_grad_is_right(message, rewrites):
    with pytest.warns(RuntimeWarning, match=message):
        grad = fx.grad(loss)(X)
    assert_close(grad, (X > 0) / np.cosh(np.float64(X)) ** 2, terms=16)
    assert fired(loss, X) == rewrites


def test_a_jax_whose_traces_cannot_be_left(monkeypatch):
    monkeypatch.setattr(internals, "outside_traces", contextlib.nullcontext)
    wrong = fx.rules.Implementation(
        "wrong", platform="cpu", forward=lambda x: (x, x), backward=lambda g, saved: {"x": g}
    )

    @fx.rule(grads={"x": lambda g: 2 * g}, implementations=[wrong])
    def double(x):
        return 2 * x

    with pytest.warns(RuntimeWarning, match="a kernel that needs a self-test is not used"):
        np.testing.assert_array_equal(double(X), 2 * X)


@pytest.mark.parametrize("frame", ["JVP_RULE_CALLER", "VJP_CALLER"])
def test_a_jax_that_renames_the_caller_of_a_rule(monkeypatch, frame):
    monkeypatch.setattr(internals, frame, "renamed")
    wrong = jax.custom_vjp(jnp.sin)
    wrong.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (2 * g * jnp.cos(x),))
    with pytest.warns(RuntimeWarning, match="inner jax.grad"):
        report = fx.check(jax.grad(lambda x: wrong(x).sum()), X, quick=True)
    assert report.verdict == "inconclusive"
    assert fx.check(wrong, X, quick=True).verdict == "wrong"


def test_a_jax_that_keeps_a_custom_gradients_function_elsewhere(monkeypatch):
    monkeypatch.setattr(jax, "custom_gradient", lambda fn: jax.custom_vjp(lambda x: fn(x)[0]))
    with pytest.warns(RuntimeWarning, match="does not find the rules"):
        assert not internals.custom_gradients.holds()


def test_a_jax_that_calls_a_trace_in_another_way(monkeypatch):
    def without_the_rule(self, primitive, fn, forward, backward, args, **params):
        return fn.call_wrapped(*args)

    monkeypatch.setattr(delaying._Delaying, "process_custom_vjp_call", without_the_rule)
    assert_grad_is_right("applies no rewrites", set())


def test_a_jax_that_has_moved_its_functions(monkeypatch):
    monkeypatch.setattr(jax.nn, "logsumexp", lambda x: x)
    assert_grad_is_right("does not rewrite across", {"tanh"})


def test_a_jax_that_records_sources_in_another_form(monkeypatch):
    kind = type(jax.make_jaxpr(jnp.sin)(0.0).jaxpr.debug_info)
    monkeypatch.setattr(kind, "func_src_info", property(lambda info: f"jax.{info[1]}"))
    try:
        assert_grad_is_right("applies no rewrites", set())
        with pytest.raises(RuntimeError, match="cannot tell which function or rule"):
            fx.check(fx.ops.tanh, X)
    finally:
        jax.clear_caches()


def test_a_jax_that_renames_the_batch_axis_of_a_tracer(monkeypatch):
    def without_it(x, name):
        return name != "batch_dim" and hasattr(x, name)

    monkeypatch.setattr(internals, "hasattr", without_it, raising=False)  # JAX itself needs it
    with pytest.raises(RuntimeError, match="through vmap"):
        jax.vmap(lambda x: with_batch_axes_of(jnp.sin, [x], x))(X)


# optax


def fit(optimizer, **options):
    model, data = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), [(X[:, None], X[:, None])]
    options = {"loss": fx.losses.mse, "epochs": 1, "progress": False} | options
    return fx.fit(model, data, optimizer=optimizer, **options)


def test_an_optax_that_renames_a_transformation(monkeypatch):
    scale = optax.scale

    def renamed(factor):
        inner = scale(factor)
        inner.update.__qualname__ = "multiply.<locals>.update_fn"
        inner.update.__code__ = inner.update.__code__.replace(co_freevars=("factor",))
        return inner

    # Unguarded, this would report the schedule's 0.5 for a rate of 0.25.
    monkeypatch.setattr(optax, "scale", renamed)
    optimizer = optax.chain(optax.scale_by_schedule(lambda count: 0.5), optax.scale(-0.5))
    with (
        pytest.warns(RuntimeWarning, match="optax .* only from optax.inject_hyperparams"),
        pytest.raises(ValueError, match="cannot be read"),
    ):
        fit(optimizer, metrics="learning_rate")
    injected = optax.inject_hyperparams(optax.sgd)(0.25)
    assert fit(injected, metrics="learning_rate")["learning_rate"] == [0.25]


@pytest.mark.slow
def test_an_optax_whose_optimizers_hide_their_parts(monkeypatch, tmp_path):
    def hidden(*args):
        parts = masked(*args)
        return optax.GradientTransformation(lambda x: parts.init(x), lambda *x: parts.update(*x))

    fit(optax.adam(0.1), checkpoint_dir=tmp_path)
    masked = optax.masked
    with monkeypatch.context() as patch:
        patch.setattr(optax, "masked", hidden)
        patch.setattr(internals.optax_names, "_passed", None)
        with (
            pytest.warns(RuntimeWarning, match="cannot check that its optimizer is the same"),
            pytest.warns(UserWarning, match="an optimizer that cannot be compared"),
        ):
            fit(optax.adam(0.1), checkpoint_dir=tmp_path, epochs=2)
    with pytest.warns(UserWarning, match="an optimizer that cannot be compared"):
        assert len(fit(optax.adam(0.1), checkpoint_dir=tmp_path, epochs=3)["loss"]) == 3


def test_an_optax_that_renames_its_aggregators(monkeypatch):
    renamed = type("Reducer", (optax.GradientTransformation,), {})
    monkeypatch.setattr(optax.experimental.aggregating, "Aggregator", renamed)
    with pytest.warns(RuntimeWarning, match="cannot refuse an optimizer"):
        assert fit(optax.sgd(0.25), metrics="learning_rate")["learning_rate"] == [0.25]
