"""The warning for a mask or a weight whose first axis may be the batch, but is not read as it.

Broadcasting aligns shapes on the right. An array for each example that lacks an axis is then
refused, unless the batch happens to be as large as the axis that it lands on.
"""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_LIBRARIES = ("ferrax.", "flax.", "jax.", "contextlib.")
_OWN_CALLERS = ("ferrax.graph.rewrites.", "ferrax.verify.")  # they choose the shapes themselves


def warn_if_ambiguous(
    name: str,
    array: Any,
    shape: tuple[int, ...],
    last_axes: Sequence[str] = (),
    missing_at: int | None = None,
) -> None:
    """Warn if an array that broadcasts to `shape` would also fit with the batch first.

    Args:
        name: The argument's name.
        array: Its value, or None.
        shape: What it broadcasts to.
        last_axes: The names of the axes after the batch, which may have several. By default the
            batch is the first axis, and the others go by their numbers.
        missing_at: The number of the array's axes before those that it may lack. By default it
            may lack the ones after the batch.
    """
    given = np.shape(array)
    batch = len(shape) - len(last_axes) if last_axes else 1
    missing = len(shape) - len(given)
    at = batch if missing_at is None else missing_at
    lead = given[:batch]
    if (
        missing < 1
        or len(given) < batch + bool(last_axes)
        or all(size == 1 for size in lead)
        or not _fits((*given[:at], *[1] * missing, *given[at:]), shape)
        or _is_plain(array, at)
    ):
        return
    names = [*["batch"] * batch, *last_axes] if last_axes else ["batch"]
    names += [f"axis {i}" for i in range(len(names), len(shape))]
    read, other = names[missing:], names[:at] + names[at + missing :]
    added = ["None"] * missing
    _warn_the_caller(
        f"{name} has shape {given}, which has two readings against {shape}: "
        f"({', '.join(read)}) and ({', '.join(other)}). It is read as ({', '.join(read)}), the "
        f"same for every example. If you mean that, pass {name}[{', '.join(added)}]. If it has one "
        f"entry an example, pass {name}[{', '.join([':'] * at + added)}]."
        + " A layer also takes a padding mask as key_mask=."
        * (name == "mask" and other[batch:] == ["keys"])
    )


def warn_if_per_example(name: str, array: Any, shape: tuple[int, ...]) -> None:
    """The same for weights and other values of entries, which may lack the last axes."""
    warn_if_ambiguous(name, array, shape, missing_at=np.ndim(array))


def _fits(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return all(size in (1, full) for size, full in zip(given, shape, strict=True))


def _is_plain(array: Any, moved: int) -> bool:
    """Whether the values are known, and either agree in both readings or go by distance alone.

    The readings differ in where they put the first `moved` axes.
    """
    if not isinstance(array, jax.Array) and hasattr(array, "__jax_array__"):
        array = array.__jax_array__()
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return False
    x = np.asarray(array)
    if x.size == 0 or np.all(x == x[(0,) * moved]):
        return True
    if x.ndim != 2 or x.shape[0] != x.shape[1] or not np.all(x[1:, 1:] == x[:-1, :-1]):
        return False
    return bool(x[0, 0] > x[0, 1] or np.all(x == x.T))  # causal, or a window on both sides


def _warn_the_caller(message: str) -> None:
    frame: Any = inspect.currentframe()
    level = 1
    while frame.f_back and (module := f"{frame.f_globals.get('__name__')}.").startswith(_LIBRARIES):
        if module.startswith(_OWN_CALLERS):
            return
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
