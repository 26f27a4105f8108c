"""Plain JAX code gets better gradients under `fx.grad`, and nothing else about it changes."""

import warnings

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from flax import linen, nnx
from rewriting import NESTINGS, fired
from spellings.functions import LABELS, SPELLINGS, X, pool
from support import assert_close, assert_each_close, eager_and_jit, in_float64, normal, quick_jit

import ferrax as fx
from ferrax import losses, nn, ops
from ferrax.graph import REWRITES
from ferrax.graph.ir.jaxprs import location
from ferrax.graph.rewrites import rewriter
from ferrax.graph.rewrites._patterns import Call
from ferrax.kernels.portable.softmax import log_total

SLOPE_AT_20 = float(mpmath.exp(-20) / (1 + mpmath.exp(-20)) ** 2)


def first_spelling_unless_slow():
    for name, spellings in SPELLINGS.items():
        yield pytest.param(name, spellings[:1], id=name)
        if spellings[1:]:
            yield pytest.param(name, spellings[1:], id=f"{name}, others", marks=pytest.mark.slow)


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "spellings"), list(first_spelling_unless_slow()))
def test_each_rewrite_fires_can_be_switched_off_and_keeps_the_meaning(name, spellings):
    functions = [lambda x, f=f: jnp.sum(jnp.sin(f(x))) for f in spellings]
    for i, fn in enumerate(functions):
        assert fired(fn, X) == {name}, i
        assert name not in fired(fn, X, rewrites={name: False})
    got = quick_jit(lambda x: [fx.value_and_grad(fn)(x) for fn in functions])(X)
    want = in_float64(lambda x: [jax.value_and_grad(fn)(x) for fn in functions], X)
    assert_close(got, want, terms=X.size)


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "sigmoid_into_bce"])
def test_each_fires_in_half_precision_too(name):
    assert fired(lambda x: SPELLINGS[name][0](x).sum(), X.astype(jnp.bfloat16)) == {name}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.log(jax.nn.sigmoid(x - 20).astype("float32")),
        lambda x: jnp.log(
            jnp.take_along_axis(jax.nn.softmax(x).astype("float32"), LABELS[:, None], 1)
        ),
    ],
)
def test_a_log_after_a_cast_has_the_digits_of_the_wider_dtype(fn):
    x = np.round(4 * X).astype(jnp.bfloat16)
    got = quick_jit(fx.grad(lambda x: (fn(x).sum(), fn(x)), has_aux=True))(x)[1]
    assert_close(got, in_float64(fn, x.astype(np.float32)), terms=X.shape[1])


def test_a_cast_to_eight_bits_is_kept():
    def fn(x):
        return jnp.log(jax.nn.sigmoid(x).astype(jnp.float8_e4m3fn).astype(x.dtype)).sum()

    assert fired(fn, X) == {"sigmoid"}


def test_every_rewrite_has_a_spelling():
    gpu_only = {"batch_norm_into_relu", "recompute_activations"}  # see test_gpu_rewrites.py
    elsewhere = {"linear_into_cross_entropy", "sqrt", "log", "recompute_gates"}
    assert {*SPELLINGS, *gpu_only, *elsewhere} == set(REWRITES)


@pytest.mark.sampled
@eager_and_jit
@pytest.mark.parametrize(
    ("fn", "x", "value", "slope"),
    [
        (jax.nn.sigmoid, 20.0, 1, SLOPE_AT_20),
        (lambda x: jnp.tanh(x / 2) / 2, 20.0, 0.5, SLOPE_AT_20),
        (jax.nn.elu, -20.0, -1, float(mpmath.exp(-20))),
        (lambda b: 1e-25 / b, 1e-25, 1, -1e25),
        (lambda x: jnp.where(x < 1, x, jnp.sqrt(x)), 0.0, 0, 1),
        (lambda x: jax.nn.softmax(jnp.stack([x, 0]))[0], 20.0, 1, SLOPE_AT_20),
        (lambda x: jnp.log(jax.nn.softmax(jnp.stack([x, 0]))[1]), 200.0, -200, -1),
        (lambda x: jnp.log(1 - jax.nn.sigmoid(x)), 50.0, -50, -1),
        (lambda x: jnp.log(jnp.exp(jnp.stack([x, 0])).sum()), 1000.0, 1000, 1),
    ],
)
def test_tails_and_ranges(run, fn, x, value, slope):
    assert_each_close(run(fx.value_and_grad(fn))(x), (value, slope))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.nn.elu(x, 2.0) + jax.nn.celu(x, 2.0) + jax.nn.leaky_relu(x) + jnp.abs(x),
        lambda x: jnp.clip(x, 0, 1) + jnp.maximum(x, 0) + jax.nn.hard_tanh(x + 1),
        lambda x: pool(x, (2, 2), (1, 1), "SAME") + pool(x, (3, 3), (1, 1), "SAME"),
        jnp.sqrt,
    ],
)
def test_kinks_and_ties_keep_the_value_of_jax(fn):
    grads = quick_jit(lambda x: [m.grad(lambda x: fn(x).sum())(x) for m in (fx, jax)])(0 * abs(X))
    np.testing.assert_array_equal(*grads)


