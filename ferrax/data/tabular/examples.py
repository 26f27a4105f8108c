"""Choosing a table's inputs and target for training, and matching new rows to them."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ferrax.data.files import DataError, opened, shown
from ferrax.data.tabular._cells import MISSING, folded
from ferrax.data.tabular._columns import Categories, Column, missing, parse_columns
from ferrax.data.tabular._csv import read_table
from ferrax.data.tabular._header import counted
from ferrax.data.tabular._numbered import name_columns, take_header
from ferrax.data.tabular._parquet import read_parquet
from ferrax.data.tabular._table import INDEX, Table

_TARGET_NAMES = ("label", "labels", "target", "class", "y")
_IDENTIFIER = re.compile(
    r"(?i:unnamed: 0|index|idx|#|№|n[°º]|(row|serial)[ _]?(num(ber)?)?|(.*[ _.-])?(id|n[or]\.?))"
    r"|.*[a-z]I[Dd]"
)
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?")
# A total needs this many rows above it, as fewer could add up to the last row by chance.
_FEWEST_TERMS = 8


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """The command's options for reading a table. `None` means that the reader decides."""

    header: bool | None = None
    decimal: str | None = None
    text: Sequence[str] = ()
    ignore: Sequence[str] = ()
    encoding: str | None = None
    keep: Sequence[str] = ()


class Examples(NamedTuple):
    """The training examples in a table, with notes on what was assumed or left out."""

    table: Table
    inputs: dict[str, Column]
    targets: Column
    target_name: str
    target_cells: np.ndarray
    notes: list[str]

    @property
    def width(self) -> int:
        """The number of columns, if they have no names but their numbers. Otherwise 0."""
        names = [name for name in self.table.columns if name != INDEX or name in self.inputs]
        return len(names) if names == counted(len(names)) and self.target_name in names else 0


def _read(path: Path, options: TableOptions, **csv_options: Any) -> Table:
    with opened(path) as file:
        is_parquet = file.read(5) == b"PAR1\x15" or path.suffix.casefold() == ".parquet"
    if not is_parquet:
        return read_table(path, encoding=options.encoding, **csv_options)
    table = read_parquet(path)
    if options.header is not None or options.encoding:
        table.notes.append("--header and --encoding have no effect on a Parquet file")
    return table


def _find_column(table: Table, name: str, option: str) -> str:
    names = list(table.columns)
    if found := table.find(name):
        return found
    if name.removeprefix("-").isdecimal() and -len(names) <= int(name[:10]) < len(names):
        return names[int(name[:10])]
    raise DataError(f"{option} {shown(name)} is no column of {table.path}. {_list_columns(table)}")


def _list_columns(table: Table) -> str:
    names = list(table.columns)
    if not table.has_header:
        return f"It has no header, so give a number from 0 to {len(names) - 1}."
    return f"It has {', '.join(map(shown, names if len(names) < 16 else names[:7] + names[-7:]))}."


def read_examples(path: Path, target: str | None, options: TableOptions) -> Examples:
    table = _read(
        path, options, header=options.header, expected=[target] if target else _TARGET_NAMES
    )
    name = target and _find_column(table, target, "--target")
    text = {_find_column(table, each, "--text") for each in options.text}
    text |= {each for each, numeric in table.is_numeric.items() if not numeric}
    ignored = {_find_column(table, each, "--ignore") for each in options.ignore} - {name}
    kept = {_find_column(table, each, "--keep") for each in options.keep}
    used = [each for each in table.columns if each not in ignored]
    count, last_line = len(table.lines), table.lines[-1]
    may_have_totals = count > 1 and not table.is_numeric
    if may_have_totals and any(_is_labelled_total(table.columns[each]) for each in used):
        table.columns = {each: cells[:-1] for each, cells in table.columns.items()}
        table.lines, may_have_totals = table.lines[:-1], False
    columns = parse_columns(table, used, text=dict.fromkeys(text, ("",)), decimal=options.decimal)
    notes, rows = list(table.notes), np.arange(len(table.lines))
    if may_have_totals and _ends_in_sums(columns):
        rows = rows[:-1]
        columns = {key: column[rows] for key, column in columns.items()}
    if len(rows) < count:
        notes.append(f"left out row {last_line}, which holds totals")
    if not name:
        name = _guess_target(table, columns)
    if (lacking := missing(columns[name])).any():
        notes.append(_note_on_missing_targets(table, name, rows[lacking]))
        columns = {key: column[~lacking] for key, column in columns.items()}
        rows = rows[~lacking]
    targets = columns.pop(name)
    notes += _remove_row_numbers(columns, targets, rows, kept)
    if not columns:
        raise DataError(f"{table.path} has no column beside {shown(name)} to learn from.")
    return Examples(table, columns, targets, name, table.columns[name][rows], notes)


