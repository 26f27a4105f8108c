"""Formatting a report as text or HTML. Names and messages come from users' code, so are escaped."""

import html
from collections.abc import Sequence

import numpy as np

from ferrax._util.text import escaped, printable
from ferrax.verify.report._finding import Finding, Verdict
from ferrax.verify.report._plot import Curves, as_svg

_COLOURS = {"pass": "#1a7f37", "fragile": "#b26a00", "wrong": "#cf222e", "inconclusive": "#6e7781"}
MAX_PRINTED_ELEMENTS = 24  # a larger array is shown by its dtype, shape and range


def literal(x: np.ndarray) -> str:
    """Python source for the values, in the fewest digits that give them back exactly."""
    if x.ndim:
        return f"[{', '.join(literal(np.asarray(row)) for row in x)}]"
    if not np.isfinite(x):
        return str(float(x)).replace("inf", "jnp.inf").replace("nan", "jnp.nan")
    candidates = (float(f"{float(x):.{digits}g}") for digits in range(1, 18))
    with np.errstate(over="ignore"):
        return repr(next(c for c in candidates if np.asarray(c).astype(x.dtype) == x))


def subscript(index: Sequence[int] | None) -> str:
    return f"[{', '.join(map(str, index))}]" if index else ""


def extent(x: np.ndarray) -> tuple[float, float]:
    return float(x.astype(np.float64).min()), float(x.astype(np.float64).max())


def _shown(x: np.ndarray, index: tuple[int, ...] | None = None) -> str:
    if x.size <= MAX_PRINTED_ELEMENTS:
        return literal(x)
    low, high = extent(x)
    details = [f"from {low:.3g} to {high:.3g}" if low != high else f"all {low:.3g}"]
    if 0 < (zeros := int(np.sum(x == 0))) < x.size:
        details.append(f"with {zeros:,} zero{'s' * (zeros > 1)}")
    if index:
        details.append(f"{literal(np.asarray(x[index]))} at {subscript(index)}")
    return ", ".join([f"{x.dtype} {x.shape}", *details])


def _rows(finding: Finding) -> list[tuple[str, str]]:
    rows = [("rule", finding.rule), ("at", finding.location)]
    if finding.argument is not None:
        rows.append(("argument", finding.argument + subscript(finding.index)))
    rows.append(("errors in", finding.where))
    for position, (name, x) in enumerate((finding.inputs or {}).items()):
        if name == finding.argument:
            rows.append(("input", f"{name} = {_shown(x, finding.index)}"))
        elif position < 4:
            rows.append(("input", f"{name} = {_shown(x)}"))
    rows += [("cotangent", _shown(g)) for g in (finding.cotangents or ())[:2]]
    if finding.got is not None:
        rows += [("got", f"{finding.got:.7g}"), ("expected", f"{finding.expected:.7g}")]
    rows += [("likely cause", finding.cause), ("reproduce", finding.reproduce)]
    return [(label, value) for label, value in rows if value]


def as_text(name: str, verdict: Verdict, findings: Sequence[Finding], footer: Sequence[str]) -> str:
    lines = [f"{name}: {verdict}"]
    for finding in findings:
        lines += ["", f"  {finding.verdict}: {finding.message}"]
        for label, value in _rows(finding):
            lines.append(f"    {label:<13} " + value.replace("\n", "\n" + " " * 18))
    lines += [""] * bool(findings) + [f"  {line}" for line in footer]
    return "\n".join(map(printable, "\n".join(lines).rstrip().split("\n")))


def as_html(
    name: str,
    verdict: Verdict,
    findings: Sequence[Finding],
    footer: Sequence[str],
    curves: Curves | None,
) -> str:
    def badge(verdict: str) -> str:
        style = f"background:{_COLOURS[verdict]};color:#fff;padding:1px 8px;border-radius:4px"
        return f'<span style="{style}">{verdict}</span>'

    def lines(texts: Sequence[str]) -> str:
        return "<br>".join(escaped(line) for text in texts for line in text.split("\n"))

    code = "margin:0;white-space:pre-wrap;background:none"
    cell = "text-align:left;vertical-align:top;padding:2px 12px 2px 0"
    parts = [f"<p><b>{escaped(name)}</b> {badge(verdict)}</p>"]
    for finding in findings:
        rows = "".join(
            f'<tr><th style="{cell};white-space:nowrap">{label}</th><td style="{cell}">'
            f'<pre style="{code}">{html.escape(value)}</pre></td></tr>'
            for label, value in _rows(finding)
        )
        parts.append(f"<p>{lines([finding.message])}</p><table>{rows}</table>")
    if curves is not None:
        parts.append(as_svg(curves))
    return f'<div>{"".join(parts)}<p style="opacity:.75">{lines(footer)}</p></div>'
