"""Caches the result of `nnx.split`, and detects when a module has changed since.

`nnx.jit` walks every module in Python on every call. A snapshot keeps each container that the walk
went through. Later calls compare the containers' contents by identity, in loops that run in C.
"""

import itertools
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend.backend import register_backend_cache

from ferrax._util.internals import guard
from ferrax._util.nodes import is_node, is_variable

_MAX_SNAPSHOTS = 8  # for one function, which may be called with several combinations of objects
_SCALARS = (bool, int, float, str, type(None))


class Structure:
    """Everything about some NNX objects except their arrays.

    It is a static argument of `jit`, and hashes by identity so that the cache lookup is cheap.
    """

    def __init__(self, snapshot: "Snapshot") -> None:
        self.graphdef, self.contents = snapshot.graphdef, snapshot.contents
        self.template = jax.tree.map(lambda _: 0, snapshot.state)
        self.is_changed_by_the_function = False

    def equals(self, other: "Structure") -> bool:
        return self is other or _same_structure(self, other)

    def build(self, values: Sequence[Any], arrays: Sequence[Any]) -> Any:
        """New objects of this structure, which hold these variable values and plain arrays."""
        flat, tree = jax.tree.flatten(jax.tree.map(lambda x: x, self.template), is_leaf=is_variable)
        for variable, value in zip(filter(is_variable, flat), values, strict=True):
            variable.set_raw_value(value)
        bare = iter(arrays)
        flat = [leaf if is_variable(leaf) else next(bare) for leaf in flat]
        return nnx.merge(self.graphdef, jax.tree.unflatten(tree, flat))


class Snapshot:
    """The variables of some NNX objects. It stays current while only their values change.

    Attributes:
        arrays: Arrays that are attributes, with no variable around them.
        children: The NNX objects nested in the given ones.
        contents: The static items of their lists, sets and dicts, copied.
    """

    def __init__(self, nodes: Sequence[Any]) -> None:
        self.graphdef, self.state = nnx.split(tuple(nodes))
        flat = jax.tree.leaves(self.state, is_leaf=is_variable)
        self.variables = [leaf for leaf in flat if is_variable(leaf)]
        self.arrays = [leaf for leaf in flat if not is_variable(leaf)]
        self._metadata = [variable.get_metadata() for variable in self.variables]
        self._containers: list[Any] = []
        # The graphdef holds a static list by reference, so it cannot show that the list was edited.
        self.contents: list[Any] = []
        self._collect_containers(nodes, set())
        self._old_items = list(self._items())
        self._sizes = list(map(len, self._containers))
        self.children = list(filter(lambda x: isinstance(x, nnx.Pytree), self._old_items))
        self._classes = list(map(type, self.children))

    def _collect_containers(self, items: Any, visited: set[int]) -> None:
        values: Any
        for item in items:
            if isinstance(item, (*_SCALARS, nnx.Variable, jax.Array)) or id(item) in visited:
                continue
            visited.add(id(item))
            if isinstance(item, list | set | dict):
                values = item.values() if isinstance(item, dict) else item
                self._containers += [item, values] if isinstance(item, dict) else [item]
                self.contents.append(
                    _static_part(tuple(item.items() if isinstance(item, dict) else item))
                )
            elif isinstance(item, tuple):
                values = item
            elif hasattr(item, "__dict__") and (is_node(item) or _is_container(item)):
                values = vars(item).values()
                self._containers += [vars(item), values]
            else:
                continue
            self._collect_containers(values, visited)

    def _items(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._containers)

    def is_current(self) -> bool:
        if list(map(len, self._containers)) != self._sizes:
            return False
        if list(map(type, self.children)) != self._classes:
            return False
        try:
            same_metadata = list(map(nnx.Variable.get_metadata, self.variables)) == self._metadata
        except ValueError:  # metadata holds a new array, and comparing arrays gives no bool
            return False
        return same_metadata and all(map(operator.is_, self._items(), self._old_items))

    def equals(self, other: "Snapshot") -> bool:
        """Whether both hold the very same variables and arrays, in equal structures."""
        ours, theirs = [*self.variables, *self.arrays], [*other.variables, *other.arrays]
        return _same_structure(self, other) and all(map(operator.is_, ours, theirs))

    def values(self) -> list[Any]:
        return [variable.get_raw_value() for variable in self.variables]


