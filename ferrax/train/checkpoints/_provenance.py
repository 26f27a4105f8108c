"""What a run was trained with, beyond what the names and shapes of its arrays show."""

import contextlib
import functools
import inspect
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from ferrax._util.text import printable
from ferrax.train.loop._batches import as_arrays
from ferrax.train.loop._source import Source

_MOST_HASHED_BYTES = 2**28  # of one array. A larger one is sampled, as it may be mapped from disk
_WRAPPERS = ("chain", "with_extra_args_support", "init_empty_state")


def optimizer_rules(optimizer: Any) -> dict[str, Any]:
    """The names of the transformations in an optimizer, whatever its hyperparameters.

    Adam and Adamax have states of the same type, so only their code tells them apart. Returns
    those that create the `state`, those that compute the `update`, and the version of `optax`.
    """
    return {
        "state": sorted(set(_factories(optimizer.init, set()))),
        "update": sorted(set(_factories(optimizer.update, set()))),
        "optax": optax.__version__,
    }


def _factories(x: Any, seen: set[int]) -> Iterator[str]:
    """The names of optax's functions that `x` was made by, or that it refers to."""
    if id(x) in seen:
        return
    seen.add(id(x))
    inner: list[Any] = []
    if isinstance(x, tuple | list | dict):
        inner = [*(x.values() if isinstance(x, dict) else x)]
    elif isinstance(x, functools.partial):
        inner = [x.func]
    elif isinstance(x, optax.MultiSteps):
        inner = [x.inner_opt]
    elif inspect.ismethod(x):
        inner = [x.__self__]
    elif inspect.isfunction(x) and _is_rule(x):
        closure = {}
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # a variable that was never assigned
                closure[name] = cell.cell_contents
        inner, factory = list(closure.values()), x.__qualname__.partition(".")[0]
        if str(x.__module__).startswith("optax.") and factory not in _WRAPPERS:
            yield factory + " with Nesterov momentum" * (closure.get("nesterov") is True)
    for each in inner:
        yield from _factories(each, seen)


def _is_rule(fn: Any) -> bool:
    """A schedule is not one. `inject_hyperparams` holds an alias, such as `optax.adam`."""
    return bool(fn.__name__.startswith(("init", "update")) or str(fn.__module__).endswith(".alias"))


class Change(NamedTuple):
    """How an optimizer differs from the stored one, and whether it would misread that state."""

    text: str
    alters_state: bool


def optimizer_change(old: Mapping[str, Any] | None, new: Mapping[str, Any]) -> Change | None:
    if old is None:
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
