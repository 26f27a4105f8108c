"""Turning what the data yields into pytrees of arrays, and counting their rows."""

import numbers
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferrax.train.loop._narrowing import require_narrowable


def as_arrays(tree: Any, name: str, *, ready: bool = True) -> Any:
    """`tree` with arrays for its tensors and lists of numbers, and dicts for its other mappings.

    In a `ready` batch, device arrays stay where they are, and host arrays are copied, as a
    generator may refill its buffer before the step has run.
    """
    arrays = _converted(tree, name, ready)
    require_narrowable(arrays, name, whole=not ready)
    return arrays


def _converted(tree: Any, name: str, ready: bool) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, Mapping):  # not a pytree, as a tokenizer's BatchEncoding is not
            return _converted(dict(x), name, ready)
        if ready and isinstance(x, jax.Array):
            return x
        try:
            array = as_numpy(x)
        except ValueError as error:
            if not isinstance(x, list):
                raise
            raise ValueError(
                f"{name} holds lists of different lengths. Pad them to one length."
            ) from error
        if array.dtype.kind in "OSUTMm":
            raise TypeError(f"{name} holds {array.dtype} values. Encode them as numbers first.")
        return array.copy() if ready else array

    top = dict(tree) if isinstance(tree, Mapping) and not isinstance(tree, dict) else tree
    return jax.tree.map(convert, top, is_leaf=is_list_of_numbers)


def as_numpy(x: Any) -> np.ndarray:
    """Like `np.asarray`, also for a tensor that is on a GPU, has a gradient or is in bfloat16."""
    if _is_pandas_with_numbers_as_objects(x):
        return x.to_numpy(float, na_value=np.nan)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return np.asarray(x)
    name = str(x.dtype).removeprefix("torch.")
    if name == "bfloat16" or name.startswith("float8"):  # PyTorch knows no NumPy dtype for these
        bits = x.detach().view(torch.int16 if name == "bfloat16" else torch.int8)
        return bits.numpy(force=True).view(getattr(jnp, name))
    return x.numpy(force=True)


def _is_pandas_with_numbers_as_objects(x: Any) -> bool:
    """NumPy gets objects from numeric columns that are nullable, or mixed with boolean ones."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(x, pandas.DataFrame | pandas.Series):
        return False
    dtypes = x.dtypes if x.ndim == 2 else [x.dtype]
    return all(dtype.kind in "biuf" for dtype in dtypes) and np.asarray(x).dtype == object


def is_list_of_numbers(x: Any) -> bool:
    """Whether `x` is a list of numbers, nested or not, and so counts as one array."""
    if not (isinstance(x, list) and x):
        return False
    ends = x[0], x[-1]
    return all(isinstance(y, numbers.Number | np.bool_) or is_list_of_numbers(y) for y in ends)


def is_encoding(x: Any) -> bool:
    """Whether `x` is what a tokenizer returns."""
    return isinstance(x, dict) and "input_ids" in x


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    """The two parts of a pair, or of a tokenizer's output with a column of labels."""
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], batch[1]
    for key in ("labels", "label") if is_encoding(batch) else ():
        # A label for each token may be a language model's, which transformers has yet to shift.
        if key in batch and np.shape(batch[key]) != np.shape(batch["input_ids"]):
            return {name: x for name, x in batch.items() if name != key}, batch[key]
    size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
    raise TypeError(
        "With loss=, data and batches must be a pair (inputs, targets), not a "
        f"{type(batch).__name__}{size}. Group several inputs, as in ((ids, mask), labels), or "
        "pass objective=."
    )


def rows_in_batch(batch: Any) -> int:
    """The length of a batch's arrays. If they differ, as nodes and edges do, the shortest one's."""
    shapes = [x.shape for x in jax.tree.leaves(batch)]
    lengths = [shape[0] for shape in shapes if shape]
    # A lone number is usually the label of one example, unless whole batches stand beside it.
    if not lengths or (() in shapes and (len(lengths) < 2 or max(map(len, shapes)) < 2)):
        raise not_a_batch(batch)
    return min(filter(None, lengths), default=0)


def not_a_batch(batch: Any) -> TypeError:
    shapes = ", ".join(str(np.shape(x)) for x in jax.tree.leaves(batch)[:6])
    return TypeError(
        f"Each item of a list or other iterable must be a whole batch, but one has the shapes "
        f"{shapes}. Join single examples with np.stack, or give a Dataset to a DataLoader."
    )