def _static_part(x: Any) -> Any:
    """The part of an item that a trace may depend on. Arrays and containers give `None`, as they
    are compared separately."""
    if isinstance(x, tuple):
        return list(map(_static_part, x))
    if isinstance(x, _SCALARS):
        return type(x), x  # with its type, because 1 == 1.0 == True
    is_separate = (
        isinstance(x, jax.Array | np.ndarray | jax.Ref | set) or is_node(x) or _is_container(x)
    )
    return None if is_separate else x


def _same_structure(a: Structure | Snapshot, b: Structure | Snapshot) -> bool:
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
        self._lock = threading.RLock()
        register_backend_cache(self, "ferrax.compile")

    def cache_clear(self) -> None:
        """`jax.clear_caches` calls this. A lambda in a structure may keep its model alive."""
        with self._lock:
            self._recent.clear()
            self._structures.clear()

    def of(self, nodes: Sequence[Any]) -> tuple[Snapshot, Structure]:
        key = (*map(id, nodes), *map(type, nodes))
        known = self._recent.get(key)
        if known and known[0].is_current():
            return known[:2]
        with self._lock:
            return self._take(key, nodes)

    def _take(self, key: tuple[Any, ...], nodes: Sequence[Any]) -> tuple[Snapshot, Structure]:
        snapshot = Snapshot(nodes)
        structure = self._structure(snapshot)
        self._recent.pop(key, None)
        # A snapshot must be dropped when one of its objects is freed, to release the arrays and
        # because ids are reused. So there is no caching for a bare variable, which allows no weak
        # reference, or for objects that their children point back at, which it would keep alive.
        has_cycle = nodes and set(map(id, nodes)) <= set(map(id, snapshot.children))
        if not (has_cycle or any(map(is_variable, nodes))):
            recent = self._recent
            weak_refs = [weakref.ref(node, lambda _: recent.pop(key, None)) for node in nodes]
            recent[key] = snapshot, structure, weak_refs
            for oldest in list(recent)[:-_MAX_SNAPSHOTS]:  # any thread may free an object meanwhile
                recent.pop(oldest, None)
        return snapshot, structure

    def _structure(self, snapshot: Snapshot) -> Structure:
        for structure in reversed(self._structures):
            if _same_structure(structure, snapshot):
                return structure
        self._structures.append(Structure(snapshot))
        return self._structures[-1]


@guard("flax", "each call of a function from fx.compile has the overhead of nnx.jit")
def snapshots_are_reliable() -> bool:
    """Whether the installed Flax behaves as `Snapshot` assumes.

    Flax does not promise that `nnx.split` returns the objects' own variables, that `get_metadata`
    returns a copy, or that an object keeps its attributes and items in its `__dict__`.
    """
    module: Any = nnx.Module()
    variable = module.weight = nnx.Param(1.0, tag="old")
    module.mode, module.items, module.named = "old", nnx.List([1]), nnx.Dict(item=1)

    snapshot = Snapshot([module])
    (first,), (second,) = (Structure(snapshot).build([x], []) for x in (2.0, 3.0))
    if [each.weight.get_raw_value() for each in (module, first, second)] != [1, 2, 3]:
        return False
    if list(map(id, snapshot.variables)) != [id(variable)]:
        return False
    for change in (
        lambda: variable.set_metadata(tag="new"),
        lambda: setattr(module, "mode", "new"),
        lambda: setattr(module, "weight", nnx.Param(1.0, tag="new")),
        lambda: operator.setitem(module.items, 0, 2),
        lambda: operator.setitem(module.named, "item", 2),
    ):
        snapshot = Snapshot([module])
        change()
        if snapshot.is_current():
            return False
    return True
