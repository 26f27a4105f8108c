"""The loops over time that every recurrent op shares. Inside them, time is the first axis."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.portable.cells import Arrays, Cell, Features, choose, product
from ferrax.kernels.portable.products import matmul, right_gradient
from ferrax.rules.arrays import spread, vary_with, widen

_LAST = Features()


class Saved(NamedTuple):
    x: Array
    input_kernel: Array
    hidden_kernel: Array
    valid: Array | None
    sums: Arrays
    states: Arrays  # before each step
    final: Arrays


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


def _unroll(x: Array) -> int:
    """Compiled for an H100, four steps a turn need half the kernel launches of one."""
    return 4 if isinstance(x.shape[0], int) else 1  # JAX cannot unroll a symbolic length


class Loops:
    """The passes of one cell over whole sequences. Subclasses change how the loops are written."""

    saves_gates = False  # whether an LSTM saves its gates, or the sums that go into them

    def __init__(self, cell: Cell, reverse: bool) -> None:
        self.cell, self.reverse = cell, reverse

    def forward(
        self,
        x: Array,
        input_kernel: Array,
        hidden_kernel: Array,
        bias: Array | None,
        state: Sequence[Any],
        seq_lengths: Any,
    ) -> tuple[Array, Arrays, Saved]:
        """The outputs, the final state, and what `backward` needs."""
        x, valid = time_first(x, seq_lengths)
        start = initial(state, x, hidden_kernel.shape[0])
        final, (outputs, sums, states) = self.scan(
            x, input_kernel, hidden_kernel, bias, start, valid
        )
        saved = Saved(x, input_kernel, hidden_kernel, valid, sums, states, final)
        return jnp.moveaxis(outputs, 0, -2), tuple(part.astype(x.dtype) for part in final), saved

    def backward(
        self, g_outputs: Array, g_final: Mapping[str, Array], saved: Saved
    ) -> dict[str, Array]:
        """All gradients by name."""
        g_state = initial(list(g_final.values()), saved.x, saved.hidden_kernel.shape[0])
        g_state, (dx, *weights) = self.gradients(jnp.moveaxis(g_outputs, -2, 0), g_state, saved)
        names = "x", "input_kernel", "hidden_kernel", "bias", *g_final
        return dict(zip(names, (jnp.moveaxis(dx, 0, -2), *weights, *g_state), strict=True))

    def scan(
        self,
        x: Array,
        input_kernel: Array,
        hidden_kernel: Array,
        bias: Array | None,
        start: Arrays,
        valid: Array | None,
    ) -> tuple[Arrays, tuple[Array, Arrays, Arrays]]:
        """The final state, and for each step its output, its sums and the state before it."""
        dtype = hidden_kernel.dtype

        def step(state: Arrays, inputs: Any) -> Any:
            x, valid = inputs
            of_input = widen(x)
            if bias is not None:
                of_input += jax.lax.broadcast_to_rank(widen(bias), x.ndim)
            of_hidden = _product(state[-1], hidden_kernel)
            new, sums = self.cell.forward(of_input, of_hidden, state, _LAST)
            new = tuple(choose(valid, *pair) for pair in zip(new, state, strict=True))
            sums = tuple(each.astype(dtype) for each in sums)
            before = (*state[:-1], state[-1].astype(dtype))
            return new, (choose(valid, new[-1], 0).astype(dtype), sums, before)

        inputs = matmul(x, input_kernel, None, None, None)
        return jax.lax.scan(step, start, (inputs, valid), reverse=self.reverse, unroll=_unroll(x))

    def gradients(self, g_outputs: Array, g_final: Arrays, saved: Saved) -> tuple[Arrays, Arrays]:
        """The gradients of the initial state, and of x, the two kernels and the bias.

        Only the state goes through the loop: the other gradients are large products.
        """
        x, input_kernel, hidden_kernel = saved[:3]
        g_state, dsums = self.back_through_time(g_outputs, g_final, saved)
        of_input = [dsums[i] for i in self.cell.from_input]
        of_hidden = [dsums[i] for i in self.cell.from_hidden]

        def of_kernel(a: Array, gs: Sequence[Array], kernel: Array) -> Array:
            like = jax.typeof(kernel).update(shape=(a.shape[-1], gs[0].shape[-1]))
            a = a.astype(like.dtype)
            return _LAST.join([right_gradient(g.astype(like.dtype), a, like, None) for g in gs])

        first, *others = map(_product, of_input, jnp.split(input_kernel.T, len(of_input)))
        return g_state, (
            sum(others, first),
            of_kernel(x, of_input, input_kernel),
            of_kernel(saved.states[-1], of_hidden, hidden_kernel),
            _LAST.join([widen(d).sum(tuple(range(d.ndim - 1))) for d in of_input]),
        )

    def step_back(
        self, g: Arrays, after: Arrays, sums: Arrays, inputs: Any, transposed: Array
    ) -> tuple[Arrays, Arrays]:
        """The gradients of the state before one step and of its sums."""
        before, g_output, valid = inputs
        sums, before, after = jax.tree.map(widen, (sums, before, after))
        g_new = (*g[:-1], g[-1] + widen(g_output))
        direct, dsums = self.cell.backward(sums, before, after, g_new, _LAST)
        dsums = tuple(choose(valid, d, 0) for d in dsums)
        through = _product(_LAST.join([dsums[i] for i in self.cell.from_hidden]), transposed)
        new = (*direct[:-1], direct[-1] + through)
        return tuple(choose(valid, *pair) for pair in zip(new, g, strict=True)), dsums

    def back_through_time(
        self, g_outputs: Array, g_final: Arrays, saved: Saved
    ) -> tuple[Arrays, Arrays]:
        """The gradients of the initial state and of the sums."""
        transposed = saved.hidden_kernel.T

        def step(carry: Any, xs: Any) -> Any:
            (g, after), (sums, inputs) = carry, xs
            g, dsums = self.step_back(g, after, sums, inputs, transposed)
            before = tuple(map(widen, inputs[0]))
            return (g, before), tuple(d.astype(transposed.dtype) for d in dsums)

        xs = saved.sums, (saved.states, g_outputs, saved.valid)
        (g_initial, _), dsums = jax.lax.scan(
            step, (g_final, saved.final), xs, reverse=not self.reverse, unroll=_unroll(saved.x)
        )
        return g_initial, dsums
