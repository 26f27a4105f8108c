"""A user's file as inputs and targets, ready to split and encode."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrax.data._arrays import Pair, idx_inputs, idx_parts, npz_inputs, npz_parts, read_idx
from ferrax.data.files import DataError, opened, shown
from ferrax.data.tabular._cells import LARGEST, folded
from ferrax.data.tabular._columns import Categories, Column, categories, missing, typed
from ferrax.data.tabular._csv import Table, read_table

Inputs = dict[str, Column] | np.ndarray  # a table's columns, or rows of features or images

_TARGET_NAMES = ("label", "labels", "target", "class", "y")
_IDENTIFIER = re.compile(r"(?i:unnamed: 0|index|row|(.*[ _.-])?id)|.*[a-z]I[Dd]")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?")
_FEWEST_TERMS = 8  # of a total. Fewer could add up to the last row by chance.


@dataclasses.dataclass
class Dataset:
    """Attributes:
    test_rows: How many rows at the end are the file's own test set.
    numbered: The table had no header.
    """

    inputs: Inputs
    targets: Column
    target_name: str
    notes: list[str]
    test_rows: int = 0
    numbered: bool = False
    decimal: str | None = None
    units: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class TableOptions:
    header: bool | None = None
    decimal: str | None = None
    text: Sequence[str] = ()
    ignore: Sequence[str] = ()


def rows_of(inputs: Inputs, rows: np.ndarray) -> Any:
    return {k: x[rows] for k, x in inputs.items()} if isinstance(inputs, dict) else inputs[rows]


def _kind(path: Path) -> str:
    if path.is_dir():
        return "folder"
    if not path.exists():
        raise DataError(
            f"{path} does not exist. Give a CSV, TSV or NPZ file, or a folder of IDX files."
        )
    if path.suffix.casefold() == ".npz":
        return "npz"
    with opened(path) as file:
        start = file.read(4)
    return "idx" if start[:2] == b"\0\0" and start[2:3] not in b"\xfe\0" else "table"


def read_dataset(path: Path, target: str | None, options: TableOptions) -> Dataset:
    kind = _kind(path)
    if kind == "table":
        return _from_table(
            read_table(path, header=options.header, expected=[target] if target else _TARGET_NAMES),
            target,
            options,
        )
    if options != TableOptions() or (target and kind != "npz"):
        raise DataError(
            f"{path} is no table, so it has no columns. Leave out the options for them."
        )
    if kind == "idx":
        raise DataError(f"{path} is one IDX file. Give the folder that has images and labels.")
    parts, notes = npz_parts(path, target) if kind == "npz" else (idx_parts(path), [])
    return from_arrays(path, parts, notes)


def _column(table: Table, name: str, option: str) -> str:
    names = list(table.columns)
    if found := table.find(name):
        return found
    if name.removeprefix("-").isdecimal() and -len(names) <= int(name[:10]) < len(names):
        return names[int(name[:10])]
    raise DataError(f"{option} {shown(name)} is no column of {table.path}. {_choices(table)}")


def _choices(table: Table) -> str:
    names = list(table.columns)
    if not table.has_header:
        return f"It has no header, so give a number from 0 to {len(names) - 1}."
    return f"It has {', '.join(map(shown, names if len(names) < 16 else names[:7] + names[-7:]))}."


def _from_table(table: Table, target: str | None, options: TableOptions) -> Dataset:
    name = target and _column(table, target, "--target")
    text = {_column(table, each, "--text") for each in options.text}
    ignored = {_column(table, each, "--ignore") for each in options.ignore} - {name}
    columns = typed(
        table, [n for n in table.columns if n not in ignored], text=text, decimal=options.decimal
    )
    notes = list(table.notes)
    if len(table.lines) > 1 and _ends_in_totals(columns):
        notes.append(f"left out row {table.lines[-1]}, which holds totals")
        columns = rows_of(columns, np.arange(len(table.lines) - 1))
    if not name:
        name = _guess_target(table, columns)
    targets = columns.pop(name)
    for each, column in list(columns.items()):
        # The order of the rows often follows the target, and would pass for skill.
        if _IDENTIFIER.fullmatch(each) and _numbers_the_rows(column):
            notes.append(f"left out {shown(each)}, which only numbers the rows")
            del columns[each]
    if not columns:
        raise DataError(f"{table.path} has no column beside {shown(name)} to learn from.")
    if (lacking := missing(targets)).any():
        count = int(lacking.sum())
        first = table.lines[np.argmax(lacking)]
        notes.append(
            f"left out {count:,} row{'s' * (count > 1)} with a missing target, first row {first}"
        )
        columns, targets = rows_of(columns, ~lacking), targets[~lacking]
    return Dataset(
        columns, targets, name, notes, 0, not table.has_header, table.decimal, table.units
    )


def _numbers_the_rows(column: Column) -> bool:
    if isinstance(column, Categories):
        return False
    return bool((column == np.round(column)).all()) and len(np.unique(column)) == len(column)


def _ends_in_totals(columns: dict[str, Column]) -> bool:
    """Whether the last row alone says so, or most of its numbers are their columns' sums."""
    sums = []
    for column in columns.values():
        if isinstance(column, Categories):
            last = column.codes[-1]
            named = last >= 0 and _TOTAL.fullmatch(folded(column.names[last]))
            if named and last not in column.codes[:-1]:
                return True
        elif not np.isnan(column[-1]):
            above = np.nan_to_num(column[:-1])
            # The cells may be shown rounded.
            close = abs(above.sum() - column[-1]) < 1e-3 * abs(column[-1])
            sums.append(close and np.count_nonzero(above) >= _FEWEST_TERMS)
    return bool(sum(sums) > len(sums) / 2)


