"""A report as text and as HTML. Names and messages come from users' code, and stay text."""

import dataclasses
import html
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrax._util.text import escaped, printable

if TYPE_CHECKING:
    from ferrax.verify.report.results import Finding, Report

_COLOURS = {"pass": "#1a7f37", "fragile": "#b26a00", "wrong": "#cf222e", "inconclusive": "#6e7781"}
_RULE, _TRUE = "#d9480f", "#1c7ed6"
SMALL = 24  # elements of an array that are worth printing


@dataclasses.dataclass(frozen=True)
class Curves:
    """Both derivatives of an elementwise rule."""

    argument: str
    x: np.ndarray
    rule: np.ndarray
    true: np.ndarray


def literal(x: np.ndarray) -> str:
    """Python source for the values, in the fewest digits that give them back exactly."""
    if x.ndim:
        return f"[{', '.join(literal(np.asarray(row)) for row in x)}]"
    if not np.isfinite(x):
        return str(float(x)).replace("inf", "jnp.inf").replace("nan", "jnp.nan")
    candidates = (float(f"{float(x):.{digits}g}") for digits in range(1, 18))
    with np.errstate(over="ignore"):
        return repr(next(c for c in candidates if np.asarray(c).astype(x.dtype) == x))


def _shown(x: np.ndarray) -> str:
    return literal(x) if x.size <= SMALL else f"{x.dtype} {x.shape}"


def _rows(finding: "Finding") -> list[tuple[str, str]]:
    rows = [("rule", finding.rule), ("at", finding.location)]
    if finding.argument is not None:
        index = f"[{', '.join(map(str, finding.index))}]" if finding.index else ""
        rows.append(("argument", finding.argument + index))
    for name, x in list((finding.inputs or {}).items())[:4]:
        rows.append(("input", f"{name} = {_shown(x)}"))
    rows += [("cotangent", _shown(g)) for g in (finding.cotangents or ())[:2]]
    if finding.got is not None:
        rows += [("got", f"{finding.got:.7g}"), ("expected", f"{finding.expected:.7g}")]
    rows += [("likely cause", finding.cause), ("reproduce", finding.reproduce)]
    return [(label, value) for label, value in rows if value]


def _footer(report: "Report") -> list[str]:
    lines = [f"warning: {warning}" for warning in report.warnings]
    if report.probes:
        tested = f"; rules tested: {', '.join(report.rules)}" if report.rules else ""
        lines.append(f"inputs tried: {report.probes}{tested}")
    if report.saved_bytes is not None:
        plain = report.plain_saved_bytes
        beside = "" if plain is None else f" (plain autodiff: {plain:,})"
        lines.append(f"bytes saved for the backward pass: {report.saved_bytes:,}{beside}")
    return lines


def as_text(report: "Report") -> str:
    lines = [f"{report.name}: {report.verdict}"]
    for finding in report.findings:
        lines += ["", f"  {finding.verdict}: {finding.message}"]
        for label, value in _rows(finding):
            lines.append(f"    {label:<13} " + value.replace("\n", "\n" + " " * 18))
    lines += [""] * bool(report.findings) + [f"  {line}" for line in _footer(report)]
    return "\n".join(map(printable, "\n".join(lines).rstrip().split("\n")))


def as_html(report: "Report", curves: Curves | None) -> str:
    def badge(verdict: str) -> str:
        style = f"background:{_COLOURS[verdict]};color:#fff;padding:1px 8px;border-radius:4px"
        return f'<span style="{style}">{verdict}</span>'

    def lines(texts: list[str]) -> str:
        return "<br>".join(escaped(line) for text in texts for line in text.split("\n"))

    code = "margin:0;white-space:pre-wrap;background:none"
    cell = "text-align:left;vertical-align:top;padding:2px 12px 2px 0"
    parts = [f"<p><b>{escaped(report.name)}</b> {badge(report.verdict)}</p>"]
    for finding in report.findings:
        rows = "".join(
            f'<tr><th style="{cell};white-space:nowrap">{label}</th><td style="{cell}">'
            f'<pre style="{code}">{html.escape(value)}</pre></td></tr>'
            for label, value in _rows(finding)
        )
        parts.append(f"<p>{lines([finding.message])}</p><table>{rows}</table>")
    if curves is not None:
        parts.append(_plot(curves))
    return f'<div>{"".join(parts)}<p style="opacity:.75">{lines(_footer(report))}</p></div>'


def _plot(curves: Curves) -> str:
    """An SVG with no plotting library. A pole is cut off, so that the rest stays readable."""
    values = np.concatenate([curves.rule, curves.true])
    values = values[np.isfinite(values)]
    if not values.size:
        return ""
    low, high = np.percentile(values, [2, 98])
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
    return "".join([*parts, text(260, 221, curves.argument, "middle"), "</svg>"])


def _ticks(low: float, high: float) -> np.ndarray:
    """At most six round numbers between the two."""
    least = (high - low) / 5
    steps = np.array([1, 2, 5, 10, 20]) * 10 ** np.floor(np.log10(least))
    step = steps[steps >= least][0]
    return np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step + 0.0  # never -0
