"""Choosing the examples of each row."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ferrax.data.text.prefixes import WORTH_SHARING, Leaves, Prefix, missing

_LOOKAHEAD = 256  # examples, among which those that finish a row are chosen
_FULL = 1 / 256  # a row with this share left is not worth a longer search


def in_order(
    examples: Sequence[Leaves], order: Iterable[int], length: int, everywhere: set[Prefix]
) -> Iterator[list[int]]:
    """The indices in each row. A row takes the next examples, and ends with some that fill it."""
    waiting = collections.deque(order)
    while waiting:
        yield _next_row(examples, waiting, length, everywhere)


def _next_row(
    examples: Sequence[Leaves],
    waiting: collections.deque[int],
    length: int,
    everywhere: set[Prefix],
) -> list[int]:
    row: list[int] = []
    held: set[Prefix] = set()

    def tokens(index: int, besides: set[Prefix] = held) -> int:
        return sum(missing(examples[index], besides).values())

    def ending(candidates: Iterable[int]) -> list[int]:
        return _fullest_subset(((i, tokens(i)) for i in candidates), room, int(length * _FULL))

    room, chosen = length, [waiting[0]]
    while chosen:
        for index in chosen:
            room -= tokens(index)
            held.update(missing(examples[index], held))
            row.append(index)
            waiting.remove(index)
        # Leave room for an example that shares nothing, unless the next continues the last's chat.
        is_turn = waiting and waiting[0] == row[-1] + 1
        if waiting and 2 * tokens(waiting[0], held if is_turn else everywhere) <= room:
            chosen = [waiting[0]]
        else:
            # Those that share a prefix with the row fit best, but would make its examples alike.
            ahead = list(itertools.islice(waiting, _LOOKAHEAD))
            unlike = (i for i in ahead if tokens(i, everywhere) - tokens(i) < WORTH_SHARING)
            chosen = ending(unlike) or ending(ahead)
    return row


def _fullest_subset(sizes: Iterable[tuple[int, int]], room: int, slack: int) -> list[int]:
    """Of keys with sizes, those that best fill `room`, or the first to leave only `slack`."""
    sums, read = 1, []  # bit n is set if some of the sizes so far add up to n
    for key, size in sizes:
        read.append((key, size, sums))
        sums = (sums | sums << size) & (2 << room) - 1
        if sums.bit_length() > room - slack:
            break
    chosen, total = [], sums.bit_length() - 1
    for key, size, earlier in reversed(read):
        if not earlier >> total & 1:
            chosen.append(key)
            total -= size
    return chosen


def divided(rows: Sequence[list[int]], count: int) -> Iterator[list[int]]:
    """The same indices in about `count` rows, each of which is a part of one of the fewer given."""
    total, seen, made = sum(map(len, rows)), 0, 0
    for row in rows:
        seen += len(row)
        parts = min(max(seen * count // total - made, 1), len(row))
        made += parts
        yield from (row[len(row) * i // parts : len(row) * (i + 1) // parts] for i in range(parts))


def evenly_mixed(bundles: Sequence[list[int]], surplus: Sequence[float]) -> Iterator[int]:
    """The bundles' members, in an order that keeps the running sum of their `surplus` near 0."""
    queues: dict[bool, collections.deque[int]] = {x: collections.deque() for x in (False, True)}
    for index, value in enumerate(surplus):
        queues[value < 0].append(index)
    total = 0.0
    for _ in bundles:
        index = (queues[total > 0] or queues[total <= 0]).popleft()
        total += surplus[index]
        yield from bundles[index]


def best_fit(sizes: list[int], length: int) -> list[list[int]]:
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
