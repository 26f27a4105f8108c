"""What the commands share for printing."""

import sys
from typing import TYPE_CHECKING

from ferrax._util.text import printable

if TYPE_CHECKING:
    from rich.console import Console

STYLES = {"pass": "green", "fragile": "yellow", "wrong": "bold red", "inconclusive": "magenta"}


class BadInput(Exception):
    """The user's arguments cannot be used. The command prints this on one line and exits 2."""


def described(error: Exception) -> str:
    """An error's message, without the number that the system gives it."""
    if not (isinstance(error, OSError) and error.strerror):
        return str(error)
    return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def console(stderr: bool = False) -> "Console":
    """A console that reads no markup in users' text, and does not wrap lines in a file."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 400
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)
