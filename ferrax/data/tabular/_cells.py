"""Reading one cell of a table as a number or as a missing value."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np

TEXT = np.dtypes.StringDType()
MISSING = frozenset(["", "?", "na", "n/a", "#n/a", "nan", "null", "<na>"])

LARGEST = 1e150  # a square must fit in float64

_UNIT = (
    r"(?:[A-Z]{0,2}\$|[%¢£¥฿\u20a0-\u20c0]|kr\.?|zł|Kč"
    r"|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|SEK|NOK|DKK|PLN)?"
)
_CELL = re.compile(
    rf"(?P<before>{_UNIT}) ?(?P<sign>[-+]|(?P<bracket>\())?(?P<inner>{_UNIT}) ?"
    rf"(?P<digits>[.,]?\d[\d.,' ]*?)(?P<exponent>[eE][-+]?\d+)? ?(?P<after>{_UNIT})"
    rf"(?(bracket)\) ?(?P<last>{_UNIT}))",
    re.ASCII,
)
_TO_ASCII = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\xa0\u202f\u2009\u2019", "--   '")
# For each decimal mark, the digits may be ungrouped or in groups of three. With a point, they may
# also be in Indian groups, as in 12,34,567.
_DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ])\d{3}(\2\d{3})*|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ])\d{3}(\2\d{3})*)(,\d*)?"),
}


class Number(NamedTuple):
    """A numeric cell: its value for each decimal mark that fits it, and its % or currency sign."""

    values: dict[str, float]
    unit: str


def folded(text: str) -> str:
    """Normalize letter case, spaces and Unicode form, so that names can be compared."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in MISSING


def as_number(cell: str) -> Number | None:
    found = _CELL.fullmatch(cell.strip().translate(_TO_ASCII)) if len(cell) < 400 else None
    if found is None:
        return None
    values, sign = {}, "-" if found["bracket"] else found["sign"] or ""
    for mark, pattern in _DIGITS.items():
        if pattern.fullmatch(found["digits"]):
            digits = re.sub(rf"[^\d{mark}]", "", found["digits"]).replace(",", ".")
            values[mark] = float(sign + digits + (found["exponent"] or ""))
    unit = "".join(filter(None, found.group("before", "inner", "after", "last")))
    return Number(values, unit) if values else None


def is_number(cell: str) -> bool:
    return as_number(cell) is not None