def _note_on_missing_targets(table: Table, name: str, rows: np.ndarray) -> str:
    word = next(filter(None, table.columns[name][rows].tolist()), None)
    return (
        f"left out {len(rows):,} row{'s' * (len(rows) > 1)} with a missing target, "
        f"first row {table.lines[rows[0]]}"
        + (f". If {shown(word)} is a class, pass --text {shown(name)}" if word else "")
    )


def _remove_row_numbers(
    columns: dict[str, Column], targets: Column, rows: np.ndarray, kept: set[str]
) -> list[str]:
    """Rows are often sorted by the target, so a row number would leak it to the model.

    A column is removed if its name says that it numbers the rows, or if it counts them in a table
    that is grouped by class. Another that rises with a sorted target only gets a note.
    """
    values = targets.codes if isinstance(targets, Categories) else targets
    steps = np.diff(values)
    runs = np.count_nonzero(steps) + 1
    is_grouped = 1 < runs <= len(values) / 4 and runs == len(np.unique(values))
    is_sorted = is_grouped or (len(values) > 8 and ((steps >= 0).all() or (steps <= 0).all()))
    notes = []
    for name, column in list(columns.items()):
        if name in kept or isinstance(column, Categories):
            continue
        filled = ~np.isnan(column)
        numbers = column[filled]
        if len(numbers) <= len(column) / 2 or (numbers != np.round(numbers)).any():
            continue
        is_named = _IDENTIFIER.fullmatch(name) and len(np.unique(numbers)) == len(numbers)
        counts_rows = any((numbers == rows[filled] + first).all() for first in (0, 1))
        if is_named or (counts_rows and is_grouped and len(columns) > 1):
            notes.append(f"left out {shown(name)}, which only numbers the rows. --keep keeps it")
            del columns[name]
        elif is_sorted and abs(np.sign(np.diff(numbers)).sum()) == len(numbers) - 1:
            notes.append(
                f"the rows are sorted by both {shown(name)} and the target. If it only numbers "
                f"them, the test score is too good: pass --ignore {shown(name)}"
            )
    return notes


def _is_labelled_total(cells: np.ndarray) -> bool:
    return bool(_TOTAL.fullmatch(folded(cells[-1]))) and cells[-1] not in cells[:-1]


def _ends_in_sums(columns: dict[str, Column]) -> bool:
    """Whether most numbers of the last row are the sums of their columns."""
    sums = []
    for column in columns.values():
        if not isinstance(column, Categories) and not np.isnan(column[-1]):
            above = np.nan_to_num(column[:-1])
            # The tolerance is for cells that were rounded when the file was saved.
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
            f"Say which column of {table.path} to predict, with --target. {_list_columns(table)}"
        )
    return found[0]


def read_new_rows(
    path: Path, encoder: Any, options: TableOptions, target: Any, exact_width: bool
) -> tuple[dict[str, Column], list[str]]:
    """Read the columns that a trained model's encoder needs. Returns them with any notes."""
    wanted = [column["name"] for column in encoder.columns]
    header = not encoder.numbered if options.header is None else options.header
    table = _read(path, options, header=header, expected=wanted, every_row=True)
    if encoder.numbered and options.header is None and not table.has_header:
        take_header(table, encoder)
    if encoder.width:
        name_columns(table, encoder, target, exact_width)
    found = {column["name"]: table.find(column["name"]) or "" for column in encoder.used}
    # Of two names that differ only in letter case, neither stands in for the other.
    taken = {"", *wanted}
    if lacking := [name for name, column in found.items() if column != name and column in taken]:
        raise DataError(
            f"{path} lacks the column {', '.join(map(shown, lacking[:8]))}. {_list_columns(table)}"
        )
    # A word such as NA is a missing cell unless it was a category in training.
    text = {
        found[spec["name"]]: MISSING - set(map(folded, spec["categories"]))
        for spec in encoder.used
        if "categories" in spec
    }
    names = list(found.values())
    columns = parse_columns(
        table,
        names,
        text=text,
        numbers=set(names) - set(text),
        decimal=options.decimal,
        default_mark=encoder.decimal,
    )
    for name, column in found.items():
        _require_unit(table, column, columns[column], encoder.units.get(name, ""))
    return {name: columns[column] for name, column in found.items()}, table.notes


def _require_unit(table: Table, name: str, column: Column, trained: str) -> None:
    """New rows may omit a currency but not a %, as 35% could then be written 35 or 0.35."""
    unit = table.units.get(name, "")
    clash = unit != trained and ((unit and trained) or "%" in unit + trained)
    if clash and not isinstance(column, Categories) and (filled := abs(column) > 0).any():
        row = int(np.argmax(filled))
        raise table.error(
            name,
            row,
            f"{shown(table.columns[name][row])} is not written as the training rows were, "
            f"which had {trained or 'no %'}. Write the column in the same way.",
        )
