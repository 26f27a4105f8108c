"""Packing for one model: full rows, shared prefixes, and the indices of the targets."""

import bisect
import functools
import math
import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ferrax.data.text import filling, prefixes
from ferrax.data.text.rows import (
    IGNORED,
    Piece,
    Rows,
    apart,
    require_room,
    sides,
    size,
    trainable,
    written,
)
from ferrax.data.text.tokens import Example

_SAMPLE = 1024  # examples, from which the rows of a length are estimated
# Below these shares of the tokens, sharing and picking out the targets are not worth what they
# cost: a TPU's attention kernel, which takes no trees, and a copy of the features.
_LEAST_SHARED, _LEAST_MASKED = 1 / 50, 1 / 16


class Shape(NamedTuple):
    """The number of rows, the tokens of each, and how many of those get logits."""

    rows: int
    length: int
    targets: int
    is_tree: bool

    @property
    def work(self) -> float:
        """In tokens that go through the blocks. Logits cost about a quarter as much, and where
        attention skips nothing, as in cuDNN, it adds 3% for each 1,000 tokens of an 8B model."""
        return self.rows * (self.length * (1 + self.length / 2**15) + self.targets / 4)


class Packer:
    """Packs examples for a model, in rows of any length. A seed always gives the same rows, as a
    resumed run needs.

    Attributes:
        longest: The most tokens that an example takes in a row.
    """

    def __init__(self, examples: Iterable[Example], model: Any, seed: int = 0) -> None:
        if not hasattr(model, "max_shared_length"):
            raise TypeError(
                f"model must be a language model from fx.models, not a {type(model).__name__}. "
                "For any other, leave it out."
            )
        self._examples = trainable(examples)
        self._size = sum(map(size, self._examples))
        sequences = [side for x in self._examples for side in sides(x)]
        self._is_tree = max(len(x.token_ids) for x in sequences) <= model.max_shared_length
        self._leaves = self._trie(sequences)
        if self._is_tree and not self._shares_enough():
            self._is_tree = False
            self._leaves = self._trie(sequences)
        self._targets = [sum(int(s.learned[1:].sum()) for s in sides(x)) for x in self._examples]
        self.longest = max(self._tokens([i], set()) for i in range(len(self._examples)))
        self._common = prefixes.common(self._leaves)
        continues = (x.continues for x in self._examples)
        bundles = prefixes.bundled(self._leaves, continues, self._common)
        rng = random.Random(seed)  # of whose methods only `random` is the same in every Python
        bundles.sort(key=lambda _: rng.random())
        self._order = list(filling.evenly_mixed(bundles, self._surplus_of_targets(bundles)))
        self.shape = functools.cache(self._shape)

    def best_length(self, most: int, multiple_of: int) -> int:
        """The longest of the lengths up to `most` that take nearly the least work."""
        require_room(self._examples, self.longest, most)
        each = self._size // multiple_of  # in the fewest rows that there can be
        most = min(most, rounded_up(max(each, self.longest)))
        lengths = [*_round_lengths(max(min(most, each) // 2, self.longest), most), most]
        shapes = [self.shape(length) for length in lengths]
        work = [x._replace(rows=x.rows + -x.rows % multiple_of).work for x in shapes]
        return max(n for n, x in zip(lengths, work, strict=True) if x <= 1.01 * min(work))

    def shortest_length(self, rows: int, least: int) -> int:
        """A round length from `least` on, at which the examples just fit in this many rows."""
        least = max(least, self.longest)
        ample = least + 2 * self._size // rows
        lengths = _round_lengths(least, rounded_up(ample))
        fits = bisect.bisect_left(lengths, True, key=lambda n: self.shape(n).rows <= rows)
        return lengths[min(fits, len(lengths) - 1)]

    def members(self, length: int) -> Iterator[list[int]]:
        """The indices in each row, among the examples that have a token to learn."""
        return filling.in_order(self._leaves, self._order, length, self._common)

    def rows(self, length: int, multiple_of: int, fewest: int = 1) -> Rows:
        """The arguments of the model's loss. Full rows are divided if there are under `fewest`."""
        members = list(self.members(length))
        if len(members) < fewest:
            members = list(filling.divided(members, fewest))
        packed = written(list(map(self._pieces, members)), length, multiple_of, self._is_tree)
        most = max(int(np.count_nonzero(row != IGNORED)) for row in packed["targets"])
        if (width := _with_logits(most, length)) < length:
            packed["target_indices"] = np.full((len(packed["targets"]), width), length, np.int32)
            for row, indices in zip(packed["targets"], packed["target_indices"], strict=True):
                found = np.flatnonzero(row != IGNORED)
                indices[: len(found)] = found
        return packed

    def _shape(self, length: int) -> Shape:
        """That of the rows of this length. For many examples it is an estimate."""
        rows, count = [], 0
        for row in self.members(length):
            rows.append(row)
            if (count := count + len(row)) >= _SAMPLE:
                break
        total = math.ceil(len(rows) * len(self._order) / count)
        most = max(sum(self._targets[i] for i in row) for row in rows)
        return Shape(total, length, _with_logits(most, length), self._is_tree)

    def _trie(self, sequences: list[Example]) -> list[prefixes.Leaves]:
        """A token has room for one target, so none that has one is shared."""
        shareable, lengths = [], []
        for x in sequences:
            first, last = np.flatnonzero(x.learned[1:])[[0, -1]].tolist()
            shareable.append(x.token_ids[: first if self._is_tree else 0])
            lengths.append(last + 1 if self._is_tree else len(x.token_ids))
        leaves = iter(prefixes.trie(shareable, lengths))
        return [[next(leaves) for _ in sides(x)] for x in self._examples]

    def _tokens(self, indices: Iterable[int], held: set[prefixes.Prefix]) -> int:
        """Those that these examples add to a row that has the nodes in `held`."""
        leaves = (leaf for i in indices for leaf in self._leaves[i])
        return sum(prefixes.missing(leaves, held).values())

    def _shares_enough(self) -> bool:
        return self._tokens(range(len(self._examples)), set()) <= (1 - _LEAST_SHARED) * self._size

    def _surplus_of_targets(self, bundles: list[list[int]]) -> list[float]:
        """How many more than the average a bundle has. The row with the most sizes the logits."""
        tokens = [self._tokens(bundle, self._common) for bundle in bundles]
        share = sum(self._targets) / max(sum(tokens), 1)
        targets = (sum(self._targets[i] for i in bundle) for bundle in bundles)
        return [n - share * of for n, of in zip(targets, tokens, strict=True)]

    def _pieces(self, row: list[int]) -> list[Piece]:
        leaves = [leaf for i in row for leaf in self._leaves[i]]
        whole = zip(leaves, apart([self._examples[i] for i in row]), strict=True)
        pieces, held = [], set[prefixes.Prefix]()
        for leaf, piece in sorted(whole, key=lambda x: x[0].rank):
            added = prefixes.missing([leaf], held)
            pieces.append(piece._replace(start=leaf.length - sum(added.values()), stop=leaf.length))
            held.update(added)
        return pieces


def _with_logits(targets: int, length: int) -> int:
    return rounded_up(targets) if rounded_up(targets) <= (1 - _LEAST_MASKED) * length else length


def rounded_up(count: int) -> int:
    """To a multiple of 8 with at most 6 significant bits, which kernels divide into even tiles."""
    return int(count + -count % 2 ** max(int(count).bit_length() - 6, 3))


def _round_lengths(least: int, most: int) -> list[int]:
    lengths = []
    while (least := rounded_up(least)) <= most:
        lengths.append(least)
        least += 1
    return lengths
