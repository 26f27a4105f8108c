"""Moving the next batch to the devices while the current step runs."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from ferrax._util.devices import Placement
from ferrax.train.loop._sharding import Layout
from ferrax.train.loop._source import Source


class Batch(NamedTuple):
    """A batch that is on its way to the devices.

    Attributes:
        given: The arrays as the data gave them.
        placed: The arrays on the devices.
        share: Its number of rows, as a fraction of those of a full batch.
    """

    given: Any
    placed: Any
    share: float


def placer(source: Source, layout: Layout | None, placement: Placement) -> Callable[[Any], Any]:
    """A function that starts the transfer of one of the source's batches, and does not wait.

    Call it with `placement` as the default.
    """
    if layout is not None:
        return lambda batch: layout.place_batch(batch, local=source.rows is None)
    # A CPU reads a NumPy array where it is.
    if all(device.platform == "cpu" for device in placement.devices):
        return placement.moved
    return lambda batch: jax.device_put(placement.moved(batch))


class Prefetcher(Iterator[Batch]):
    """Iterates over batches, and draws the next one early when `prefetch` is called."""

    def __init__(self, batches: Iterator[Any], source: Source, place: Callable[[Any], Any]) -> None:
        self._batches = (Batch(batch, place(batch), source.share_of(batch)) for batch in batches)
        self._next: Batch | Exception | None = None

    def prefetch(self) -> None:
        """An error from the data is kept until its batch is due, so the current step can end."""
        try:
            self._next = next(self._batches)
        except Exception as error:
            self._next = error

    def __next__(self) -> Batch:
        ready, self._next = self._next, None
        if isinstance(ready, Exception):
            raise ready
        return next(self._batches) if ready is None else ready
