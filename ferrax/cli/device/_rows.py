"""One line of the report on a device."""

import dataclasses
import math
from collections.abc import Iterator

from ferrax._util.text import hiding_paths
from ferrax.cli._output import one_line

PASS, FAIL, NOT_RUN = "pass", "FAIL", "not run"
_LONGEST = 500  # characters of a message; a compiler's may hold the whole program


@dataclasses.dataclass(frozen=True)
class Row:
    """`error` and `limit` are `None` where nothing finite was measured."""

    name: str
    result: str
    detail: str = ""
    error: float | None = None
    limit: float | None = None


def measured(name: str, error: float, limit: float, detail: str) -> Row:
    if not math.isfinite(error):
        return Row(name, FAIL, f"not finite: {detail}", None, float(limit))
    return Row(name, PASS if error <= limit else FAIL, detail, float(error), float(limit))


def or_failure(name: str, rows: Iterator[Row]) -> Iterator[Row]:
    """The rows, which end in a failed one of this name if making them raises."""
    try:
        yield from rows
    except Exception as error:
        yield Row(name, FAIL, without_paths(f"{type(error).__name__}: {error}"))


def without_paths(text: str) -> str:
    """A message as one line for a public report."""
    return one_line(hiding_paths(text))[:_LONGEST]
