"""The graph of a step as SVG: forward down the left, backward up the right."""

import collections
import dataclasses
from collections.abc import Sequence

from ferrax._util.tables import size
from ferrax._util.text import escaped
from ferrax.graph.inspect._steps import Step

_MAX_BOXES = 200
_WIDTH, _HEIGHT, _ROW_SPACING, _MARGIN, _GAP = 270, 40, 58, 50, 120
_COLORS = {"forward": "#4c78a8", "backward": "#e0862b", "update": "#54a24b"}


@dataclasses.dataclass(eq=False)
class _Box:
    """The steps of one module in one pass."""

    title: str
    phase: str
    row: int
    steps: list[Step] = dataclasses.field(default_factory=list)

    @property
    def x(self) -> int:
        return _MARGIN + (_WIDTH + _GAP) * (self.phase != "forward")

    @property
    def y(self) -> int:
        return 24 + _ROW_SPACING * self.row


def listed(steps: Sequence[Step]) -> str:
    """The names of the steps that calculate something, as `matmul, add x2`."""
    counts = collections.Counter(step.name for step in steps if not step.is_plumbing)
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())


def _boxes(steps: Sequence[Step], titles: dict[str | None, str]) -> dict[Step, _Box]:
    """A box for each run of forward steps in one module, with its backward steps beside it."""
    update = _Box("update", "update", 0)
    top = int(any(step.phase == "update" for step in steps))
    runs: list[_Box] = []
    beside: dict[int, _Box] = {}
    box_of, reached = {}, len(steps)
    for step in steps:
        title = titles.get(step.module, "")
        if step.phase == "forward":
            if not runs or runs[-1].title != title:
                runs.append(_Box(title, "forward", top + len(runs)))
            box_of[step] = runs[-1]
        elif step.phase == "backward":
            rows = [run.row for run in runs if run.title == title] or [top + len(runs)]
            reached = max((row for row in rows if row <= reached), default=rows[-1])
            box_of[step] = beside.setdefault(reached, _Box(title, "backward", reached))
        else:
            box_of[step] = update
        box_of[step].steps.append(step)
    return box_of


def draw(steps: Sequence[Step], titles: dict[str | None, str]) -> str:
    """`titles` names the modules by path."""
    box_of = _boxes(steps, titles)
    boxes = list(dict.fromkeys(box_of.values()))
    if len(boxes) > _MAX_BOXES:
        return f"<p>The graph is drawn for up to {_MAX_BOXES} boxes, and has {len(boxes)}.</p>"
    pairs = ((box_of[source], box_of[step]) for step in steps for source in step._sources)
    edges = dict.fromkeys((a, b) for a, b in pairs if _is_drawn(a, b))
    parts = [_data_arrow(a, b) for a, b in edges]
    for box in boxes:
        parts.append(_rectangle(box))
        if saved := sum(step.saved_bytes for step in box.steps):
            parts.append(_saved_arrow(box, f"saves {size(saved)}"))
    width = max((box.x for box in boxes), default=0) + _WIDTH + _MARGIN
    height = max((box.y for box in boxes), default=0) + _ROW_SPACING
    arrow = (
        '<marker id="ferrax-arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" '
        'markerHeight="7" orient="auto"><path d="M0 0L8 4L0 8z" fill="#888"/></marker>'
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" '
        f'style="max-width:100%" font-family="sans-serif" font-size="12" fill="currentColor">'
        f"<defs>{arrow}</defs>{''.join(parts)}</svg>"
    )


def _is_drawn(a: _Box, b: _Box) -> bool:
    """Every gradient goes to the update, but only the arrow from the box below it is drawn."""
    if (a.phase, b.phase) == ("backward", "update"):
        return a.row == b.row + 1
    return a is not b and a.phase == b.phase


def _rectangle(box: _Box) -> str:
    def short(text: str) -> str:
        return escaped(text if len(text) <= 40 else text[:37] + "...")

    color, ops = _COLORS[box.phase], listed(box.steps)
    title = box.title if box.phase != "backward" else f"backward: {box.title}"
    return (
        f'<g transform="translate({box.x} {box.y})"><title>{escaped(f"{title}: {ops}")}</title>'
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="5" fill="{color}" fill-opacity="0.15" '
        f'stroke="{color}"/><text x="8" y="16" font-weight="bold">{short(title)}</text>'
        f'<text x="8" y="32">{short(ops)}</text></g>'
    )


def _line(path: str, style: str = "") -> str:
    return f'<path d="{path}" fill="none" stroke="#888" marker-end="url(#ferrax-arrow)" {style}/>'


def _data_arrow(a: _Box, b: _Box) -> str:
    """An arrow between boxes: straight to the next one in the pass, and curved to any other."""
    forward = a.phase == "forward"
    if b.row - a.row == (1 if forward else -1):
        start, end = (a.y + _HEIGHT, b.y) if forward else (a.y, b.y + _HEIGHT)
        return _line(f"M{a.x + _WIDTH / 2} {start}V{end}")
    x = a.x if forward else a.x + _WIDTH
    bend = x + min(16 + 6 * abs(b.row - a.row), _MARGIN + 10) * (-1 if forward else 1)
    start, end = a.y + _HEIGHT // 2, b.y + _HEIGHT // 2
    return _line(f"M{x} {start}C{bend} {start} {bend} {end} {x} {end}")


def _saved_arrow(box: _Box, label: str) -> str:
    """A dashed arrow from the forward column to a backward box."""
    x, y = box.x - _GAP, box.y + _HEIGHT // 2
    text = f'<text x="{x + _GAP / 2}" y="{y - 5}" text-anchor="middle">{label}</text>'
    return _line(f"M{x} {y}h{_GAP}", 'stroke-dasharray="4 3"') + text
