"""The graph of a step as SVG: forward down the left, backward up the right."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ferrax._util.tables import size
from ferrax._util.text import escaped
from ferrax.graph.inspect._folding import costs, originals, title
from ferrax.graph.inspect._steps import Step

_MAX_BOXES = 200
_WIDTH, _HEIGHT, _ROW_SPACING, _MARGIN, _GAP = 340, 40, 58, 50, 150
_COLORS = {"forward": "#4c78a8", "backward": "#e0862b", "update": "#54a24b"}


@dataclasses.dataclass(eq=False)
class _Box:
    """The steps of one module in one pass.

    Attributes:
        modules: That module, and one more for each time that the box repeats.
    """

    modules: list[str | None]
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


def _boxes(steps: Sequence[Step]) -> dict[Step, _Box]:
    """A box for each run of forward steps in one module, with its backward steps beside it."""
    update = _Box([None], "update", 0)
    top = int(any(step.phase == "update" for step in steps))
    runs: list[_Box] = []
    rows_of = collections.defaultdict(list)
    beside: dict[int, _Box] = {}
    box_of, reached = {}, len(steps)
    for step in steps:
        if step.phase == "forward":
            if not runs or runs[-1].modules != [step.module]:
                runs.append(_Box([step.module], "forward", top + len(runs)))
                rows_of[step.module].append(runs[-1].row)
            box_of[step] = runs[-1]
        elif step.phase == "backward":
            rows = rows_of[step.module] or [top + len(runs)]
            reached = max((row for row in rows if row <= reached), default=rows[-1])
            box_of[step] = beside.setdefault(reached, _Box([step.module], "backward", reached))
        else:
            box_of[step] = update
        box_of[step].steps.append(step)
    return box_of


def _folded(box_of: dict[Step, _Box], first_alike: Mapping[Any, str]) -> dict[Step, _Box]:
    """The steps' boxes, where the rows that repeat earlier ones have been merged into those."""
    by_row = collections.defaultdict(list)
    for box in sorted(dict.fromkeys(box_of.values()), key=lambda box: (box.row, box.x)):
        by_row[box.row].append(box)
    rows = list(by_row.values())
    contents = [
        tuple((box.phase, first_alike.get(box.modules[0]), costs(box.steps)) for box in row)
        for row in rows
    ]
    places: dict[int, int] = {}
    merged = {}
    for row, original in zip(rows, originals(contents), strict=True):
        for box, first in zip(row, rows[original], strict=True):
            first.row = places.setdefault(original, len(places))
            first.modules += box.modules if box is not first else []
            merged[box] = first
    return {step: merged[box] for step, box in box_of.items()}


def draw(steps: Sequence[Step], first_alike: Mapping[str, str], kinds: Mapping[str, str]) -> str:
    """`first_alike` gives the module that stands for each, and `kinds` the name of its class."""
    box_of = _folded(_boxes(steps), first_alike)
    boxes = list(dict.fromkeys(box_of.values()))
    if len(boxes) > _MAX_BOXES:
        return f"<p>The graph is drawn for up to {_MAX_BOXES} boxes, and has {len(boxes)}.</p>"
    pairs = ((box_of[source], box_of[step]) for step in steps for source in step._sources)
    edges = dict.fromkeys((a, b) for a, b in pairs if _is_drawn(a, b))
    parts = [_data_arrow(a, b) for a, b in edges]
    for box in boxes:
        parts.append(_rectangle(box, kinds))
        if saved := sum(step.saved_bytes for step in box.steps):
            times = f"{len(box.modules)} x " if len(box.modules) > 1 else ""
            parts.append(_saved_arrow(box, f"saves {times}{size(saved)}"))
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


def _rectangle(box: _Box, kinds: Mapping[str, str]) -> str:
    def short(text: str, most: int) -> str:
        return escaped(text if len(text) <= most else text[: most - 3] + "...")

    color = _COLORS[box.phase]
    ops = listed(box.steps) or ", ".join(dict.fromkeys(step.name for step in box.steps))
    name = "update" if box.phase == "update" else title(box.modules, kinds)
    name = name if box.phase != "backward" else f"backward: {name}"
    times = f"{len(box.modules)} times" if len(box.modules) > 1 else ""
    return (
        f'<g transform="translate({box.x} {box.y})"><title>{escaped(f"{name}: {ops}")}</title>'
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="5" fill="{color}" fill-opacity="0.15" '
        f'stroke="{color}"/><text x="8" y="16" font-weight="bold">{short(name, 46)}</text>'
        f'<text x="8" y="32">{short(ops, 40 if times else 50)}</text>'
        f'<text x="{_WIDTH - 8}" y="32" text-anchor="end" font-weight="bold">{times}</text></g>'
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
