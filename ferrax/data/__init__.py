"""The bundled digits, readers of arrays, and splitting and batching."""

from ferrax.data._arrays import read_idx, read_npz
from ferrax.data._digits import digits
from ferrax.data.batching import batches, split

__all__ = ["batches", "digits", "read_idx", "read_npz", "split"]
