"""The passes of max and average pooling."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from ferrax._util.windows import Windows
from ferrax.kernels.cpu import pooling as cpu
from ferrax.kernels.cpu.memory import in_memory
from ferrax.kernels.portable import pooling as portable
from ferrax.rules.selection import on_cpu


def _unrolled_if(
    small: bool, unrolled: Callable[..., Any], plain: Callable[..., Any], x: Array, windows: Windows
) -> Any:
    if not small:
        return plain(x, windows)
    unrolled, plain = (functools.partial(form, windows=windows) for form in (unrolled, plain))
    return on_cpu(unrolled, plain, x)


def maxima(x: Array, windows: Windows) -> tuple[Array, Array]:
    """Each window's maximum, and the row-major position in the window of its first occurrence."""
    small = max(windows.sizes) <= cpu.MOST_TAPS
    y, winner = _unrolled_if(small, cpu.maxima, portable.maxima, x, windows)
    return y, portable.without_padding(y, winner, windows)


def to_winners(g: Array, winner: Array, windows: Windows) -> Array:
    """The gradient of the input: each window's gradient at the position of its maximum."""
    return in_memory(portable.to_winners(g, winner, windows))


def sums(x: Array, windows: Windows) -> Array:
    """Each window's sum."""
    return _unrolled_if(max(windows.sizes) <= cpu.MOST_TAPS, cpu.sums, portable.sums, x, windows)


def to_members(g: Array, windows: Windows) -> Array:
    """The transpose of `sums`: each window's gradient at all of its elements."""
    small = max(windows.overlaps) <= portable.MOST_OVERLAPS
    return _unrolled_if(small, cpu.to_members, portable.to_members, g, windows)
