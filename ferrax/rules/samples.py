"""From a sample in an op's declaration to the arguments of a call."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ferrax.rules.declaration import Rule

Interval = tuple[float, float]
EVERYWHERE = (-math.inf, math.inf)


def drawn(rule: Rule, sample: Mapping[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """The keyword arguments that a sample describes, with NumPy arrays as operands.

    A shape becomes a random float32 array inside the operand's domain, and a
    `jax.ShapeDtypeStruct` one of that dtype.
    """

    def argument(name: str, given: Any) -> Any:
        if name not in rule.operands or given is None:
            return given
        if isinstance(given, tuple):
            given = jax.ShapeDtypeStruct(given, np.float32)
        if isinstance(given, jax.ShapeDtypeStruct):
            x = within(rng.normal(size=given.shape), rule.domain.get(name, EVERYWHERE), rng)
            return np.asarray(x, given.dtype)
        if isinstance(given, jax.Array) and jax.dtypes.issubdtype(given.dtype, jax.dtypes.prng_key):
            return given
        array = np.asarray(given)
        narrow = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}
        return array.astype(narrow.get(array.dtype, array.dtype))

    return {name: argument(name, given) for name, given in sample.items()}


def within(x: np.ndarray, domain: Interval, rng: np.random.Generator) -> np.ndarray:
    """`x`, with the elements outside an open interval replaced by some inside it."""
    low, high = domain
    if domain == EVERYWHERE:
        return x
    if math.isfinite(low) and math.isfinite(high):
        inside = low + (high - low) * rng.uniform(0.02, 0.98, x.shape)
    else:
        edge, inward = (low, 1) if math.isfinite(low) else (high, -1)
        inside = edge + inward * np.where(
            x == edge, 1, np.maximum(np.abs(x - edge), 1e-3 * abs(edge))
        )
    return np.where((low < x) & (x < high), x, inside)
