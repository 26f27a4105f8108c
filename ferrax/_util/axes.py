"""Axis arguments and masks: checking them, and spreading a reduced gradient back."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Axis = int | Sequence[int] | None


def axes_of(x: Any, axis: Axis) -> tuple[int, ...]:
    """`axis` as sorted, non-negative axes of `x`. `None` is all of them."""
    rank = np.ndim(x)
    if axis is None:
        return tuple(range(rank))
    try:
        axes = [operator.index(a) for a in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        raise TypeError(f"an axis is an integer, a tuple of them or None, not {axis!r}.") from None
    for a in axes:
        if not -rank <= a < rank:
            fix = f"Use an axis from {-rank} to {rank - 1}." if rank else "Use axis=None."
            raise ValueError(f"axis {a} is out of range for shape {np.shape(x)}. {fix}")
    if len({a % rank for a in axes}) < len(axes):
        raise ValueError(f"axis {axis} names an axis twice. Name each one once.")
    return tuple(sorted(a % rank for a in axes))


def one_axis(x: Any, axis: Axis) -> None:
    if axis is None or isinstance(axis, Sequence):
        raise TypeError(f"this op works along one axis, not {axis!r}. Pass an integer.")
    axes_of(x, axis)


def one_axis_or_flat(x: Any, axis: Axis) -> None:
    if axis is not None:
        one_axis(x, axis)


def fits(name: str, array: ArrayLike | None, x: Any) -> None:
    """Require that an optional argument broadcasts to the shape of `x`."""
    if array is None:
        return
    shape, target = np.shape(array), np.shape(x)
    if len(shape) > len(target) or any(
        size not in (1, wanted) for size, wanted in zip(shape[::-1], target[::-1], strict=False)
    ):
        raise ValueError(
            f"{name} has shape {shape}, which does not broadcast to {target}. "
            "Shapes align on the right, so reshape it or add trailing axes of size 1."
        )


def validate_masked(x: Any, axis: Axis, where: ArrayLike | None) -> None:
    axes_of(x, axis)
    fits("where", where, x)


def count(x: Any, axis: Axis) -> int:
    """How many elements go into each result of a reduction."""
    return math.prod(np.shape(x)[a] for a in axes_of(x, axis))


def kept(reduced: Array, x: Any, axis: Axis, keepdims: bool) -> Array:
    """The result of a reduction of `x`, or its gradient, with the reduced axes at size 1."""
    return reduced if keepdims else jnp.expand_dims(reduced, axes_of(x, axis))


def dropped(reduced: Array, axis: Axis, keepdims: bool) -> Array:
    """The inverse of `kept`."""
    return reduced if keepdims else jnp.squeeze(reduced, axes_of(reduced, axis))


def reduction_samples(*values: Any) -> list[dict[str, Any]]:
    """Calls that cover the ways to name axes, and then each of `values` reduced whole."""
    return [
        {"x": (3, 4)},
        {"x": (3, 3), "axis": 0},
        {"x": (2, 3, 4), "axis": (0, -1), "keepdims": True},
        *({"x": value} for value in values),
    ]
