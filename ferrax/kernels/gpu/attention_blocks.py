"""cuDNN's attention on a long row that needs a mask, one square block of scores at a time.

cuDNN takes a mask only as an array of queries by keys, so each block gets its own. The outputs of a
query's blocks are weighted by their divisors. Given the whole row's output and divisor, the
backward pass of a block yields exactly that block's share of each gradient.

A block that no query sees is skipped, and one that every query sees needs no mask. The last block
ends where the row ends, and masks the tokens that it shares with the one before. Padding the row
would copy it.

Arrays have the kernel's layouts, and hold one device's examples and heads.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ferrax.kernels import library_attention as library
from ferrax.kernels.library_attention import Library
from ferrax.kernels.portable import accurate, packing
from ferrax.kernels.portable.tile_attention import Settings
from ferrax.kernels.portable.tiles import Arrays
from ferrax.rules.arrays import vary_with, widen

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Blocks:
    """How rows are cut.

    Attributes:
        longest_whole: Up to this many tokens, a row is not cut.
        count: The blocks that a row aims for. More of them skip more, and each waits for the host.
        sizes: The range of a block's tokens, which are a multiple of its step.
        most_sums: The elements that the gradients of keys and values aim for in float32.
    """

    longest_whole: int
    count: int
    sizes: range
    most_sums: int

    def size(self, length: int) -> int:
        """The tokens of a block, such that the last one overlaps the one before it by little."""
        count = -(-length // min(max(length // self.count, self.sizes[0]), self.sizes[-1]))
        return -(-length // (count * self.sizes.step)) * self.sizes.step


@dataclasses.dataclass(frozen=True)
class _Row:
    """The blocks of a call, which hold `size` tokens each.

    Attributes:
        masks: `segment_ids`, both kinds of lengths and a `mask` with one entry a key, where given.
        tree: Of a call with `subtree_sizes`. It has the window, and `settings` then have none.
    """

    masks: Arrays
    settings: Settings
    length: int
    size: int
    tree: packing.Tree | None

    @property
    def count(self) -> int:
        return -(-self.length // self.size)

    def start(self, block: Any) -> Array:
        return jnp.minimum(jnp.int32(block) * self.size, self.length - self.size)

    def cut(self, x: Array, block: Any, axis: int = 1) -> Array:
        start = self.start(block)
        return jax.lax.dynamic_slice_in_dim(x, start, self.size, axis, allow_negative_indices=False)

    def put(self, total: Array, part: Array, block: Any, axis: int = 1) -> Array:
        part, start = part.astype(total.dtype), self.start(block)
        return jax.lax.dynamic_update_slice_in_dim(
            total, part, start, axis, allow_negative_indices=False
        )

    def _is_real(self, name: str, index: Array) -> Array:
        """`(batch, tokens)`, where the batch may have size 1."""
        return index[None] < (self.masks[name][:, None] if name in self.masks else self.length)

    def _counts(self, name: str, block: Any) -> Array:
        """Which tokens of a block are neither padding nor in the block before."""
        index = self.start(block) + jnp.arange(self.size, dtype=jnp.int32)
        return self._is_real(name, index) & (index[None] >= block * self.size)

    def mask(self, rows: Any, columns: Any, block: Arrays) -> Array:
        """Where the queries of the block `rows` see the keys of the block `columns`."""
        queries = self._counts("query_seq_lengths", rows)[:, None, :, None]
        mask = queries & self._counts("key_value_seq_lengths", columns)[:, None, None]
        if "mask" in self.masks:
            mask &= self.cut(self.masks["mask"], columns, 3)
        if "segment_ids" in self.masks:
            own, other = (self.cut(self.masks["segment_ids"], i) for i in (rows, columns))
            mask &= own[:, None, :, None] == other[:, None, None]
        if self.tree:
            mask &= self.tree.mask(self.start(rows), self.start(columns), self.size)[:, None]
        offset = self.start(rows) - self.start(columns)
        return library.visible({**block, "mask": mask, "query_offset": offset}, self.settings)

    def others(self, rows: Any) -> tuple[Array, Array]:
        """For each block of keys off the diagonal, whether the queries of the block `rows` may see
        a part of it, and whether they certainly see all of it."""
        index = jnp.arange(self.length, dtype=jnp.int32)
        first, last = self.start(rows), self.start(rows) + self.size - 1
        reach = self.settings.behind, self.settings.ahead
        queries = self._counts("query_seq_lengths", rows)
        keys = self._is_real("key_value_seq_lengths", index)
        some = keys & queries.any(1, keepdims=True)
        some &= packing.within_reach(index, rows * self.size, last, *reach)[None]
        every = keys & queries.all(1, keepdims=True)
        every &= packing.within_reach(index, last, first, *reach)[None]
        if "mask" in self.masks:
            some &= self.masks["mask"].any((1, 2))
            every &= self.masks["mask"].all((1, 2))
        if "segment_ids" in self.masks:
            ids = self.masks["segment_ids"]
            own = self.cut(ids, rows)
            some &= packing.may_share(own, ids)
            every &= (ids == own[:, :1]) & jnp.all(own == own[:, :1], 1, keepdims=True)
        if self.tree:
            some &= self.tree.seen_by_some(first, self.size)
            every &= self.tree.seen_by_all(first, self.size)

        def by_blocks(x: Array) -> Array:
            return library.padded(x, self.count * self.size, 0, False).reshape(self.count, -1)

        is_other = jnp.arange(self.count) != rows
        whole = by_blocks(every.all(0)).all(1) & is_other
        return by_blocks(some.any(0)).any(1) & is_other & ~whole, whole


# Takes the block of keys, the operands and the settings of its call, and the totals so far.
_Visit = Callable[[Any, Arrays, Settings, T], T]


def _over_keys(
    visit: _Visit[T], row: _Row, rows: Any, operands: Callable[[Any], Arrays], totals: T
) -> T:
    """Visit each block of keys that the queries of the block `rows` see."""

    def call(is_masked: bool, ahead: int | None, columns: Any, totals: T) -> T:
        block = operands(columns)
        if is_masked:
            block["mask"] = row.mask(rows, columns, block)
        settings = dataclasses.replace(row.settings, behind=None, ahead=ahead)
        return visit(columns, block, settings, totals)

    def each(is_masked: bool, chosen: Array, totals: T) -> T:
        def step(columns: Array, totals: T) -> tuple[Array, T]:
            return following(columns), call(is_masked, None, columns, totals)

        def following(columns: Any) -> Array:
            index = jnp.arange(row.count, dtype=jnp.int32)
            return jnp.min(jnp.where(chosen & (index > columns), index, row.count))

        state = following(-1), totals
        return jax.lax.while_loop(lambda s: s[0] < row.count, lambda s: step(*s), state)[1]

    # On the diagonal, cuDNN's own causal mask skips half of the block.
    totals = call(True, 0 if row.settings.ahead == 0 else None, rows, totals)
    in_part, whole = row.others(rows)
    return each(False, whole, each(True, in_part, totals))


def _row(arrays: Arrays, settings: Settings, blocks: Blocks) -> _Row:
    names = ("mask", "segment_ids", *library.LENGTHS)
    masks = {name: arrays[name] for name in names if name in arrays}
    length, tree = arrays["q"].shape[1], None
    if "subtree_sizes" in arrays:
        tree = packing.Tree.of(arrays["subtree_sizes"], settings.behind)
        settings = dataclasses.replace(settings, behind=None)
    return _Row(masks, settings, length, blocks.size(length), tree)


def _full(shape: tuple[int, ...], value: float, dtype: Any, like: Array) -> Array:
    return vary_with(jnp.full(shape, value, dtype), [jax.typeof(like)])


def _by_tokens(x: Array) -> Array:
    """`(batch, heads, queries)` in the layout of the queries."""
    return x.swapaxes(1, 2)[..., None]


def _sees_a_key(block: Arrays) -> Array | bool:
    """`(batch, heads, queries)`, where the first two may have size 1."""
    return block["mask"].any(3) if "mask" in block else True


def forward(kernel: Library, settings: Settings, blocks: Blocks, arrays: Arrays) -> Arrays:
    """The output `y`, and the log of each query's divisor, which is -inf if it sees nothing."""
    row, q = _row(arrays, settings, blocks), arrays["q"]
    batch, length, heads, features = q.shape

    def merge(_: Any, block: Arrays, settings: Settings, totals: Arrays) -> Arrays:
        y, saved = library.forward(kernel, block, settings)
        old, new = totals["log_total"], jnp.where(_sees_a_key(block), saved["log_total"], -jnp.inf)
        peak = jnp.maximum(jnp.maximum(old, new), jnp.finfo(old.dtype).min)
        old, new = accurate.exp(old - peak), accurate.exp(new - peak)
        total = jnp.maximum(old + new, 1)  # it is less only for a query that has seen nothing
        y = _by_tokens(old / total) * totals["y"] + _by_tokens(new / total) * widen(y)
        return {"y": y, "log_total": peak + accurate.log(old + new)}

    def attend(step: Any, totals: Arrays) -> Arrays:
        # From the last block back, so that the one before it overwrites the tokens that they share.
        rows = row.count - 1 - step
        queries = row.cut(q, rows)

        def operands(columns: Any) -> Arrays:
            return {"q": queries, **{name: row.cut(arrays[name], columns) for name in "kv"}}

        found = _over_keys(merge, row, rows, operands, nothing(row.size, jnp.float32))
        return {
            "y": row.put(totals["y"], found["y"], rows),
            "log_total": row.put(totals["log_total"], found["log_total"], rows, 2),
        }

    def nothing(queries: int, dtype: Any) -> Arrays:
        return {
            "y": _full((batch, queries, heads, features), 0, dtype, q),
            "log_total": _full((batch, heads, queries), -jnp.inf, jnp.float32, q),
        }

    return jax.lax.fori_loop(0, row.count, attend, nothing(length, q.dtype))


