"""Packing examples into rows of one length."""

import bisect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ferrax._util.arguments import require_counts
from ferrax.data.text.tokens import Example

_IGNORED = -100  # the target that a language model's loss skips


def pack(examples: Iterable[Example], length: int, multiple_of: int = 1) -> dict[str, np.ndarray]:
    """Fit whole examples into few rows, as the arguments of a language model's `loss`.

    >>> ids, learned = np.array([7, 8, 9]), np.array([False, False, True])
    >>> for name, rows in pack([Example(ids, learned)] * 2, 7).items():
    ...     print(name, rows.tolist())
    token_ids [[7, 8, 9, 7, 8, 9, 0]]
    targets [[-100, 9, -100, -100, 9, -100, -100]]
    segment_ids [[1, 1, 1, 2, 2, 2, 0]]

    Args:
        examples: From `tokenize`. One with no token to learn is left out.
        length: The number of tokens in a row.
        multiple_of: Add empty rows up to a multiple of this. With the batch size here, all
            batches have one shape, and the step is compiled once.

    Returns:
        Arrays `(rows, length)`. `targets` holds the next token where the loss counts it, and
        otherwise -100. `segment_ids` numbers a row's examples from 1, and is 0 at its padding.
    """
    require_counts(length=length, multiple_of=multiple_of)
    kept = [example for example in examples if example.learned[1:].any()]
    if not kept:
        raise ValueError("No example has a token to learn. Tokenize with a greater max_length.")
    sizes = [len(example.token_ids) for example in kept]
    if max(sizes) > length:
        raise ValueError(
            f"An example has {max(sizes)} tokens, and a row only {length}. "
            f"Make the rows longer, or tokenize with max_length={length}."
        )
    rows = _best_fit(sizes, length)
    shape = (len(rows) + -len(rows) % multiple_of, length)
    ids, segments = np.zeros((2, *shape), np.int32)
    targets = np.full(shape, _IGNORED, np.int32)
    for row, members in enumerate(rows):
        start = 0
        for segment, index in enumerate(members, 1):
            example, end = kept[index], start + sizes[index]
            ids[row, start:end], segments[row, start:end] = example.token_ids, segment
            following = example.token_ids[1:].astype(np.int32)
            targets[row, start : end - 1] = np.where(example.learned[1:], following, _IGNORED)
            start = end
    return {"token_ids": ids, "targets": targets, "segment_ids": segments}


def count_targets(batch: Mapping[str, Any]) -> Any:
    """The number of tokens that the loss counts in a batch from `pack`.

    As the `batch_weight` of `fit` and `evaluate`, it weighs every token alike.
    """
    return (batch["targets"] != _IGNORED).sum()


def _best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """The indices in each row. From the longest down, each goes where it leaves the least room."""
    rows: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # the keys of with_room, in order
    for index in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        place = bisect.bisect_left(rooms, sizes[index])
        if place == len(rooms):
            rows.append([])
            row, room = rows[-1], length
        else:
            room = rooms[place]
            row = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[place]
        row.append(index)
        if (left := room - sizes[index]) not in with_room:
            bisect.insort(rooms, left)
        with_room.setdefault(left, []).append(row)
    return rows
