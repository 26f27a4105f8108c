"""Checks on the arguments that several packages take."""

import numbers
import reprlib
from typing import Any

from flax import nnx


def is_count(value: Any) -> bool:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return whole and 0 < int(value) < 2**31


def require_counts(**counts: Any) -> None:
    for name, value in counts.items():
        if not is_count(value):
            raise ValueError(
                f"{name} must be a positive integer below 2**31, not {reprlib.repr(value)}."
            )


def require_whole(least: int = 1, /, **counts: Any) -> None:
    """Unlike `require_counts`, this has no upper limit and accepts a bool."""
    for name, value in counts.items():
        if not isinstance(value, numbers.Integral) or int(value) < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_between(low: float, high: float, /, **values: Any) -> None:
    """Both bounds are excluded. `None` passes, as it stands for an option that is not set."""
    for name, value in values.items():
        if value is not None and not (
            isinstance(value, numbers.Real) and low < float(value) < high
        ):
            raise ValueError(
                f"{name} must be a number above {low} and below {high}, not {value!r}."
            )


def require_model(model: Any) -> None:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an NNX or Ferrax module, not {type(model).__name__}.")


def require_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an optax transformation such as optax.adamw(1e-3), "
            f"not {type(optimizer).__name__}."
        )
