"""Converting columns of text to numbers or categories. An ambiguous cell is an error."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterable

import numpy as np

from ferrax.data.files import shown
from ferrax.data.tabular._cells import LARGEST, MISSING, Number, as_number, is_missing
from ferrax.data.tabular._csv import Table

_NOT_PLAIN = re.compile(r"[^-+.0-9eE\n]")
_GROUPED = re.compile(r"^[-+]?[1-9]\d{0,2}\.\d{3}$", re.MULTILINE)
_POINT = re.compile(r"\.(?!\d{3}$)|(?:\d{4}|^[-+]?0?)\.", re.MULTILINE)


@dataclasses.dataclass
class Categories:
    """A column of text. `codes` index `names`, in order of first use. A missing cell has -1."""

    codes: np.ndarray
    names: list[str]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray) -> "Categories":
        return Categories(self.codes[rows], self.names)


Column = np.ndarray | Categories  # numbers have NaN where they are missing


def categories(cells: Iterable[str]) -> Categories:
    index: dict[str, int] = {}
    codes = np.fromiter((index.setdefault(cell, len(index)) for cell in cells), np.int64)
    present = np.array([not is_missing(name) for name in index], bool)
    renumbered = np.where(present, np.cumsum(present) - 1, -1)
    return Categories(renumbered[codes], [name for name in index if not is_missing(name)])


def missing(column: Column) -> np.ndarray:
    return column.codes < 0 if isinstance(column, Categories) else np.isnan(column)


class _ColumnParser:
    """Parses one column as far as is possible before the file's decimal mark is known.

    Attributes:
        marks: Maps a decimal mark to the first row whose cell is a number only with that mark.
    """

    def __init__(self, table: Table, name: str, numeric: bool | None) -> None:
        self._table, self._name = table, name
        self.marks: dict[str, int] = {}
        self._plain: np.ndarray | None = None
        self._numbers: list[Number] | None = None
        if numeric is False or not self._read_plain():
            self._text = categories(table.columns[name].tolist())
            if numeric is not False:
                self._read_each(bool(numeric))

    def _read_plain(self) -> bool:
        """The fast path, for columns of plain numbers and missing cells. False for any other."""
        cells = self._table.columns[self._name].tolist()
        text = "\n".join(cells)
        if _NOT_PLAIN.search(text):
            cells = ["" if cell.casefold() in MISSING else cell for cell in cells]
            text = "\n".join(cells)
        if _NOT_PLAIN.search(text):
            return False
        point = _POINT.search(text)
        if point is None and _GROUPED.search(text):
            return False  # the other columns decide whether 1.234 has a decimal point
        with contextlib.suppress(ValueError):
            self._plain = np.array([float(cell or "nan") for cell in cells])
            if point:
                self.marks["."] = text.count("\n", 0, point.start())
        return self._plain is not None

    def _row_of(self, code: int) -> int:
        return int(np.argmax(self._text.codes == code))

    def _error(self, code: int, text: str) -> Exception:
        return self._table.error(
            self._name, self._row_of(code), f"{shown(self._text.names[code])} {text}"
        )

    def _read_each(self, required: bool) -> None:
        numbers = [as_number(name) for name in self._text.names]
        counts = np.bincount(self._text.codes + 1, minlength=len(numbers) + 1)[1:]
        words = [code for code, number in enumerate(numbers) if number is None]
        # A few words among many different numbers are placeholders, however common they are.
        placeholder = len(numbers) - len(words) >= 5 * len(words)
        if words and not (required or placeholder) and counts[words].sum() > counts.sum() / 2:
            return
        if words:
            fix = (
                "" if required else f", or read the column as text with --text {shown(self._name)}"
            )
            raise self._error(
                words[0], f"stands in a column of numbers. Correct or empty the cell{fix}."
            )
        self._numbers = [number for number in numbers if number]
        unit = next((number.unit for number in self._numbers if number.unit), "")
        if unit:
            self._table.units[self._name] = unit
        for code, number in enumerate(self._numbers):
            if number.unit != unit and any(number.values.values()):
                raise self._error(code, f"is not in {unit}, as other cells are. Use one unit.")
            if len(number.values) == 1 and (mark := next(iter(number.values))) not in self.marks:
                self.marks[mark] = self._row_of(code)

    def column(self, decimal: str | None, default_mark: str | None) -> Column:
        """`decimal` is the user's decimal mark, and `default_mark` the one the file suggests."""
        table, name = self._table, self._name
        marks = {decimal: -1, **self.marks} if decimal else self.marks
        if len(marks) > 1:
            row = max(marks.values())
            cell = shown(table.columns[name][row])
            raise table.error(name, row, f"{cell} has another decimal mark than the rest. Use one.")
        if self._plain is not None:
            values = self._plain
        elif self._numbers is None:
            return self._text
        else:
            mark = next(iter(marks), default_mark)
            known = [self._value(code, n, mark) for code, n in enumerate(self._numbers)]
            values = np.array([*known, np.nan])[self._text.codes]
        if (huge := np.abs(values) > LARGEST).any():
            row = int(np.argmax(huge))
            raise table.error(
                name, row, f"{shown(table.columns[name][row])} is past {LARGEST}, the limit."
            )
        return values

    def _value(self, code: int, number: Number, mark: str | None) -> float:
        candidates = sorted(set(number.values.values()), key=abs)
        if mark is None and len(candidates) > 1:
            # No cell shows the decimal mark, so accept only the usual one for this delimiter.
            mark = "," if self._table.delimiter == ";" else "."
            if mark not in self._text.names[code]:
                options = f"{candidates[0]:g} or {candidates[1]:g}"
                raise self._error(code, f"could be {options}. Pass --decimal ',' or --decimal '.'.")
        return number.values[mark] if mark else candidates[0]


def parse_columns(
    table: Table,
    names: Iterable[str],
    *,
    text: Collection[str] = (),
    numbers: Collection[str] = (),
    decimal: str | None = None,
    default_mark: str | None = None,
) -> dict[str, Column]:
    """Convert the named columns to numbers or categories.

    A column that is at least half numbers must be all numbers. `decimal` is the decimal mark that
    the user gave, and `default_mark` is used if no cell shows which one the file has.
    """
    parsers = {
        name: _ColumnParser(table, name, False if name in text else name in numbers or None)
        for name in names
    }
    marks = {mark for parser in parsers.values() for mark in parser.marks}
    default_mark = marks.pop() if len(marks) == 1 else default_mark
    table.decimal = decimal or default_mark
    return {name: parser.column(decimal, default_mark) for name, parser in parsers.items()}