@pytest.mark.sampled
@pytest.mark.parametrize("nesting", NESTINGS)
def test_rewrites_reach_inside(nesting):
    def inner(x):
        return 1 / (1 + jnp.exp(-x)) + jax.nn.softmax(jnp.stack([x, 0 * x]), 0)[0]

    fn = jax.jit(NESTINGS[nesting](inner))
    got = quick_jit(fx.grad(lambda x: fn(x).sum()))(np.full(2, 20, np.float32))
    assert_each_close(got, [2 * SLOPE_AT_20] * 2)


def test_custom_rules_and_stop_gradient_are_left_alone():
    backward, forward = jax.custom_vjp(jnp.tanh), jax.custom_jvp(jax.nn.sigmoid)
    backward.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (3 * g,))
    forward.defjvp(lambda xs, ts: (jax.nn.sigmoid(*xs), 5 * ts[0]))

    def fn(x):
        return backward(x) + forward(x) + jnp.log(jax.lax.stop_gradient(jax.nn.sigmoid(x)))

    assert fx.grad(fn)(20.0) == 8
    assert fired(lambda x: jnp.tanh(backward(x) + forward(2 * x)), 20.0) == {"tanh"}


@eager_and_jit
@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_a_rule_may_close_over_a_value_of_the_function(run, kind):
    def fn(x, k):
        slope = jnp.cos(k) + jax.lax.stop_gradient(x)
        rule = getattr(jax, f"custom_{kind}")(lambda x: x + 1)
        if kind == "vjp":
            rule.defvjp(lambda x: (x + 1, None), lambda _, g: (slope * g,))
        else:
            rule.defjvp(lambda xs, tangents: (xs[0] + 1, slope * tangents[0]))
        return rule(x)

    assert run(fx.grad(fn))(2.0, 0.0) == 3


@pytest.mark.slow
def test_nothing_fails_that_works_without_rewrites():
    def with_a_jvp(x):
        return jax.jvp(jnp.tanh, [x], [1.0])[1]

    def with_a_branch(x):
        return jnp.tanh(x) if x > 0 else x

    def with_a_loop(x):
        steps = jax.lax.while_loop(lambda c: c < 3, lambda c: c + jnp.tanh(c), 1.0)
        return jnp.tanh(x * steps) + jnp.tanh(x * 1j).imag

    for fn in (with_a_jvp, with_a_branch, with_a_loop):
        assert_close(fx.grad(fn)(0.5), jax.grad(fn)(0.5), terms=4)

    def outer(library):  # in forward mode, over a value that the inner gradient closes over
        inner = lambda a: library.grad(lambda x: jnp.tanh(x * a) * jnp.tanh(a))(0.5)  # noqa: E731
        return quick_jit(jax.jacfwd(jax.jit(inner)))(0.3)

    assert_close(outer(fx), outer(jax), terms=4)
    assert_each_close(jax.jacfwd(fx.grad(jax.nn.sigmoid))(20.0), -SLOPE_AT_20)


@pytest.mark.parametrize(
    "flat",
    [
        jnp.round,
        jax.jit(jnp.floor),
        jnp.sign,
        lambda x: x**0,
        lambda x: jax.lax.sort((x, np.ones(3, np.float32)))[1],
        lambda x: jax.lax.while_loop(lambda c: c[0] < 2, lambda c: c + 1, jnp.ceil(x)),
    ],
)
def test_forward_mode_passes_what_lies_behind_a_flat_function(flat):
    def outer(library):
        inner = lambda a: library.grad(lambda x: x @ jnp.tanh(a * flat(x)))(X[0, :3])  # noqa: E731
        return quick_jit(jax.jacfwd(inner))(0.3)

    assert_close(outer(fx), outer(jax), terms=4)


