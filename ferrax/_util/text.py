"""Escaping users' text, so that a terminal, a browser or a spreadsheet only displays it."""

import contextlib
import html
import os
import re


def printable(text: str) -> str:
    """`text` with its control characters, line breaks included, written as escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def escaped(text: str) -> str:
    """`text` for HTML or SVG."""
    return html.escape(printable(text)).replace("$", "<tspan>$</tspan>")  # MathJax reads $...$


def csv_cell(text: str) -> str:
    """`text`, so that neither a spreadsheet nor a terminal takes it for a command."""
    text = printable(text)
    with contextlib.suppress(ValueError):
        float(text)
        return text
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def hiding_paths(text: str) -> str:
    """`text` with `<path>` for each path, as one may hold the user's name."""
    home = os.path.expanduser("~").rstrip("/\\")
    text = text.replace(home, "~") if home else text  # first, as it may have a space in it
    return re.sub(r"(?<![\w)])(?:~|[A-Za-z]:)?[/\\][^\s'\"]+", "<path>", text)


def readable(location: str) -> str:
    """A `file:line`, without the name of the temporary file from which a notebook runs a cell."""
    return re.sub(r".*ipykernel_\d+[/\\]\w+\.py:", "a notebook cell, line ", location)
