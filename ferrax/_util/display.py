"""Where progress is shown: in a notebook, in a terminal or in a log."""

import html
import sys
from typing import Any, Literal

from rich.console import Console


def destination(console: Console) -> Literal["notebook", "terminal", "log"]:
    """What kind of display suits this process, given a console on standard error."""
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if hasattr(shell, "kernel"):
        return "notebook"
    return "terminal" if console.is_interactive and console.file.isatty() else "log"


class NotebookBar:
    """Updates one output in place, so that a saved notebook holds only the final state."""

    _handle: Any = None

    def draw(self, text: str, done: float, total: float) -> None:
        bar = f'<progress value="{done:.4g}" max="{total}"></progress>'
        code = f'<code style="white-space:pre-wrap">{html.escape(text)}</code>'
        bundle = {"text/plain": text, "text/html": f"{bar} {code}"}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def erase(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": "", "text/html": ""}, raw=True)
