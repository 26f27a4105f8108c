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

from ferrax.kernels.portable import packing

Arrays = dict[str, Array]
Stage = Callable[[Arrays], Arrays]
Label = int | str  # a batch axis by number, or another by letter
# The start and the size along each axis that is cut. Keys may have their indices as their start.
Window = Mapping[Label, tuple[Any, int]]

Layouts = Mapping[str, str]

_OUTSIDE = {"q": "tkgd", "y": "tkgd", "k": "skd", "v": "skd"}  # as callers have them
_INSIDE = {"q": "kgtd", "y": "kgtd", "k": "ksd", "v": "ksd"}  # as matrix products want them
_INSIDE["value_mean"] = "ksd"
_SCORES = "kgts"  # the layout of every other array, with size 1 where it is broadcast
_DISTINCT: dict[str, Any] = {"unique_indices": True, "mode": "promise_in_bounds"}
# The keys that a tile of a short packed row may have for each of its queries, and usually has. On
# chats, a finer choice saved 3% of attention, and a width takes half a second to compile.
_NARROW, _USUAL = (48, 24, 16, 8, 6, 4, 3, 2), 6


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
        long: Beyond this many keys, memory decides whether a step fits. Tiles then have few key
            heads.
        long_tile: The scores that such a tile aims for, unless the budget `splits_heads` anyway.
            Its `rows` count all the query heads of a key head, as they are rows of one matrix.
        packed_rows: A cap on the queries in a packed row that is not long. A tile takes the keys of
            all its examples, so a small one wastes less.
    """

    whole: int
    tile: int
    rows: int
    most_rows: int
    bands: int
    splits_heads: bool = False
    kept: int = 0
    saves_statistics: bool = False
    long: int = 4096
    long_tile: int = 2**25
    packed_rows: int = 256


@dataclasses.dataclass(frozen=True)
class Band:
    """Queries `first` to `last`, taken `rows` at a time, each tile against `width` keys."""

    first: int
    last: int
    rows: int
    width: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call is cut into tiles. It is empty for one tile.

    Attributes:
        steps: The step along each batch or head axis that is cut.
        behind: How far before its first query a tile's keys start.
        ahead: How far after its last query they end.
        widths: In a packed row, the numbers of keys among which each tile chooses at run time,
            from the largest down.
        is_long: Whether the row is long, as the budget counts.
    """

    steps: tuple[tuple[Label, int], ...] = ()
    bands: tuple[Band, ...] = ()
    behind: int | None = None
    ahead: int | None = None
    widths: tuple[int, ...] = ()
    is_long: bool = False


