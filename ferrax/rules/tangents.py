"""A `custom_jvp` that a second derivative through a `scan` still sees."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T")

# Up to jax 0.11, differentiating a `scan` replaces each `custom_jvp` in the result by the function
# that it wraps. The next derivative is then that of a formula that was written only for its value.
_SCAN_DROPS_RULES = jax.__version_info__ < (0, 12, 1)


def with_jvp(
    fn: Callable[..., T], jvp: Callable[..., Any], symbolic_zeros: bool = False
) -> Callable[..., T]:
    """`fn`, with the derivative `jvp(primals, tangents)`, for use in a forward or backward pass."""
    ruled = jax.custom_jvp(fn)
    ruled.defjvp(jvp, symbolic_zeros=symbolic_zeros)
    if not _SCAN_DROPS_RULES:
        return ruled
    # A checkpoint keeps its equations whole. This one computes nothing twice, and leaves no HLO.
    kept = jax.checkpoint(
        ruled, prevent_cse=False, policy=jax.checkpoint_policies.everything_saveable
    )

    def call(*args: Any) -> T:
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args))
        return kept(*args) if is_traced else ruled(*args)

    return call