def test_the_options_and_arguments_that_jax_takes():
    slopes = fx.grad(lambda p: p[1] * jax.nn.sigmoid(p[0]), allow_int=True)((20.0, 3))
    assert_each_close(slopes[0], 3 * SLOPE_AT_20)
    assert slopes[1].dtype == jax.dtypes.float0
    want = complex(mpmath.sech(1 + 2j) ** 2)
    assert fx.grad(jnp.tanh, holomorphic=True)(1 + 2j) == pytest.approx(want, rel=1e-6)
    unsortable = {int: 2, float: 3}
    got = fx.grad(lambda x, scales: scales[int] * jax.nn.sigmoid(x))(20.0, unsortable)
    assert_each_close(got, 2 * SLOPE_AT_20)


def test_a_fault_in_the_function_is_raised_as_it_is():
    with pytest.raises(ValueError, match="label 9") as error:
        fx.grad(lambda x, y: losses.cross_entropy(x, y))(X, np.full(4, 9))
    assert error.value.__context__ is None


def test_effects_names_and_source_lines_are_kept():
    seen = []

    def fn(x):
        with jax.named_scope("mine"):
            p = jax.nn.sigmoid(x)
            jax.debug.callback(seen.append, p)
            return jnp.log(p)

    jax.jit(fx.grad(fn))(0.0).block_until_ready()
    jax.effects_barrier()
    assert seen == [0.5]
    calls = [e for e in jax.make_jaxpr(fx.grad(fn))(0.0).eqns if "log_sigmoid" in str(e.params)]
    assert len(calls) == 2
    assert all("mine" in str(e.source_info.name_stack) for e in calls)
    assert {location(e) for e in calls} == {f"{__file__}:{fn.__code__.co_firstlineno + 4}"}


@pytest.mark.slow
def test_an_eager_gradient_compiles_once(caplog):
    inner = jax.jit(lambda x: jnp.tanh(x).sum())
    grad = fx.grad(lambda x: inner(jax.nn.softmax(x)) + ops.gelu(x).sum())
    grad(X)
    with jax.log_compiles():
        grad(X)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_modules_change_as_without_rewrites():
    def loss(model):
        y = model(X)
        model.seen = nnx.Intermediate(y)
        return jnp.tanh(y).sum(), {"model": model, "note": "text"}

    def run(rewrites):
        rngs = nnx.Rngs(0)
        norm = nnx.BatchNorm(6, use_fast_variance=False, rngs=rngs)  # the fast one loses digits
        model = nn.Sequential(norm, nnx.Dropout(0.5, rngs=rngs))
        grads, aux = fx.grad(loss, has_aux=True, rewrites=rewrites)(model)
        assert aux == {"model": model, "note": "text"}
        return grads, nnx.state(model, nnx.Not(nnx.RngKey))

    assert_close(run(True), run(False), terms=4)


def ferrax_loss(logits, y):
    return losses.cross_entropy(logits, y, ignore_index=3, label_smoothing=0.1)


