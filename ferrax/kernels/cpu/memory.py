"""Telling XLA's CPU back end when to compute a large array, and how much of it at a time."""

import jax
from jax import Array

# Below this many elements, the plain form of a pass is as fast and compiles sooner.
_LARGE = 2**15

OLD_XLA = jax.__version_info__ < (0, 11)  # its CPU back end is slow in other places


def is_large(x: Array) -> bool:
    return isinstance(x.size, int) and x.size >= _LARGE


def chunk_size(total: int, most: int) -> int:
    """At most `most`, and a divisor if one is near, as a remainder is compiled on its own."""
    most = min(total, most)
    return next((n for n in range(most, most // 2, -1) if total % n == 0), most)


def in_memory(x: Array) -> Array:
    """`x`, computed once. On CPU, XLA would compute a large array again for each of its readers."""
    if not is_large(x):
        return x
    return jax.lax.platform_dependent(x, cpu=_fence, default=lambda x: x)


def after(first: Array, x: Array) -> Array:
    """`x`, once `first` is there. On CPU, XLA would work on it early, and keep the results."""
    if not is_large(first):
        return x
    return jax.lax.platform_dependent(
        first, x, cpu=lambda *both: jax.lax.optimization_barrier(both)[1], default=lambda _, x: x
    )


@jax.custom_jvp
def _fence(x: Array) -> Array:
    if not OLD_XLA or not jax.typeof(x).sharding.mesh.empty:
        return jax.lax.optimization_barrier(x)
    # JAX 0.10 drops barriers before it fuses. Nothing fuses through a loop, though it never runs.
    first = x[(0,) * x.ndim]
    never = (first < 0) & (first > 0)
    return jax.lax.while_loop(lambda s: s[0], lambda s: (~s[0], -s[1]), (never, x))[1]


_fence.defjvp(lambda xs, tangents: (_fence(*xs), tangents[0]))
