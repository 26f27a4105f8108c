"""Tables for a terminal and a notebook. Names that users chose stay text in both."""

import dataclasses
import io
import shutil
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ferrax._util.text import escaped, printable


def size(count: float) -> str:
    """A number of bytes, as `1.5 MiB`."""
    return _scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def amount(count: float) -> str:
    """A count, as `1.5 M`."""
    return _scaled(count, 1000, ["", "k", "M", "G", "T", "P"])


def _scaled(count: float, step: int, units: Sequence[str]) -> str:
    power = 0
    while count >= step and power < len(units) - 1:
        count, power = count / step, power + 1
    return f"{count:.{1 if power else 0}f} {units[power]}".strip()


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of text whose last `numbers` columns align right, and lines to go under them."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: int
    notes: Sequence[str]

    def _alignments(self) -> list[str]:
        return ["left"] * (len(self.header) - self.numbers) + ["right"] * self.numbers

    def text(self) -> str:
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for name, side in zip(self.header, self._alignments(), strict=True):
            right = side == "right"
            table.add_column(
                name, justify="right" if right else "left", overflow="fold", no_wrap=right
            )
        for row in self.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        out, width = io.StringIO(), max(shutil.get_terminal_size((120, 24)).columns, 60)
        Console(file=out, width=width, color_system=None, force_jupyter=False).print(table)
        lines = [line.rstrip().replace("─", "-") for line in out.getvalue().splitlines()]
        return "\n".join([*lines, "", *map(printable, self.notes)])

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            styles = {"left": "text-align:left", "right": "text-align:right;white-space:nowrap"}
            pairs = zip(cells, self._alignments(), strict=True)
            inner = (
                f'<{tag} style="padding:1px 8px;{styles[side]}">{escaped(c)}</{tag}>'
                for c, side in pairs
            )
            return f"<tr>{''.join(inner)}</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        notes = "<br>".join(map(escaped, self.notes))
        head = row("th", self.header)
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{notes}</p>"
