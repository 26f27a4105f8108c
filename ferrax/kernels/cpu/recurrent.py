"""The loops over time on a CPU.

Inside them the batch is one axis of `sequences`, and the steps are in the order that they run.

XLA divides a loop of much arithmetic among threads from about 1,000 elements on, and for one step
the handover takes longer than the work. It leaves an update of a buffer to one thread, so a step
writes its gates and their gradients as updates. The thresholds were timed on 2 cores of an EPYC.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu.memory import chunk_size
from ferrax.kernels.portable import recurrent as portable
from ferrax.kernels.portable.cells import Arrays, Features, choose, product
from ferrax.rules.arrays import widen
from ferrax.rules.selection import PORTABLE, selecting_for

_LANES = 8  # with the batch on the last axis, it should fill whole vector registers
# With the features first, an LSTM of 128 hidden features was 7% slower, and one of 256 9% faster.
_FEWEST_WEIGHTS = 2**17
_BLOCK = 640  # the rows that one product adds to a kernel's gradient; 320 to 1,600 are level
# Projecting all inputs first saved 24% of a step at 5 sequences and 4% at 50, and cost 3% at 64.
_MANY_SEQUENCES = 64


class _Buffer(Features):
    """Joins gates by writing them into an array that the loop carries."""

    def __init__(self, array: Array, axis: int, first_sequence: Any = 0) -> None:
        self.array, self.axis, self.first_sequence = array, axis, first_sequence

    def join(self, parts: Sequence[Array]) -> Array:
        for i, part in enumerate(parts):
            corner = _corner(self.first_sequence, i * part.shape[self.axis], self.axis)
            self.array = _update(self.array, part, *corner)
        size, other = parts[0].shape[1 - self.axis], 1 - self.axis
        return _slice(self.array, self.first_sequence, size, other)


class Loops(portable.Loops):
    """The loops on arrays of `(sequences, features)`."""

    saves_gates = True
    axis = 1  # of the features

    @staticmethod
    def why_unsupported(x: Any, hidden_kernel: Any) -> str | None:
        if not all(isinstance(n, int) and n for n in (*x.shape, *hidden_kernel.shape)):
            return "a size is symbolic or 0"
        if not all(a.sharding.mesh.empty for a in (x, hidden_kernel)):
            return "joining time to a batch that is on a mesh would gather it"
        return None

    def turned(self, a: Array) -> Array:
        """From `(..., sequences, features)` to the layout of a step, or back."""
        return a

    def times(self, a: Array, turned_kernel: Array) -> Array:
        """a @ kernel, where a and the result are in the layout of a step."""
        return product(a, turned_kernel, turned_kernel.dtype)

    def projects_first(self, sequences: int) -> bool:
        """Whether the inputs of all steps go through their kernel in one product."""
        return sequences < _MANY_SEQUENCES

    def with_exp(self, fn: Any) -> Any:
        """`fn` with XLA's own `exp`. That counts as one operation, so loops stay on one thread."""
        return selecting_for(fn, name=PORTABLE, platform=None)

    def scan(
        self,
        x: Array,
        input_kernel: Array,
        hidden_kernel: Array,
        bias: Array | None,
        start: Arrays,
        valid: Array | None,
    ) -> tuple[Arrays, tuple[Array, Arrays, Arrays]]:
        """The sums and the states stay in the layout of a step, and the states include the last."""
        cell, batch, dtype = self.cell, x.shape[1:-1], hidden_kernel.dtype
        x, valid = _with_ones(self._in_order(x)), self._in_order(valid)
        bias = jnp.zeros_like(input_kernel[0]) if bias is None else bias
        for_input = jnp.vstack([input_kernel, bias])
        if projected := self.projects_first(math.prod(batch)):
            x = product(x, for_input, dtype)
        kernels = for_input, hidden_kernel, jnp.vstack([for_input, hidden_kernel])
        for_input, for_hidden, for_both = map(self.turned, kernels)

        def step(carry: Any, inputs: Any) -> Any:
            (state, states, gates), (t, x, valid) = carry, inputs
            of_hidden: Any = 0
            if projected or cell.from_input != cell.from_hidden:
                of_input = x if projected else self.times(x, for_input)
                of_hidden = self.times(state[-1], for_hidden)
            else:
                of_input = self.times(jnp.concatenate([widen(x), state[-1]], self.axis), for_both)
            gates = _Buffer(gates, self.axis)
            new, sums = self.with_exp(cell.forward)(of_input, of_hidden, state, gates)
            new = tuple(choose(valid, *pair) for pair in zip(new, state, strict=True))
            states = jax.tree.map(lambda a, part: _update(a, part[None], t, 0, 0), states, new)
            return (new, states, gates.array), sums

        start = self._into_loop(start)
        states = tuple(jnp.broadcast_to(part, (len(x) + 1, *part.shape)) for part in start)
        gates = self.turned(jnp.zeros((math.prod(batch), len(bias)), start[0].dtype))
        inputs = jnp.arange(1, len(x) + 1), *jax.tree.map(self.turned, (x, valid))
        (final, states, _), sums = jax.lax.scan(step, (start, states, gates), inputs)
        outputs = choose(valid, self.turned(states[-1][1:]), 0).astype(dtype)
        return self._out_of_loop(final, batch), (self._time_first(outputs, batch), sums, states)

    def gradients(
        self, g_outputs: Array, g_final: Arrays, saved: portable.Saved
    ) -> tuple[Arrays, Arrays]:
        """In blocks of steps, whose part of the kernels' gradients is added while in the cache."""
        cell, (x, input_kernel, hidden_kernel) = self.cell, saved[:3]
        steps, batch, dtype = len(x), x.shape[1:-1], hidden_kernel.dtype
        sequences, (features, width) = math.prod(batch), input_kernel.shape
        x, transposed = jax.lax.collapse(self._in_order(x), 0, 2), self.turned(hidden_kernel.T)
        valid = jax.tree.map(self.turned, self._in_order(saved.valid))
        # As the caller has it, since any other order would be a copy of all steps.
        g_outputs = jnp.moveaxis(g_outputs, 0, -2).reshape(sequences, steps, -1)
        # The gates in the gradient of each product. It is one for both if the cell only adds them.
        products = list(dict.fromkeys([cell.from_input, cell.from_hidden]))

        def block(carry: Any, first: Any, size: int) -> Any:
            def step(carry: Any, i: Array) -> Any:
                (g, arrays), t, shape = carry, first + i, carry[0][0].shape
                sums = tuple(gate for a in saved.sums for gate in self._gates(a, t, shape))
                before, real = jax.tree.map(lambda a: _at(a, t), (saved.states, valid))
                after = tuple(_at(a, t + 1) for a in saved.states)
                g_new = (*g[:-1], g[-1] + _slice(g_block, i * shape[0], shape[0], 0))
                buffers = [_Buffer(array, self.axis, i * sequences) for array in arrays]
                backward = self.with_exp(cell.backward)
                direct, dsums = backward(sums, before, after, g_new, buffers[0])
                *_, of_hidden = (
                    buffer.join([choose(real, dsums[j], 0) for j in gates])
                    for buffer, gates in zip(buffers, products, strict=True)
                )
                new = (*direct[:-1], direct[-1] + self.times(of_hidden, transposed))
                g = tuple(choose(real, *pair) for pair in zip(new, g, strict=True))
                return (g, [buffer.array for buffer in buffers]), None

            g, arrays, totals = carry
            g_block = _slice(g_outputs, steps - first - size if self.reverse else first, size, 1)
            g_block = self.turned(self._in_order(widen(g_block).swapaxes(0, 1)))
            g_block = jax.lax.collapse(g_block, 0, 2)
            (g, arrays), _ = jax.lax.scan(step, (g, arrays), jnp.arange(size), reverse=True)
            rows = size * sequences
            xs = widen(_with_ones(_slice(x, first * sequences, rows, 0)))
            hs = self.turned(_slice(saved.states[-1], first, size, 0)).reshape(rows, -1)
            operands = [xs, hs] if len(arrays) == 2 else [jnp.hstack([xs, hs])]
            ds = [self.turned(array)[:rows] for array in arrays]
            parts = [product(_transposed(a), d, dtype) for a, d in zip(operands, ds, strict=True)]
            dx = product(ds[0], input_kernel.T, dtype).reshape(size, sequences, features)
            return (g, arrays, totals + jnp.vstack(parts)), dx

        size = chunk_size(steps, max(_BLOCK // sequences, 1))
        whole, rest = divmod(steps, size)
        array = self.turned(jnp.zeros((size * sequences, width), g_final[0].dtype))
        totals = jnp.zeros((features + 1 + len(hidden_kernel), width), array.dtype)
        carry = self._into_loop(g_final), [array] * len(products), totals
        firsts = rest + size * jnp.arange(whole)
        carry, dx = jax.lax.scan(lambda c, at: block(c, at, size), carry, firsts, reverse=True)
        dx = jax.lax.collapse(dx, 0, 2)
        if rest:
            carry, dx_rest = block(carry, 0, rest)
            dx = jnp.concatenate([dx_rest, dx])
        of_input, of_bias, of_hidden = jnp.split(carry[-1], [features, features + 1])
        weights = of_input, of_hidden, of_bias[0]
        return self._out_of_loop(carry[0], batch), (self._time_first(dx, batch), *weights)

    def _gates(self, sums: Array, t: Array, shape: tuple[int, ...]) -> list[Array]:
        """Step t in parts of a shape. XLA would not vectorize a loop over two parts of a slice."""
        starts = range(0, sums.shape[1 + self.axis], shape[self.axis])
        corners = [(t, *_corner(0, start, self.axis)) for start in starts]
        return [
            jax.lax.dynamic_slice(sums, corner, (1, *shape), allow_negative_indices=False)[0]
            for corner in corners
        ]

    def _in_order(self, a: Any) -> Any:
        """From `(time, *batch, features)` to `(steps, sequences, features)`."""
        if a is None:
            return None
        return (a[::-1] if self.reverse else a).reshape(len(a), -1, a.shape[-1])

    def _time_first(self, a: Array, batch: tuple[int, ...]) -> Array:
        return (a[::-1] if self.reverse else a).reshape(len(a), *batch, a.shape[-1])

    def _into_loop(self, state: Arrays) -> Arrays:
        return tuple(self.turned(part.reshape(-1, part.shape[-1])) for part in state)

    def _out_of_loop(self, state: Arrays, batch: tuple[int, ...]) -> Arrays:
        return tuple(self.turned(part).reshape(*batch, -1) for part in state)


class FeaturesFirstLoops(Loops):
    """For a large kernel, on arrays of `(features, sequences)`.

    A CPU's matrix product copies its right operand into a layout of its own. In `h @ kernel` that
    is the kernel, at every step. In `kernel.T @ h.T` it is only the state.
    """

    axis = 0

    @staticmethod
    def why_slower(x: Any, hidden_kernel: Any) -> str | None:
        if math.prod(x.shape[:-2]) % _LANES:
            return f"the batch is not a multiple of {_LANES}"
        return "the hidden kernel is small" if hidden_kernel.size < _FEWEST_WEIGHTS else None

    def turned(self, a: Array) -> Array:
        return a.mT

    def times(self, a: Array, turned_kernel: Array) -> Array:
        return product(turned_kernel, a, turned_kernel.dtype)

    def projects_first(self, sequences: int) -> bool:
        return False  # a step does not repack the input's kernel either

    def with_exp(self, fn: Any) -> Any:
        return fn  # a GRU of 32 sequences and 256 hidden features took 9% longer with XLA's


def _transposed(a: Array) -> Array:
    """a.T in memory. A product that transposes its left operand itself took 40% longer."""
    return jax.lax.optimization_barrier(a.T.ravel()).reshape(a.shape[::-1])


def _with_ones(x: Array) -> Array:
    """One more feature, whose weights are the bias."""
    return jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1)


def _corner(sequence: Any, feature: int, axis: int) -> tuple[Any, Any]:
    return (sequence, feature) if axis else (feature, sequence)


def _slice(a: Array, start: Any, size: int, axis: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(a, start, size, axis, allow_negative_indices=False)


def _at(a: Array, step: Array) -> Array:
    return _slice(a, step, 1, 0)[0]


def _update(a: Array, part: Array, *corner: Any) -> Array:
    return jax.lax.dynamic_update_slice(a, part, corner, allow_negative_indices=False)
