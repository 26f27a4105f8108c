"""The gated delta rule, against a token-by-token recurrence in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from support import assert_close, in_float64, normal, quick_jit, wide

import ferrax as fx
from ferrax import ops

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture(params=["cpu", pytest.param("portable", marks=exhaustive)])
def implementation(request):
    with fx.implementation(request.param):
        yield


def reference(q, k, v, log_decay, beta, state, segment_ids=None):
    """By the transition matrix I - beta k k^T, which neither the op nor its body forms."""
    heads = np.arange(v.shape[2]) * k.shape[2] // v.shape[2]
    if segment_ids is not None:
        restarts = np.diff(segment_ids, prepend=segment_ids[:, :1]) != 0
        log_decay = jnp.where(restarts[..., None], -jnp.inf, log_decay)

    def step(state, token):
        q, k, v, log_decay, beta = token
        transition = jnp.eye(k.shape[-1]) - jnp.einsum("bh,bhi,bhj->bhij", beta, k, k)
        state = jnp.einsum("bh,bhij,bhjv->bhiv", jnp.exp(log_decay), transition, state)
        state += jnp.einsum("bh,bhi,bhv->bhiv", beta, k, v)
        return state, jnp.einsum("bhi,bhiv->bhv", q, state) / np.sqrt(k.shape[-1])

    tokens = [x.swapaxes(0, 1) for x in (q[:, :, heads], k[:, :, heads], v, log_decay, beta)]
    state, y = jax.lax.scan(step, state, tokens)
    return y.swapaxes(0, 1), state


def inputs(length, batch=2, key_heads=2, heads=4, features=(4, 3), seed=0):
    q, k = (normal(batch, length, key_heads, features[0], seed=seed + i) for i in (1, 2))
    rng = np.random.default_rng(seed)
    return {
        "q": q,
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": normal(batch, length, heads, features[1], seed=seed),
        "log_decay": -rng.exponential(0.2, (batch, length, heads)).astype(np.float32),
        "beta": rng.uniform(0, 1, (batch, length, heads)).astype(np.float32),
        "state": normal(batch, heads, *features, seed=seed),
    }


def passes(f, *xs, **options):
    """y, the final state, and the six gradients."""
    outputs, pullback = jax.vjp(functools.partial(f, **options), *xs)
    # These cotangents are the same numbers in every dtype.
    g = tuple((np.round(8 * normal(*y.shape, seed=7)) / 8).astype(y.dtype) for y in outputs)
    return *outputs, *pullback(g)


def compared(xs, chunk_size=None, **options):
    run = functools.partial(passes, ops.gated_delta_rule, chunk_size=chunk_size, **options)
    want = in_float64(functools.partial(passes, reference, **options), *xs.values())
    return quick_jit(run)(*xs.values()), want


@slow
@settings(max_examples=2)
@given(
    length=st.integers(1, 40),
    chunk_size=st.sampled_from([None, 1, 4, 16]),
    key_heads=st.sampled_from([1, 2, 4]),
    seed=st.integers(0, 100),
)
def test_any_length_chunk_and_packing(length, chunk_size, key_heads, seed):
    ids = np.cumsum(np.random.default_rng(seed).uniform(size=(2, length)) < 0.15, -1) % 2
    got, want = compared(
        inputs(length, key_heads=key_heads, seed=seed), chunk_size, segment_ids=ids
    )
    assert_close(got, want, terms=4)


@pytest.mark.parametrize("length", [1, pytest.param(0, marks=exhaustive)])
def test_a_step_of_decoding_and_no_step(length):
    assert_close(*compared(inputs(length)), terms=4)


@slow
def test_decays_and_keys_that_break_the_usual_chunked_form(implementation):
    """Each case is a row of the batch, and is judged by its own scale."""
    xs = inputs(140, batch=7)
    decay = xs["log_decay"]
    decay[0], decay[1], decay[2] = -50, 0, -np.inf
    decay[3, 1::9], decay[4, 1::9] = -1e4, -np.inf  # the weak decays after these must keep digits
    xs["k"][5:], decay[5:], xs["beta"][5] = [0.5, -0.5, 0.5, 0.5], 0, 1
    xs["beta"][6] = 2  # a reflection at every token, so nothing is ever forgotten
    got, want = compared(xs)
    for row in range(6):
        assert_close([x[row] for x in got], [x[row] for x in want], terms=4)
    assert_close([x[6] for x in got], [x[6] for x in want], terms=140)
    assert not np.any(got[5][3:5, 1::9])
    assert 0 < np.abs(want[5][0]).max() < 1e-19


@exhaustive
def test_packed_examples_are_independent_to_the_last_bit(implementation):
    ids = np.repeat([[3, 1, 3]], [5, 6, 8], -1)
    xs, others = inputs(19, batch=1), inputs(19, batch=1, seed=5)
    changed = {name: 3 * x for name, x in others.items()}
    for name in ("q", "k", "v", "log_decay", "beta"):
        changed[name][:, 5:11] = xs[name][:, 5:11]
    run = quick_jit(functools.partial(passes, ops.gated_delta_rule, segment_ids=ids, chunk_size=8))
    (y, _, *grads, _), (other_y, _, *other_grads, _) = run(*xs.values()), run(*changed.values())
    for a, b in zip((y, *grads), (other_y, *other_grads), strict=True):
        np.testing.assert_array_equal(a[:, 5:11], b[:, 5:11])
        assert not np.array_equal(a, b)


@exhaustive
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_rounded_once(implementation, dtype):
    xs = inputs(150)
    xs.update({name: xs[name].astype(dtype) for name in "qkv"})
    got, want = compared(xs)
    assert [x.dtype for x in got[2:]] == [x.dtype for x in xs.values()]
    for a, b in zip(got, want, strict=True):
        assert_close(a, b, dtype=a.dtype, terms=4 if a.dtype == np.float32 else 1 / 8)


def test_the_state_is_wide_unless_a_narrow_one_is_given():
    *xs, state = (x.astype(jnp.bfloat16) for x in inputs(3).values())
    assert [y.dtype for y in jax.eval_shape(ops.gated_delta_rule, *xs)] == ["bfloat16", "float32"]
    assert jax.eval_shape(ops.gated_delta_rule, *xs, state)[1].dtype == "bfloat16"


@exhaustive
def test_memory_is_far_below_a_state_for_each_token(implementation):
    xs = inputs(1024, batch=1, heads=2, features=(128, 128)).values()
    grad = jax.grad(lambda xs: jnp.square(ops.gated_delta_rule(*xs)[0]).sum())
    memory = jax.jit(grad).lower(tuple(xs)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1024 * 2 * 128 * 128 * 4 / 5


@exhaustive
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_examples_and_heads_are_divided_among_devices(implementation, kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu")[:4])
    xs, ids = tuple(inputs(11).values()), np.repeat([[0, 1], [1, 1]], [4, 7], -1)
    specs = *[jax.P("data", None, "model")] * 5, jax.P("data", "model")

    def grads(f, xs):
        return jax.grad(lambda xs: sum(jnp.sin(y).sum() for y in f(*xs, segment_ids=ids)))(xs)

    want = in_float64(functools.partial(grads, reference), xs)
    with jax.set_mesh(mesh):
        xs = jax.device_put(xs, tuple(NamedSharding(mesh, spec) for spec in specs))
        op = functools.partial(ops.gated_delta_rule, chunk_size=4)
        compiled = jax.jit(functools.partial(grads, op)).lower(xs).compile()
        assert_close(wide(compiled(xs)), want, terms=4)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": np.ones((2, 3, 2, 5))}, "q and k must have one shape"),
        ({"v": np.ones((2, 4, 4, 3))}, "with the tokens of q"),
        ({"v": np.ones((2, 3, 3, 3))}, "a multiple"),
        ({"v": np.ones((2, 3, 0, 3))}, "at least one head"),
        ({"beta": 0.5}, r"beta must have shape \(2, 3, 4\)"),
        ({"initial_state": np.ones((2, 4, 3, 4))}, r"must have shape \(2, 4, 4, 3\)"),
        ({"segment_ids": np.ones((2, 3))}, "one integer a token"),
        ({"scale": np.inf}, "finite"),
        ({"chunk_size": 48}, "power of two"),
    ],
)
def test_bad_arguments_are_named(change, message):
    xs = inputs(3)
    del xs["state"]
    with pytest.raises(ValueError, match=message):
        ops.gated_delta_rule(**{**xs, **change})


@pytest.mark.exhaustive
@pytest.mark.parametrize("implementation", ["portable", "cpu"])
def test_growth_that_would_swamp_a_chunk_gives_nan(implementation):
    """The corrections keep the true state small, however much the decay would let it grow."""
    q, k, v = (normal(128, 1, 4, seed=seed) for seed in range(3))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    log_decay, state, want = np.full((128, 1), 0.15, np.float32), np.zeros((4, 4)), []
    for query, key, value in zip(q[:, 0], k[:, 0], v[:, 0], strict=True):
        state = state * np.exp(float(log_decay[0, 0]))
        state = state + np.outer(key, value - key @ state)
        want.append(query[None] @ state / 2)

    def run(chunk_size):
        op = quick_jit(functools.partial(ops.gated_delta_rule, chunk_size=chunk_size))
        with fx.implementation(implementation):
            return op(q, k, v, log_decay, np.ones_like(log_decay))[0]

    assert np.isnan(run(None)[-1]).all()
    assert_close(run(4), np.array(want), terms=128)
