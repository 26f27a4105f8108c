"""Checking the sizes and counts that a model is given."""

import numbers
import reprlib
from typing import Any


def is_count(value: Any) -> bool:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return whole and 0 < int(value) < 2**31


def require_counts(**counts: Any) -> None:
    for name, value in counts.items():
        if not is_count(value):
            raise ValueError(
                f"{name} must be a positive integer below 2**31, not {reprlib.repr(value)}."
            )
