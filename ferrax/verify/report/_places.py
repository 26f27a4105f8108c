"""Saying where in an array a kernel's errors lie, in terms of its blocks."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ferrax.graph.ir.jaxprs import equations

_MAX_RANGES = 3  # errors in more separate ranges of an axis than this are called scattered


class Tiling(NamedTuple):
    """An axis of this length, which a kernel cuts into blocks of this size."""

    length: int
    block: int


def tilings(*jaxprs: Any) -> set[Tiling]:
    """How the Pallas kernels in some jaxprs divide their arrays. Other kernels do not show it."""
    found = set()
    for equation in (equation for jaxpr in jaxprs for equation in equations(jaxpr)):
        for mapping in getattr(equation.params.get("grid_mapping"), "block_mappings", ()):
            for length, axis in zip(mapping.array_aval.shape, mapping.block_shape, strict=False):
                block = getattr(axis, "block_size", None)
                if isinstance(block, int) and 1 < block != length:
                    found.add(Tiling(length, block))
    return found


def describe(bad: np.ndarray, known: Iterable[Tiling]) -> str:
    """Such as "index 128 of axis 0 (the last, partial block of 64): 64 of 8,256 elements"."""
    parts = []
    for axis, length in enumerate(bad.shape):
        hit = np.flatnonzero(bad.any(tuple(other for other in range(bad.ndim) if other != axis)))
        # Not every element of a faulty block is out of tolerance, so small gaps are closed.
        ranges = np.split(hit, np.flatnonzero(np.diff(hit) > max(1, length // 16)) + 1)
        covered = sum(r[-1] - r[0] + 1 for r in ranges if r.size)
        if hit.size and len(ranges) <= _MAX_RANGES and covered <= 0.8 * length:
            spans = ", ".join(f"{r[0]}" if r.size == 1 else f"{r[0]} to {r[-1]}" for r in ranges)
            noun = "index" if hit.size == 1 else "indices"
            parts.append(f"{noun} {spans} of axis {axis}{_block(hit, length, known)}")
    return f"{'; '.join(parts) or 'all parts'}: {bad.sum():,} of {bad.size:,} elements"


def _block(hit: np.ndarray, length: int, known: Iterable[Tiling]) -> str:
    """The smallest block that holds all the indices, if there is one. The axis may be padded."""
    for tiled, block in sorted(known, key=lambda tiling: tiling.block):
        count, first = -(-length // block), hit[0] // block
        if tiled in (length, count * block) and count > 1 and first == hit[-1] // block:
            if first < count - 1:
                return f" (block {first}, in blocks of {block})"
            return f" (the last{', partial' * bool(length % block)} block of {block})"
    return ""
