"""Matplotlib, which is optional and imported late."""

from typing import Any


def new_grid(rows: int, columns: int, size: tuple[float, float]) -> tuple[Any, Any]:
    """A figure, and its `(rows, columns)` array of panels, each of `size` inches."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("Plots need Matplotlib. Run: pip install matplotlib") from None
    inches = size[0] * columns, size[1] * rows
    figure, panels = pyplot.subplots(
        rows, columns, figsize=inches, squeeze=False, layout="constrained"
    )
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)  # a notebook would show it twice: as the result, and as an open figure
    return figure, panels
