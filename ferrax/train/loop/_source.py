"""Where batches come from: arrays in memory, or anything that yields them."""

import inspect
import itertools
import math
import numbers
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ferrax._util.nodes import positional_names
from ferrax.data.batching import batches, count_rows


class Source:
    """Yields the batches of any epoch, starting from any batch.

    Attributes:
        arrays: The data, if it is in memory. Every process then holds all of it.
        length: The number of batches in an epoch, if that is known.
    """

    def __init__(
        self,
        name: str,
        data: Any,
        batch_size: int,
        seed: int | None = None,
        steps: int | None = None,
    ) -> None:
        self._name, self._data, self._batch_size, self._seed = name, data, batch_size, seed
        self._steps, self._stream_position = steps, -1
        self._stream: Iterator[Any] = iter(())
        self._generators = _torch_generators(data)
        self._states_before_pass: list[str] = []
        self.arrays: Any = None
        self.length = steps
        if _is_in_memory(data):
            # Rows are picked on the host: indexing a device array would run a program each time.
            is_pair = isinstance(data, list) and not is_list_of_numbers(data)
            self.arrays = _converted(tuple(data) if is_pair else data, name, np.asarray)
            if count_rows(self.arrays) == 0:
                raise ValueError(f"{name} has no rows.")
            self.length = steps or math.ceil(count_rows(self.arrays) / batch_size)
        elif isinstance(data, str | bytes) or not (callable(data) or _can_iterate(data)):
            raise TypeError(
                f"{name} must be a pair of arrays, an iterable of batches, or a function that "
                f"returns one, not {type(data).__name__}."
            )
        elif steps is None and hasattr(data, "__len__"):
            try:
                self.length = len(data)
            except TypeError:  # a DataLoader over a stream
                self.length = None

    def sample_fingerprint(self) -> int:
        """A checksum of some rows, if the data is in memory."""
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
        if isinstance(self._data, Iterator) and self._steps is None:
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
        if self.arrays is not None:
            seed = None if self._seed is None else (self._seed, pass_index)
            yield from batches(self.arrays, self._batch_size, seed=seed)
            return
        data, empty = self._data, True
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
        if hasattr(getattr(data, "sampler", None), "set_epoch"):
            data.sampler.set_epoch(pass_index)
        for batch in data:
            empty = False
            yield _converted(batch, f"A batch of {self._name}", _as_array)
        if empty:
            raise ValueError(f"{self._name} gave no {'more ' * bool(pass_index)}batches.")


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


def is_list_of_numbers(x: Any) -> bool:
    """Whether `x` is a list of numbers, nested or not, and so counts as one array."""
    if not (isinstance(x, list) and x):
        return False
    ends = x[0], x[-1]
    return all(isinstance(y, numbers.Number | np.bool_) or is_list_of_numbers(y) for y in ends)


def rows_in_batch(batch: Any) -> int:
    try:
        return count_rows(batch)
    except (TypeError, ValueError) as error:
        error.add_note(
            "Each item of a list or other iterable must be a whole batch. Join single examples "
            "with np.stack, or give a Dataset to a DataLoader."
        )
        raise


def _as_array(x: Any) -> Any:
    """Copy a host array, as a generator may refill its buffer before the step has run."""
    return x if isinstance(x, jax.Array) else np.asarray(x).copy()


def _converted(tree: Any, name: str, convert: Any) -> Any:
    if isinstance(tree, Mapping) and not isinstance(tree, dict):
        tree = dict(tree)

    def array(x: Any) -> Any:
        try:
            return convert(x)
        except ValueError as error:
            if not isinstance(x, list):
                raise
            raise ValueError(
                f"{name} holds lists of different lengths. Pad them to one length."
            ) from error

    tree = jax.tree.map(array, tree, is_leaf=is_list_of_numbers)
    for x in jax.tree.leaves(tree):
        if isinstance(x, np.ndarray) and x.dtype.kind in "OSUTMm":
            raise TypeError(f"{name} holds {x.dtype} values. Encode them as numbers first.")
    return tree


def fingerprint(batch: Any) -> int:
    """A checksum of a batch, to tell whether a resumed run is given the same data."""
    local = (x for x in jax.tree.leaves(batch) if getattr(x, "is_fully_addressable", True))
    return zlib.crc32(b"".join(np.asarray(x).tobytes() for x in local))
