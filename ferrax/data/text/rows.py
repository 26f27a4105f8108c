"""What an example takes in a row, and writing the rows' arrays."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ferrax.data.text.tokens import Example

IGNORED = -100  # the target that a language model's loss skips

Rows = dict[str, np.ndarray]


def size(example: Example) -> int:
    """The number of tokens that an example takes in a row, if it shares none."""
    return sum(len(side.token_ids) for side in sides(example))


def is_trainable(example: Example) -> bool:
    """Whether `pack` keeps it: it has a token to learn, and a preference has one on each side."""
    return all(side.learned[1:].any() for side in sides(example))


def sides(example: Example) -> list[Example]:
    """The example alone, or both answers of a preference."""
    return [example] if example.rejected is None else [example, example.rejected]


def trainable(examples: Iterable[Example]) -> list[Example]:
    given = list(examples)
    pairs = sum(example.rejected is not None for example in given)
    if 0 < pairs < len(given):
        raise ValueError(
            f"{pairs:,} of the {len(given):,} examples are preferences, which need another loss "
            "than the rest. Pack and train on the two kinds separately."
        )
    if not (kept := list(filter(is_trainable, given))):
        what = (
            "pair has a token to learn in both answers" if pairs else "example has a token to learn"
        )
        raise ValueError(f"No {what}. Tokenize with a greater max_length.")
    return kept


def require_room(examples: list[Example], longest: int, length: int) -> None:
    if longest > length:
        what, most = ("A pair", length // 2) if examples[0].rejected else ("An example", length)
        raise ValueError(
            f"{what} has {longest} tokens, and a row only {length}. "
            f"Make the rows longer, or tokenize with max_length={most}."
        )


class Piece(NamedTuple):
    """The tokens of a sequence that a row holds for it. It shares those before with the last piece.

    Attributes:
        pair: Its `pair_ids`, or 0 if it is no preference.
    """

    sequence: Example
    start: int
    stop: int
    pair: int


def apart(row: list[Example]) -> list[Piece]:
    return [
        Piece(side, 0, len(side.token_ids), sign * number if example.rejected else 0)
        for number, example in enumerate(row, 1)
        for sign, side in zip((1, -1), sides(example), strict=False)
    ]


def written(rows: Sequence[list[Piece]], length: int, multiple_of: int, is_tree: bool) -> Rows:
    shape = (len(rows) + -len(rows) % multiple_of, length)
    ids, targets = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
    layout = np.full(shape, is_tree, np.int32)
    pairs = np.zeros(shape, np.int32) if rows[0][0].pair else None
    for row, pieces in enumerate(rows):
        end, path = 0, np.zeros(0, int)  # the path has the index of each token of the last piece
        for segment, (x, start, stop, pair) in enumerate(pieces, 1):
            own = np.arange(end, end := end + stop - start)
            ids[row, own] = x.token_ids[start:stop]
            learned = np.flatnonzero(x.learned[start + 1 : stop + 1])
            targets[row, own[learned]] = x.token_ids[start + 1 + learned]
            path = np.concatenate([path[:start], own])
            layout[row, path] = end - path if is_tree else segment
            if pairs is not None:
                pairs[row, own[learned]] = pair
    packed = {"token_ids": ids, "targets": targets}
    packed["subtree_sizes" if is_tree else "segment_ids"] = layout
    return packed if pairs is None else packed | {"pair_ids": pairs}
