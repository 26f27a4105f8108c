"""Refusing 64-bit numbers that JAX would change beyond rounding when it narrows them to 32 bits."""

from typing import Any

import jax
import numpy as np

from ferrax._util.nodes import dotted


def require_narrowable(tree: Any, name: str, *, whole: bool = False) -> None:
    """Raise if an integer would wrap around, or a float overflow.

    In a `whole` data set, an array is also refused if all of it would underflow to 0.
    """
    if jax.enable_x64.value:
        return
    for path, x in jax.tree.leaves_with_path(tree):
        if _is_wide(x) and (lost := _lost(np.asarray(x), whole)) is not None:
            where = f" in {dotted(path)!r}" if path else ""
            fix = "Scale it" if x.dtype.kind in "fc" else "Renumber it, convert it to floats"
            raise ValueError(
                f"{name} holds {lost}{where}, which does not fit the "
                f"{jax.dtypes.canonicalize_dtype(x.dtype)} that JAX makes of {x.dtype}. {fix} or "
                "leave it out, or call jax.config.update('jax_enable_x64', True)."
            )


def _is_wide(x: Any) -> bool:
    if getattr(x, "dtype", None) not in ("int64", "uint64", "float64", "complex128"):
        return False
    return isinstance(x, np.ndarray | np.generic) or getattr(x, "is_fully_addressable", False)


def _lost(x: np.ndarray, whole: bool) -> Any:
    """A number in `x` that does not fit, or None. For finite real numbers, `x` is not copied."""
    if x.dtype.kind == "c":
        return _lost(np.fmax(abs(x.real), abs(x.imag)), whole)
    if not x.size:
        return None
    low, high = np.fmin.reduce(x, None), np.fmax.reduce(x, None)
    if x.dtype.kind != "f":
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
        return high if high > limits.max else low if low < limits.min else None
    if np.isinf(low) or np.isinf(high):  # these fit, and hide the largest finite number
        return _lost(x[np.isfinite(x)], whole=False)
    largest = high if high >= -low else low
    with np.errstate(over="ignore", under="ignore"):
        overflows = np.isinf(largest.astype(np.float32))
    underflows = whole and 0 < abs(largest) < np.finfo(np.float32).tiny
    return largest if overflows or underflows else None
