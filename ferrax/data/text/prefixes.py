"""The prefixes that examples share."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

WORTH_SHARING = 16  # tokens, which is more than the first words that examples share by chance
# A chat's turns stay together until what they share is a fifth of their tokens. More saves little.
_MOST_TOGETHER = 5


@dataclasses.dataclass(eq=False, slots=True)
class Prefix:
    """A node of a compressed trie: the first `length` tokens of the sequences below it.

    Attributes:
        rank: For a whole sequence, which is a leaf, its place in a depth-first order.
    """

    length: int
    parent: "Prefix | None"
    rank: int = 0


Leaves = Sequence[Prefix]  # an example's one sequence, or the two of a preference


def trie(shareable: Sequence[np.ndarray], lengths: Sequence[int]) -> list[Prefix]:
    """A leaf for each sequence, given its length and the fewer ids at its start that it shares."""
    keys = [ids.astype(np.int32).tobytes() for ids in shareable]
    leaves = [Prefix(length, None) for length in lengths]
    last, previous = Prefix(0, None), np.zeros(0, int)
    for rank, index in enumerate(sorted(range(len(keys)), key=keys.__getitem__)):
        shared, child, node = _common_length(previous, shareable[index]), last, last
        while node.length > shared and node.parent:
            child, node = node, node.parent
        if node.length < shared:
            node = Prefix(shared, node)
            child.parent = node
        last, previous = leaves[index], shareable[index]
        last.parent, last.rank = node, rank
    return leaves


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length


def missing(leaves: Iterable[Prefix], held: set[Prefix]) -> dict[Prefix, int]:
    """The nodes that these sequences add to a row with those in `held`, and their tokens."""
    found: dict[Prefix, int] = {}
    for node in leaves:
        while node.parent and node not in held:
            found[node], node = node.length - node.parent.length, node.parent
    return found


def common(examples: Sequence[Leaves]) -> set[Prefix]:
    """The nodes that all examples start with, which every row has."""
    first, last = (f((x[0] for x in examples), key=lambda leaf: leaf.rank) for f in (min, max))
    return missing([first], set()).keys() & missing([last], set()).keys()


def bundled(
    examples: Sequence[Leaves], continues: Iterable[bool], everywhere: set[Prefix]
) -> list[list[int]]:
    """Their indices, in runs that come from one record and gain from sharing a row.

    Separate records stay apart, whatever they share. Updates with few system prompts each learn
    less in an epoch, as `benchmarks/shuffling.py` shows.
    """
    bundles: list[list[int]] = []
    held, tokens = everywhere, 0
    for index, (leaves, may_join) in enumerate(zip(examples, continues, strict=True)):
        alone, added = missing(leaves, everywhere), missing(leaves, held)
        saved, tokens = sum(alone.values()) - sum(added.values()), tokens + sum(added.values())
        if not (may_join and saved >= WORTH_SHARING and tokens <= _MOST_TOGETHER * saved):
            bundles.append([])
            held, tokens, added = set(everywhere), sum(alone.values()), alone
        bundles[-1].append(index)
        held.update(added)
    return bundles
