"""What a run was trained with, beyond what the names and shapes of its arrays show."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from ferrax._util.internals import OWN_RULE, RULE_PLACE, transformations
from ferrax._util.text import printable
from ferrax.train.loop._batches import as_arrays
from ferrax.train.loop._source import Source

_SAMPLED_BYTES = 2**28  # format 2 took evenly spaced rows from a larger array
_BYTES_AT_ONCE = 2**24  # as an array may be mapped from disk, or not be contiguous


def optimizer_rules(optimizer: Any) -> dict[str, Any] | None:
    """The names of the transformations in an optimizer, whatever its hyperparameters.

    Adam and Adamax have states of the same type, so only their code tells them apart. Returns
    those that create the state, those that compute the update, and the version of `optax`, or
    `None` if the names cannot be read with that version.
    """
    state, update = map(transformations, (optimizer.init, optimizer.update))
    if state is None or update is None:
        return None
    return {"state": state, "update": update, "optax": optax.__version__, "has_places": True}


class Change(NamedTuple):
    """How an optimizer differs from the stored one, and whether it would misread that state."""

    text: str
    alters_state: bool


def optimizer_change(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> Change | None:
    if old is None or new is None:
        return None
    if not old.get("has_places"):
        new = _as_in_format_2(new, old)
    for part in ("state", "update"):
        lost, gained = (sorted({*a[part]} - {*b[part]}) for a, b in ((old, new), (new, old)))
        if lost or gained:
            # The user, or another version of optax, may only have renamed a function.
            is_replaced = old["optax"] == new["optax"] and not (
                all(name.startswith(OWN_RULE) for name in lost) or not gained
            )
            listed = [*(f"no longer {name}" for name in lost), *(f"now {name}" for name in gained)]
            return Change(printable(", ".join(listed)), part == "state" and is_replaced)
    return None


def _as_in_format_2(new: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    """It has no places, no functions of the user's, and not all of SAM's update."""
    state, update = (
        [name.partition(RULE_PLACE)[0] for name in new[part] if not name.startswith(OWN_RULE)]
        for part in ("state", "update")
    )
    return {**new, "state": state, "update": old["update"] if "sam" in state else update}


def data_checksum(source: Source, sampled: bool = False) -> int:
    """A checksum of arrays in memory, or of a list of batches. It is 0 for streamed data."""
    batches: Iterable[Any] = [source.arrays]
    if source.arrays is None and isinstance(source.data, list):
        batches = (as_arrays(batch, "A batch of data") for batch in source.data)
    checksum = 0
    for batch in batches:
        for x in jax.tree.leaves(batch):
            if getattr(x, "is_fully_addressable", True):
                rows = np.atleast_1d(x)[:: x.nbytes // _SAMPLED_BYTES + 1 if sampled else 1]
                count = _BYTES_AT_ONCE // (rows[:1].nbytes or 1) + 1
                for start in range(0, len(rows), count):
                    part = rows[start : start + count].ravel().view(np.uint8)
                    checksum = zlib.crc32(part.data, checksum)
    return checksum
