"""Modules split once, and then watched.

`nnx.jit` walks every module in Python on every call. A snapshot keeps each container that the walk
went through, and compares their contents by identity, at the speed of C.
"""

import itertools
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from ferrax._util.nodes import is_node, is_variable

_KEPT = 8  # snapshots for one function: a model may be called in several combinations
_SCALARS = (bool, int, float, str, type(None))


class Structure:
    """All but the arrays of some NNX objects. It hashes by identity, so `jit` finds it at once."""

    def __init__(self, snapshot: "Snapshot") -> None:
        self.graphdef, self.contents = snapshot.graphdef, snapshot.contents
        self.blank = jax.tree.map(lambda _: 0, snapshot.state)

    def build(self, values: Sequence[Any], arrays: Sequence[Any]) -> Any:
        """New objects of this structure, around these values of variables and bare arrays."""
        flat, tree = jax.tree.flatten(jax.tree.map(lambda x: x, self.blank), is_leaf=is_variable)
        for variable, value in zip(filter(is_variable, flat), values, strict=True):
            variable.set_raw_value(value)
        bare = iter(arrays)
        flat = [leaf if is_variable(leaf) else next(bare) for leaf in flat]
        return nnx.merge(self.graphdef, jax.tree.unflatten(tree, flat))


class Snapshot:
    """The variables of some NNX objects, for as long as nothing else about them changes.

    Attributes:
        arrays: Arrays that are attributes, with no variable around them.
        children: The objects inside those that it was given.
    """

    def __init__(self, nodes: Sequence[Any]) -> None:
        self.graphdef, self.state = nnx.split(tuple(nodes))
        flat = jax.tree.leaves(self.state, is_leaf=is_variable)
        self.variables = [leaf for leaf in flat if is_variable(leaf)]
        self.arrays = [leaf for leaf in flat if not is_variable(leaf)]
        self._metadata = [variable.get_metadata() for variable in self.variables]
        self._views: list[Any] = []
        # A list that is a static attribute sits in the graphdef as it is, and so always equals it.
        self.contents: list[Any] = []
        self._watch(nodes, set())
        self._seen = list(self._everything())
        self._sizes = list(map(len, self._views))
        self.children = list(filter(lambda x: isinstance(x, nnx.Pytree), self._seen))
        self._classes = list(map(type, self.children))

    def _watch(self, items: Any, visited: set[int]) -> None:
        values: Any
        for item in items:
            if isinstance(item, (*_SCALARS, nnx.Variable, jax.Array)) or id(item) in visited:
                continue
            visited.add(id(item))
            if isinstance(item, list | set | dict):
                values = item.values() if isinstance(item, dict) else item
                self._views += [item, values] if isinstance(item, dict) else [item]
                self.contents.append(
                    _static(tuple(item.items() if isinstance(item, dict) else item))
                )
            elif isinstance(item, tuple):
                values = item
            elif hasattr(item, "__dict__") and (is_node(item) or _is_container(item)):
                values = vars(item).values()
                self._views += [vars(item), values]
            else:
                continue
            self._watch(values, visited)

    def _everything(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._views)

    def is_current(self) -> bool:
        if list(map(len, self._views)) != self._sizes:
            return False
        if list(map(type, self.children)) != self._classes:
            return False
        try:
            same_metadata = list(map(nnx.Variable.get_metadata, self.variables)) == self._metadata
        except ValueError:  # an array took the place of another
            return False
        return same_metadata and all(map(operator.is_, self._everything(), self._seen))

    def equals(self, other: "Snapshot") -> bool:
        """Whether both hold the very same variables and arrays, in equal structures."""
        ours, theirs = [*self.variables, *self.arrays], [*other.variables, *other.arrays]
        return _alike(self, other) and all(map(operator.is_, ours, theirs))

    def values(self) -> list[Any]:
        return [variable.get_raw_value() for variable in self.variables]


def _static(x: Any) -> Any:
    """What a trace may depend on in an item, less the arrays and containers that are watched."""
    if isinstance(x, tuple):
        return list(map(_static, x))
    if isinstance(x, _SCALARS):
        return type(x), x  # 1 equals 1.0 and True
    watched = (
        isinstance(x, jax.Array | np.ndarray | jax.Ref | set) or is_node(x) or _is_container(x)
    )
    return None if watched else x


def _alike(a: Structure | Snapshot, b: Snapshot) -> bool:
    try:
        return bool(a.contents == b.contents and a.graphdef == b.graphdef)
    except ValueError:  # an array among the static attributes
        return False


def _is_container(x: Any) -> bool:
    return not isinstance(x, type) and not jax.tree_util.all_leaves([x])


class Snapshots:
    """The snapshots of the objects that one function was last called with."""

    def __init__(self) -> None:
        self._recent: dict[tuple[Any, ...], tuple[Snapshot, Structure, Any]] = {}
        self._structures: list[Structure] = []

    def of(self, nodes: Sequence[Any]) -> tuple[Snapshot, Structure]:
        key = (*map(id, nodes), *map(type, nodes))
        known = self._recent.get(key)
        if known and known[0].is_current():
            return known[:2]
        snapshot = Snapshot(nodes)
        structure = self._structure(snapshot)
        self._recent.pop(key, None)
        # The snapshot must go when an object does: to free its arrays, and as ids are reused.
        # A variable cannot be watched for that, and a child's link to its parent would prevent it.
        held = nodes and set(map(id, nodes)) <= set(map(id, snapshot.children))
        if not (held or any(map(is_variable, nodes))):
            recent = self._recent
            watchers = [weakref.ref(node, lambda _: recent.pop(key, None)) for node in nodes]
            recent[key] = snapshot, structure, watchers
            if len(recent) > _KEPT:
                recent.pop(next(iter(recent)), None)
        return snapshot, structure

    def _structure(self, snapshot: Snapshot) -> Structure:
        for structure in reversed(self._structures):
            if _alike(structure, snapshot):
                return structure
        self._structures.append(Structure(snapshot))
        return self._structures[-1]
