"""Runs attention a tile at a time, so that the whole matrix of scores never exists.

A tile is some heads, some queries, and every key that those queries can see. Its rows are whole,
so the softmax inside it is the ordinary one and nothing need be saved for the backward pass.

Arrays travel in dicts. After the batch axes, a letter names each of their axes: `t` queries,
`s` keys, `k` key heads, `g` query heads that share one key head, `d` features.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Arrays = dict[str, Array]
Stage = Callable[[Arrays], Arrays]
Label = int | str  # a batch axis by number, or another by letter
Window = Mapping[Label, tuple[Any, int]]  # the start and the size along each axis that is cut

Layouts = Mapping[str, str]

_OUTSIDE = {"q": "tkgd", "y": "tkgd", "k": "skd", "v": "skd"}  # as callers have them
_INSIDE = {"q": "kgtd", "y": "kgtd", "k": "ksd", "v": "ksd"}  # as matrix products want them
_INSIDE["value_mean"] = "ksd"
_SCORES = "kgts"  # the layout of every other array, with size 1 where it is broadcast


@dataclasses.dataclass(frozen=True)
class Budget:
    """How one kind of machine likes its tiles.

    Attributes:
        whole: Up to this many scores in all, there is one tile.
        tile: The scores that a tile aims for.
        rows: The fewest queries that keep its matrix products efficient.
        most_rows: A cap on the queries, which keeps memory linear in the length.
        bands: Into how many parts causal queries are cut, each with its own number of keys and
            compiled on its own. With n of them, (n + 1) / 2n of the scores are computed.
        splits_heads: Also loop over the batch and the heads, which only one device can afford.
        kept: Up to this many keys, none of which tiles could skip, saving the weights beats
            computing them again.
        saves_statistics: Otherwise, save the output and three numbers a query. The backward pass
            then reads each tile once, which matters where tiles do not fit a cache.
    """

    whole: int
    tile: int
    rows: int
    most_rows: int
    bands: int
    splits_heads: bool = False
    kept: int = 0
    saves_statistics: bool = False


@dataclasses.dataclass(frozen=True)
class Band:
    """Queries `first` to `last`, taken `rows` at a time, each tile against `width` keys."""

    first: int
    last: int
    rows: int
    width: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """The step along each batch or head axis that is cut, and the bands. Empty for one tile."""

    steps: tuple[tuple[Label, int], ...] = ()
    bands: tuple[Band, ...] = ()
    behind: int | None = None  # how far before its first query a tile's keys start


def plan(q: Array, k: Array, behind: int | None, ahead: int | None, budget: Budget) -> Plan:
    """Tiles for queries that see at most `behind` keys before their own and `ahead` after it."""
    *batch, length, heads, group, features = q.shape
    keys = k.shape[-3]
    if any(map(jax.export.is_symbolic_dim, (length, keys, heads, group, features))):
        return Plan()
    outer: dict[Label, int] = {
        i: size for i, size in enumerate(batch) if not jax.export.is_symbolic_dim(size)
    }
    outer["k"] = heads
    count = math.prod(outer.values())
    # With few queries, the keys take more room than the scores.
    if not length or count * max(group * length, features) * keys <= budget.whole:
        return Plan()

    row = keys * group * (1 if budget.splits_heads else count)
    rows = min(max(budget.tile // row, budget.rows), budget.most_rows)
    if behind is not None or ahead is not None:
        rows = min(rows, max(budget.rows, length // budget.bands))
    rows = _step(length, rows)
    bands = _bands(length, keys, rows, behind, ahead, budget.bands)

    steps = []
    if budget.splits_heads:
        head = max(group * rows, features) * max(band.width for band in bands)
        room = max(budget.tile // head, 1)
        for label, size in reversed(outer.items()):
            if room < size:
                steps.append((label, _step(size, room)))
            room = max(room // size, 1)
    return Plan(tuple(steps), bands, behind)


def _step(size: int, most: int) -> int:
    """A step of at most `most`. A remainder is compiled on its own, so prefer a divisor."""
    most = min(size, most)
    even = -(-size // -(-size // most))
    return next((n for n in range(most, most // 2, -1) if size % n == 0), even)


def _bands(
    length: int, keys: int, rows: int, behind: int | None, ahead: int | None, count: int
) -> tuple[Band, ...]:
    if ahead is None:
        return (Band(0, length, rows, keys),)
    if behind is not None and 2 * (behind + rows + ahead) <= keys:
        return (Band(0, length, rows, behind + rows + ahead),)
    stride = rows * -(-length // (rows * count))
    bands: list[Band] = []
    for first in range(0, length, stride):
        last = min(first + stride, length)
        width = min(last + ahead, keys, keys if behind is None else behind + rows + ahead)
        if bands and bands[-1].width == width:
            first = bands.pop().first
        bands.append(Band(first, last, rows, width))
    return tuple(bands)


def over_heads(stage: Stage, plan: Plan, zeros: Stage) -> Stage:
    """`stage`, applied to a few heads at a time. `zeros` makes room for its results.

    The heads reach it in the inside layout, transposed while they are in the cache anyway.
    """

    def transposed(arrays: Arrays) -> Arrays:
        return _moved(stage(_moved(arrays, _OUTSIDE, _INSIDE)), _INSIDE, _OUTSIDE)

    def loop(label: Label, step: int, inner: Stage, arrays: Arrays) -> Arrays:
        def visit(start: Any, size: int, totals: Arrays) -> Arrays:
            return _visit(inner, arrays, _OUTSIDE, {label: (start, size)}, totals)

        size = arrays["q"].shape[_axis(_OUTSIDE["q"], label)]
        return _in_steps(visit, 0, size, step, zeros(arrays))

    nested: Stage = transposed
    for label, step in plan.steps:
        nested = functools.partial(loop, label, step, nested)
    return nested


def _moved(arrays: Arrays, source: Layouts, target: Layouts) -> Arrays:
    return {
        name: jnp.einsum(f"...{source[name]}->...{target[name]}", x) if name in source else x
        for name, x in arrays.items()
    }


def over_queries(stage: Stage, plan: Plan, zeros: Stage) -> Stage:
    """`stage`, applied to a few queries at a time and to the keys that they can see."""

    def loop(arrays: Arrays) -> Arrays:
        length, keys = arrays["q"].shape[-2], arrays["k"].shape[-2]
        if plan.bands in ((), (Band(0, length, length, keys),)):
            return stage(arrays)

        def visit(width: int, start: Any, size: int, totals: Arrays) -> Arrays:
            first_key: Any = 0
            if plan.behind is not None and width < keys:
                first_key = jnp.clip(start - plan.behind, 0, keys - width)
            window: Window = {"t": (start, size), "s": (first_key, width)}
            return _visit(stage, arrays, _INSIDE, window, totals)

        totals = zeros(arrays)
        for band in plan.bands:
            in_band = functools.partial(visit, band.width)
            totals = _in_steps(in_band, band.first, band.last, band.rows, totals)
        return totals

    return loop


def _in_steps(
    visit: Callable[[Any, int, Arrays], Arrays], first: int, last: int, step: int, totals: Arrays
) -> Arrays:
    count, rest = divmod(last - first, step)
    if count == 1:
        totals = visit(first, step, totals)
    elif count:
        totals = jax.lax.fori_loop(0, count, lambda i, t: visit(first + i * step, step, t), totals)
    return visit(last - rest, rest, totals) if rest else totals


def _axis(layout: str, label: Label) -> int:
    return label if isinstance(label, int) else layout.index(label) - len(layout)


def _box(layout: str, x: Array, window: Window) -> tuple[list[Any], list[int], bool]:
    """The starts and sizes of a window in one array, and whether other windows overlap it there."""
    starts: list[Any] = [0] * x.ndim
    sizes, shared = list(x.shape), False
    for label, (start, size) in window.items():
        if (isinstance(label, int) or label in layout) and x.shape[_axis(layout, label)] != 1:
            starts[_axis(layout, label)], sizes[_axis(layout, label)] = start, size
        elif label != "s":  # the keys follow from the queries, and make no further windows
            shared = True
    return [jnp.asarray(start, jnp.int32) for start in starts], sizes, shared


def _cut(x: Array, starts: list[Any], sizes: list[int]) -> Array:
    if tuple(sizes) == x.shape:
        return x
    return jax.lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


def _visit(
    stage: Stage, arrays: Arrays, layouts: Layouts, window: Window, totals: Arrays
) -> Arrays:
    """Run `stage` on one window of the arrays, and enter its results in the totals."""
    boxes = {name: _box(layouts.get(name, _SCORES), x, window) for name, x in arrays.items()}
    parts = stage({name: _cut(x, *boxes[name][:2]) for name, x in arrays.items()})
    updated = {}
    for name, total in totals.items():
        starts, sizes, shared = _box(layouts.get(name, _SCORES), total, window)
        part = parts[name] + _cut(total, starts, sizes) if shared else parts[name]
        updated[name] = jax.lax.dynamic_update_slice(
            total, part.astype(total.dtype), starts, allow_negative_indices=False
        )
    return updated
