"""An SVG plot of a rule's derivative beside the true one, drawn with no plotting library."""

import dataclasses
from typing import Any

import numpy as np

from ferrax._util.text import escaped

_RULE, _TRUE = "#d9480f", "#1c7ed6"


@dataclasses.dataclass(frozen=True)
class Curves:
    """The derivative from an elementwise rule and the true one, at the values `x` of one input.

    Attributes:
        failure: The input of a finding, and the rule's derivative and the true one there.
    """

    argument: str
    x: np.ndarray
    rule: np.ndarray
    true: np.ndarray
    failure: tuple[float, float, float] | None = None


def as_svg(curves: Curves) -> str:
    """The y axis spans the 2nd to 98th percentiles, so that a pole does not flatten the rest."""
    values = np.concatenate([curves.rule, curves.true])
    values = values[np.isfinite(values)]
    if not values.size:
        return ""
    low, high = np.percentile(values, [2, 98])
    marked = [y for y in (curves.failure or ())[1:] if np.isfinite(y)]
    low, high = min([low, *marked]), max([high, *marked])
    margin = max(0.1 * (high - low), 1e-3 * abs(high)) or 0.5  # a flat line is not magnified
    low, high, first, last = low - margin, high + margin, curves.x[0], curves.x[-1]

    def across(x: Any) -> Any:
        return 60 + 400 * (x - first) / (last - first)

    def down(y: Any) -> Any:
        return 190 - 160 * (y - low) / (high - low)

    def line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
        return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" {style}/>'

    def curve(y: np.ndarray, style: str) -> str:
        xs, ys, shown = across(curves.x), down(y), (low <= y) & (y <= high)
        moves = (
            f"{'L' if i and shown[i - 1] else 'M'}{xs[i]:.1f} {ys[i]:.1f}"
            for i in np.flatnonzero(shown)
        )
        return f'<path d="{"".join(moves)}" fill="none" {style}/>'

    def text(x: float, y: float, words: str, anchor: str) -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escaped(words)}</text>'

    grid = 'stroke="#999" opacity=".3"'
    true = f'stroke="{_TRUE}" stroke-width="6" opacity=".35"'
    rule = f'stroke="{_RULE}" stroke-width="1.5"'
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="480" viewBox="0 0 480 226" '
        'style="max-width:100%" font-family="sans-serif" font-size="12" fill="currentColor" '
        'role="img" aria-label="The derivative from the rule beside the true one">',
        '<rect x="60" y="30" width="400" height="160" fill="none" stroke="#999"/>',
    ]
    for tick in _ticks(first, last):
        x = across(tick)
        parts += [line(x, 30, x, 190, grid), text(x, 205, f"{tick:g}", "middle")]
    for tick in _ticks(low, high):
        y = down(tick)
        parts += [line(60, y, 460, y, grid), text(55, y + 4, f"{tick:g}", "end")]
    parts += [curve(curves.true, true), line(60, 16, 82, 16, true)]
    parts += [curve(curves.rule, rule), line(200, 16, 222, 16, rule)]
    parts += [text(88, 20, "true derivative", "start"), text(228, 20, "the rule", "start")]
    if curves.failure:
        x = across(curves.failure[0])
        parts += [line(x, 30, x, 190, f'stroke="{_RULE}" stroke-dasharray="3 3"')]
        parts += [text(460, 20, f"fails at {curves.failure[0]:.4g}", "end")]
        parts += [
            f'<circle cx="{x:.1f}" cy="{down(y):.1f}" r="3.5" fill="{colour}"/>'
            for y, colour in zip(curves.failure[1:], (_RULE, _TRUE), strict=True)
            if np.isfinite(y)
        ]
    return "".join([*parts, text(260, 221, curves.argument, "middle"), "</svg>"])


def _ticks(low: float, high: float) -> np.ndarray:
    """At most six round numbers between `low` and `high`."""
    least = (high - low) / 5
    steps = np.array([1, 2, 5, 10, 20]) * 10 ** np.floor(np.log10(least))
    step = steps[steps >= least][0]
    return (
        np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step + 0.0
    )  # adding 0 turns -0 into 0
