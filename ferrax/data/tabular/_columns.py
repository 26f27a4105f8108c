"""Converting columns of text to numbers or categories. An ambiguous cell is an error."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from ferrax.data.files import shown
from ferrax.data.tabular._cells import LARGEST, MISSING, Number, as_number
from ferrax.data.tabular._table import Table

_NOT_PLAIN = re.compile(r"[^-+.0-9eE\n]")
_GROUPED = re.compile(r"^[-+]?[1-9]\d{0,2}\.\d{3}$", re.MULTILINE)
_POINT = re.compile(r"\.(?!\d{3}$)|(?:\d{4}|^[-+]?0?)\.", re.MULTILINE)
_NO_BREAK_SPACES = str.maketrans("\xa0\u202f\u2007", "   ")
_CODE = re.compile(r"[^\W\d].*\d|\d[-/]\d|\d[A-Z]$")  # such as PC 17599, 12-345 and 221B
_USUAL_MARK = {",": ".", ";": ","}  # by delimiter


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


def categories(cells: Iterable[str], missing_words: Collection[str] = MISSING) -> Categories:
    """`missing_words` are in lower case. A no-break space is read as a space."""
    index: dict[str, int] = {}
    codes = np.fromiter((index.setdefault(cell, len(index)) for cell in cells), np.int64)
    names: dict[str, int] = {}
    renumbered = [
        -1
        if cell.strip().casefold() in missing_words
        else names.setdefault(cell.translate(_NO_BREAK_SPACES), len(names))
        for cell in index
    ]
    return Categories(np.array(renumbered, np.int64)[codes], list(names))


def missing(column: Column) -> np.ndarray:
    return column.codes < 0 if isinstance(column, Categories) else np.isnan(column)


class _ColumnParser:
    """Parses one column as far as is possible before the file's decimal mark is known.

    Attributes:
        marks: Maps a decimal mark to the first row whose cell is a number only with that mark.
        guess: The first cell whose value depends on a guess of the decimal mark, with that value.
    """

    def __init__(
        self, table: Table, name: str, numeric: bool | None, missing_words: Collection[str]
    ) -> None:
        self._table, self._name = table, name
        self.marks: dict[str, int] = {}
        self.guess: tuple[str, float] | None = None
        self._plain: np.ndarray | None = None
        self._numbers: list[Number] | None = None
        if numeric is not False and table.is_numeric.get(name):
            self._plain = np.array([float(cell or "nan") for cell in table.columns[name].tolist()])
        elif numeric is False or not self._read_plain():
            self._text = categories(table.columns[name].tolist(), missing_words)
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
        if not required and _are_codes(self._text.names, counts, words):
            example = shown(self._text.names[words[0]])
            self._table.notes.append(
                f"read {shown(self._name)} as text, as it has codes such as {example}"
            )
            return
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
            raise table.error(
                name,
                row,
                f"{cell} has another decimal mark than the rest. Use one, or train with "
                f"--text {shown(name)} if the column does not hold numbers.",
            )
        if self._plain is not None:
            values = self._plain
        elif self._numbers is None:
            return self._text
        else:
            mark = next(iter(marks), None)
            known = [
                self._value(code, number, mark, default_mark)
                for code, number in enumerate(self._numbers)
            ]
            values = np.array([*known, np.nan])[self._text.codes]
        if (huge := np.abs(values) > LARGEST).any():
            row = int(np.argmax(huge))
            raise table.error(
                name, row, f"{shown(table.columns[name][row])} is past {LARGEST}, the limit."
            )
        return values

    def _value(self, code: int, number: Number, mark: str | None, hint: str | None) -> float:
        """`mark` is the decimal mark of this column, and `hint` the one that is used elsewhere."""
        cell, table = self._text.names[code], self._table
        readings = sorted(set(number.values.values()), key=abs)
        usual = _USUAL_MARK.get(table.delimiter)
        if len(readings) == 1:
            # Between commas, "1,2" is as likely to be a list as a number.
            is_guess = "." not in number.values and table.delimiter == ","
            value = readings[0]
        else:
            chosen = mark or hint or usual or "."
            # Only the column itself, or a hint that the delimiter does not contradict, is reason
            # enough to multiply a number by 1,000.
            is_backed = mark or (hint and usual in (None, hint) and table.width > 1)
            if chosen not in cell and not is_backed:
                options = f"{readings[0]:g} or {readings[1]:g}"
                raise self._error(code, f"could be {options}. Pass --decimal ',' or --decimal '.'.")
            is_guess = not (chosen == "." and "." in cell)
            value = number.values[chosen]
        if is_guess and self.guess is None:
            self.guess = cell, value
        return value


def _are_codes(names: list[str], counts: np.ndarray, words: list[int]) -> bool:
    """Whether whole numbers stand among several codes, which are too common to be typos."""
    codes = [code for code in words if _CODE.search(names[code])]
    if len(codes) < 3 or not counts.sum() / 10 <= counts[codes].sum() <= counts.sum() / 2:
        return False
    return all(names[code].isalnum() for code in set(range(len(names))) - set(words))


def parse_columns(
    table: Table,
    names: Iterable[str],
    *,
    text: Mapping[str, Collection[str]],
    numbers: Collection[str] = (),
    decimal: str | None = None,
    default_mark: str | None = None,
) -> dict[str, Column]:
    """Convert the named columns to numbers or categories.

    Args:
        table: Its notes get each guess that was made.
        names: A column that is at least half numbers must be all numbers, unless it has codes.
        text: The columns to read as categories, each with the words that mean a missing cell.
        numbers: The columns that must be numbers.
        decimal: The decimal mark that the user gave.
        default_mark: The mark to use if no cell shows which one the file has.
    """
    parsers = {
        name: _ColumnParser(
            table, name, False if name in text else name in numbers or None, text.get(name, MISSING)
        )
        for name in names
    }
    marks = {mark for parser in parsers.values() for mark in parser.marks}
    if marks:
        default_mark = marks.pop() if len(marks) == 1 else None
    table.decimal = decimal or default_mark
    columns = {name: parser.column(decimal, default_mark) for name, parser in parsers.items()}
    guesses = [
        f"{shown(parser.guess[0])} in {shown(name)} as {parser.guess[1]:.15g}"
        for name, parser in parsers.items()
        if parser.guess and not decimal
    ]
    if guesses:
        table.notes.append(
            f"read {', '.join(guesses[:6])}{', ...' * (len(guesses) > 6)}, and so on. "
            "If that is wrong, pass --decimal, or train with --text"
        )
    return columns
