"""Batches from Hugging Face's `Dataset` and `IterableDataset`, without importing that library."""

import itertools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ferrax.train.loop._batches import as_arrays, as_numpy
from ferrax.train.loop._narrowing import require_narrowable

_ROWS_TO_CHECK = 10_000


def refuse_splits(data: Any, name: str) -> None:
    if _is_a(data, "DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"{name} holds the splits {list(data)}. Pass one, as in data['train'].")


def require_narrowable_columns(data: Any, name: str) -> None:
    """Check the stored numbers of a `Dataset` whose format would narrow them before `fit` can."""
    if not _is_a(data, "Dataset") or data.format["type"] not in ("numpy", "torch", "jax"):
        return
    stored = {key: str(data.data.schema.field(key).type) for key in data.format["columns"]}
    wide = [key for key, kind in stored.items() if re.search(r"(int64|double)[>\[\]\d]*$", kind)]
    for table in data.with_format("arrow", columns=wide).iter(_ROWS_TO_CHECK) if wide else ():
        for key in wide:
            values = table[key].combine_chunks()
            while hasattr(values.type, "value_field"):  # lists, at any depth
                values = values.flatten()
            require_narrowable(np.asarray(values), f"The column {key!r} of {name}")


def is_table_of_examples(data: Any) -> bool:
    """Whether `data` is a `Dataset` with an example in each row, and not a batch."""
    if not _is_a(data, "Dataset"):
        return False
    columns = list(data[0].values()) if len(data) else []
    lengths = {len(x) if _depth(x) and not isinstance(x, Mapping) else None for x in columns}
    if len(lengths) != 1 or None in lengths or len(columns) < 2 or max(map(_depth, columns)) < 2:
        return True
    warnings.warn(
        f"Each row of this Dataset has {lengths.pop()} entries in every column, so it is taken for "
        "a whole batch. To say that it is, pass lambda: dataset. If it is one example, pass "
        "dataset[:].",
        stacklevel=4,
    )
    return False


def in_batches(data: Iterable[Any], batch_size: int, name: str) -> Iterable[Any]:
    """`data` itself, unless it is a data set that yields single examples, which are then joined."""
    if not _is_a(data, "Dataset", "IterableDataset"):
        return data
    items = iter(data)
    head = list(itertools.islice(items, 1))
    items = itertools.chain(head, items)
    if head and _is_example(head[0]):
        items = _joined(items, batch_size)
    return (as_batch(item, name) for item in items)


def _is_example(item: Mapping[str, Any]) -> bool:
    """A batch has no single number, nor a single sequence of a tokenizer's ids."""
    return not all(map(_depth, item.values())) or _depth(item.get("input_ids")) == 1


def as_batch(columns: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A dict of arrays, from one of columns."""
    batch = {}
    for key, column in columns.items():
        where = f"The column {key!r} of {name}"
        try:
            batch[key] = as_arrays(_stacked(column, where), where)
        except (TypeError, ValueError) as error:
            error.add_note(f"If the model does not need it, call .remove_columns([{key!r}]).")
            raise
    return batch


def _stacked(column: Any, where: str) -> Any:
    if isinstance(column, np.ndarray) and column.dtype == object:
        column = list(column)
    if not isinstance(column, list):
        return column
    if column and isinstance(column[0], Mapping):
        return {key: _stacked([row[key] for row in column], where) for key in column[0]}
    try:
        return np.stack(list(map(as_numpy, column)))
    except ValueError as error:
        raise ValueError(f"{where} has rows of different sizes. Pad them to one.") from error


def _joined(examples: Iterator[Mapping[str, Any]], size: int) -> Iterator[dict[str, list[Any]]]:
    while rows := list(itertools.islice(examples, size)):
        yield {key: [row[key] for row in rows] for key in rows[0]}


def _depth(x: Any) -> int:
    if isinstance(x, list):
        return 1 + (_depth(x[0]) if x else 0)
    if isinstance(x, Mapping):
        return min(map(_depth, x.values()), default=0)
    return getattr(x, "ndim", 0)


def _is_a(data: Any, *classes: str) -> bool:
    library = sys.modules.get("datasets")
    return any(isinstance(data, getattr(library, name, ())) for name in classes)
