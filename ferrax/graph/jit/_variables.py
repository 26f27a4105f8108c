"""Writing a compiled call's results into NNX variables, and preparing variables for donation."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.errors import TraceContextError

from ferrax._util.internals import unchecked_writes, write_unchecked
from ferrax._util.nodes import is_node, is_variable


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Unchanged:
    """What a compiled call returns in place of a value that it did not change."""


UNCHANGED = _Unchanged()


def if_changed(value: Any, old: tuple[list[Any], Any]) -> Any:
    """`value`, or `UNCHANGED` if it has the very leaves and the structure of a flattened one."""
    flat, tree = jax.tree.flatten(value)
    return UNCHANGED if tree == old[1] and all(map(operator.is_, flat, old[0])) else value


def assign(variables: Sequence[nnx.Variable], values: Sequence[Any]) -> None:
    """Store each value in its variable, unless it is `UNCHANGED`."""
    is_safe = False
    for variable, value in zip(variables, values, strict=True):
        if value is UNCHANGED:
            continue
        try:
            variable.set_raw_value(value)
        except TraceContextError:
            # Flax refuses any write from another trace, but only a tracer can leak. The result of
            # a step must not be dropped, as the old value may have been donated.
            is_safe = is_safe or (not _has_tracers(values) and unchecked_writes.holds())
            if not is_safe:
                raise
            write_unchecked(variable, value)


def _has_tracers(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def copy_shared(values: list[Any], others: list[Any]) -> list[Any]:
    """`values`, with a copy of each array that is also held elsewhere and so cannot be donated."""
    seen = set(map(id, others))
    if len(seen.union(map(id, values))) == len(seen) + len(values):
        return values

    def copy_if_seen(x: Any) -> Any:
        if isinstance(x, jax.Array) and id(x) in seen:
            return jnp.copy(x)
        seen.add(id(x))
        return x

    return jax.tree.map(copy_if_seen, values)


def unshare_variables(arguments: list[Any]) -> None:
    """Give each variable among the arguments arrays of its own, which can then be donated."""
    state = jax.tree.leaves(nnx.state(list(filter(is_node, arguments))), is_leaf=is_variable)
    variables = list(filter(is_variable, state))
    values = [variable.get_raw_value() for variable in variables]
    if (own := copy_shared(values, arguments)) is not values:
        assign(variables, own)
