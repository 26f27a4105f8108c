"""Checksums of arrays that are the same however the arrays are sharded."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ferrax.train.checkpoints._processes import summed


def checksums(arrays: Sequence[Any]) -> list[int]:
    """Multiply each word by an odd number that depends on its position, and sum modulo 2^32.

    Integer sums do not depend on their order, so each process adds up its own shards.
    """
    return summed([sum(_checksum(*part) for part in _own_parts(x)) % 2**32 for x in arrays])


def _own_parts(x: Any) -> list[tuple[Any, list[int]]]:
    """The blocks of `x` that this process answers for, each with its offset on every axis."""
    if getattr(x, "is_fully_addressable", True) and jax.process_index():
        return []
    if isinstance(x, jax.Array):
        shards = (shard for shard in x.addressable_shards if shard.replica_id == 0)
        return [(shard.data, [axis.start or 0 for axis in shard.index]) for shard in shards]
    return [(x, [0] * x.ndim)]


def _checksum(block: Any, offsets: list[int]) -> int:
    x = np.asarray(block)
    if x.dtype.kind == "c":
        x, offsets = np.stack([x.real, x.imag]), [0, *offsets]
    if x.dtype.itemsize > 4:
        words, offsets = x[..., None].view(np.uint32), [*offsets, 0]
    else:
        words = x.view(f"u{x.dtype.itemsize}")
    for offset in reversed(offsets):
        odd = 2 * np.arange(offset, offset + words.shape[-1], dtype=np.uint32) + 1
        words = np.einsum("...i,i", words, odd)
    return int(words)
