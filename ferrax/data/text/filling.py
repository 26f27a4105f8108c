"""Choosing the examples of each row."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ferrax.data.text.prefixes import Leaves, Prefix, missing

_LOOKAHEAD = 256  # examples, among which those that finish a row are chosen
_FULL = 1 / 256  # a row with this share left is not worth a longer search


def in_order(examples: Sequence[Leaves], order: Iterable[int], length: int) -> Iterator[list[int]]:
    """The indices in each row. A row takes the next examples, and ends with some that fill it."""
    waiting = collections.deque(order)
    while waiting:
        yield _next_row(examples, waiting, length)


def _next_row(
    examples: Sequence[Leaves], waiting: collections.deque[int], length: int
) -> list[int]:
    row: list[int] = []
    held: set[Prefix] = set()

    def tokens(index: int) -> int:
        return sum(missing(examples[index], held).values())

    room, chosen = length, [waiting[0]]
    while chosen:
        for index in chosen:
            room -= tokens(index)
            held.update(missing(examples[index], held))
            row.append(index)
            waiting.remove(index)
        if waiting and 2 * tokens(waiting[0]) <= room:
            chosen = [waiting[0]]
        else:  # those may share tokens with each other, and leave room for more
            sizes = map(tokens, itertools.islice(waiting, _LOOKAHEAD))
            chosen = [waiting[i] for i in _fullest_subset(sizes, room, int(length * _FULL))]
    return row


def _fullest_subset(sizes: Iterable[int], room: int, slack: int) -> list[int]:
    """The indices of the sizes that best fill `room`, or of the first to leave only `slack`."""
    reachable, read = [1], []  # bit n is set if some of the sizes so far add up to n
    for size in sizes:
        if reachable[-1].bit_length() > room - slack:
            break
        reachable.append((reachable[-1] | reachable[-1] << size) & (2 << room) - 1)
        read.append(size)
    chosen, total = [], reachable[-1].bit_length() - 1
    for index in reversed(range(len(read))):
        if not reachable[index] >> total & 1:
            chosen.append(index)
            total -= read[index]
    return chosen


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
