"""The recurrent layers against NNX's cells, and their gates against mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_each_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax.nn.recurrent import GRU, LSTM, SimpleRNN
from ferrax.ops.recurrent import gru, lstm, simple_rnn

CELLS = {LSTM: nnx.OptimizedLSTMCell, GRU: nnx.GRUCell, SimpleRNN: nnx.SimpleCell}
X = normal(3, 5, 4)
TERMS = 15  # a kernel's gradient sums over 3 sequences of 5 steps
slow = pytest.mark.slow


def quick(kind, *sizes, **options):
    """A layer with no orthogonal matrix to compute, and a bias that is not 0."""

    def draw(key, shape, dtype):
        return jnp.asarray(normal(*shape, seed=int(jax.random.key_data(key)[0])) / 2, dtype)

    inits = dict.fromkeys(["kernel_init", "recurrent_kernel_init", "bias_init"], draw)
    return kind(*(sizes or (4, 2)), **inits, **options, rngs=nnx.Rngs(0))


def state_for(kind, *shape):
    return (normal(*shape, seed=2), normal(*shape, seed=3)) if kind is LSTM else normal(*shape)


def with_gradients(fn):
    def run(*args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(jax.tree.map(lambda v: normal(*v.shape, seed=1).astype(v.dtype), y))

    return run


@pytest.mark.parametrize("kind", [LSTM, *(pytest.param(k, marks=slow) for k in (GRU, SimpleRNN))])
def test_parameters_are_those_of_the_cell(kind):
    ours, cell = (make(4, 2, rngs=nnx.Rngs(0)) for make in (kind, CELLS[kind]))
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(cell))
    assert_close(nnx.state(ours), nnx.state(cell), terms=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "cell_options", "options", "lengths"),
    [
        (LSTM, {}, {"reverse": True}, [5, 1, 3]),
        (GRU, {}, {"time_major": True}, None),
        (SimpleRNN, {"residual": True, "activation_fn": nnx.relu}, {}, [4, 4, 1]),
    ],
)
def test_twin(kind, cell_options, options, lengths):
    ours = quick(kind, **cell_options, **options)
    rnn = nnx.RNN(quick(CELLS[kind], **cell_options), **options, keep_order=True, rngs=False)
    graph, params = nnx.split(rnn)
    nnx.update(ours, params["cell"])
    valid = True if lengths is None else np.arange(5)[:, None] < np.array(lengths)[:, None, None]

    def theirs(params, x, state):
        call = {"seq_lengths": lengths and jnp.array(lengths), "return_carry": True}
        state, y = nnx.merge(graph, params, copy=True)(x, initial_carry=state, **call)
        return y * valid, state

    args = X.swapaxes(0, 1) if "time_major" in options else X, state_for(kind, 3, 2)
    got = quick_jit(with_gradients(lambda m, *a: m(*a, seq_lengths=lengths)))(ours, *args)
    assert_close(got, quick_jit(with_gradients(theirs))(params, *args), terms=TERMS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "gates", "states", "reverse", "batch", "steps", "hidden"),
    [
        (lstm, 4, 2, True, (4, 32), 7, 256),  # blocks of 5 steps, with the features first
        (gru, 3, 1, False, (4, 32), 7, 256),
        (simple_rnn, 1, 1, True, (4, 32), 7, 256),
        (lstm, 4, 2, False, (129,), 7, 5),  # with the features last
        (gru, 3, 1, True, (63,), 13, 5),  # and the inputs projected first
    ],
)
def test_a_wide_batch_in_blocks_of_steps_and_a_rest(
    op, gates, states, reverse, batch, steps, hidden
):
    kernels = normal(3, gates * hidden), normal(hidden, gates * hidden) / 16, normal(gates * hidden)
    args = (
        normal(*batch, steps, 3),
        *kernels,
        *(normal(*batch, hidden, seed=i) for i in range(states)),
    )
    lengths = np.arange(np.prod(batch)).reshape(batch) % (steps + 1)
    options = {"seq_lengths": lengths, "reverse": reverse}
    got = quick_jit(with_gradients(lambda *a: op(*a, **options)))(*args)
    want = in_float64(with_gradients(lambda *a: op.rule.body(*a, **options)), *args)
    assert_close(got, want, terms=30)  # the root of a gradient's 900 terms


@quick_jit
def padded(layer, x, state, lengths):
    return with_gradients(lambda m, *a: m(*a, seq_lengths=lengths))(layer, x, state)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.integers(0, 5), min_size=3, max_size=3), st.sampled_from([np.nan, np.inf]))
def test_padding_contributes_exactly_nothing(lengths, filler):
    lengths, state = np.array(lengths), state_for(LSTM, 2, 3, 2)
    padding = np.arange(5)[:, None] >= lengths[:, None, None]
    layer = quick(LSTM, bidirectional=True)
    got, want = (padded(layer, np.where(padding, v, X), state, lengths) for v in (filler, 0))
    assert_close(got, want, terms=0)
    (y, final), (_, dx, _) = got
    assert not (y * padding).any()
    assert not (dx * padding).any()
    for after, before in zip(final, state, strict=True):
        np.testing.assert_array_equal(after[:, lengths == 0], before[:, lengths == 0])


def test_a_traced_length_out_of_range_gives_nan_for_its_sequence():
    layer, lengths = quick(LSTM, bidirectional=True), np.array([6, 2, -1])
    (y, _), _ = padded(layer, X, state_for(LSTM, 2, 3, 2), lengths)
    np.testing.assert_array_equal(np.isnan(y).mean((1, 2)), [1, 0, 1])


@slow
def test_stacked_layers_are_single_ones_with_dropout_between():
    stack = quick(GRU, num_layers=2, dropout=0.5)
    first, second = quick(GRU), quick(GRU, 2, 2)
    for layer, cell in zip((first, second), stack.cells, strict=True):
        nnx.update(layer, nnx.state(cell))

    def both(stack, first, second, state):
        between = nnx.clone(stack.dropout)
        hidden, h0 = first(X, state[0])
        y, h1 = second(between(hidden), state[1])
        return stack(X, state), (y, jnp.stack([h0, h1]))

    results = []
    for mode in (stack.train, stack.eval):
        mode()
        results.append(quick_jit(both)(stack, first, second, normal(2, 3, 2)))
        assert_close(*results[-1])
    assert not np.allclose(results[0][0][0], results[1][0][0])


def exact_step(op, *z):
    sigmoid = lambda v: 1 / (1 + mpmath.exp(-v))  # noqa: E731
    if op is lstm:
        return sigmoid(z[3]) * mpmath.tanh(sigmoid(z[1]) * 9 + sigmoid(z[0]) * mpmath.tanh(z[2]))
    if op is gru:
        return (1 - sigmoid(z[1])) * mpmath.tanh(z[2]) + sigmoid(z[1]) * 9
    return mpmath.tanh(z[0])


@pytest.mark.parametrize(
    ("op", "z"),
    [
        (lstm, [20, 21, 10, 22]),
        (lstm, [-20, -21, 1e-6, -22]),
        (lstm, [0, 200, -10, 0]),  # a saved gate that is 0, and one that is halfway
        (gru, [0, 20, 10]),
        (simple_rnn, [10]),
    ],
)
def test_saturated_gates_keep_their_slopes(op, z):
    zeros, state = np.zeros((1, len(z)), "f4"), np.float32([9])  # c for the LSTM, and otherwise h
    got = quick_jit(jax.grad(lambda b: op(zeros[:, :1], zeros, zeros, b, state)[0].sum()))(
        np.float32(z)
    )
    with mpmath.workdps(60):
        want = [
            float(mpmath.diff(lambda *z: exact_step(op, *z), z, tuple(order)))
            for order in np.eye(len(z), dtype=int).tolist()
        ]
    # tanh' at c = 10 turns one rounding of c into 20.
    np.testing.assert_allclose(got, want, rtol=(8 + 20) * np.finfo("f4").eps)


def arguments(op, *shape):
    width = 2 * {lstm: 4, gru: 3, simple_rnn: 1}[op]
    return normal(*shape, 4), normal(4, width) / 2, normal(2, width) / 2, normal(width)


@slow
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (gru, (4, 8, 24)),  # rows enough to split into blocks
        (simple_rnn, (0, 3)),
        (simple_rnn, (2, 0)),
    ],
)
def test_any_batch_shape(op, shape):
    args, lengths = arguments(op, *shape), np.arange(np.prod(shape[:-1], dtype=int)) + 2
    options = {"seq_lengths": lengths.reshape(shape[:-1]) % (shape[-1] + 1), "reverse": op is gru}
    got = quick_jit(with_gradients(lambda *xs: op(*xs, **options)))(*args)
    want = in_float64(with_gradients(lambda *xs: op.rule.body(*xs, **options)), *args)
    assert_close(got, want, terms=shape[-1])


@slow
def test_a_symbolic_batch_and_length():
    _, *weights = arguments(lstm, 1)
    slope = jax.jit(jax.grad(lambda x: lstm(x, *weights)[0].sum()))
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 4"), jnp.float32)
    assert jax.export.export(slope)(like).out_avals[0].shape == like.shape


@slow
def test_a_batch_on_an_explicit_mesh():
    layer, x, lengths = quick(GRU), normal(16, 3, 4), np.arange(16) % 4
    run = quick_jit(jax.grad(lambda m, x, n: jnp.sin(m(x, seq_lengths=n)[0]).sum(), (0, 1)))
    want = run(layer, x, lengths)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))):
        got = run(jax.device_put(layer, jax.P()), *jax.device_put((x, lengths), jax.P("data")))
    assert_close(got, want, terms=48)


@pytest.mark.slow
def test_bfloat16_with_float32_parameters():
    run = quick_jit(with_gradients(lambda layer, x: layer(x)))
    got, want = (run(quick(LSTM, dtype=dtype), X) for dtype in (jnp.bfloat16, None))
    assert {v.dtype for v in jax.tree.leaves(got[0])} == {jnp.dtype(jnp.bfloat16)}
    assert {v.dtype for v in jax.tree.leaves(got[1])} == {jnp.dtype(jnp.float32)}
    assert_close(got, want, dtype=jnp.bfloat16)


@pytest.mark.slow
def test_the_portable_form_gives_the_same_results():
    args = arguments(simple_rnn, 2, 7)  # more steps than are unrolled, and a remainder
    with fx.implementation("portable"):
        got = quick_jit(with_gradients(simple_rnn))(*args)
    assert_close(got, in_float64(with_gradients(simple_rnn.rule.body), *args), terms=14)


@pytest.mark.slow
def test_a_half_precision_cell_state_accumulates_in_float32():
    zeros, open_gates = jnp.zeros((1, 4), jnp.bfloat16), jnp.full(4, 30, jnp.bfloat16)
    _, (c, _) = lstm(jnp.zeros((1024, 1), jnp.bfloat16), zeros, zeros, open_gates)
    assert_each_close(c, [1024])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quick(LSTM)(X.swapaxes(1, 2)), ValueError, r"\(batch, time, 4\).*\(3, 4, 5\)"),
        (lambda: quick(LSTM)(X, normal(3, 2)), ValueError, r"a pair \(c, h\).*\(3, 2\)"),
        (lambda: quick(GRU, num_layers=2)(X, normal(3, 2)), ValueError, r"shape \(2, 3, 2\)"),
        (lambda: quick(GRU)(X, seq_lengths=[1, 6, 2]), ValueError, "length 6 .* from 0 to 5"),
        (lambda: quick(GRU)(X, seq_lengths=[1, -1, 2]), ValueError, "length -1"),
        (lambda: quick(GRU)(X, seq_lengths=[1, 2]), ValueError, r"must have shape \(3,\)"),
        (lambda: quick(GRU)(X, seq_lengths=X[..., 0] > 0), TypeError, r"mask.sum\(-1\)"),
        (lambda: quick(GRU, dropout=0.1), ValueError, "has only one"),
        (lambda: quick(GRU, num_layers=0), ValueError, "num_layers of 1 or more"),
        (lambda: quick(GRU, bidirectional=True, reverse=True), ValueError, "both ways"),
        (lambda: quick(LSTM, gate_fn=jnp.sin), NotImplementedError, "gate_fn=sigmoid"),
        (lambda: quick(LSTM, keep_rngs=True), NotImplementedError, "initial_carry="),
        (lambda: lstm(*arguments(gru, 3)), ValueError, r"hidden_kernel must have shape \(2, 8\)"),
        (lambda: simple_rnn(*arguments(simple_rnn, 3), activation="elu"), ValueError, "tanh"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_batch_first_and_positional_lengths_are_told_the_right_keyword():
    with pytest.raises(TypeError, match="time_major=True"):
        LSTM(4, 2, batch_first=True, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="seq_lengths="):
        quick(GRU, 4, 2)(X, np.array([5, 2, 1]))
