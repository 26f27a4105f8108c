"""Equinox modules, whose leaves may be functions and flags as well as arrays.

Equinox is never imported here: a program that has such a module has imported it already.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ferrax._util.nodes import dotted, is_array, is_node


def is_equinox(x: Any) -> bool:
    return "equinox" in sys.modules and isinstance(x, sys.modules["equinox"].Module)


def is_wrapper(x: Any) -> bool:
    """Whether it is a module that stands for a function, as a bound method or `filter_jit` is."""
    return is_equinox(x) and hasattr(type(x), "__wrapped__")


def _is_inexact(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def _changed(tree: Any, wanted: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """A pytree with its `wanted` parts changed, or the same object if it has none."""
    if "equinox" not in sys.modules:
        return tree
    try:
        flat, structure = jax.tree.flatten(tree, is_leaf=lambda x: is_node(x) or wanted(x))
    except ValueError:  # keys that cannot be sorted, which a static argument may have
        return tree
    if not any(map(wanted, flat)):
        return tree
    return jax.tree.unflatten(structure, [change(x) if wanted(x) else x for x in flat])


def _has_other_leaves(x: Any, is_taken: Callable[[Any], bool]) -> bool:
    """Whether it is a module that JAX cannot take as a plain pytree."""
    leaves = jax.tree.leaves(x) if is_equinox(x) else ()
    return not all(isinstance(leaf, float) or is_taken(leaf) for leaf in leaves)


def differentiable_part(tree: Any, allow_int: bool = False) -> tuple[Any, Callable[[Any], Any]]:
    """A pytree whose modules have `None` for all but their floating-point arrays, as the gradients
    of `eqx.filter_grad` do, and a function that puts the rest back."""
    is_taken = (lambda x: is_array(x) or isinstance(x, int)) if allow_int else _is_inexact
    part = _changed(
        tree,
        lambda x: _has_other_leaves(x, is_taken),
        lambda module: jax.tree.map(lambda x: x if _is_inexact(x) else None, module),
    )

    def whole(new: Any) -> Any:
        def is_leaf(x: Any) -> bool:
            return x is None or is_node(x)

        return jax.tree.map(lambda a, b: b if a is None else a, new, tree, is_leaf=is_leaf)

    return part, (lambda new: new) if part is tree else whole


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class _Arrays:
    """A module as a pytree of its arrays alone. Its other leaves are part of the structure.

    Attributes:
        static: Its structure, and for each leaf `None` or else its type and value.
    """

    arrays: tuple[Any, ...]
    names: tuple[str, ...]
    static: tuple[Any, tuple[Any, ...]]

    @classmethod
    def of(cls, module: Any) -> "_Arrays":
        flat, structure = jax.tree.flatten_with_path(module)
        arrays = {dotted(path): x for path, x in flat if is_array(x)}
        others = tuple(None if is_array(x) else (type(x), x) for _, x in flat)
        return cls(tuple(arrays.values()), tuple(arrays), (structure, others))

    def module(self) -> Any:
        (structure, others), arrays = self.static, iter(self.arrays)
        return jax.tree.unflatten(structure, [x[1] if x else next(arrays) for x in others])

    def tree_flatten_with_keys(self) -> Any:
        keys = map(jax.tree_util.GetAttrKey, self.names)
        return list(zip(keys, self.arrays, strict=True)), (self.names, self.static)

    @classmethod
    def tree_unflatten(cls, rest: Any, arrays: Any) -> "_Arrays":
        return cls(tuple(arrays), *rest)


def for_jit(tree: Any) -> Any:
    """A pytree whose modules can pass into and out of `jit`, as under `eqx.filter_jit`."""
    return _changed(tree, lambda x: _has_other_leaves(x, is_array), _Arrays.of)


def from_jit(tree: Any) -> Any:
    """The inverse of `for_jit`."""
    return _changed(tree, lambda x: isinstance(x, _Arrays), _Arrays.module)
