"""Where batches come from: arrays in memory, or anything that yields them."""

import inspect
import itertools
import math
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ferrax._util.devices import with_own_default_device
from ferrax._util.nodes import positional_names
from ferrax.data.batching import batches, count_rows
from ferrax.train.loop import _hugging_face
from ferrax.train.loop._batches import as_arrays, is_list_of_numbers, rows_in_batch


class Source:
    """Yields the batches of any epoch, starting from any batch.

    Attributes:
        data: The object that the user passed.
        arrays: The data, if it is in memory.
        rows: The number of rows, if the source makes the batches. Every process then has all rows.
        length: The number of batches in an epoch, if that is known.
    """

    def __init__(
        self,
        name: str,
        data: Any,
        batch_size: int,
        seed: int | None = None,
        steps: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self._name, self.data, self._batch_size, self._seed = name, data, batch_size, seed
        self._steps, self._stream_position = steps, -1
        self._drop_last, self._full_rows = drop_last, batch_size
        self._stream: Iterator[Any] = iter(())
        self._default_device = jax.default_device.value  # the caller's, and not the model's
        self._generators = _torch_generators(data)
        self._states_before_pass: list[str] = []
        self.arrays: Any = None
        self.rows: int | None = None
        self.length = steps
        _hugging_face.refuse_splits(data, name)
        _hugging_face.require_narrowable_columns(data, name)
        if _is_in_memory(data):
            # Rows are picked on the host: indexing a device array would run a program each time.
            is_pair = isinstance(data, list) and not is_list_of_numbers(data)
            self.arrays = as_arrays(tuple(data) if is_pair else data, name, ready=False)
            self._set_rows(_count_examples(self.arrays))
        elif _hugging_face.is_table_of_examples(data):
            self._set_rows(len(data))
        elif isinstance(data, str | bytes) or not (callable(data) or _can_iterate(data)):
            raise TypeError(
                f"{name} must be a pair of arrays, an iterable of batches, or a function that "
                f"returns one, not {type(data).__name__}."
            )
        elif steps is None and not drop_last and hasattr(data, "__len__"):
            try:
                self.length = len(data)
            except TypeError:  # a DataLoader over a stream
                self.length = None

    def _set_rows(self, rows: int) -> None:
        if rows == 0:
            raise ValueError(f"{self._name} has no rows.")
        if self._drop_last and rows < self._batch_size:
            raise ValueError(
                f"{self._name} has {rows} rows, so drop_last leaves no batch of "
                f"{self._batch_size}. Use a smaller batch_size."
            )
        count = rows // self._batch_size if self._drop_last else math.ceil(rows / self._batch_size)
        self.rows, self._batches_in_pass, self.length = rows, count, self._steps or count

    def share_of(self, batch: Any) -> float:
        """The rows of the newest batch, as a share of those in the first batch of its pass."""
        rows = rows_in_batch(batch) if self.rows is None else len(jax.tree.leaves(batch)[0])
        return rows / self._full_rows

    def sample_fingerprint(self) -> int:
        """A checksum of some rows, if the source makes the batches."""
        if self.arrays is None and self.rows:
            return fingerprint(self._table_rows(np.array([self.rows // 2])))
        return fingerprint(jax.tree.map(lambda x: x[:: -(-len(x) // 16)], self.arrays))

    def random_state(self, mid_epoch: bool) -> list[str]:
        """The state with which a DataLoader repeats this epoch if `mid_epoch`, or else the next."""
        return self._states_before_pass if mid_epoch or self._steps else self._generator_states()

    def set_random_state(self, states: list[str]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(generator.get_state().new_tensor(list(bytes.fromhex(state))))

    def _generator_states(self) -> list[str]:
        return [generator.get_state().numpy().tobytes().hex() for generator in self._generators]

    def require_repeatable(self) -> None:
        if isinstance(self.data, Iterator) and self._steps is None:
            raise TypeError(
                f"{self._name} is an iterator, which one epoch would use up. Pass the generator "
                "function, not its result, or cut an endless stream with steps_per_epoch=."
            )

    def epoch(self, epoch: int = 0, start: int = 0) -> Iterator[Any]:
        """The batches of an epoch from index `start`. Earlier ones are drawn and discarded."""
        if self._steps is None:
            self._states_before_pass = self._generator_states()
            return itertools.islice(self._one_pass(epoch), start, None)
        if self._stream_position != epoch * self._steps + start:
            self._stream_position, self._states_before_pass = (
                epoch * self._steps + start,
                self._generator_states(),
            )
            self._stream = itertools.islice(self._endless(), self._stream_position, None)
        return self._take_from_stream(self._steps - start)

    def _take_from_stream(self, count: int) -> Iterator[Any]:
        for batch in itertools.islice(self._stream, count):
            self._stream_position += 1
            yield batch

    def _endless(self) -> Iterator[Any]:
        for pass_index in itertools.count():
            yield from self._one_pass(pass_index)

    def _one_pass(self, pass_index: int) -> Iterator[Any]:
        if self.rows is not None:
            seed = None if self._seed is None else (self._seed, pass_index)
            if self.arrays is not None:
                made = batches(self.arrays, self._batch_size, seed=seed)
            else:
                indices = batches(np.arange(self.rows), self._batch_size, seed=seed)
                made = map(self._table_rows, indices)
            self._full_rows = min(self._batch_size, self.rows)
            yield from itertools.islice(made, self._batches_in_pass)
            return
        drawn = with_own_default_device(lambda: self._iterable(pass_index), self._default_device)
        ready = (as_arrays(x, f"A batch of {self._name}") for x in drawn)
        nothing = object()
        if (first := next(ready, nothing)) is nothing:
            raise ValueError(f"{self._name} gave no {'more ' * bool(pass_index)}batches.")
        self._full_rows = rows_in_batch(first) or 1
        yield first
        yield from self._without_short_last(ready) if self._drop_last else ready

    def _table_rows(self, indices: np.ndarray) -> Any:
        return _hugging_face.as_batch(self.data[indices.tolist()], self._name)

    def _without_short_last(self, ready: Iterator[Any]) -> Iterator[Any]:
        short: list[Any] = []
        for batch in ready:
            yield from short
            short = [batch] if self.share_of(batch) < 1 else []
            if not short:
                yield batch

    def _iterable(self, pass_index: int) -> Iterable[Any]:
        data = self.data
        if not _can_iterate(data):
            parameters = inspect.signature(data).parameters.values()
            needs_argument = any(
                p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters
            )
            data = (
                data(pass_index)
                if needs_argument or positional_names(data)[:1] == ["epoch"]
                else data()
            )
            if isinstance(data, Mapping) or (isinstance(data, tuple) and _is_in_memory([*data])):
                raise TypeError(
                    f"{self._name} is a function that returns arrays, and must return or yield "
                    "batches of them. For a single batch, return [batch]."
                )
        _set_epoch(data, pass_index, set())
        return _hugging_face.in_batches(data, self._batch_size, self._name)


def _set_epoch(data: Any, epoch: int, seen: set[int]) -> None:
    """Tell a data set, and the samplers and data sets that a loader wraps, to shuffle anew."""
    if data is None or id(data) in seen:
        return
    seen.add(id(data))
    if callable(getattr(data, "set_epoch", None)):
        data.set_epoch(epoch)
    for name in ("sampler", "batch_sampler", "dataset", "datasets"):
        inner = getattr(data, name, None)
        for part in inner if name == "datasets" and isinstance(inner, list | tuple) else [inner]:
            _set_epoch(part, epoch, seen)


def _count_examples(arrays: Any) -> int:
    try:
        return count_rows(arrays)
    except ValueError as error:
        error.add_note("If these arrays are one ready batch, pass it in a list: [batch].")
        raise


def _torch_generators(data: Any) -> list[Any]:
    """The random generators that a PyTorch DataLoader draws from.

    With several processes none are returned, as a checkpoint holds only one process's notes.
    """
    loaders = sys.modules.get("torch.utils.data")
    if loaders is None or not isinstance(data, loaders.DataLoader):
        return []
    torch = sys.modules["torch"]
    holders = data, data.sampler, getattr(data.batch_sampler, "sampler", None)
    own = dict.fromkeys(getattr(x, "generator", None) for x in holders)
    found = [torch.default_generator, *(x for x in own if isinstance(x, torch.Generator))]
    return found if jax.process_count() == 1 else []


def _can_iterate(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _is_in_memory(data: Any) -> bool:
    if isinstance(data, list):  # [x, y], one array, or a list of batches
        return (len(data) == 2 and any(hasattr(x, "shape") for x in data)) or is_list_of_numbers(
            data
        )
    return isinstance(data, tuple | Mapping) or (
        hasattr(data, "shape") and hasattr(data, "__array__")
    )


def fingerprint(batch: Any) -> int:
    """A checksum of a batch, to tell whether a resumed run is given the same data."""
    local = (x for x in jax.tree.leaves(batch) if getattr(x, "is_fully_addressable", True))
    return zlib.crc32(b"".join(np.asarray(x).tobytes() for x in local))
