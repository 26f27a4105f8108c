"""The loops over time for a CPU and a wide batch, on arrays of `(time, features, batch)`.

A CPU's matrix product copies its right operand into a layout of its own. In `h @ kernel` that is
the kernel, at every step. In `kernel.T @ h.T` it is only the state.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu.memory import chunk_size
from ferrax.ops._cells import Arrays, Cell, choose, product
from ferrax.rules.arrays import widen

_LANES = 8  # a batch is the last axis here, so it should fill whole vector registers
_FEWEST_WEIGHTS = 2**16
_BLOCK = 640  # the rows that one product adds to a kernel's gradient


def suits(x: Array, hidden_kernel: Array) -> bool:
    """For a time-first x. Joining time to a batch that is spread over devices would gather it."""
    if not all(isinstance(n, int) and n for n in (*x.shape, *hidden_kernel.shape)):
        return False
    if not all(jax.typeof(a).sharding.mesh.empty for a in (x, hidden_kernel)):
        return False
    return math.prod(x.shape[1:-1]) % _LANES == 0 and hidden_kernel.size >= _FEWEST_WEIGHTS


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


def forward(
    cell: Cell,
    x: Array,
    input_kernel: Array,
    hidden_kernel: Array,
    bias: Array | None,
    start: Arrays,
    valid: Array | None,
    reverse: bool,
) -> tuple[Arrays, tuple[Array, Arrays, Arrays]]:
    """The final state, the outputs, the sums and the states before each step. The last two have
    time-first shapes, as every platform's must, but only `backward` here can read them."""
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
        new, sums = cell.forward(of_input, of_hidden, state, axis=0)
        return tuple(choose(valid, *pair) for pair in zip(new, state, strict=True)), (sums, state)

    valid = _in_order(valid, reverse)
    inputs = _with_ones(_in_order(x, reverse)), valid
    final, (sums, states) = jax.lax.scan(step, tuple(map(_turned, start)), inputs)
    outputs = choose(valid, jnp.concatenate([states[-1][1:], final[-1][None]]), 0).astype(dtype)
    sums, states = jax.tree.map(lambda a: a.reshape(len(x), *batch, -1), (sums, states))
    final = tuple(part.T.reshape(*batch, -1) for part in final)
    return final, (_time_first(outputs, batch, reverse), sums, states)


def backward(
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
            own, before, after, (*g[:-1], g[-1] + widen(g_output)), axis=0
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