def backward(kernel: Library, settings: Settings, blocks: Blocks, arrays: Arrays) -> Arrays:
    """The gradients of q, k and v. A few heads at a time keep the sums in float32 small."""
    batch, length, key_heads, features = arrays["k"].shape
    fitting = max(blocks.most_sums // (2 * batch * length * features), 1)
    step = max(n for n in range(1, key_heads + 1) if n <= fitting and key_heads % n == 0)
    some_heads = functools.partial(_add_heads, kernel, _row(arrays, settings, blocks), arrays, step)
    grads = {name: _full(arrays[name].shape, 0, arrays[name].dtype, arrays["q"]) for name in "qkv"}
    return jax.lax.fori_loop(0, key_heads // step, some_heads, grads)


def _add_heads(
    kernel: Library, row: _Row, arrays: Arrays, step: int, part: Any, grads: Arrays
) -> Arrays:
    """`grads`, with those of the next `step` key heads and of their query heads."""
    parts = arrays["k"].shape[2] // step

    def heads_of(x: Array, axis: int) -> Array:
        if x.shape[axis] == 1:
            return x
        count = x.shape[axis] // parts
        return jax.lax.dynamic_slice_in_dim(x, part * count, count, axis)

    def written(total: Array, x: Array, start: Any) -> Array:
        starts = [jnp.int32(n) for n in (0, start, part * x.shape[2], 0)]
        return jax.lax.dynamic_update_slice(total, x.astype(total.dtype), starts)

    if "mask" in row.masks:
        row = dataclasses.replace(row, masks=row.masks | {"mask": heads_of(row.masks["mask"], 1)})

    def over_queries(turn: Any, totals: Arrays) -> Arrays:
        rows = row.count - 1 - turn
        q, y, g = (heads_of(row.cut(arrays[name], rows), 2) for name in "qyg")
        log_total = heads_of(row.cut(arrays["log_total"], rows, 2), 1)
        # The kernel got 0 for a query that is not finite, whose output was then made NaN.
        y = jnp.where(jnp.all(jnp.isfinite(q), -1, keepdims=True), y, 0)

        def operands(columns: Any) -> Arrays:
            return {"q": q, **{name: heads_of(row.cut(arrays[name], columns), 2) for name in "kv"}}

        def add(columns: Any, block: Arrays, settings: Settings, sums: Arrays) -> Arrays:
            # A query that sees no key here is given scores of 0, which its divisor may not bound.
            sees = jnp.broadcast_to(_sees_a_key(block), log_total.shape)
            saved = {"raw": jnp.where(_by_tokens(sees), y, 0)}
            saved["log_total"] = jnp.where(sees, log_total, 0)
            found = library.backward(kernel, g, block | saved, settings)
            for name in "kv":
                so_far = row.cut(sums[name], columns)
                found[name] = row.put(sums[name], so_far + widen(found[name]), columns)
            return found | {"q": sums["q"] + widen(found["q"])}

        sums = totals | {"q": _full(q.shape, 0, jnp.float32, q)}
        sums = _over_keys(add, row, rows, operands, sums)
        return sums | {"q": written(totals["q"], sums["q"], row.start(rows))}

    batch, length, _, features = arrays["k"].shape
    zeros = _full((batch, length, step, features), 0, jnp.float32, arrays["q"])
    sums = jax.lax.fori_loop(0, row.count, over_queries, {"q": grads["q"], "k": zeros, "v": zeros})
    return {"q": sums["q"], **{name: written(grads[name], sums[name], 0) for name in "kv"}}
