"""Matching new rows to a model whose columns have numbers for names.

Such rows have every column of the training table or only the inputs, and pandas may have put its
own numbers above them and its index before them. A column in the wrong place still looks like
data, so a layout with two readings is refused.
"""

import math
from typing import Any

import numpy as np

from ferrax.data.files import DataError, shown
from ferrax.data.tabular._cells import as_number, folded, is_missing
from ferrax.data.tabular._header import are_column_numbers, counted, is_whole, unclear_header
from ferrax.data.tabular._table import INDEX, NO_HEADER, Table

_SAMPLE_ROWS = 200
_STANDARD_ERRORS = 4  # a column's mean lies further from its feature's in 1 of 16,000 samples


def take_header(table: Table, encoder: Any) -> None:
    """If pandas wrote the first row of a table that was read without a header, make it one."""
    head = (column[:_SAMPLE_ROWS].tolist() for column in table.columns.values())
    first, *below = map(list, zip(*head, strict=True)) if table.columns else [[]]
    names = first[1:] if first[:1] == [""] else first
    if not (below and names and all(map(is_whole, names))):
        return
    numbers = [*map(int, names)]
    after_a_drop = (  # as in frame.drop(columns=target)
        numbers == sorted({*numbers})
        and numbers[-1] <= encoder.width
        and {spec["name"] for spec in encoder.used} <= {*names}
        and len(names) >= len(encoder.columns)
    )
    if names != counted(len(names)) and not after_a_drop:
        if _may_be_moved_numbers(first, below, encoder):
            raise unclear_header(table.path, table.lines[0])
        return
    if not are_column_numbers(first, below):
        raise unclear_header(table.path, table.lines[0])
    columns = zip(first, table.columns.values(), strict=True)
    table.columns = {name or INDEX: cells[1:] for name, cells in columns}
    table.notes[table.notes.index(NO_HEADER)] = f"read row {table.lines[0]} as the columns' numbers"
    table.lines, table.has_header = table.lines[1:], True


def _may_be_moved_numbers(first: list[str], below: list[list[str]], encoder: Any) -> bool:
    """Whether a row is the columns' numbers, reordered or shifted, and would be strange as data."""
    names, small = [*filter(None, first)], {*counted(encoder.width + 1)}
    is_shifted = len(names) > 2 and bool((np.diff([*map(int, names)]) == 1).all())
    if not (is_shifted or 1 < len(names) == len(small & {*names})):
        return False
    return are_column_numbers(first, below, small) or not all(
        any(_fits(np.array([name]), spec) for name in names) for spec in encoder.used
    )


def name_columns(table: Table, encoder: Any, target: Any, exact_width: bool) -> None:
    """Give the table's columns the numbers that they had in training."""
    wanted = [spec["name"] for spec in encoder.columns]
    if table.has_header and next(iter(table.columns)) == INDEX:
        del table.columns[INDEX]
    names = list(table.columns)
    if names != counted(len(names)) and (not encoder.numbered or all(map(is_whole, names))):
        return  # they say which columns they are
    if len(names) == len(wanted):  # there is no target column
        if not table.has_header and table.width == encoder.width > len(wanted) and wanted != names:
            raise DataError(
                f"{table.path} has an empty column at one end, so its first could be the target or "
                "a feature. Remove the target, or write NA in the empty cells."
            )
        table.columns = dict(zip(wanted, table.columns.values(), strict=True))
    elif len(names) != encoder.width:
        raise DataError(
            f"{table.path} has {len(names)} columns, and the model needs {len(wanted)}, "
            f"or {encoder.width} with the target"
            + " and those that training left out" * (encoder.width > len(wanted) + 1)
            + "."
        )
    elif target is not None and names == counted(len(names)):
        _require_target_in_place(table, encoder, target, exact_width)


def _require_target_in_place(table: Table, encoder: Any, target: Any, exact_width: bool) -> None:
    """Rows without the target are as wide as the training table if they have one other column."""

    def fits(spec: dict[str, Any], shift: int = 0) -> bool:
        return _fits(table.columns[str(int(spec["name"]) + shift)], spec)

    place, cells = int(target.name), table.columns[target.name]
    holds_targets = (
        _holds_classes(cells, target.classes)
        if target.classes
        else _fits(cells, {"mean": target.mean, "scale": target.scale})
    )
    wanted = [spec["name"] for spec in encoder.columns]
    fix = (
        f"Give only the model's {len(wanted)} inputs, which were the columns "
        f"{', '.join(wanted if len(wanted) < 9 else [*wanted[:6], '...', wanted[-1]])}."
    )
    first = table.columns["0"].tolist()
    before = [spec for spec in encoder.used if int(spec["name"]) < place]
    is_index = not table.has_header and len({*first}) == len(first) and all(map(is_whole, first))
    if is_index and not holds_targets and sum(fits(x, 1) - fits(x) for x in before) > 0:
        raise DataError(
            f"{table.path} seems to start with an index, and its column {shown(target.name)} does "
            f"not hold the target. {fix}"
        )
    after = [spec for spec in encoder.used if int(spec["name"]) > place]
    if exact_width or not after:
        return
    votes = [fits(spec) - fits(spec, -1) for spec in after]
    if not (holds_targets and votes.count(1) > 2 * votes.count(-1)):
        raise DataError(
            f"{table.path} could have the target in column {place}, or lack it and end in a column "
            f"that training ignored. A model in format 1 does not record which. {fix}"
        )


def _filled(cells: np.ndarray) -> list[str]:
    return [cell for cell in cells[:_SAMPLE_ROWS].tolist() if not is_missing(cell)]


def _value(cell: str) -> float | str:
    number = as_number(cell)
    return next(iter(number.values.values())) if number else folded(cell)


def _holds_classes(cells: np.ndarray, classes: list[Any]) -> bool:
    return {*map(_value, _filled(cells))} <= {_value(str(name)) for name in classes}


def _fits(cells: np.ndarray, spec: dict[str, Any]) -> bool:
    """Whether the cells could be a sample of a training column."""
    values = [*map(_value, _filled(cells))]
    if "categories" in spec:
        known = {*map(_value, spec["categories"])}
        return 2 * sum(value in known for value in values) >= len(values)
    numbers = [value for value in values if isinstance(value, float)]
    distance = abs(sum(numbers) - len(numbers) * spec["mean"])
    limit = _STANDARD_ERRORS * spec["scale"] * math.sqrt(len(numbers))
    return len(numbers) == len(values) and bool(distance <= limit)
