"""The causal convolution of each channel over a few tokens, which precedes a linear recurrence.

`conv` cannot restart at each packed example. On a CPU, XLA's convolution with a group for each
channel also took 100 times as long as shifted products, for 1,024 tokens of 1,024 channels.
"""

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels import short_convolution as passes
from ferrax.ops.attention import segment_positions
from ferrax.rules import rule


@rule(
    grads=["x", "kernel"],
    forward=passes.forward,
    backward=passes.backward,
    discrete=["positions"],
    samples=[{"x": (2, 5, 3), "kernel": (3, 3), "positions": [[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]]}],
)
def _short_convolution(x: Array, kernel: Array, positions: Array | None = None) -> Array:
    return passes.convolved(x, kernel, positions)


def short_convolution(
    x: Array, kernel: Array, earlier: Array | None = None, segment_ids: Array | None = None
) -> tuple[Array, Array]:
    """y[t] = the sum over i of kernel[-1 - i] * x[t - i], within each run of `segment_ids`.

    `x` is `(batch..., length, channels)` and `kernel` is `(size, channels)`. `earlier` holds the
    `size - 1` inputs before the first, by default zeros. Returns y, and the next call's `earlier`.
    """
    kept = len(kernel) - 1
    given = 0 if earlier is None else kept
    if earlier is not None:
        x = jnp.concatenate([earlier.astype(x.dtype), x], -2)
    positions, last = None, passes.padded(x, kept)[..., x.shape[-2] :, :]
    if segment_ids is not None:
        positions = segment_positions(
            jnp.concatenate([*[segment_ids[..., :1]] * given, segment_ids], -1)
        )
        back = jax.lax.broadcast_to_rank(jnp.arange(kept)[::-1], positions.ndim)
        last = jnp.where((back <= positions[..., -1:])[..., None], last, 0)
    return _short_convolution(x, kernel, positions)[..., given:, :], last
