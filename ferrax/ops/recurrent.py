"""Recurrences over whole sequences, with the parameter layouts of NNX's cells."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ferrax.kernels.cpu import recurrent as cpu
from ferrax.kernels.portable.cells import Arrays, choose
from ferrax.kernels.portable.recurrent import Loops, Saved, initial, time_first
from ferrax.ops._cells import GateSavingLSTMCell, GRUCell, LSTMCell, SimpleCell
from ferrax.rules import Implementation, rule


def _with_cpu_loops(forward: Callable[..., Any], backward: Callable[..., Any]) -> dict[str, Any]:
    """Builds the `forward=`, `backward=` and `implementations=` arguments of `rule`.

    `forward` and `backward` each take `loops`, the subclass of `Loops` for a platform.
    """

    def passes(loops: type[Loops]) -> dict[str, Any]:
        return {
            "forward": functools.partial(forward, loops=loops),
            "backward": functools.partial(backward, loops=loops),
        }

    features_first = Implementation(
        "cpu_features_first",
        platform="cpu",
        **passes(cpu.FeaturesFirstLoops),
        why_unsupported=cpu.FeaturesFirstLoops.why_unsupported,
        why_slower=cpu.FeaturesFirstLoops.why_slower,
        plain_jax=True,
    )
    features_last = Implementation(
        "cpu",
        platform="cpu",
        **passes(cpu.Loops),
        why_unsupported=cpu.Loops.why_unsupported,
        plain_jax=True,
    )
    return {**passes(Loops), "implementations": [features_first, features_last]}


def _validate_lengths(seq_lengths: Any, batch: tuple[int, ...], steps: Any) -> None:
    if not jnp.issubdtype(jnp.result_type(seq_lengths), jnp.integer):
        raise TypeError("seq_lengths must be integers. For a padding mask, pass mask.sum(-1).")
    if np.shape(seq_lengths) != batch:
        raise ValueError(f"seq_lengths must have shape {batch}: one length for each sequence.")
    traced = isinstance(seq_lengths, jax.core.Tracer) or not isinstance(steps, int)
    if traced or not getattr(seq_lengths, "is_fully_addressable", True):
        return
    lengths = np.asarray(seq_lengths)
    if (bad := lengths[(lengths < 0) | (lengths > steps)]).size:
        raise ValueError(
            f"the length {bad[0]} is out of range: the input has {steps} steps, so lengths run "
            f"from 0 to {steps}. Time is the second axis from the end."
        )


def _validate(
    gates: int, x: Any, input_kernel: Any, hidden_kernel: Any, seq_lengths: Any, **others: Any
) -> None:
    if np.ndim(x) < 2:
        raise ValueError("x must have the shape (batch, time, features), or (time, features).")
    if np.ndim(hidden_kernel) != 2:
        raise ValueError(f"hidden_kernel must have the shape (hidden, {gates} * hidden).")
    (*batch, steps, features), size = np.shape(x), np.shape(hidden_kernel)[0]
    shapes = {
        "hidden_kernel": (size, gates * size),
        "input_kernel": (features, gates * size),
        "bias": (gates * size,),
    }
    given = {"hidden_kernel": hidden_kernel, "input_kernel": input_kernel, **others}
    for name, array in given.items():
        if array is not None and np.shape(array) != (shape := shapes.get(name, (*batch, size))):
            raise ValueError(
                f"{name} must have shape {shape}, for {features} input features "
                f"and {size} hidden ones."
            )
    if seq_lengths is not None:
        _validate_lengths(seq_lengths, tuple(batch), steps)


def _reference_scan(
    update: Callable[..., Arrays],
    x: Any,
    kernels: tuple[Any, Any],
    bias: Any,
    state: Sequence[Any],
    seq_lengths: Any,
    reverse: bool,
) -> tuple[Array, Arrays]:
    """The plain loop. `update` maps the input and hidden products and the state to a new state."""
    x, valid = time_first(jnp.asarray(x), seq_lengths)

    def step(state: Arrays, inputs: Any) -> tuple[Arrays, Array]:
        x, valid = inputs
        of_input = x @ kernels[0]
        if bias is not None:
            of_input += jnp.broadcast_to(bias, of_input.shape)
        new = update(of_input, state[-1] @ kernels[1], *state)
        state = tuple(choose(valid, *pair) for pair in zip(new, state, strict=True))
        return state, choose(valid, new[-1], 0)

    start = initial(state, x, kernels[1].shape[0])
    final, outputs = jax.lax.scan(step, start, (x, valid), reverse=reverse)
    return jnp.moveaxis(outputs, 0, -2).astype(x.dtype), tuple(s.astype(x.dtype) for s in final)


def _samples(gates: int, *state: str) -> list[dict[str, Any]]:
    kernels = {"input_kernel": (3, 2 * gates), "hidden_kernel": (2, 2 * gates)}
    full = {"x": (2, 3, 3), **kernels, "bias": (2 * gates,), **dict.fromkeys(state, (2, 2))}
    return [full, {**full, "seq_lengths": [2, 0], "reverse": True}]


def _simple_validate(
    x: Any,
    input_kernel: Any,
    hidden_kernel: Any,
    bias: Any,
    h: Any,
    seq_lengths: Any,
    activation: str,
) -> None:
    _validate(1, x, input_kernel, hidden_kernel, seq_lengths, bias=bias, h=h)
    if activation not in ("tanh", "relu"):
        raise ValueError('activation must be "tanh" or "relu".')


def _simple_forward(
    x: Array,
    input_kernel: Array,
    hidden_kernel: Array,
    bias: Any,
    h: Any,
    seq_lengths: Any,
    reverse: bool,
    activation: str,
    residual: bool,
    loops: type[Loops],
) -> Any:
    outputs, (h,), saved = loops(SimpleCell(activation, residual), reverse).forward(
        x, input_kernel, hidden_kernel, bias, [h], seq_lengths
    )
    return (outputs, h), saved


def _simple_backward(
    g: Any, saved: Saved, reverse: bool, activation: str, residual: bool, loops: type[Loops]
) -> Any:
    return loops(SimpleCell(activation, residual), reverse).backward(g[0], {"h": g[1]}, saved)


@rule(
    grads=["x", "input_kernel", "hidden_kernel", "bias", "h"],
    **_with_cpu_loops(_simple_forward, _simple_backward),
    formula="back through time: dz = dh * activation'(z); dh = g + dz @ hidden_kernel^T",
    discrete=["seq_lengths"],
    widen=False,
    validate=_simple_validate,
    samples=[*_samples(1, "h"), {**_samples(1)[0], "activation": "relu", "residual": True}],
)
def simple_rnn(
    x: ArrayLike,
    input_kernel: ArrayLike,
    hidden_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    h: ArrayLike | None = None,
    *,
    seq_lengths: ArrayLike | None = None,
    reverse: bool = False,
    activation: Literal["tanh", "relu"] = "tanh",
    residual: bool = False,
) -> Any:
    """h = activation(x @ input_kernel + bias + h @ hidden_kernel) at each step.

    Returns `(outputs, h)`. `residual` adds h inside the activation. The other arguments are as in
    `lstm`.

    Shapes: `x` is `(*batch, time, in)`, `input_kernel` is `(in, hidden)`, `hidden_kernel` is
    `(hidden, hidden)` and `bias` is `(hidden,)`. In the result, `outputs` is
    `(*batch, time, hidden)` and `h` is `(*batch, hidden)`.

    >>> x, one = jnp.array([[1.0], [2.0], [3.0]]), jnp.ones((1, 1))
    >>> outputs, h = simple_rnn(x, one, one, activation="relu")
    >>> print(outputs[:, 0], h)
    [1. 3. 6.] [6.]
    """

    def update(of_input: Array, of_hidden: Array, h: Array) -> Arrays:
        z = of_input + of_hidden + (h if residual else 0)
        return (jnp.tanh(z) if activation == "tanh" else jax.nn.relu(z),)

    kernels = input_kernel, hidden_kernel
    outputs, (h,) = _reference_scan(update, x, kernels, bias, [h], seq_lengths, reverse)
    return outputs, h


def _lstm_validate(
    x: Any, input_kernel: Any, hidden_kernel: Any, bias: Any, c: Any, h: Any, seq_lengths: Any
) -> None:
    _validate(4, x, input_kernel, hidden_kernel, seq_lengths, bias=bias, c=c, h=h)


def _lstm_loops(loops: type[Loops], reverse: bool) -> Loops:
    return loops(GateSavingLSTMCell() if loops.saves_gates else LSTMCell(), reverse)


def _lstm_forward(
    x: Array,
    input_kernel: Array,
    hidden_kernel: Array,
    bias: Any,
    c: Any,
    h: Any,
    seq_lengths: Any,
    reverse: bool,
    loops: type[Loops],
) -> Any:
    outputs, state, saved = _lstm_loops(loops, reverse).forward(
        x, input_kernel, hidden_kernel, bias, [c, h], seq_lengths
    )
    return (outputs, state), saved


def _lstm_backward(g: Any, saved: Saved, reverse: bool, loops: type[Loops]) -> Any:
    g_outputs, (dc, dh) = g
    return _lstm_loops(loops, reverse).backward(g_outputs, {"c": dc, "h": dh}, saved)


@rule(
    grads=["x", "input_kernel", "hidden_kernel", "bias", "c", "h"],
    **_with_cpu_loops(_lstm_forward, _lstm_backward),
    formula="back through time, with the slopes of sigmoid and tanh at the gates' saved inputs",
    discrete=["seq_lengths"],
    widen=False,
    validate=_lstm_validate,
    samples=_samples(4, "c", "h"),
)
def lstm(
    x: ArrayLike,
    input_kernel: ArrayLike,
    hidden_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    c: ArrayLike | None = None,
    h: ArrayLike | None = None,
    *,
    seq_lengths: ArrayLike | None = None,
    reverse: bool = False,
) -> Any:
    """An LSTM over `x` of `(*batch, time, in)`. Returns `(outputs, (c, h))`.

    At each step:

    - `i, f, n, o = split(x @ input_kernel + bias + h @ hidden_kernel)`
    - `c = sigmoid(f) * c + sigmoid(i) * tanh(n)`
    - `h = sigmoid(o) * tanh(c)`

    `c` and `h` start at 0 unless given, and `outputs` holds the h of every step. A step past its
    sequence's entry in `seq_lengths` leaves the state unchanged and outputs 0, even if its input is
    NaN. `reverse` runs from the last valid step to the first, and leaves the outputs in the order
    of `x`.

    Shapes: `x` is `(*batch, time, in)`, `input_kernel` is `(in, 4 * hidden)`, `hidden_kernel` is
    `(hidden, 4 * hidden)`, `bias` is `(4 * hidden,)` and `seq_lengths` is `(*batch,)`. `c` and `h`
    are `(*batch, hidden)`, and in the result `outputs` is `(*batch, time, hidden)`.

    >>> outputs, (c, h) = lstm(jnp.ones((8, 5, 3)), jnp.ones((3, 4 * 2)), jnp.ones((2, 4 * 2)))
    >>> outputs.shape, h.shape
    ((8, 5, 2), (8, 2))
    >>> print(f"{outputs[0, 0, 0]:.4f}")  # sigmoid(3) * tanh(sigmoid(3) * tanh(3))
    0.7038
    """

    def update(of_input: Array, of_hidden: Array, c: Array, h: Array) -> Arrays:
        i, f, n, o = jnp.split(of_input + of_hidden, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(n)
        return c, jax.nn.sigmoid(o) * jnp.tanh(c)

    return _reference_scan(
        update, x, (input_kernel, hidden_kernel), bias, [c, h], seq_lengths, reverse
    )


def _gru_validate(
    x: Any, input_kernel: Any, hidden_kernel: Any, bias: Any, h: Any, seq_lengths: Any
) -> None:
    _validate(3, x, input_kernel, hidden_kernel, seq_lengths, bias=bias, h=h)


def _gru_forward(
    x: Array,
    input_kernel: Array,
    hidden_kernel: Array,
    bias: Any,
    h: Any,
    seq_lengths: Any,
    reverse: bool,
    loops: type[Loops],
) -> Any:
    outputs, (h,), saved = loops(GRUCell(), reverse).forward(
        x, input_kernel, hidden_kernel, bias, [h], seq_lengths
    )
    return (outputs, h), saved


def _gru_backward(g: Any, saved: Saved, reverse: bool, loops: type[Loops]) -> Any:
    return loops(GRUCell(), reverse).backward(g[0], {"h": g[1]}, saved)


@rule(
    grads=["x", "input_kernel", "hidden_kernel", "bias", "h"],
    **_with_cpu_loops(_gru_forward, _gru_backward),
    formula="back through time, with the slopes of sigmoid and tanh at the gates' saved inputs",
    discrete=["seq_lengths"],
    widen=False,
    validate=_gru_validate,
    samples=_samples(3, "h"),
)
def gru(
    x: ArrayLike,
    input_kernel: ArrayLike,
    hidden_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    h: ArrayLike | None = None,
    *,
    seq_lengths: ArrayLike | None = None,
    reverse: bool = False,
) -> Any:
    """A GRU over `x` of `(*batch, time, in)`. Returns `(outputs, h)`.

    At each step:

    - `xr, xz, xn = split(x @ input_kernel + bias)`
    - `hr, hz, hn = split(h @ hidden_kernel)`
    - `z = sigmoid(xz + hz)`
    - `h = (1 - z) * tanh(xn + sigmoid(xr + hr) * hn) + z * h`

    The other arguments are as in `lstm`.

    Shapes: `x` is `(*batch, time, in)`, `input_kernel` is `(in, 3 * hidden)`, `hidden_kernel` is
    `(hidden, 3 * hidden)` and `bias` is `(3 * hidden,)`. In the result, `outputs` is
    `(*batch, time, hidden)` and `h` is `(*batch, hidden)`.

    >>> zeros = jnp.zeros((1, 3))  # z is 1/2 and the tanh is 0, so each step halves h
    >>> outputs, h = gru(jnp.ones((3, 1)), zeros, zeros, h=jnp.array([8.0]))
    >>> print(outputs[:, 0], h)
    [4. 2. 1.] [1.]
    """

    def update(of_input: Array, of_hidden: Array, h: Array) -> Arrays:
        (xr, xz, xn), (hr, hz, hn) = jnp.split(of_input, 3, -1), jnp.split(of_hidden, 3, -1)
        z = jax.nn.sigmoid(xz + hz)
        return ((1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h,)

    kernels = input_kernel, hidden_kernel
    outputs, (h,) = _reference_scan(update, x, kernels, bias, [h], seq_lengths, reverse)
    return outputs, h
