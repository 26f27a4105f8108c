"""Telling XLA's CPU back end when to compute a large array, and how much of it at a time."""

from collections.abc import Callable

import jax
from jax import Array

from ferrax.rules.selection import current, on_cpu
from ferrax.rules.tangents import with_jvp

# Below this many elements, the plain form of a pass is as fast and compiles sooner.
_LARGE = 2**15

# The CPU back end of jax 0.10 is slower at wide convolutions, products of patches and fused
# concatenations, and it drops barriers before it fuses.
OLD_XLA = jax.__version_info__ < (0, 11)


def is_large(x: Array) -> bool:
    """Selected by name, the CPU implementation takes its forms for large arrays at any size."""
    return isinstance(x.size, int) and x.size >= (1 if current.value.name == "cpu" else _LARGE)


def chunk_size(total: int, most: int) -> int:
    """At most `most`, and a divisor if one is near, as a remainder is compiled on its own."""
    most = min(total, most)
    return next((n for n in range(most, most // 2, -1) if total % n == 0), most)


def in_memory(x: Array) -> Array:
    """`x`, computed once. On CPU, XLA would compute a large array again for each of its readers."""
    if not is_large(x):
        return x
    return on_cpu(_fence, lambda x: x, x)


def after(first: Array, x: Array) -> Array:
    """`x`, once `first` is there. On CPU, XLA would work on it early, and keep the results."""
    if not is_large(first):
        return x
    return on_cpu(lambda *both: jax.lax.optimization_barrier(both)[1], lambda _, x: x, first, x)


def _barrier(x: Array) -> Array:
    if not OLD_XLA or not jax.typeof(x).sharding.mesh.empty:
        return jax.lax.optimization_barrier(x)
    # JAX 0.10 drops barriers before it fuses. Nothing fuses through a loop, though it never runs.
    first = x[(0,) * x.ndim]
    never = (first < 0) & (first > 0)
    return jax.lax.while_loop(lambda s: s[0], lambda s: (~s[0], -s[1]), (never, x))[1]


_fence: Callable[[Array], Array] = with_jvp(_barrier, lambda xs, ts: (_fence(*xs), ts[0]))