def _guess_target(table: Table, columns: dict[str, Column]) -> str:
    def looks_like_labels(column: Column) -> bool:
        values = column.codes if isinstance(column, Categories) else column
        kinds, counts = np.unique(values, return_counts=True)
        few = len(kinds) <= min(100, len(values) / 2)
        return bool(few and (kinds == np.round(kinds)).all() and counts.max() < 0.8 * len(values))

    if table.has_header:
        found = [name for name in columns if folded(name) in _TARGET_NAMES]
    else:
        ends = dict.fromkeys([*list(columns)[:1], *list(columns)[-1:]])
        found = [name for name in ends if looks_like_labels(columns[name])]
    if len(found) != 1:
        raise DataError(
            f"Say which column of {table.path} to predict, with --target. {_choices(table)}"
        )
    return found[0]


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
    targets = categories(column.tolist()) if column.dtype.kind == "U" else column.astype(float)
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


def read_inputs(path: Path, encoder: Any, options: TableOptions) -> tuple[Inputs, list[str]]:
    """New rows for a trained model, whose encoder says what they must hold."""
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
        return x, notes

    wanted = [column["name"] for column in encoder.columns]
    header = not encoder.numbered if options.header is None else options.header
    table = read_table(path, header=header, expected=wanted)
    if encoder.numbered and len(table.columns) == len(wanted):  # the same, without the target
        if table.width == encoder.width > len(wanted) and wanted != list(table.columns):
            raise DataError(
                f"{path} has an empty column at one end, so its first could be the target or a "
                "feature. Remove the target, or write NA in the empty cells."
            )
        table.columns = dict(zip(wanted, table.columns.values(), strict=True))
    elif encoder.numbered and len(table.columns) != encoder.width:
        raise DataError(
            f"{path} has {len(table.columns)} columns, and the model needs {len(wanted)}, "
            f"or {encoder.width} with the target."
        )
    found = {column["name"]: table.find(column["name"]) or "" for column in encoder.used}
    # Of two names that differ only in letter case, neither stands in for the other.
    taken = {"", *wanted}
    if lacking := [name for name, column in found.items() if column != name and column in taken]:
        raise DataError(
            f"{path} lacks the column {', '.join(map(shown, lacking[:8]))}. {_choices(table)}"
        )
    text = {found[column["name"]] for column in encoder.used if "categories" in column}
    names = list(found.values())
    columns = typed(
        table,
        names,
        text=text,
        numbers=set(names) - text,
        decimal=options.decimal,
        usual=encoder.decimal,
    )
    for name, column in found.items():
        _require_unit(table, column, columns[column], encoder.units.get(name, ""))
    return {name: columns[column] for name, column in found.items()}, table.notes


def _require_unit(table: Table, name: str, column: Column, trained: str) -> None:
    """A currency may be left off. A % may not, as 35% could then be written 35 or 0.35."""
    unit = table.units.get(name, "")
    clash = unit != trained and ((unit and trained) or "%" in unit + trained)
    if clash and not isinstance(column, Categories) and (filled := abs(column) > 0).any():
        row = int(np.argmax(filled))
        raise table.fault(
            name,
            row,
            f"{shown(table.columns[name][row])} is not written as the training rows were, "
            f"which had {trained or 'no %'}. Write the column in the same way.",
        )
