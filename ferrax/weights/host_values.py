"""NumPy and Python values in a model's state. They keep 64 bits, whatever JAX's setting."""

import warnings
from typing import Any

import jax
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


def require_fits_jax(x: Any) -> None:
    """Refuse a host value that JAX, with 64-bit types off, would wrap or turn into an infinity."""
    array = np.asarray(x)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    with np.errstate(over="ignore"):
        fits = dtype == array.dtype or cast_is_safe(array, array.astype(dtype))
    if not fits:
        raise ValueError(
            f"The model has {array.dtype} values that {dtype} cannot hold, and JAX computes in 32 "
            "bits. Call jax.config.update('jax_enable_x64', True), or keep them out of the model."
        )


def cast_is_safe(old: np.ndarray, new: np.ndarray) -> bool:
    """A float may be rounded, but must not overflow. Anything else must stay exact."""
    for kind in (jnp.floating, jnp.complexfloating):
        if jnp.issubdtype(old.dtype, kind) and jnp.issubdtype(new.dtype, kind):
            return np.array_equal(np.isfinite(old), np.isfinite(new))
    return exactly_as(old, new.dtype) is not None
