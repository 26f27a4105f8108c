"""Splitting and batching arrays along their first axis."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np


def count_rows(data: Any) -> int:
    """The length that all arrays in a pytree share."""
    shapes: list[tuple[int, ...]] = [getattr(x, "shape", ()) for x in jax.tree.leaves(data)]
    if not shapes or not all(shapes):
        raise TypeError(
            "Data must be arrays with one row for each example. Convert lists with np.asarray."
        )
    if len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"The arrays have shapes {', '.join(map(str, shapes))}, "
            "but each needs the same number of rows, one for each example."
        )
    return shapes[0][0]


def batches(data: Any, batch_size: int, *, seed: Any = None) -> Iterator[Any]:
    """Yield the batches of one pass over a pytree of arrays. The last batch may be short.

    With a `seed`, the rows are shuffled. It may be anything that `np.random.default_rng` takes.
    A pandas DataFrame or Series gives its rows by position, whatever its index.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    data = _with_dicts(data)
    rows = count_rows(data)
    order = np.arange(rows) if seed is None else np.random.default_rng(seed).permutation(rows)
    return (_take(data, order[i : i + batch_size]) for i in range(0, rows, batch_size))


def split(
    x: Any, y: Any, *, held_out: float = 0.2, stratify: bool = False, seed: int = 0
) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Split at random into `(x_train, y_train), (x_test, y_test)`.

    With `stratify`, `y` holds class labels, and the same share of each class is held out, to within
    one row. A pandas DataFrame or Series is split by position, and its parts keep their index.
    """
    x, y = _with_dicts((x, y))
    rows = count_rows((x, y))
    taken = round(rows * held_out)
    if not 0 < taken < rows:
        raise ValueError(
            f"held_out={held_out} of {rows} rows leaves one side empty. "
            "Use a share between 0 and 1, or more rows."
        )
    rng = np.random.default_rng(seed)
    order = rng.permutation(rows)
    if stratify:
        if np.ndim(y) != 1:
            raise ValueError(f"stratify needs one label a row, but y has shape {np.shape(y)}.")
        try:
            order = order[np.argsort(np.asarray(y)[order], kind="stable")]
        except TypeError:
            raise ValueError(
                "stratify needs labels of one type, and y mixes several or has missing ones. "
                "Remove the rows with no label."
            ) from None
    test = np.zeros(rows, bool)
    test[order[(2 * np.arange(taken) + 1) * rows // (2 * taken)]] = True  # evenly spaced
    return _take((x, y), np.flatnonzero(~test)), _take((x, y), np.flatnonzero(test))


def _with_dicts(data: Any) -> Any:
    """`data` with a dict for each mapping that is no pytree, as a tokenizer's output is not."""
    return jax.tree.map(lambda x: _with_dicts(dict(x)) if isinstance(x, Mapping) else x, data)


def _take(data: Any, rows: np.ndarray) -> Any:
    # On a pandas object, plain indexing goes by label or by column, and `iloc` by position.
    return jax.tree.map(lambda x: x.iloc[rows] if hasattr(x, "iloc") else x[rows], data)
