"""NumPy and Python values in a model's state. They keep 64 bits, whatever JAX's setting."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np


def is_host_value(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic | int | float | complex)


def in_form_of(like: Any, x: np.ndarray) -> Any:
    """`x` as an array, a NumPy scalar or a Python number, whichever the host value `like` is."""
    if isinstance(like, np.ndarray):
        return np.require(x, requirements="W")
    return x[()] if isinstance(like, np.generic) else x.item()


def exactly_as(x: np.ndarray, dtype: Any) -> np.ndarray | None:
    """`x` in another dtype, or `None` if that would change a value."""
    with warnings.catch_warnings(action="ignore"):
        new = x.astype(dtype, copy=False)
        # The first test alone would round int64 to float64, and the second would miss a wrap.
        same = np.array_equal(new, x, equal_nan=True)
        return new if same and np.array_equal(new.astype(x.dtype), x, equal_nan=True) else None


def cast_is_safe(old: np.ndarray, new: np.ndarray) -> bool:
    """A float may be rounded, but must not overflow. Anything else must stay exact."""
    for kind in (jnp.floating, jnp.complexfloating):
        if jnp.issubdtype(old.dtype, kind) and jnp.issubdtype(new.dtype, kind):
            return np.array_equal(np.isfinite(old), np.isfinite(new))
    return exactly_as(old, new.dtype) is not None
