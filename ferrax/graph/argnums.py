"""Which arguments of a call, and which arrays in them, get a gradient."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from ferrax._util.equinox import differentiable_part
from ferrax._util.nodes import is_node, is_variable, leaves

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def differentiated(args: Sequence[Any], argnums: Argnums) -> list[Any]:
    """The arrays that get a gradient."""
    found = []
    for argnum in argnums if isinstance(argnums, Sequence) else [argnums]:
        picked = argnum if isinstance(argnum, nnx.DiffState) else nnx.DiffState(argnum, nnx.Param)
        for leaf in leaves(differentiable_part(args[picked.argnum])[0]):
            is_module = is_node(leaf) and not is_variable(leaf)
            found += jax.tree.leaves(nnx.state(leaf, picked.filter) if is_module else leaf)
    return found


def positions_of(argnums: Argnums, count: int) -> Any:
    """`argnums`, checked against `count` positional arguments and counted from the first."""
    if isinstance(argnums, Sequence):
        return tuple(_position(argnum, count) for argnum in argnums)
    return _position(argnums, count)


def _position(argnum: int | nnx.DiffState, count: int) -> int | nnx.DiffState:
    index = argnum.argnum if isinstance(argnum, nnx.DiffState) else argnum
    if not -count <= index < count:
        raise TypeError(
            f"argnums asks for the gradient of argument {index}, but the call has {count} "
            "positional arguments. Pass that argument by position."
        )
    if isinstance(argnum, nnx.DiffState):
        return nnx.DiffState(index % count, argnum.filter)
    return index % count
