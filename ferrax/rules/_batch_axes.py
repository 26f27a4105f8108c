"""Keeping the batch axes of `vmap` where JAX expects them.

Inside `vmap`, each primitive leaves the batch axis where it suits it. JAX takes for granted that a
function and its custom rule leave it in the same place. If they do not, and the axes happen to be
of one size, the rule's result is silently transposed.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from ferrax._util.internals import split_batch

T = TypeVar("T")
Places = Sequence[int | None]
FlatFunction = Callable[..., Sequence[Any]]

_primitive = Primitive("ferrax_batch_axes")
_primitive.multiple_results = True


def batched(fn: FlatFunction, axis: Any, dims: Places) -> tuple[FlatFunction, Places]:
    """`fn` over a batch, for a batching rule, and where each result has its batch axis.

    The function is to be traced to a jaxpr, which fills the list in. Unlike `jax.vmap` it moves no
    axis, as the move would change where an outer `vmap` leaves its own.
    """
    places: list[int | None] = []

    def over_batch(*args: Any) -> list[Any]:
        results: list[Any] = []

        def record(*xs: Any) -> None:
            pairs = list(map(split_batch, fn(*xs)))
            results[:], places[:] = [y for y, _ in pairs], [place for _, place in pairs]

        options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
        jax.vmap(record, tuple(dims), **options)(*args)
        return results

    return over_batch, places


def with_batch_axes_of(fn: Callable[..., T], xs: Sequence[Array], y: T) -> T:
    """`y`, whose batch axes are where those of `fn(*xs)` would be.

    `fn` is never run, and does not show in a jaxpr, so `y` owes nothing to what it computes.
    """
    leaves, structure = jax.tree.flatten(y)
    like = lambda *xs: jax.tree.leaves(fn(*xs))  # noqa: E731
    return jax.tree.unflatten(structure, _primitive.bind(*xs, *leaves, like=like, count=len(xs)))


def _results(*args: Any, like: FlatFunction, count: int) -> list[Any]:
    return list(args[count:])


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return _primitive.bind(*primals, **params), _results(*tangents, **params)


def _batch(axis: Any, args: Sequence[Any], dims: Places, *, like: FlatFunction, count: int) -> Any:
    over_batch, wanted = batched(like, axis, dims[:count])
    like = jaxpr_as_fun(jax.make_jaxpr(over_batch)(*args[:count]))
    ys, places = list(args[count:]), list(dims[count:])
    for i, place in enumerate(wanted):
        if place is not None:
            ys[i] = jnp.moveaxis(batching.bdim_at_front(ys[i], places[i], axis.size), 0, place)
            places[i] = place
    return _primitive.bind(*args[:count], *ys, like=like, count=count), places


_primitive.def_impl(_results)
_primitive.def_abstract_eval(_results)
mlir.register_lowering(_primitive, mlir.lower_fun(_results))
ad.primitive_jvps[_primitive] = _jvp
batching.fancy_primitive_batchers[_primitive] = _batch
