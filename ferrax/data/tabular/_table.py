"""A table as columns of text, whichever format it was read from."""

import dataclasses
from pathlib import Path

import numpy as np

from ferrax.data.files import DataError, shown
from ferrax.data.tabular._cells import folded

MOST_CELLS, MOST_COLUMNS, MOST_ROWS = 10**8, 10**5, 2 * 10**7
INDEX = "Unnamed: 0"  # the name of a first column that has none, as the index of pandas
NO_HEADER = "no header, so columns are numbered from 0"


@dataclasses.dataclass
class Table:
    """Columns of text, without surrounding spaces.

    Attributes:
        columns: Cells by column name. Without a header, the names are "0", "1" and so on.
        lines: The line of the file on which each row starts, from 1.
        notes: What was assumed or skipped, for the user.
        width: The number of cells in a row, including columns that are entirely empty.
        is_numeric: For a format with types, whether each column holds numbers.
        decimal: The table's decimal mark, which `parse_columns` sets.
        units: The % or currency sign of each column that has one, also set by `parse_columns`.
    """

    path: Path
    columns: dict[str, np.ndarray]
    lines: np.ndarray
    delimiter: str
    has_header: bool
    notes: list[str]
    width: int
    is_numeric: dict[str, bool] = dataclasses.field(default_factory=dict)
    decimal: str | None = None
    units: dict[str, str] = dataclasses.field(default_factory=dict)

    def find(self, name: str) -> str | None:
        """The column of this name, in any letter case."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if folded(column) == folded(name)]
        if len(alike) > 1:
            raise DataError(
                f"{shown(name)} could be {' or '.join(map(shown, alike))}. Spell it as one."
            )
        return alike[0] if alike else None

    def error(self, column: str, row: int, text: str) -> DataError:
        return DataError(f"{self.path}, row {self.lines[row]}, column {shown(column)}: {text}")