def plan(
    q: Array,
    k: Array,
    behind: int | None,
    ahead: int | None,
    budget: Budget,
    devices: int = 1,
    is_packed: bool = False,
    is_tree: bool = False,
) -> Plan:
    """Tiles for queries that see at most `behind` keys before their own and `ahead` after it.

    XLA may divide the examples and the heads among `devices`. If the row `is_packed`, a tile may
    leave out the keys of other examples. In a tree, a window's keys may lie anywhere before it.
    """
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
    is_long = keys > budget.long and length > budget.rows
    back = None if is_tree else behind
    if is_long and not budget.splits_heads:
        found = _few_heads(q, keys, count // heads, back, ahead, budget, devices)
    else:
        found = _fitting_a_tile(q, keys, outer, back, ahead, budget, is_packed and not is_long)
    found = dataclasses.replace(found, behind=back, ahead=ahead, is_long=is_long)
    return dataclasses.replace(_for_packed_rows(found), behind=behind) if is_packed else found


def _fitting_a_tile(
    q: Array,
    keys: int,
    outer: dict[Label, int],
    behind: int | None,
    ahead: int | None,
    budget: Budget,
    skips_examples: bool,
) -> Plan:
    """The steps and bands for tiles of `budget.tile` scores. `outer` has the axes to cut."""
    length, _, group, features = q.shape[-4:]
    row = keys * group * (1 if budget.splits_heads else math.prod(outer.values()))
    rows = min(max(budget.tile // row, budget.rows), budget.most_rows)
    if behind is not None or ahead is not None:
        rows = min(rows, max(budget.rows, length // budget.bands))
    rows = _step(length, min(rows, budget.packed_rows) if skips_examples else rows)
    bands = _bands(length, keys, rows, behind, ahead, budget.bands)

    steps = []
    if budget.splits_heads:
        width = max(band.width for band in bands)
        head = max(group * rows, features) * (
            min(width, _USUAL * rows) if skips_examples else width
        )
        room = max(budget.tile // head, 1)
        for label, size in reversed(outer.items()):
            if room < size:
                steps.append((label, _step(size, room)))
            room = max(room // size, 1)
    return Plan(tuple(steps), bands)


def _few_heads(
    q: Array,
    keys: int,
    examples: int,
    behind: int | None,
    ahead: int | None,
    budget: Budget,
    devices: int,
) -> Plan:
    """The steps and bands for a long row on an accelerator.

    Each tile reads its keys and adds to their gradients, so few heads with many queries move
    fewer bytes than the reverse. The transposed copies and the float32 sums shrink too.
    """
    length, heads, group, features = q.shape[-4:]
    fewest = heads if devices > 1 else 1  # a loop over sharded heads would gather them
    room = budget.long_tile * devices // (examples * group)  # queries by keys by key heads
    reach = keys if behind is None or ahead is None else min(behind + ahead + 1, keys)
    rows = max(min(room // (fewest * reach), reach // budget.bands), budget.rows // group, 1)
    # Tensor cores need multiples of 8, and XLA pads other sizes in a copy.
    rows = min(1 << rows.bit_length() - 1, budget.most_rows, length)
    bands = _bands(length, keys, rows, behind, ahead, budget.bands)
    head = max(rows * max(band.width for band in bands), features * max(length, keys))
    step = _step(heads, max(room // head, fewest))
    return Plan((("k", step),) if step < heads else (), bands)


def _for_packed_rows(plan: Plan) -> Plan:
    """One band, whose tiles choose among a few widths, each of which is compiled on its own."""
    *_, last = plan.bands
    widths = sorted({band.width for band in plan.bands}, reverse=True)
    if plan.is_long:  # it often holds one example, which needs the width of each band
        widths += [n * last.rows for n in (widths[-1] // (last.rows * n) for n in (4, 16)) if n > 1]
    else:
        narrow = (n * last.rows for n in _NARROW)
        widths = [widths[0], *(n for n in narrow if 1.2 * n <= widths[0])]
    whole = Band(0, last.last, last.rows, widths[0])
    return dataclasses.replace(plan, bands=(whole,), widths=tuple(widths))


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
    """`stage`, applied to a few heads at a time. `zeros` makes room for its results, given the
    arrays in the inside layout.

    The heads reach it in the inside layout, transposed while they are in the cache anyway.
    """

    def transposed(arrays: Arrays) -> Arrays:
        return _moved(stage(_moved(arrays, _OUTSIDE, _INSIDE)), _INSIDE, _OUTSIDE)

    def loop(label: Label, step: int, inner: Stage, arrays: Arrays) -> Arrays:
        def visit(start: Any, size: int, totals: Arrays) -> Arrays:
            return _visit(inner, arrays, _OUTSIDE, {label: (start, size)}, totals)

        totals = _moved(zeros(_moved(arrays, _OUTSIDE, _INSIDE)), _INSIDE, _OUTSIDE)
        if label == "k":
            return _over_key_heads(inner, step, arrays, totals)
        return in_steps(visit, 0, arrays["q"].shape[int(label)], step, totals)

    nested: Stage = transposed
    for label, step in plan.steps:
        nested = functools.partial(loop, label, step, nested)
    return nested


def _over_key_heads(stage: Stage, step: int, arrays: Arrays, totals: Arrays) -> Arrays:
    """The loop holds a token's heads and features on one axis. With an axis for the heads, XLA on
    a GPU would move the transposition out of the loop, and copy each array whole."""
    both, heads = arrays | totals, arrays["k"].shape[-2]
    one_head = {n: both[n].shape[_axis(_OUTSIDE[n], "k") + 1 :] for n in _OUTSIDE if n in both}

    def joined(name: str, x: Array) -> Array:
        return jax.lax.collapse(x, x.ndim - 1 - len(one_head[name])) if name in one_head else x

    def split(name: str, x: Array, size: int) -> Array:
        return x.reshape(*x.shape[:-1], size, *one_head[name]) if name in one_head else x

    flat, totals = ({n: joined(n, x) for n, x in xs.items()} for xs in (arrays, totals))

    def visit(start: Any, size: int, totals: Arrays) -> Arrays:
        def place(name: str) -> tuple[str, Window]:
            each = math.prod(one_head.get(name, ()))
            return "k" if name in one_head else _SCORES, {"k": (start * each, size * each)}

        parts = stage({n: split(n, _cut(x, *place(n)), size) for n, x in flat.items()})
        return {n: _entered(joined(n, parts[n]), x, *place(n)) for n, x in totals.items()}

    return {n: split(n, x, heads) for n, x in in_steps(visit, 0, heads, step, totals).items()}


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
            if plan.widths[1:] and size == plan.bands[0].rows:  # a remainder is compiled only once
                return _visit_needed(stage, plan, arrays, start, size, totals)
            first_key: Any = 0
            if plan.behind is not None and width < keys:
                first_key = jnp.clip(start - plan.behind, 0, keys - width)
            window: Window = {"t": (start, size), "s": (first_key, width)}
            return _visit(stage, arrays, _INSIDE, window, totals)

        totals = zeros(arrays)
        for band in plan.bands:
            in_band = functools.partial(visit, band.width)
            totals = in_steps(in_band, band.first, band.last, band.rows, totals)
        return totals

    return loop


def _visit_needed(
    stage: Stage, plan: Plan, arrays: Arrays, start: Any, size: int, totals: Arrays
) -> Arrays:
    """Visit a tile of a packed row, with the fewest of `plan.widths` that hold all of its keys."""
    keys = arrays["k"].shape[-2]
    index = jnp.arange(keys, dtype=jnp.int32)
    if "column_end" in arrays:
        tree = packing.Tree(arrays["column_end"], arrays.get("column_depth"), plan.behind)
        needed = packing.in_any_example(tree.seen_by_some(start, size))
    else:
        ids = arrays["column_segment"]
        needed = packing.may_share(jax.lax.dynamic_slice_in_dim(ids, start, size, -1), ids)
        needed = packing.in_any_example(needed)
        needed &= packing.within_reach(index, start, start + size - 1, plan.behind, plan.ahead)
    order = packing.needed_first(needed)

    def with_width(width: int, totals: Arrays) -> Arrays:
        window: Window = {"t": (start, size), "s": (order[:width] if width < keys else 0, width)}
        return _visit(stage, arrays, _INSIDE, window, totals)

    narrowest = sum(jnp.int32(needed.sum() <= width) for width in plan.widths[1:])
    return jax.lax.switch(
        narrowest, [functools.partial(with_width, n) for n in plan.widths], totals
    )


def in_steps(
    visit: Callable[[Any, int, Arrays], Arrays], first: int, last: int, step: int, totals: Arrays
) -> Arrays:
    """`totals` after `visit(start, size, totals)` for each step from `first` to `last`."""
    count, rest = divmod(last - first, step)
    if count == 1:
        totals = visit(first, step, totals)
    elif count:
        totals = jax.lax.fori_loop(0, count, lambda i, t: visit(first + i * step, step, t), totals)
    return visit(last - rest, rest, totals) if rest else totals


def _axis(layout: str, label: Label) -> int:
    return label if isinstance(label, int) else layout.index(label) - len(layout)


def _box(layout: str, x: Array, window: Window) -> tuple[list[Any], list[int], Any, bool]:
    """A window in one array: its starts and sizes, an index of the keys that it gathers from that
    box or else `None`, and whether other windows overlap it there."""
    starts: list[Any] = [0] * x.ndim
    sizes, keys, shared = list(x.shape), None, False
    for label, (start, size) in window.items():
        if not (isinstance(label, int) or label in layout) or x.shape[_axis(layout, label)] == 1:
            shared |= label != "s"  # the keys follow from the queries, and make no further windows
        elif jnp.ndim(start):
            keys = (*[slice(None)] * (_axis(layout, label) % x.ndim), start)
        else:
            starts[_axis(layout, label)], sizes[_axis(layout, label)] = start, size
    return [jnp.asarray(start, jnp.int32) for start in starts], sizes, keys, shared


def _sliced(x: Array, starts: list[Any], sizes: list[int]) -> Array:
    if tuple(sizes) == x.shape:
        return x
    return jax.lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


def _cut(x: Array, layout: str, window: Window) -> Array:
    starts, sizes, keys, _ = _box(layout, x, window)
    x = _sliced(x, starts, sizes)
    return x if keys is None else x.at[keys].get(**_DISTINCT)


def _entered(part: Array, total: Array, layout: str, window: Window) -> Array:
    """`total`, with `part` written to the window, or added if other windows overlap it."""
    starts, sizes, keys, shared = _box(layout, total, window)
    if keys is not None:
        part = _sliced(total, starts, sizes).at[keys].add(part.astype(total.dtype), **_DISTINCT)
    elif shared:
        part = part + _sliced(total, starts, sizes)
    return jax.lax.dynamic_update_slice(
        total, part.astype(total.dtype), starts, allow_negative_indices=False
    )


def _visit(
    stage: Stage, arrays: Arrays, layouts: Layouts, window: Window, totals: Arrays
) -> Arrays:
    """Run `stage` on one window of the arrays, and enter its results in the totals."""
    parts = stage({name: _cut(x, layouts.get(name, _SCORES), window) for name, x in arrays.items()})
    return {
        name: _entered(parts[name], total, layouts.get(name, _SCORES), window)
        for name, total in totals.items()
    }
