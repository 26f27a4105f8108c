"""`fx.compile` in the other places where `nnx.jit` is used: ahead of time, and from threads."""

import concurrent.futures
import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import assert_close

import ferrax as fx


class Counter(nnx.Module):
    def __init__(self):
        self.count, self.step = nnx.Variable(jnp.array(0)), 1

    def __call__(self, x):
        self.count[...] += self.step
        return x * self.count[...]


X = jnp.ones(2)
PATHS = pytest.mark.parametrize("options", [{}, {"donate": True}, {"keep_unused": True}])


@PATHS
def test_a_program_compiled_ahead_of_time_updates_its_modules(options):
    fn, model = fx.compile(lambda m, x, n: m(x) * n, static_argnums=2, **options), Counter()
    result = fn.eval_shape(model, X, 10)
    assert (result.shape, result.dtype, int(model.count[...])) == ((2,), jnp.float32, 0)
    traced = fn.trace(model, X, 10)
    assert "mul" in str(getattr(traced, "traced", traced).jaxpr)
    assert traced.lower().compile()(model, X)[0] == 10
    assert fn.lower(model, X, 100).compile()(model, X)[0] == 200
    assert model.count[...] == 2


def test_it_refuses_a_module_with_other_settings():
    model = Counter()
    program = fx.compile(model).lower(X).compile()
    jax.clear_caches()
    assert program(X)[0] == 1
    model.step = 2
    with pytest.raises(TypeError, match="Lower and compile it again"):
        program(X)


@pytest.fixture
def _switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("_switch_threads_often")
@PATHS
def test_threads_with_models_of_their_own(options):
    fn = fx.compile(lambda m: m(X), **options)

    def work(_):
        models = [Counter() for _ in range(4)]
        return [float(fn(model)[0]) for _ in range(3) for model in models]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(12))) == [[1] * 4 + [2] * 4 + [3] * 4] * 12


@pytest.mark.usefixtures("_switch_threads_often")
def test_threads_that_donate_one_model_take_turns():
    fn, model = fx.compile(lambda m: m(X), donate=True), Counter()
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(lambda _: int(fn(model)[0]), range(200))) == list(range(1, 201))


@PATHS
def test_clearing_the_caches_frees_a_model_that_holds_a_lambda_over_itself(options):
    def used_once():
        model = Counter()
        model.scaled = lambda x: x * model.step
        fn(model)
        return weakref.ref(model)

    fn = fx.compile(lambda m: m.scaled(m(X)), **options)
    reference = used_once()
    jax.clear_caches()
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_grad_takes_the_modes_and_the_spellings_of_nnx_grad():
    def loss(model, x):
        return jax.nn.sigmoid(model(x)).sum()

    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    for options in ({}, {"graph": False}, {"graph_updates": False}):
        got, want = (library.grad(**options)(loss)(model, X) for library in (fx, nnx))
        assert jax.tree.structure(got) == jax.tree.structure(want)
        assert_close(got, want)
    assert_close(fx.grad(loss)(x=X, model=model), want)
