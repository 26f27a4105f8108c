"""The loops over time that every recurrent op shares. Inside them, time is the first axis."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.ops import _features_first
from ferrax.ops._cells import Arrays, Cell, choose, product
from ferrax.ops.linalg import _right_grad
from ferrax.rules.arrays import spread, vary_with, widen

_BLOCK = 256  # the fewest rows in a block of a kernel's gradient


class Saved(NamedTuple):
    x: Array
    input_kernel: Array
    hidden_kernel: Array
    valid: Array | None
    sums: Arrays
    states: Arrays  # before each step
    final: Arrays
    features_first: tuple[()] | None  # a static flag: on a CPU, sums and states have that layout


def time_first(x: Array, seq_lengths: Any) -> tuple[Array, Array | None]:
    """x with zeros for its padding, and the steps that count. A bad length gives NaN."""
    x = jnp.moveaxis(x, -2, 0)
    if seq_lengths is None:
        return x, None
    lengths = jnp.asarray(seq_lengths)[None, ..., None]
    lengths = lengths.astype(jnp.int32) if lengths.dtype.itemsize < 4 else lengths
    bad = (lengths < 0) | (lengths > x.shape[0])
    steps = jnp.expand_dims(jnp.arange(x.shape[0], dtype=lengths.dtype), range(1, x.ndim))
    valid = (steps < lengths) | bad
    return choose(valid, x * jnp.where(bad, jnp.nan, 1).astype(x.dtype), 0), valid


def initial(given: Sequence[Any], x: Array, size: int) -> Arrays:
    """The state for a time-first x, in at least float32, and laid out as a loop will leave it."""
    like = jax.typeof(widen(x))
    sharding = like.sharding.update(spec=jax.P(*like.sharding.spec[1:-1], None))
    like = like.update(shape=(*x.shape[1:-1], size), sharding=sharding)
    parts = (jnp.asarray(0 if part is None else part, like.dtype) for part in given)
    return tuple(vary_with(spread(part, like), [like]) for part in parts)


def _product(a: Array, kernel: Array) -> Array:
    return product(a, kernel, kernel.dtype)


def _kernel_grad(a: Array, g: Array, like: Any) -> Array:
    """a^T @ g over all steps and sequences."""
    like = like.update(shape=(a.shape[-1], g.shape[-1]))
    a, g = a.astype(like.dtype), g.astype(like.dtype)
    rows = math.prod(a.shape[:-1])
    # Joining time to a batch that is spread over devices would gather it.
    if not isinstance(rows, int) or not rows or not jax.typeof(a).sharding.mesh.empty:
        return _right_grad(g, a, like, None)

    def in_blocks(size: int) -> Array:
        u, v = (w.reshape(rows // size, size, w.shape[-1]) for w in (a, g))
        wide = jnp.promote_types(like.dtype, jnp.float32)
        return jnp.einsum("brm,brn->bmn", u, v, preferred_element_type=wide).sum(0)

    # On CPU, one product with so long an inner axis falls out of the cache.
    size = next((size for size in range(_BLOCK, min(4 * _BLOCK, rows)) if rows % size == 0), rows)
    return jax.lax.platform_dependent(cpu=lambda: in_blocks(size), default=lambda: in_blocks(rows))


def forward(
    cell: Cell,
    x: Array,
    input_kernel: Array,
    hidden_kernel: Array,
    bias: Array | None,
    state: Sequence[Any],
    seq_lengths: Any,
    reverse: bool,
) -> tuple[Array, Arrays, Saved]:
    """The outputs, the final state, and what `backward` needs."""
    x, valid = time_first(x, seq_lengths)
    start = initial(state, x, hidden_kernel.shape[0])
    suited = _features_first.suits(x, hidden_kernel)

    def run(early: bool) -> Any:
        def step(state: Arrays, inputs: Any) -> Any:
            x, valid = inputs
            of_input = x if early else _product(x, input_kernel)
            if bias is not None:
                of_input += jax.lax.broadcast_to_rank(widen(bias), x.ndim)
            new, sums = cell.forward(of_input, _product(state[-1], hidden_kernel), state)
            new = tuple(choose(valid, *pair) for pair in zip(new, state, strict=True))
            return new, (choose(valid, new[-1], 0).astype(hidden_kernel.dtype), sums, state)

        inputs = _product(x, input_kernel) if early else x
        return jax.lax.scan(step, start, (inputs, valid), reverse=reverse)

    def on_cpu() -> Any:
        if suited:
            weights = input_kernel, hidden_kernel, bias
            return _features_first.forward(cell, x, *weights, start, valid, reverse)
        return run(False)  # writing the projection of all steps to memory costs more than it saves

    result = jax.lax.platform_dependent(cpu=on_cpu, default=lambda: run(True))
    final, (outputs, sums, states) = result
    saved = Saved(
        x, input_kernel, hidden_kernel, valid, sums, states, final, () if suited else None
    )
    return jnp.moveaxis(outputs, 0, -2), tuple(part.astype(x.dtype) for part in final), saved


def _side_by_side(arrays: Sequence[Array]) -> Array:
    return jnp.concatenate(arrays, -1)


def _back_through_time(
    cell: Cell, g_outputs: Array, g_final: Arrays, saved: Saved, reverse: bool
) -> tuple[Arrays, Arrays]:
    """The gradients of the initial state and of the sums."""
    steps, transposed = saved.x.shape[0], saved.hidden_kernel.T
    if steps == 0:
        return g_final, saved.sums

    def read(buffers: Arrays, t: Any) -> Arrays:
        t = jnp.clip(t, 0, steps - 1)
        return tuple(jax.lax.dynamic_index_in_dim(b, t, keepdims=False) for b in buffers)

    def step(carry: Any, inputs: Any) -> Any:
        (g, after, sums, buffers), (t, before, g_output, valid) = carry, inputs
        direct, dsums = cell.backward(sums, before, after, (*g[:-1], g[-1] + widen(g_output)))
        dsums = tuple(choose(valid, d, 0) for d in dsums)
        dh = direct[-1] + _product(_side_by_side([dsums[i] for i in cell.from_hidden]), transposed)
        g = tuple(choose(valid, *pair) for pair in zip((*direct[:-1], dh), g, strict=True))
        # Gradients overwrite the sums that they came from. Reading the next step's sums after
        # that write, and not before it, is what lets XLA do so without a copy.
        buffers = tuple(
            jax.lax.dynamic_update_index_in_dim(buffer, d, t, 0)
            for buffer, d in zip(buffers, dsums, strict=True)
        )
        return (g, before, read(buffers, t + 1 if reverse else t - 1), buffers), None

    carry = g_final, saved.final, read(saved.sums, 0 if reverse else steps - 1), saved.sums
    inputs = jnp.arange(steps), saved.states, g_outputs, saved.valid
    (g_initial, _, _, dsums), _ = jax.lax.scan(step, carry, inputs, reverse=not reverse)
    return g_initial, dsums


def backward(
    cell: Cell,
    g_outputs: Array,
    g_final: Mapping[str, Array],
    saved: Saved,
    reverse: bool,
) -> dict[str, Array]:
    """All gradients by name."""
    g_state = initial(list(g_final.values()), saved.x, saved.hidden_kernel.shape[0])
    arguments = cell, jnp.moveaxis(g_outputs, -2, 0), g_state, saved, reverse
    if saved.features_first is not None:
        g_state, (dx, *weights) = jax.lax.platform_dependent(
            cpu=lambda: _features_first.backward(*arguments), default=lambda: _gradients(*arguments)
        )
    else:
        g_state, (dx, *weights) = _gradients(*arguments)
    names = "x", "input_kernel", "hidden_kernel", "bias", *g_final
    return dict(zip(names, (jnp.moveaxis(dx, 0, -2), *weights, *g_state), strict=True))


def _gradients(
    cell: Cell, g_outputs: Array, g_final: Arrays, saved: Saved, reverse: bool
) -> tuple[Arrays, Arrays]:
    """Only the state goes through the loop: the other gradients are large products."""
    x, input_kernel, hidden_kernel = saved[:3]
    g_state, dsums = _back_through_time(cell, g_outputs, g_final, saved, reverse)
    of_input = [dsums[i] for i in cell.from_input]
    of_hidden = [dsums[i] for i in cell.from_hidden]
    rows = jnp.split(input_kernel.T, len(of_input))
    first, *others = map(_product, of_input, rows)
    return g_state, (
        sum(others, first),
        _side_by_side([_kernel_grad(x, d, jax.typeof(input_kernel)) for d in of_input]),
        _side_by_side(
            [_kernel_grad(saved.states[-1], d, jax.typeof(hidden_kernel)) for d in of_hidden]
        ),
        _side_by_side([d.sum(tuple(range(d.ndim - 1))) for d in of_input]),
    )