def optax_loss(logits, y):
    logits = logits.reshape(-1, logits.shape[-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, y.ravel()).mean()


@pytest.fixture
def _on_a_cpu():
    """An accelerator takes larger chunks of the logits, and rounds them."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("_on_a_cpu")
@pytest.mark.parametrize(("library", "loss"), [(nn, ferrax_loss), (nnx, optax_loss)])
def test_large_logits_are_never_all_held(library, loss):
    head, x = library.Linear(4, 4096, rngs=nnx.Rngs(0)), normal(2, 1024, 4)
    y, logits_bytes = np.arange(2048).reshape(2, -1), 2048 * 4096 * 4

    def fused(x, use=lambda logits: 0):
        def fn(x):
            logits = head(x)
            return loss(logits, y[:, : x.shape[1]]) + use(logits)

        return "linear_into_cross_entropy" in fired(fn, x)

    assert fused(x)
    assert not fused(x, jnp.mean)
    assert not fused(x[:, :8])

    def gradient(rewrites):
        both = fx.value_and_grad(lambda m, x: loss(m(x), y), (0, 1), rewrites=rewrites)
        return jax.jit(both).lower(head, x).compile()

    rewritten = gradient(True)
    assert rewritten.memory_analysis().temp_size_in_bytes < logits_bytes / 2
    for got, want in zip(rewritten(head, x), gradient(False)(head, x), strict=True):
        assert_close(got, want, terms=4096**0.5)


@pytest.mark.slow
@pytest.mark.usefixtures("_on_a_cpu")
def test_logits_that_are_cast_up_fuse_and_keep_a_wide_loss():
    x, kernel, bias = (normal(*s).astype(jnp.bfloat16) for s in [(512, 4), (4, 4096), (4096,)])

    def fn(x, kernel, bias):
        return optax_loss((x @ kernel + bias[None]).astype(jnp.float32), np.arange(512))

    assert fired(fn, x, kernel, bias) == {"linear_into_cross_entropy"}
    loss, grad = quick_jit(fx.value_and_grad(fn))(x, kernel, bias)
    want = in_float64(jax.value_and_grad(fn), *(a.astype(np.float32) for a in (x, kernel, bias)))
    assert (loss.dtype, grad.dtype) == (jnp.float32, jnp.bfloat16)
    assert_close(loss, want[0], terms=4096**0.5)
    assert_close(grad, want[1], dtype=jnp.bfloat16)


@pytest.mark.parametrize("fn", SPELLINGS["softplus_kink"][:2])
def test_a_softplus_that_is_written_out_is_smooth_at_zero(fn):
    slope = fx.grad(lambda x: fn(jnp.full(X.shape, x))[np.unravel_index(X.argmin(), X.shape)])
    assert_each_close(quick_jit(jax.value_and_grad(slope))(0.0), (0.5, 0.25))


def test_every_kink_of_a_sum_is_taken_from_the_same_side():
    def tail(x):
        return jnp.log1p(jnp.exp(-jnp.abs(x)))

    assert fx.grad(lambda x: jax.nn.relu(x) + tail(x) - jax.nn.relu(x) - tail(x))(0.0) == 0
    assert fx.grad(lambda x: jnp.maximum(x, 0) + tail(x) + jnp.maximum(-x, 0) + tail(x))(0.0) == 0


@pytest.mark.slow
def test_a_long_chain_before_a_softmax_is_searched_only_so_far():
    @jax.jit
    def fn(x):
        constant = jnp.ones(2)
        for _ in range(400):
            x, constant = x + 0.01 * x, constant + 1
        return jax.nn.softmax(x + constant)[0]

    assert fired(fn, X[0, :2]) == {"softmax"}


@pytest.mark.parametrize("stage", ["finding", "tracing"])
def test_a_bug_in_a_rewrite_is_told_and_changes_nothing(stage, monkeypatch):
    def broken(*_, **__):
        raise KeyError("planted")

    finder = broken if stage == "finding" else lambda node: Call(broken, node.args)
    monkeypatch.setitem(rewriter._FINDERS, "tanh", finder)
    gradient = fx.grad(lambda x: jax.lax.tanh(x), rewrites=["tanh"])
    with pytest.raises(fx.graph.RewriteWarning):  # in these tests a warning is an error
        gradient(0.5)
    with pytest.warns(fx.graph.RewriteWarning, match="'tanh'.*KeyError: 'planted'"):
        got, report = gradient(0.5), fx.explain(gradient, np.float32(0.5))
    assert got == jax.grad(jnp.tanh)(0.5)
    assert "Not rewritten: tanh, as a bug in Ferrax raised KeyError: 'planted'" in str(report)


def test_choosing_rewrites():
    def fn(x):
        return jnp.tanh(jax.nn.sigmoid(x))

    assert fired(fn, 1.0, rewrites=["tanh"]) == {"tanh"}
    assert fired(fn, 1.0, rewrites=False) == set()
    with pytest.raises(ValueError, match=r"no rewrite named 'tan'.*tanh"):
        fx.grad(fn, rewrites={"tan": False})


def test_an_lstm_of_flax_saves_no_output_of_a_gate():
    graphdef, state = nnx.split(nnx.RNN(nnx.OptimizedLSTMCell(3, 4, rngs=nnx.Rngs(0))))
    x = normal(2, 7, 3)

    def outputs(x):
        return nnx.merge(graphdef, state, copy=True)(x)

    def saved(**options):
        pullback = jax.eval_shape(lambda x: jax.vjp(fx.rewrite(outputs, options), x)[1], x)
        return [each.shape for each in jax.tree.leaves(pullback)].count((7, 2, 4))

    # The inputs of the four gates, and the cell before and after the step. Then five activations.
    assert (saved(), saved(recompute_gates=False)) == (6, 11)
    got, want = (quick_jit(m.grad(lambda x: outputs(x).sum()))(x) for m in (fx, jax))
    assert_close(got, want, terms=x.size)
    assert "recompute_gates" not in fired(lambda x: (jnp.tanh(x) * x).sum(), x)


def test_the_root_of_a_masked_variance_raises_no_warning():
    def fn(x):
        mean = x.mean(1, keepdims=True, where=X > 0)
        return jnp.sqrt(jnp.square(x - mean).mean(1, keepdims=True, where=X > 0)).sum()

    with warnings.catch_warnings(action="error"):
        assert "norm" not in fired(fn, X)


def test_the_tangent_of_a_batch_norm_keeps_the_part_from_its_variance():
    @jax.jit
    def norm(x):
        variance = jnp.maximum(0.0, jnp.square(x).mean(0) - jnp.square(x.mean(0)))
        return (x - x.mean(0)[None]) * jax.lax.rsqrt(variance + 1e-5)[None]

    def loss(x):
        y, tangent = jax.jvp(norm, (x,), (jnp.cos(x),))
        return jnp.sum(jnp.sin(y) * tangent)

    x = normal(8, 16) + 1
    assert "normalization" in fired(loss, x)
    got, want = jax.jit(fx.value_and_grad(loss))(x), in_float64(jax.value_and_grad(loss), x)
    assert_close(got, want, terms=x.size)


def test_a_softmax_adds_up_to_1_if_no_entry_is_its_peak():
    """XLA fuses the product and the shift into one rounding, but not where it takes the peak."""

    def step(scores, _):
        filled = jnp.where(mask, scores, -1e9) * 0.5**0.5
        powers = jnp.exp(filled - jax.lax.stop_gradient(filled.max(-2, keepdims=True)))
        return scores / 2, powers / powers.sum(-2, keepdims=True)

    def loss(scores):
        weights = jax.lax.scan(step, scores, length=2)[1]
        return jnp.sin(weights).sum(), weights

    mask = jnp.arange(8).reshape(1, 2, 4, 1) > 5
    (_, weights), _ = jax.jit(fx.value_and_grad(loss, has_aux=True))(normal(1, 2, 4, 4))
    assert_close(weights.sum(-2), np.ones((2, 1, 2, 4)), terms=4)
    assert_close(log_total(jnp.float32([-1e-7, -1]), 0), np.logaddexp([-1e-7], -1), terms=2)


def test_the_cotangents_of_a_mean_and_a_variance_cancel_before_they_are_rounded():
    def second_moment(x):
        x = x.astype(jnp.float32)
        mean = x.mean()
        return (jnp.mean(x * x) - mean**2) + mean**2

    x = jnp.array([2**-10, 3, 5, 7], jnp.bfloat16)
    assert fired(second_moment, x) == {"variance"}
    assert_each_close(fx.grad(second_moment)(x), np.float64(x) / 2, dtype=jnp.bfloat16)


def test_a_masked_maximum_stays_equal_to_an_argument_that_is_used_again():
    """XLA divides in one copy of the variance, and multiplies by a reciprocal in another."""
    mask, norm = normal(2, 6, 4, seed=1) > -1, linen.GroupNorm(2, use_bias=False, use_scale=False)

    def loss(x, mask):
        each = jax.vmap(lambda x: norm.apply({}, x, mask=mask))
        return jnp.sum(jnp.sin(jax.jvp(each, (x,), (jnp.cos(x),))[1]))

    x = normal(4, 2, 6, 4)
    got = jax.jit(fx.value_and_grad(loss))(x, mask)
    assert_close(got, in_float64(jax.value_and_grad(loss), x, mask), terms=x.size)


def test_the_tangent_of_a_saturated_softmax_has_no_slope_in_bfloat16():
    def loss(x, a, b, c):
        return jnp.sum(jax.jvp(jax.nn.softmax, (x,), (a * c,))[1] * b * c)

    x = jnp.bfloat16(512 * np.eye(4))
    np.testing.assert_array_equal(jax.jit(fx.grad(loss))(x, *jnp.bfloat16(normal(3, 4, 4))), 0)
