"""Finding where a table starts below any title, and whether its first row is a header."""

import collections
import math
from collections.abc import Set
from pathlib import Path

import numpy as np

from ferrax.data.files import DataError, shown
from ferrax.data.tabular._cells import folded, is_missing, is_number

_MOST_TITLES = 30
_RAREST_ROW = 1e-3  # the chance that data starts with the columns' numbers, below which it does not

Row = tuple[int, list[str]]  # the line on which a row starts, and its cells


def count_filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def first_table_row(rows: list[Row], expected: set[str]) -> int:
    """The index of the table's first row, below any title."""
    widths = collections.Counter(len(row) for _, row in rows)
    width = max(widths, key=lambda w: (widths[w], w))
    usual = np.median([count_filled(row) for _, row in rows if len(row) == width])

    def is_title(row: list[str]) -> bool:
        sparse = count_filled(row) <= usual / 2 or count_filled(row) < min(width, 2)
        if len(row) != width:
            return sparse or row[0].startswith("#")
        # A row of numbers is data, however much of it is missing.
        return sparse and not is_number(next(filter(str.strip, row)))

    candidates = [i for i, (_, row) in enumerate(rows[:_MOST_TITLES]) if not is_title(row)]
    for i in candidates:
        others = [rows[j] for j in candidates if j < i] + rows[i + 1 :]
        if not any(map(is_number, rows[i][1])) and _starts_with_expected_name(
            [rows[i], *others], expected
        ):
            return i
    first = candidates[0] if candidates else 0
    if any(map(is_number, rows[first][1])) and not _starts_with_expected_name(
        rows[first:], expected
    ):
        # A row with empty cells directly above the data is its header or more data, not a title.
        while first and len(above := rows[first - 1][1]) == width and count_filled(above) > 1:
            first -= 1
    return first


def _starts_with_expected_name(rows: list[Row], expected: set[str]) -> bool:
    """Whether the first row has an expected name that is not a column index or a value below."""
    first = rows[0][1]
    for i, name in enumerate(map(folded, first)):
        is_column_index = name.removeprefix("-").isdecimal() and -len(first) <= float(name) < len(
            first
        )
        if name in expected and not is_column_index:
            below = (folded(row[i]) for _, row in rows[1:] if i < len(row))
            if name not in below:
                return True
    return False


def counted(count: int) -> list[str]:
    """The names that pandas gives to columns that have none."""
    return [str(i) for i in range(count)]


def is_whole(cell: str) -> bool:
    return cell.isascii() and cell.isdecimal() and len(cell) < 19


def are_column_numbers(
    first: list[str], below: list[list[str]], alike: Set[str] = frozenset()
) -> bool:
    """Whether a first row of whole numbers is too unlike the rows below to be data.

    `alike` are the numbers that a header in no fixed order could have had in any column.
    """
    columns = [
        (name, [row[i].strip() for row in below if i < len(row) and not is_missing(row[i])])
        for i, name in enumerate(first)
        if name
    ]
    starts = [row[0].strip() for row in below]
    if not first[0] and len(columns) > 1 and len(starts) > 1 and starts == counted(len(starts)):
        return True  # an index stands before them
    fewest = 1 if len(columns) > 3 or alike else 3
    for _, cells in columns:  # of text or fractions alone
        if len(cells) >= fewest and not any(is_whole(cell.removeprefix("-")) for cell in cells):
            return True
    # The windows of a series, as in 0 1 2 and 1 2 3, have each value once in a column.
    if len(columns) < 3 or all(cells[:1] == [str(int(name) + 1)] for name, cells in columns[:2]):
        return False
    chances = (
        (sum(cell == name or cell in alike for cell in cells) + 0.5) / (len(cells) + 1)
        for name, cells in columns
    )
    return math.prod(chances) < _RAREST_ROW


def unclear_header(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, row {line}: this row could be the columns' numbers or data. "
        "Pass --header or --no-header."
    )


def has_header(path: Path, rows: list[Row], expected: set[str]) -> bool:
    (line, first), rest = rows[0], [row for _, row in rows[1:]]
    first = [cell.strip() for cell in first]
    if _starts_with_expected_name(rows, expected):
        return True
    words: list[int] = []
    numbers: list[int] = []
    repeated = False
    for i, cell in enumerate(first):
        below = [row[i].strip() for row in rest if i < len(row) and not is_missing(row[i])]
        if below and sum(map(is_number, below)) > len(below) / 2:
            if not is_missing(cell):
                (numbers if is_number(cell) else words).append(i)
        else:
            repeated |= cell in below
    names = first[1:] if first[:1] == [""] else first
    while names and not names[-1]:
        names = names[:-1]
    if len(names) > 2 and names[:-1] == counted(len(names) - 1) and not is_number(names[-1]):
        if len(names) > 3 or are_column_numbers(first[: len(names) - 1], rest):
            return True  # as pandas writes a table of which only the last column has a name
    elif len(names) > 1 and names == counted(len(names)):
        if are_column_numbers(first, rest):
            return True
        if len(first) > 2:  # a row of 0 and 1 is common in data
            raise unclear_header(path, line)
    if words and numbers:
        raise DataError(
            f"{path}, row {line}, column {words[0]}: {shown(first[words[0]])} stands among "
            "numbers, so this row could be names or data. Correct the cell, or pass --header."
        )
    return bool(words) or not (numbers or repeated)
