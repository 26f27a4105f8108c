"""A user's file as inputs and targets, ready to split and encode."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrax.data._arrays import Pair, idx_inputs, idx_parts, npz_inputs, npz_parts, read_idx
from ferrax.data.files import DataError, opened
from ferrax.data.tabular._cells import LARGEST
from ferrax.data.tabular._columns import Categories, Column, categories, missing
from ferrax.data.tabular.examples import TableOptions, read_examples, read_new_rows

Inputs = dict[str, Column] | np.ndarray  # a table's columns, or rows of features or images


@dataclasses.dataclass
class Dataset:
    """The inputs and targets in a file, before they are split or scaled.

    Attributes:
        test_rows: How many rows at the end are the file's own test set.
        width: If the table's columns are named by number, how many it has, including any left out.
        target_cells: The targets as a table spells them.
        numbered: The table had no header.
    """

    inputs: Inputs
    targets: Column
    target_name: str
    notes: list[str]
    test_rows: int = 0
    width: int = 0
    decimal: str | None = None
    units: dict[str, str] = dataclasses.field(default_factory=dict)
    target_cells: np.ndarray | None = None
    numbered: bool = False


def rows_of(inputs: Inputs, rows: np.ndarray) -> Any:
    return {k: x[rows] for k, x in inputs.items()} if isinstance(inputs, dict) else inputs[rows]


def _kind(path: Path) -> str:
    if path.is_dir():
        return "folder"
    if not path.exists():
        raise DataError(
            f"{path} does not exist. Give a CSV, TSV, Parquet or NPZ file, or a folder of IDX "
            "files."
        )
    if path.suffix.casefold() == ".npz":
        return "npz"
    with opened(path) as file:
        start = file.read(4)
    return "idx" if start[:2] == b"\0\0" and start[2:3] not in b"\xfe\0" else "table"


def read_dataset(path: Path, target: str | None, options: TableOptions) -> Dataset:
    kind = _kind(path)
    if kind == "table":
        table, inputs, targets, name, cells, notes = found = read_examples(path, target, options)
        layout = found.width, table.decimal, table.units
        return Dataset(inputs, targets, name, notes, 0, *layout, cells, not table.has_header)
    if options != TableOptions() or (target and kind != "npz"):
        raise DataError(
            f"{path} is no table, so it has no columns. Leave out the options for them."
        )
    if kind == "idx":
        raise DataError(f"{path} is one IDX file. Give the folder that has images and labels.")
    parts, notes = npz_parts(path, target) if kind == "npz" else (idx_parts(path), [])
    dataset = from_arrays(path, parts, notes)
    dataset.notes += _notes_on_constants(np.asarray(dataset.inputs))
    return dataset


def _notes_on_constants(x: np.ndarray) -> list[str]:
    """A note on the features, or the channels of images, that have one value in all rows."""
    axes = tuple(range(x.ndim - 1))
    constant = np.flatnonzero(~(np.fmin.reduce(x, axes) < np.fmax.reduce(x, axes)))
    where = ", ".join(map(str, constant[:6])) + ", ..." * (len(constant) > 6)
    kind = "features" if x.ndim == 2 else "channels"
    text = f"no effect from {len(constant):,} of the {kind}, which are constant: index {where}"
    return [text] if len(constant) else []


def from_arrays(path: Any, parts: Sequence[Pair], notes: Sequence[str] = ()) -> Dataset:
    notes = list(notes)
    for x, y in parts:
        if x.dtype.kind not in "biuf" or y.dtype.kind not in "biufSU":
            raise DataError(
                f"{path}: the inputs are {x.dtype} and the targets {y.dtype}. "
                "Give numbers, or text for the targets."
            )
        if (
            not x.ndim
            or not y.ndim
            or len(x) != len(y)
            or x.shape[1:] != parts[0][0].shape[1:]
            or y.shape[1:] != parts[0][1].shape[1:]
        ):
            raise DataError(
                f"{path}: inputs of shape {x.shape} do not go with targets of {y.shape}."
            )
    x, y = (
        np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        for arrays in zip(*parts, strict=True)
    )
    x = _features(path, x, notes)
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
        notes.append("read the targets as one-hot labels")
    if y.size != len(y):
        raise DataError(
            f"{path}: the targets have shape {y.shape}. Give one number or label a row."
        )
    column: np.ndarray = y.ravel()
    if column.dtype.kind == "S":
        column = np.char.decode(column, "utf-8", "replace")
    is_text = column.dtype.kind == "U"  # astype(str) writes a missing value as nan or <NA>
    targets = categories(column.tolist(), ("", "nan", "<na>")) if is_text else column.astype(float)
    if (
        bad := missing(targets) if isinstance(targets, Categories) else ~(abs(targets) <= LARGEST)
    ).any():
        raise DataError(
            f"{path}: the target at index {np.argmax(bad)} is missing or past {LARGEST}. "
            "Remove that row."
        )
    return Dataset(x, targets, "y", notes, test_rows=len(parts[1][0]) if parts[1:] else 0)


def _features(path: Any, x: np.ndarray, notes: list[str]) -> np.ndarray:
    """Rows of features, or images with their channels last."""
    if x.dtype.kind not in "biuf" or not 1 <= x.ndim <= 4 or not x.size:
        raise DataError(
            f"{path}: the inputs are {x.dtype} {x.shape}. Give numbers of shape (rows, features), "
            "(rows, height, width) or (rows, height, width, channels)."
        )
    most = np.float64(LARGEST)
    if x.dtype.kind == "f" and (bad := ((x > most) | (x < -most)).reshape(len(x), -1).any(1)).any():
        raise DataError(
            f"{path}: the inputs at index {np.argmax(bad)} hold an infinity, or a number past "
            f"{LARGEST}. Use NaN if it is missing."
        )
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        notes.append("read the images as channels first")
        return np.moveaxis(x, 1, -1)
    return x[..., None] if x.ndim in (1, 3) else x


def read_inputs(
    path: Path, encoder: Any, options: TableOptions, target: Any = None, exact_width: bool = True
) -> tuple[Inputs, list[str]]:
    """Read new rows for a trained model, and check them against what its encoder expects.

    The model's `target` helps to tell whether rows without names include it. Without
    `exact_width`, the encoder's width may leave out ignored columns at the end of the table.
    """
    kind = _kind(path)
    if (kind == "table") != (encoder.columns is not None):
        was = "a table" if encoder.columns is not None else "arrays, so give an NPZ or IDX file"
        raise DataError(f"{path} does not suit the model, which was trained on {was}.")
    if kind != "table":
        read = idx_inputs if kind == "folder" else read_idx
        x, notes = npz_inputs(path) if kind == "npz" else (read(path), [])
        x = _features(path, x, notes)
        if list(x.shape[1:]) != list(encoder.shape):
            raise DataError(
                f"{path} has rows of shape {x.shape[1:]}, "
                f"and the model needs {tuple(encoder.shape)}."
            )
        if options != TableOptions():
            notes.append(f"--header, --decimal and --encoding have no effect: {path} is no table")
        return x, notes
    return read_new_rows(path, encoder, options, target, exact_width)
