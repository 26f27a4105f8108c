"""Agreeing among processes. Every process must make the same calls, from its training thread."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils


def summed(numbers: Sequence[int]) -> list[int]:
    """Each number's sum over all processes, modulo 2^32."""
    if jax.process_count() == 1 or not numbers:
        return list(numbers)
    with jax.set_mesh(None):
        everyone = multihost_utils.process_allgather(np.array(numbers, np.uint32))
    return list(everyone.sum(0, np.uint32).tolist())


def on_any(flag: bool) -> bool:
    """Whether `flag` is set on any process. It returns once all have called it."""
    return bool(summed([flag])[0])
