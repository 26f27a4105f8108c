"""The loops over time on a CPU."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu.memory import OLD_XLA, chunk_size
from ferrax.kernels.portable import recurrent as portable
from ferrax.kernels.portable.cells import Arrays, Cell, Features, choose, product
from ferrax.rules.arrays import accumulator, widen

_LANES = 8  # with the batch on the last axis, it should fill whole vector registers
_FEWEST_WEIGHTS = 2**16  # a smaller kernel costs little to repack
_BLOCK = 640  # the rows that one product adds to a kernel's gradient
_FEWEST_ROWS = 256  # in a block of a kernel's gradient, where the features come last


class Loops(portable.Loops):
    projects_all_steps_first = False  # writing that to memory costs more than it saves
    unroll = 1

    def stored(self, x: Array, dtype: Any) -> Array:
        return x

    def back_through_time(
        self, g_outputs: Array, g_final: Arrays, saved: Any
    ) -> tuple[Arrays, Arrays]:
        """Gradients overwrite the sums that they came from, which saves memory and so time."""
        steps, transposed = saved.x.shape[0], saved.hidden_kernel.T
        if steps == 0:
            return g_final, saved.sums

        def read(buffers: Arrays, t: Any) -> Arrays:
            t = jnp.clip(t, 0, steps - 1)
            return tuple(jax.lax.dynamic_index_in_dim(b, t, keepdims=False) for b in buffers)

        def step(carry: Any, xs: Any) -> Any:
            (g, after, sums, buffers), (t, inputs) = carry, xs
            g, dsums = self.step_back(g, after, sums, inputs, transposed)
            # Reading the next step's sums after this write, and not before it, is what lets XLA
            # write without a copy.
            buffers = tuple(
                jax.lax.dynamic_update_index_in_dim(buffer, d, t, 0)
                for buffer, d in zip(buffers, dsums, strict=True)
            )
            return (g, inputs[0], read(buffers, t + 1 if self.reverse else t - 1), buffers), None

        carry = g_final, saved.final, read(saved.sums, 0 if self.reverse else steps - 1), saved.sums
        xs = jnp.arange(steps), (saved.states, g_outputs, saved.valid)
        (g_initial, _, _, dsums), _ = jax.lax.scan(step, carry, xs, reverse=not self.reverse)
        return g_initial, dsums

    def kernel_gradient(self, a: Array, g: Array, like: Any) -> Array:
        """In blocks of rows, as one product with so long an inner axis falls out of the cache."""
        rows = math.prod(a.shape[:-1])
        # Joining time to a batch that is spread over devices would gather it.
        if not isinstance(rows, int) or not rows or not jax.typeof(a).sharding.mesh.empty:
            return super().kernel_gradient(a, g, like)
        sizes = range(_FEWEST_ROWS, min(4 * _FEWEST_ROWS, rows))
        size = next((size for size in sizes if rows % size == 0), rows)
        u, v = (w.reshape(rows // size, size, w.shape[-1]) for w in (a, g))
        return jnp.einsum("brm,brn->bmn", u, v, preferred_element_type=accumulator(a.dtype)).sum(0)


class FeaturesFirstLoops(portable.Loops):
    """For a wide batch, on arrays of `(time, features, batch)`.

    A CPU's matrix product copies its right operand into a layout of its own. In `h @ kernel` that
    is the kernel, at every step. In `kernel.T @ h.T` it is only the state.
    """

    @staticmethod
    def why_unsupported(x: Any, hidden_kernel: Any) -> str | None:
        if not all(isinstance(n, int) and n for n in (*x.shape, *hidden_kernel.shape)):
            return "a size is symbolic or 0"
        if not all(a.sharding.mesh.empty for a in (x, hidden_kernel)):
            return "joining time to a batch that is on a mesh would gather it"
        return None

    @staticmethod
    def why_slower(x: Any, hidden_kernel: Any) -> str | None:
        if math.prod(x.shape[:-2]) % _LANES:
            return f"the batch is not a multiple of {_LANES}"
        return "the hidden kernel is small" if hidden_kernel.size < _FEWEST_WEIGHTS else None

    def scan(self, *arguments: Any) -> Any:
        return _scan(self.cell, self.reverse, *arguments)

    def gradients(self, g_outputs: Array, g_final: Arrays, saved: Any) -> tuple[Arrays, Arrays]:
        return _gradients(self.cell, g_outputs, g_final, saved, self.reverse)


class _FirstAxis(Features):
    axis = 0

    def join(self, parts: Sequence[Array]) -> Array:
        if not OLD_XLA:
            return super().join(parts)
        # JAX 0.10 does not vectorize the arithmetic that it fuses into a concatenation.
        which = jax.lax.broadcasted_iota(jnp.int32, (len(parts), *parts[0].shape), 0)
        chosen = jax.lax.select_n(which, *(jnp.broadcast_to(part, which.shape) for part in parts))
        return jax.lax.collapse(chosen, 0, 2)


def _turned(a: Array) -> Array:
    """From `(*batch, features)` to `(features, sequences)`."""
    return a.reshape(-1, a.shape[-1]).T


def _in_order(a: Any, reverse: bool) -> Any:
    """A time-first array, with each step turned and the steps in the order that they run."""
    return None if a is None else jax.vmap(_turned)(a[::-1] if reverse else a)


def _time_first(a: Array, batch: tuple[int, ...], reverse: bool) -> Array:
    return (a[::-1] if reverse else a).swapaxes(1, 2).reshape(len(a), *batch, -1)


def _with_ones(x: Array) -> Array:
    """One more feature, whose weights are the bias."""
    return jnp.concatenate([x, jnp.ones_like(x[:, :1])], 1)


def _scan(
    cell: Cell,
    reverse: bool,
    x: Array,
    input_kernel: Array,
    hidden_kernel: Array,
    bias: Array | None,
    start: Arrays,
    valid: Array | None,
) -> tuple[Arrays, tuple[Array, Arrays, Arrays]]:
    """The final state, the outputs, the sums and the states before each step. The last two have
    time-first shapes, like the portable ones, but only `_gradients` can read them."""
    batch, dtype = x.shape[1:-1], hidden_kernel.dtype
    bias = jnp.zeros_like(input_kernel[0]) if bias is None else bias
    for_input, for_hidden = jnp.vstack([input_kernel, bias]).T, hidden_kernel.T
    for_both = jnp.hstack([for_input, for_hidden])

    def step(state: Arrays, inputs: Any) -> Any:
        x, valid = inputs
        of_hidden: Any = 0
        if cell.from_input == cell.from_hidden:
            of_input = product(for_both, jnp.vstack([widen(x), state[-1]]), dtype)
        else:
            of_input = product(for_input, x, dtype)
            of_hidden = product(for_hidden, state[-1], dtype)
        new, sums = cell.forward(of_input, of_hidden, state, _FirstAxis())
        return tuple(choose(valid, *pair) for pair in zip(new, state, strict=True)), (sums, state)

    valid = _in_order(valid, reverse)
    inputs = _with_ones(_in_order(x, reverse)), valid
    final, (sums, states) = jax.lax.scan(step, tuple(map(_turned, start)), inputs)
    outputs = choose(valid, jnp.concatenate([states[-1][1:], final[-1][None]]), 0).astype(dtype)
    sums, states = jax.tree.map(lambda a: a.reshape(len(x), *batch, -1), (sums, states))
    final = tuple(part.T.reshape(*batch, -1) for part in final)
    return final, (_time_first(outputs, batch, reverse), sums, states)


def _gradients(
    cell: Cell, g_outputs: Array, g_final: Arrays, saved: Any, reverse: bool
) -> tuple[Arrays, Arrays]:
    """The gradients of the initial state, and of x, the two kernels and the bias."""
    x, input_kernel, hidden_kernel = saved[:3]
    steps, batch, dtype = len(x), x.shape[1:-1], hidden_kernel.dtype
    sequences = math.prod(batch)
    sums, states = jax.tree.map(
        lambda a: a.reshape(steps, -1, sequences), (saved.sums, saved.states)
    )
    x, g_outputs, valid = (_in_order(a, reverse) for a in (x, g_outputs, saved.valid))

    def step(carry: Any, t: Array) -> Any:
        g, after = carry
        own, before, g_output, real = jax.tree.map(
            lambda a: jax.lax.dynamic_index_in_dim(a, t, 0, False, allow_negative_indices=False),
            (sums, states, g_outputs, valid),
        )
        direct, dsums = cell.backward(
            own, before, after, (*g[:-1], g[-1] + widen(g_output)), _FirstAxis()
        )
        dsums = jax.lax.optimization_barrier([choose(real, d, 0) for d in dsums])
        dh = direct[-1] + product(
            hidden_kernel, jnp.vstack([dsums[i] for i in cell.from_hidden]), dtype
        )
        g = tuple(choose(real, *pair) for pair in zip((*direct[:-1], dh), g, strict=True))
        return (g, before), dsums

    def block(carry: Any, first: Any, size: int) -> Any:
        """Some steps, whose part of the kernels' gradients is added while they are in the cache."""

        def joined(a: Array) -> Array:
            return a.swapaxes(0, 1).reshape(-1, size * sequences)

        state, totals = carry
        state, dsums = jax.lax.scan(step, state, first + jnp.arange(size), reverse=True)
        xs, hs = (jax.lax.dynamic_slice_in_dim(a, first, size) for a in (x, states[-1]))
        xs, hs = joined(_with_ones(xs)), joined(hs)
        of_input, of_hidden = (
            jnp.vstack([joined(dsums[i]) for i in rows])
            for rows in (cell.from_input, cell.from_hidden)
        )
        if cell.from_input == cell.from_hidden:
            part = product(of_input, jnp.vstack([widen(xs), hs]).T, dtype)
        else:
            part = jnp.hstack([product(of_input, xs.T, dtype), product(of_hidden, hs.T, dtype)])
        dx = product(input_kernel, of_input, dtype).reshape(-1, size, sequences).swapaxes(0, 1)
        return (state, totals + part), dx

    size = chunk_size(steps, max(_BLOCK // sequences, 1))
    whole, rest = divmod(steps, size)
    features, width = input_kernel.shape
    totals = jnp.zeros((width, features + 1 + len(hidden_kernel)), g_final[0].dtype)
    carry = (tuple(map(_turned, g_final)), tuple(map(_turned, saved.final))), totals
    firsts = rest + size * jnp.arange(whole)
    carry, dx = jax.lax.scan(lambda c, first: block(c, first, size), carry, firsts, reverse=True)
    dx = jax.lax.collapse(dx, 0, 2)
    if rest:
        carry, early = block(carry, 0, rest)
        dx = jnp.concatenate([early, dx])
    (g_initial, _), totals = carry
    of_input, of_bias, of_hidden = jnp.split(totals.T, [features, features + 1])
    g_initial = tuple(part.T.reshape(*batch, -1) for part in g_initial)
    return g_initial, (_time_first(dx, batch, reverse), of_input, of_hidden, of_bias[0])
