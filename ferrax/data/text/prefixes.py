"""The prefixes that examples share, and a random order that keeps those of a long one together."""

import dataclasses
import random
from collections.abc import Iterable, Sequence

import numpy as np

# Examples that share fewer tokens than this with each other than with the rest, such as their
# first words, are not kept together.
_WORTH_SHARING = 16
# They are kept together until their prefix is a fifth of their tokens. More would save little, and
# make an update's examples more alike.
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


def shuffled(examples: Sequence[Leaves], rng: random.Random) -> list[list[int]]:
    """Their indices in a random order, in bundles that gain from sharing a row."""
    families: dict[Prefix, tuple[int, tuple[float, ...]]] = {}

    def place(leaf: Prefix) -> tuple[float, ...]:
        """A random number for each of its prefixes that is worth sharing. The last is its own."""
        length, numbers = 0, tuple[float, ...]()
        for node in reversed(list(missing([leaf], set()))[1:]):
            if node not in families:
                is_family = node.length >= length + _WORTH_SHARING
                families[node] = (
                    (node.length, (*numbers, rng.random())) if is_family else (length, numbers)
                )
            length, numbers = families[node]
        return (*numbers, rng.random())

    order = sorted(range(len(examples)), key=lambda i: place(examples[i][0]))
    everywhere = common(examples)
    bundles: list[list[int]] = []
    held, tokens = everywhere, 0
    for index in order:
        alone, added = missing(examples[index], everywhere), missing(examples[index], held)
        saved = sum(alone.values()) - sum(added.values())
        if saved < _WORTH_SHARING or tokens + sum(added.values()) > _MOST_TOGETHER * saved:
            bundles.append([])
            held, tokens, added = set(everywhere), 0, alone
        bundles[-1].append(index)
        held.update(added)
        tokens += sum(added.values())
    return sorted(bundles, key=lambda _: rng.random())
