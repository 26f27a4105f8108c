"""The causal convolution of each channel, as a sum of shifted products that XLA fuses.

x is (batch..., length, channels) and the kernel is (size, channels). A token whose entry in
`positions` is p reads at most p tokens back.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels.cpu.memory import after, in_memory
from ferrax.kernels.cpu.sums import total
from ferrax.rules.selection import on_cpu


def padded(x: Array, before: int, behind: int = 0) -> Array:
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (before, behind), (0, 0)])


def _masked(x: Array, positions: Array | None, back: int) -> Array:
    return x if positions is None or not back else jnp.where(positions[..., None] >= back, x, 0)


def _inputs(x: Array, size: int, positions: Array | None) -> list[Array]:
    """What each row of the kernel multiplies."""
    window, length = padded(x, size - 1), x.shape[-2]
    return [_masked(window[..., i : i + length, :], positions, size - 1 - i) for i in range(size)]


def _weighted_sum(terms: list[Array], kernel: Array) -> Array:
    rows = (jax.lax.broadcast_to_rank(row, terms[0].ndim) for row in kernel)
    return functools.reduce(jnp.add, map(jnp.multiply, terms, rows))


def convolved(x: Array, kernel: Array, positions: Array | None) -> Array:
    return _weighted_sum(_inputs(x, len(kernel), positions), kernel)


def forward(x: Array, kernel: Array, positions: Array | None) -> Any:
    # In a scan over layers the kernel is a dynamic slice. Fused with that, a CPU's loop over x is
    # not vectorized, and it took seven times as long.
    return convolved(x, after(x, kernel), positions), (x, kernel, positions)


def backward(g: Array, saved: Any) -> dict[str, Array]:
    x, kernel, positions = saved
    g, size, tokens = in_memory(g), len(kernel), tuple(range(x.ndim - 1))
    readers = [
        padded(_masked(g, positions, back), 0, back)[..., back:, :]
        for back in reversed(range(size))
    ]
    rows = [
        on_cpu(lambda y: total(y, tokens).squeeze(tokens), lambda y: y.sum(tokens), g * shifted)
        for shifted in _inputs(x, size, positions)
    ]
    return {"x": _weighted_sum(readers, after(g, kernel)), "kernel": jnp.stack(rows)}
