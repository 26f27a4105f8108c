"""Choosing a table's inputs and target for training, and matching new rows to them."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ferrax.data.files import DataError, shown
from ferrax.data.tabular._cells import folded
from ferrax.data.tabular._columns import Categories, Column, missing, parse_columns
from ferrax.data.tabular._csv import Table, read_table

_TARGET_NAMES = ("label", "labels", "target", "class", "y")
_IDENTIFIER = re.compile(r"(?i:unnamed: 0|index|row|(.*[ _.-])?id)|.*[a-z]I[Dd]")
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


class Examples(NamedTuple):
    """The training examples in a table, with notes on what was assumed or left out."""

    table: Table
    inputs: dict[str, Column]
    targets: Column
    target_name: str
    notes: list[str]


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
    expected = [target] if target else _TARGET_NAMES
    table = read_table(path, header=options.header, expected=expected, encoding=options.encoding)
    name = target and _find_column(table, target, "--target")
    text = {_find_column(table, each, "--text") for each in options.text}
    ignored = {_find_column(table, each, "--ignore") for each in options.ignore} - {name}
    columns = parse_columns(
        table, [n for n in table.columns if n not in ignored], text=text, decimal=options.decimal
    )
    notes = list(table.notes)
    if len(table.lines) > 1 and _ends_in_totals(columns):
        notes.append(f"left out row {table.lines[-1]}, which holds totals")
        columns = {key: column[np.arange(len(table.lines) - 1)] for key, column in columns.items()}
    if not name:
        name = _guess_target(table, columns)
    targets = columns.pop(name)
    for each, column in list(columns.items()):
        # Rows are often sorted by the target, so a row number would leak it to the model.
        if _IDENTIFIER.fullmatch(each) and _is_row_identifier(column):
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
        columns = {key: column[~lacking] for key, column in columns.items()}
        targets = targets[~lacking]
    return Examples(table, columns, targets, name, notes)


def _is_row_identifier(column: Column) -> bool:
    if isinstance(column, Categories):
        return False
    return bool((column == np.round(column)).all()) and len(np.unique(column)) == len(column)


def _ends_in_totals(columns: dict[str, Column]) -> bool:
    """Whether only the last row is labelled as a total, or most of its numbers are column sums."""
    sums = []
    for column in columns.values():
        if isinstance(column, Categories):
            last = column.codes[-1]
            named = last >= 0 and _TOTAL.fullmatch(folded(column.names[last]))
            if named and last not in column.codes[:-1]:
                return True
        elif not np.isnan(column[-1]):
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
    path: Path, encoder: Any, options: TableOptions
) -> tuple[dict[str, Column], list[str]]:
    """Read the columns that a trained model's encoder needs. Returns them with any notes."""
    wanted = [column["name"] for column in encoder.columns]
    header = not encoder.numbered if options.header is None else options.header
    table = read_table(path, header=header, expected=wanted, encoding=options.encoding)
    if encoder.numbered and len(table.columns) == len(wanted):  # there is no target column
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
            f"{path} lacks the column {', '.join(map(shown, lacking[:8]))}. {_list_columns(table)}"
        )
    text = {found[column["name"]] for column in encoder.used if "categories" in column}
    names = list(found.values())
    columns = parse_columns(
        table,
        names,
        text=text,
        numbers=set(names) - text,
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
