"""What a run was trained with, beyond what the names and shapes of its arrays show."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from ferrax._util.internals import transformations
from ferrax._util.text import printable
from ferrax.train.loop._batches import as_arrays
from ferrax.train.loop._source import Source

_MOST_HASHED_BYTES = 2**28  # of one array. A larger one is sampled, as it may be mapped from disk


def optimizer_rules(optimizer: Any) -> dict[str, Any] | None:
    """The names of the transformations in an optimizer, whatever its hyperparameters.

    Adam and Adamax have states of the same type, so only their code tells them apart. Returns
    those that create the `state`, those that compute the `update`, and the version of `optax`,
    or `None` if the names cannot be read with that version.
    """
    state, update = map(transformations, (optimizer.init, optimizer.update))
    if state is None or update is None:
        return None
    return {"state": state, "update": update, "optax": optax.__version__}


class Change(NamedTuple):
    """How an optimizer differs from the stored one, and whether it would misread that state."""

    text: str
    alters_state: bool


def optimizer_change(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> Change | None:
    if old is None or new is None:
        return None
    for part in ("state", "update"):
        lost, gained = (sorted({*a[part]} - {*b[part]}) for a, b in ((old, new), (new, old)))
        if lost or gained:
            # Another version of optax may only have renamed a function.
            is_replaced = bool(lost and gained) and old["optax"] == new["optax"]
            listed = [*(f"no longer {name}" for name in lost), *(f"now {name}" for name in gained)]
            return Change(printable(", ".join(listed)), part == "state" and is_replaced)
    return None


def data_checksum(source: Source) -> int:
    """A checksum of arrays in memory, or of a list of batches. It is 0 for streamed data."""
    batches: Iterable[Any] = [source.arrays]
    if source.arrays is None and isinstance(source.data, list):
        batches = (as_arrays(batch, "A batch of data") for batch in source.data)
    checksum = 0
    for batch in batches:
        for x in jax.tree.leaves(batch):
            if getattr(x, "is_fully_addressable", True):
                rows = np.atleast_1d(x)[:: x.nbytes // _MOST_HASHED_BYTES + 1]
                checksum = zlib.crc32(rows.ravel().view(np.uint8).data, checksum)
    return checksum
