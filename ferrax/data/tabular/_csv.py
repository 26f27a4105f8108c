"""Reading a CSV or TSV file into columns of text. The `csv` module does the parsing."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import charset_normalizer
import numpy as np

from ferrax._util.files import PathLike
from ferrax.data.files import DataError, opened, shown
from ferrax.data.tabular._cells import TEXT, folded, is_missing, is_number
from ferrax.data.tabular._header import Row, count_filled, first_table_row, has_header
from ferrax.data.tabular._table import MOST_CELLS, MOST_COLUMNS, MOST_ROWS, NO_HEADER, Table

LONGEST_LINE = 2**22
_SAMPLE_LINES = 200  # these decide the delimiter and the header
_CHUNK_CELLS = 2**16  # the most that are held as Python strings at one time
# The encodings that are detected, by preference. "utf_16" and "utf_32" need a byte-order mark.
_ENCODINGS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
_BINARY_FORMATS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x93NUMPY")
_QUOTED = re.compile(r'(?<![^\s,;|])"(?:[^"]++|"")*+"')


def read_table(
    path: PathLike,
    *,
    header: bool | None = None,
    expected: Collection[str] = (),
    encoding: str | None = None,
    every_row: bool = False,
) -> Table:
    """Read a CSV or TSV file, gzipped or not.

    Args:
        path: A text file whose delimiter is any of `,;|`, a tab or spaces.
        header: Whether the first row holds names. By default that is worked out.
        expected: Column names that help to recognize the header.
        encoding: The name of a Python codec. By default it is detected.
        every_row: Keep rows of empty cells, as each needs its prediction.
    """
    path = Path(path)
    with opened(path) as file:
        if file.peek().startswith(_BINARY_FORMATS):
            raise DataError(f"{path} is not text. Save it as CSV, Parquet or NPZ.")
        codec = encoding or _detected_encoding(file.read())
    if codec is None:
        raise DataError(
            f"{path} is cut short, or not UTF-8, UTF-16 or Windows-1252. "
            "Save it as UTF-8, or name its encoding with --encoding."
        )
    try:
        with opened(path) as file:
            text = io.TextIOWrapper(file, codec, newline="")
            names = set(map(folded, expected))
            table = _table(path, _lines(path, text), header, names, every_row)
    except DataError as error:
        if encoding or codec not in ("utf_16_le", "utf_16_be"):  # almost any bytes decode as these
            raise
        raise DataError(
            f"{error} If it is not UTF-16, name its encoding with --encoding."
        ) from None
    except UnicodeError:
        raise DataError(
            f"{path} is cut short, or is not {shown(codec)} text. "
            "Pass another --encoding, or save it as UTF-8."
        ) from None
    if codec == "cp1252" and not encoding:
        table.notes.append(
            "not valid UTF-8, so read as Windows-1252. If that is wrong, pass --encoding"
        )
    return table


def _detected_encoding(content: bytes) -> str | None:
    # The default threshold is for prose, and rejects a table that is dense with symbols. This one
    # still rejects UTF-16 that is read as single bytes, which scores 3 or more.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=list(_ENCODINGS), threshold=2.9, preemptive_behaviour=False
    )
    names = (name for match in matches for name in match.could_be_from_charset)
    return min(
        (name for name in names if name in _ENCODINGS), key=_ENCODINGS.__getitem__, default=None
    )


def _lines(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
        if "\0" in line:
            raise DataError(
                f"{path} is not text, or is cut short: row {number} has a NUL. "
                "Save it as CSV or NPZ, or name its encoding with --encoding."
            )
        if len(line) == LONGEST_LINE or number > MOST_ROWS:
            raise DataError(
                f"{path}, row {number}: the limits are {MOST_ROWS:,} rows of "
                f"{LONGEST_LINE:,} characters. Use part of the file."
            )
        if line != "\x1a":  # the end of a file under DOS
            yield line.removeprefix("\N{BYTE ORDER MARK}") if number == 1 else line


def _rows(path: Path, lines: Iterable[str], delimiter: str, blank: list[int]) -> Iterator[Row]:
    """The rows that are not blank, each with its first line. Rows of empty cells go to `blank`.

    In a table of one column an empty line is such a row, unless no other row follows.
    """
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    ended, width, ending = False, 0, ""
    raw: list[str] = []
    empty_lines: list[int] = []

    def recorded_lines() -> Iterator[str]:
        nonlocal ended
        for text in lines:
            raw.append(text)
            yield text
        ended = True

    reader, line = csv.reader(recorded_lines(), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            if ended:  # the file ended inside a quoted cell
                raise csv.Error
            if len(raw) > 1:  # two stray quotes would swallow the rows between them
                tight = re.sub(rf'" +(?=[{re.escape(delimiter)}\r\n]|$)', '"', "".join(raw))
                list(csv.reader([tight], delimiter=delimiter, skipinitialspace=True, strict=True))
            if any(map(str.strip, row)):
                blank += empty_lines
                empty_lines, width, ending = [], len(row), raw[-1][-1]
                yield line, row
            elif len(row) > 1 or (width == 1 and '"' in raw[0]):
                blank.append(line)
            elif width == 1 and ending + raw[0] != "\r\r\n":  # Python's csv ends so on Windows
                empty_lines.append(line)
            raw.clear()
            line = reader.line_num + 1
    except csv.Error:
        raise DataError(
            f"{path}, row {line}: a quote is never closed, or a cell is longer than "
            f"{csv.field_size_limit():,} characters. Is the file cut short?"
        ) from None


def _delimiter(sample: list[str]) -> str:
    """The delimiter that splits the most rows into the same number of cells.

    A comma loses a tie, as it may be a decimal mark.
    """
    if declared := re.fullmatch(r'"?sep=(.)"?[\r\n]*', sample[0], re.IGNORECASE):
        return declared[1]
    unquoted = _QUOTED.sub("q", "".join(sample))
    lines = [line for line in re.split(r"[\r\n]+", unquoted) if line.strip()]

    def agreement(delimiter: str | None) -> int:
        widths = collections.Counter(len(line.split(delimiter)) for line in lines)
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max("\t;|,", key=agreement)
    if agreement(best) < len(lines) / 2 < agreement(None):
        return " "
    return best if agreement(best) else ","


def _table(
    path: Path, lines: Iterator[str], header: bool | None, expected: set[str], every_row: bool
) -> Table:
    start, size = [], 0
    for line in lines:
        start.append(line)
        size += bool(line.strip())
        if size == _SAMPLE_LINES or (size > 10 and len(line) > 2**16):
            break
    if not size:
        raise DataError(f"{path} is empty.")
    top = next(filter(str.strip, start))
    alone = len(expected) == 1 and folded(top.strip('"\r\n')) in expected
    one_column = alone and not any(set(line) & set("\t;|") or line.count(",") > 1 for line in start)
    delimiter = ";" if one_column and header else _delimiter(start)
    blank: list[int] = []
    rows = _rows(path, itertools.chain(start, lines), delimiter, blank)
    sample = list(itertools.islice(rows, size))
    if not sample:
        raise DataError(f"{path} is empty.")
    if len(sample[0][1]) > MOST_COLUMNS:
        raise DataError(f"{path} has over {MOST_COLUMNS:,} columns, the limit. Save it as NPZ.")
    skipped = first_table_row(sample, expected)
    while every_row and header is False and skipped:  # a row with gaps looks like a title
        above, below = sample[skipped - 1][1], sample[skipped][1]
        is_word = not (is_number(above[0]) or is_missing(above[0]))
        if len(above) != len(below) or (is_word and is_number(sample[-1][1][0])):
            break
        skipped -= 1
    notes = [f"skipped {skipped} row{'s' * (skipped > 1)} above the table"] if skipped else []
    last_above = sample[skipped][0] if skipped else 0
    sample = sample[skipped:]
    if header is None:
        header = has_header(path, sample, expected)
    first = [cell.strip() for cell in sample[0][1]]
    width = len(first)
    if header and sample[1:]:  # a header may end in a delimiter that the rows lack
        while width > len(sample[1][1]) and not first[width - 1]:
            width -= 1
    cells, numbers = _cells(path, itertools.chain(sample[header:], rows), width)
    gaps = sorted(line for line in blank if line > (sample[0][0] if header else last_above))
    if not (len(numbers) or (every_row and gaps)):
        raise DataError(f"{path} has a header but no rows.")
    if not every_row:
        if inside := [line for line in gaps if numbers[0] < line < numbers[-1]]:
            notes.append(f"skipped rows of empty cells: {len(inside):,}, the first row {inside[0]}")
        gaps = []
    elif gaps:
        notes.append(f"predicted rows of empty cells too: {len(gaps):,}, the first row {gaps[0]}")
    if (len(numbers) + len(gaps)) * width > MOST_CELLS:
        raise _too_many_cells(path)
    places = np.searchsorted(numbers, gaps)

    columns: dict[str, np.ndarray] = {}
    for i in range(width):
        column = np.strings.strip(np.concatenate([chunk[:, i] for chunk in cells]))
        name = " ".join(first[i].split()) if header else str(len(columns))
        edge = not columns or i == width - 1
        if (not name if header else edge) and not np.strings.str_len(column).any():
            continue  # delimiters with nothing between them
        name = name or f"Unnamed: {len(columns)}"
        if name in columns:
            raise DataError(
                f"{path}, row {sample[0][0]}: two columns are named {shown(name)}. Rename one."
            )
        columns[name] = np.insert(column, places, "") if gaps else column
    if not header:
        notes.append(NO_HEADER)
    return Table(path, columns, np.insert(numbers, places, gaps), delimiter, header, notes, width)


def _cells(path: Path, rows: Iterator[Row], width: int) -> tuple[list[np.ndarray], np.ndarray]:
    chunks: list[np.ndarray] = [np.empty((0, width), TEXT)]
    lines, count = [np.empty(0, int)], 0
    while block := list(itertools.islice(rows, max(_CHUNK_CELLS // width, 256))):
        for line, row in block:
            if len(row) != width:
                if len(row) < width or count_filled(row[width:]):
                    raise DataError(
                        f"{path}, row {line}: it has {len(row)} cells, where the table has "
                        f"{width}. Look for a stray delimiter or quote, or a file cut short."
                    )
                del row[width:]
        count += len(block) * width
        if count > MOST_CELLS:
            raise _too_many_cells(path)
        chunks.append(np.array([row for _, row in block], TEXT))
        lines.append(np.array([line for line, _ in block]))
    return chunks, np.concatenate(lines)


def _too_many_cells(path: Path) -> DataError:
    return DataError(f"{path} has over {MOST_CELLS:,} cells, the limit. Use part of it.")
