"""Writing a compiled call's results into NNX variables, and preparing variables for donation."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ferrax._util.nodes import is_node, is_variable

Setter = Callable[[Any, Any], None]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Unchanged:
    """What a compiled call returns in place of a value that it did not change."""


UNCHANGED = _Unchanged()


def assign(variables: Sequence[nnx.Variable], values: Sequence[Any]) -> None:
    """Store each value in its variable, unless it is `UNCHANGED`."""
    # `set_raw_value` checks that the variable belongs to the current trace, so that no tracer
    # leaks. With 180 variables the checks take 1 ms, and all other overhead of a call 0.6 ms.
    kinds = set(map(type, jax.tree.leaves(values)))
    has_tracers = any(issubclass(kind, jax.core.Tracer) for kind in kinds)
    store = nnx.Variable.set_raw_value if has_tracers else fastest_setter()
    for variable, value in zip(variables, values, strict=True):
        if value is not UNCHANGED:
            store(variable, value)


@functools.cache
def fastest_setter() -> Setter:
    """A setter that writes straight to the slot that holds a variable's value.

    Flax has no public setter without the trace check, so the slot is found by trying each one. If
    none has the same effect as `set_raw_value` in the installed Flax, that method is returned.
    """
    slots = [x for x in vars(nnx.Variable).values() if isinstance(x, types.MemberDescriptorType)]
    for slot in slots:
        with contextlib.suppress(Exception):  # writing to another slot breaks the test variable
            if _acts_as_set_raw_value(slot.__set__, slots):
                return slot.__set__
    return nnx.Variable.set_raw_value


def _acts_as_set_raw_value(setter: Setter, slots: Sequence[Any]) -> bool:
    """Whether both setters leave a variable in the same state, and Flax reads the new value."""
    old, new = object(), object()
    ours, reference = nnx.Param(old), nnx.Param(old)

    def read(variable: Any) -> list[Any]:
        return [variable.get_raw_value(), variable.get_value(), *jax.tree.leaves(variable)]

    def fields(variable: Any) -> list[Any]:
        return [getattr(variable, "__dict__", None), *(slot.__get__(variable) for slot in slots)]

    read(ours), read(reference)  # fills any cache that a setter would have to clear
    setter(ours, new)
    reference.set_raw_value(new)
    return fields(ours) == fields(reference) and read(ours) == [new] * 3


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
