"""A model's weights by name."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from ferrax._util.nodes import dotted, is_variable

# These belong to one run or one call, and not to what a model has learned.
_TRANSIENT = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)


def join(*parts: Any) -> str:
    return ".".join(filter(None, map(str, parts)))


def walk(node: Any, path: str = "", ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield every module, variable and array with its name. A shared one comes once per name."""
    if id(node) in ancestors or isinstance(node, _TRANSIENT):
        return
    if isinstance(node, nnx.Variable | jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        yield path, node
        return
    if isinstance(node, nnx.Pytree):
        yield path, node
        children: Any = sorted(vars(node).items(), key=lambda item: str(item[0]))
    else:
        flat = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
        children = [(jax.tree_util.keystr(keys, simple=True), x) for keys, x in flat if keys]
    for key, child in children:
        yield from walk(child, join(path, key), (*ancestors, id(node)))


def _part(model: nnx.Module, only: Any) -> Any:
    """An NNX filter for a path, a filter, or a list of those. A tied weight has several paths."""
    if only is None:
        return ...
    if isinstance(only, list | tuple) and only:
        return nnx.Any(*(_part(model, item) for item in only))
    chosen = only
    if isinstance(only, str):
        own = {id(x) for name, x in walk(model) if f"{name}.".startswith(f"{only}.")}

        def chosen(path: Any, x: Any) -> bool:
            return id(x) in own

    if not jax.tree.leaves(nnx.state(model, chosen)):
        raise ValueError(f"only= has {only!r}, which matches no weight of {type(model).__name__}.")
    return chosen


class Weights:
    """The arrays of a model that are saved, or those of the part that `only` selects.

    Attributes:
        arrays: Each array, under the first of its names if it is tied.
        first_names: Maps every name to the name under which `arrays` holds that variable.
    """

    def __init__(self, model: nnx.Module, only: Any = None) -> None:
        if not isinstance(model, nnx.Module):
            raise TypeError(
                f"Expected an NNX or Ferrax module, not {type(model).__name__}. "
                "The model comes first, and then the path."
            )
        self._model = model
        self._state = nnx.state(model, nnx.All(nnx.Not(nnx.Any(*_TRANSIENT)), _part(model, only)))
        self.arrays: dict[str, Any] = {}
        owners = {}
        for path, leaf in jax.tree.leaves_with_path(self._state, is_leaf=is_variable):
            value = leaf.get_raw_value() if is_variable(leaf) else leaf
            for inner, x in jax.tree.leaves_with_path(value):
                name = dotted((*path, *inner))
                if name in self.arrays:
                    raise ValueError(f"Two weights are named {name!r}. Rename a key with a dot.")
                self.arrays[name] = x
                if is_variable(leaf) and not inner:
                    owners[id(leaf)] = name
        shared = {name: owners[id(x)] for name, x in walk(model) if id(x) in owners}
        self.first_names = shared | {name: name for name in self.arrays}

    def assign(self, arrays: dict[str, Any]) -> None:
        new = [arrays[name] for name in self.arrays]
        nnx.update(self._model, jax.tree.unflatten(jax.tree.structure(self._state), new))
