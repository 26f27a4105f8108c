"""Recurrent layers over whole sequences."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from ferrax.nn.dropout import Dropout
from ferrax.nn.linear import merged_kernel
from ferrax.nn.module import Module
from ferrax.ops.activations import sigmoid, tanh
from ferrax.ops.dropout import validate_rate
from ferrax.ops.rectifiers import relu
from ferrax.ops.recurrent import gru, lstm, simple_rnn

_SIGMOID, _TANH, _RELU = (jax.nn.sigmoid, sigmoid), (jnp.tanh, tanh), (jax.nn.relu, relu)


class _Recurrent(Module):
    """What the recurrent layers share: stacking, directions and dropout. NNX's cell makes the
    parameters."""

    _CELL: ClassVar[Callable[..., Any]]
    _lora_exceptions = MappingProxyType(dict.fromkeys(("dense_i", "dense_h", "cells"), "skip"))
    _STATE: ClassVar[tuple[str, ...]] = ("h",)
    # The gradient rules cover only these values of these arguments of the cell.
    _SUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "gate_fn": _SIGMOID,
        "activation_fn": _TANH,
    }

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        reverse: bool = False,
        dropout: float = 0.0,
        time_major: bool = False,
        rngs: nnx.Rngs,
        **cell_options: Any,
    ) -> None:
        self.in_features, self.hidden_features = in_features, hidden_features
        self.num_layers, self.bidirectional = num_layers, bidirectional
        self.reverse, self.time_major = reverse, time_major
        self._validate_options(dropout, cell_options)
        directions = len(self._directions())
        widths = [in_features] + [directions * hidden_features] * (num_layers - 1)
        cells = [
            type(self)._CELL(width, hidden_features, rngs=rngs, **cell_options)
            for width in widths
            for _ in range(directions)
        ]
        if len(cells) == 1:
            self.dense_i, self.dense_h = cells[0].dense_i, cells[0].dense_h
        else:
            self.cells = nnx.List(cells)
        self.dtype, self.promote_dtype = cells[0].dtype, cells[0].promote_dtype
        self.op_options = self._op_options(cells[0])
        self.dropout = Dropout(dropout, rngs=rngs) if dropout else None

    def __call__(
        self, inputs: Array, initial_carry: Any = None, *, seq_lengths: ArrayLike | None = None
    ) -> tuple[Array, Any]:
        x = self._batch_first(inputs)
        directions = self._directions()
        cells: Any = [self] if self.num_layers * len(directions) == 1 else self.cells
        states = self._initial_states(initial_carry, len(cells), x.shape[:-2])
        finals = []
        for layer in range(self.num_layers):
            if layer and self.dropout is not None:
                x = self.dropout(x)
            outputs = []
            for i, reverse in enumerate(directions, layer * len(directions)):
                y, final = self._run(cells[i], x, states[i], seq_lengths, reverse)
                outputs.append(y)
                finals.append(final)
            x = jnp.concatenate(outputs, -1)
        final = finals[0] if len(cells) == 1 else jax.tree.map(lambda *s: jnp.stack(s), *finals)
        return jnp.moveaxis(x, -2, 0) if self.time_major else x, final

    def _op(self) -> Callable[..., Any]:
        raise NotImplementedError

    def _op_options(self, cell: Any) -> tuple[tuple[str, Any], ...]:
        return ()

    def _directions(self) -> tuple[bool, ...]:
        return (False, True) if self.bidirectional else (self.reverse,)

    def _run(self, cell: Any, x: Array, state: Sequence[Any], lengths: Any, reverse: bool) -> Any:
        bias = cell.dense_h.bias if cell.dense_i.bias is None else cell.dense_i.bias
        weights = [merged_kernel(cell.dense_i), merged_kernel(cell.dense_h), bias[...]]
        arrays = self.promote_dtype((x, *weights, *state), dtype=self.dtype)
        return self._op()(*arrays, seq_lengths=lengths, reverse=reverse, **dict(self.op_options))

    def _validate_options(self, dropout: float, cell_options: Mapping[str, Any]) -> None:
        name = type(self).__name__
        if self.bidirectional and self.reverse:
            raise ValueError(f"A bidirectional {name} runs both ways. Leave out reverse=True.")
        validate_rate(dropout)
        if dropout and self.num_layers == 1:
            raise ValueError(
                f"{name} applies dropout between its layers, and has only one. "
                "Raise num_layers, or apply nn.Dropout to the outputs."
            )
        for option, allowed in self._SUPPORTED.items():
            if cell_options.get(option, allowed[0]) not in allowed:
                names = " or ".join(dict.fromkeys(fn.__name__ for fn in allowed))
                raise NotImplementedError(
                    f"{name} has a gradient rule only for {option}={names}. "
                    "For another function, use nnx.RNN around NNX's cell."
                )
        for option in ("carry_init", "keep_rngs"):
            if cell_options.get(option):
                raise NotImplementedError(
                    f"{name} does not support {option}=. Pass initial_carry= to the call."
                )

    def _batch_first(self, inputs: Array) -> Array:
        shape = jnp.shape(inputs)
        if len(shape) < 2 or shape[-1] != self.in_features:
            axes = "time, batch" if self.time_major else "batch, time"
            raise ValueError(
                f"{type(self).__name__}({self.in_features}, {self.hidden_features}) expects an "
                f"input of shape ({axes}, {self.in_features}), but it has shape {shape}. "
                "Move the features to the last axis, or change in_features. "
                "Token ids go through nn.Embed first."
            )
        return jnp.moveaxis(inputs, 0, -2) if self.time_major else jnp.asarray(inputs)

    def _initial_states(
        self, carry: Any, count: int, batch: tuple[int, ...]
    ) -> list[Sequence[Any]]:
        """The initial state of each cell."""
        if carry is None:
            return [()] * count
        shape = (*[count] * (count > 1), *batch, self.hidden_features)
        parts = list(carry) if isinstance(carry, tuple | list) else [carry]
        if [getattr(part, "shape", None) for part in parts] != [shape] * len(self._STATE):
            form = "a pair (c, h), each" if len(self._STATE) > 1 else "one array"
            raise ValueError(
                f"{type(self).__name__} expects initial_carry to be {form} of shape {shape}, like "
                f"the state that it returns, but got {jax.tree.map(jnp.shape, carry)}. "
                "Lengths go by keyword, as seq_lengths=."
            )
        if count == 1:
            return [[part[...] for part in parts]]
        return [[part[i] for part in parts] for i in range(count)]


class LSTM(_Recurrent):
    """An LSTM: `(batch, time, in_features)` to `(outputs, (c, h))`. At each step:

        i, f, n, o = split(dense_i(x) + dense_h(h))
        c = sigmoid(f) * c + sigmoid(i) * tanh(n)
        h = sigmoid(o) * tanh(c)

    `c` and `h` are `(batch, hidden_features)`, and `outputs` holds the `h` of every step.

    The parameters are those of `nnx.OptimizedLSTMCell`, which receives any further arguments,
    such as `dtype` and the initializers. With several layers or directions they are in `cells`,
    and the state has a first axis in that order: layer 0 forward, layer 0 backward, and so on.

    Args:
        num_layers: How many are stacked, each reading the outputs of the one before.
        bidirectional: Run both ways, and concatenate the two outputs.
        reverse: Run from the last valid step to the first. The outputs stay in the order of the
            input.
        dropout: The rate between layers, in training.
        time_major: Input and outputs are `(time, batch, features)`.

    A call may give `initial_carry`, shaped as the returned state, and `seq_lengths`. Padding then
    contributes nothing and outputs 0, and the state is that after the last valid step.

    >>> layer = LSTM(3, 16, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
    >>> outputs, (c, h) = layer(jnp.ones((2, 5, 3)), seq_lengths=jnp.array([5, 2]))
    >>> outputs.shape, h.shape
    ((2, 5, 32), (4, 2, 16))

    Any number of batch axes works, or none. `initial_carry` is zeros by default, and is
    differentiable. A length is from 0 to the number of steps. One out of range is an error, and
    under `jit` makes its sequence NaN. To classify padded sequences, read the state and not
    `outputs[:, -1]`, which is 0 at padding. With two directions, join `h[-2]` and `h[-1]`.

    With `dtype=jnp.bfloat16`, the outputs and the returned state are bfloat16, but the state stays
    in float32 between steps. On an accelerator the products and the saved inputs of the gates are
    bfloat16 too. The backward pass saves each step's state, and its gates in a form in which a
    saturated one keeps its small gradient. On a CPU, a wide layer is fastest with a batch that is
    a multiple of 8.

    A layer with one cell has that cell's state, and the same initial values from the same seed. So
    `nnx.update(layer, nnx.state(rnn.cell))` copies the weights of an `nnx.RNN`.
    """

    _CELL = _OPTIONS_FOR = nnx.OptimizedLSTMCell
    _STATE = ("c", "h")

    def _op(self) -> Callable[..., Any]:
        return lstm


class GRU(_Recurrent):
    """A GRU: `(batch, time, in_features)` to `(outputs, h)`. At each step:

        xr, xz, xn = split(dense_i(x))
        hr, hz, hn = split(dense_h(h))
        z = sigmoid(xz + hz)
        h = (1 - z) * tanh(xn + sigmoid(xr + hr) * hn) + z * h

    The parameters are those of `nnx.GRUCell`. The arguments and shapes are as for `LSTM`.

    >>> outputs, h = GRU(3, 16, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 3)))
    >>> outputs.shape, h.shape
    ((2, 5, 16), (2, 16))
    """

    _CELL = _OPTIONS_FOR = nnx.GRUCell

    def _op(self) -> Callable[..., Any]:
        return gru


class SimpleRNN(_Recurrent):
    """An Elman network: `(batch, time, in_features)` to `(outputs, h)`.

    At each step, h = activation_fn(dense_i(x) + dense_h(h)), where `activation_fn` is tanh or
    relu. `residual=True` adds h inside it. The parameters are those of `nnx.SimpleCell`, and the
    other arguments and the shapes are as for `LSTM`.

    >>> outputs, h = SimpleRNN(3, 16, rngs=nnx.Rngs(0))(jnp.ones((2, 5, 3)))
    >>> outputs.shape, h.shape
    ((2, 5, 16), (2, 16))
    """

    _CELL = _OPTIONS_FOR = nnx.SimpleCell
    _SUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {"activation_fn": _TANH + _RELU}

    def _op(self) -> Callable[..., Any]:
        return simple_rnn

    def _op_options(self, cell: Any) -> tuple[tuple[str, Any], ...]:
        activation = "relu" if cell.activation_fn in _RELU else "tanh"
        return ("activation", activation), ("residual", cell.residual)
