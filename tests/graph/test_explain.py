"""`fx.explain` and `fx.summary`."""

import html.parser

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ferrax as fx
from ferrax import losses, nn

X, Y = np.ones((32, 8), np.float32), np.zeros(32, int)


def build():
    rngs = nnx.Rngs(0)
    return nn.Sequential(nn.Linear(8, 64, rngs=rngs), jnp.tanh, nnx.Linear(64, 4, rngs=rngs))


@pytest.mark.slow
def test_a_training_step():
    ran, model = [], build()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @fx.compile(donate=True)
    def step(model, optimizer, x, y):
        jax.debug.callback(lambda: ran.append(1))
        optimizer.update(model, fx.grad(lambda m: losses.cross_entropy(m(x), y))(model))

    report = fx.explain(step, model, optimizer, X, Y)
    assert (ran, optimizer.step[...], step.recompiles) == ([], 0, [])
    assert report.rewrites == ("tanh",)
    assert set(report.rules) == {f"ferrax.{n}" for n in ("matmul", "add", "tanh", "cross_entropy")}
    products = [
        (s.module, s.phase, s.flops) for s in report.steps if s.name in ("matmul", "dot_general")
    ]
    first, second = 2 * 32 * 8 * 64, 2 * 32 * 64 * 4
    assert products == [
        ("layers.0", "forward", first),
        ("layers.2", "forward", second),
        *[("layers.2", "backward", second)] * 2,
        ("layers.0", "backward", first),  # the data needs no gradient
    ]
    # tanh keeps its input, and the second layer its own.
    assert sum(s.saved_bytes for s in report.steps if s.module is not None) == 4 * 32 * 2 * 64
    memory = step.lower(model, optimizer, X, Y).compile().memory_analysis()
    assert report.peak_bytes >= memory.argument_size_in_bytes + memory.temp_size_in_bytes
    assert "stablehlo.dot_general" in report.stablehlo()
    assert all(word in str(report) for word in ("layers.2: Linear", "(update)", "Peak memory"))
    assert "<svg" in report._repr_html_()


def test_loops_and_checkpoints():
    w = np.ones((8, 8), np.float32)

    def explained(wrap):
        def loss(x):
            step = wrap(lambda c, _: (jnp.sin(jnp.sin(c @ w)), None))
            return jax.lax.scan(step, x, length=10)[0].sum()

        return fx.explain(fx.value_and_grad(loss), X)

    plain, lean = explained(lambda f: f), explained(jax.checkpoint)
    assert sum(s.flops for s in plain.steps if s.name == "dot_general") == 2 * 10 * 2 * X.size * 8
    assert (plain.saved_bytes, lean.saved_bytes) == (20 * X.nbytes, 10 * X.nbytes)


def test_only_listed_rules_are_named():
    report = fx.explain(fx.grad(lambda x: losses.mae(x, 2 * x)), X)
    assert "reduce" in {step.name for step in report.steps}
    assert set() < set(report.rules) <= set(fx.rules.registry())


def test_a_compiled_function_gets_python_numbers_as_arrays():
    fn = fx.compile(lambda x, n, k: x[: n[0]] * k.astype(x.dtype), static_argnums=1)
    assert fx.explain(fn, X, (2,), 3.0).flops == 2 * 8


def test_summary():
    class Tied(nn.Module):
        def __init__(self):
            self.z = nn.Linear(8, 8, rngs=nnx.Rngs(0))
            self.blocks = nnx.List([nnx.BatchNorm(8, rngs=nnx.Rngs(0))])
            self.a = nn.Linear(8, 8, rngs=nnx.Rngs(0))
            self.a.kernel = self.z.kernel
            self.unused = nn.ReLU()

        def __call__(self, x, *, rows):
            return self.a(self.blocks[0](self.z(x))[:rows])

    model = Tied()
    report = fx.summary(model, jax.ShapeDtypeStruct((5, 8), jnp.float32), rows=2)
    assert [(x.path, [y.shape for y in x.outputs], x.parameters) for x in report.layers] == [
        ("", [(2, 8)], 96),
        ("z", [(5, 8)], 72),
        ("blocks.0", [(5, 8)], 16),
        ("a", [(2, 8)], 72),
        ("unused", [], 0),
    ]
    assert "96 parameters in 384 B, and 64 B of other state" in str(report)
    assert type(model.a) is nn.Linear
    with pytest.raises(ValueError, match="expects 8 features"):
        fx.summary(model, X.T, rows=2)


@pytest.mark.parametrize("show", [fx.summary, fx.explain])
def test_names_stay_text(show):
    name = "<img src=x>[bold]\x1b[2J"

    class Named(nn.Module):
        def __init__(self):
            self.parts = nnx.Dict({name: nn.ReLU()})

        def __call__(self, x):
            return self.parts[name](x)

    report, tags = show(Named(), X), []
    assert "<img src=x>[bold]\\x1b[2J" in str(report)
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(report._repr_html_())
    assert "td" in tags
    assert "img" not in tags


def test_a_rewrite_within_a_function_of_jax_is_listed():
    report = fx.explain(fx.grad(lambda x: jnp.sum(jax.nn.standardize(x) * x)), X)
    assert (report.rewrites, report.rules) == (("normalization",), ("ferrax.layer_norm",))
