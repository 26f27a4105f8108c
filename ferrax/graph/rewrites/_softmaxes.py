"""Rewrites of `softmax`, `log_softmax` and `logsumexp`, in the forms that `vmap` gives them too."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ferrax import ops
from ferrax.graph.ir.constants import constant_scalar, constant_value
from ferrax.graph.ir.dataflow import Graph, Node
from ferrax.graph.ir.jaxprs import body, jax_function
from ferrax.graph.rewrites._patterns import Call, call, match, nearest, nearest_sum
from ferrax.graph.rewrites._substitutions import replace_function
from ferrax.graph.rewrites._views import View, arranged
from ferrax.rules import Op


def _replace_reduction(
    node: Node, plain: Callable[..., Any], op: Op[...], depth: int
) -> Call | None:
    total = nearest_sum(node, depth)
    if total is None:
        return None
    x, axes = total
    mask = nearest(node, lambda each: each.type.dtype == bool, 1)
    found = replace_function(node, plain, op, x=x, axis=axes, where=mask and mask.type)
    return found or _replace_vmapped(node, plain, op, axis=axes)


def _replace_vmapped(
    node: Node, plain: Callable[..., Any], op: Op[...], **options: Any
) -> Call | None:
    """Match `plain` under a `vmap` over an inner axis, which adds a transpose to its trace."""

    def is_shift(each: Node) -> bool:
        return each.primitive == "sub" and each.args[0].primitive == "transpose"

    result = Graph(body(node.equation)).outputs[0] if jax_function(node.equation) else node
    shift = nearest(result, is_shift, 7)
    if shift is None:
        return None
    moved = shift.args[0]
    order = tuple(map(int, moved.equation.params["permutation"]))
    x = moved.args[0].type.update(dtype=node.type.dtype)
    found = match(node, _vmapped, plain=plain, order=order, x=x, **options)
    return call(op, x=call(jnp.transpose, found["x"], order), **options) if found else None


def _vmapped(plain: Any, order: tuple[int, ...], x: jax.Array, axis: Any, **options: Any) -> Any:
    """`plain(x.transpose(order), axis)`, with a `vmap` for each axis that goes to the front."""
    count = next(n for n in range(len(order)) if list(order[n:]) == sorted(order[n:]))
    fn = functools.partial(plain, axis=tuple(i - count for i in axis), **options)
    for n in reversed(range(count)):
        fn = jax.vmap(fn, sorted(order[n:]).index(order[n]))
    return fn(x)


def softmax(node: Node) -> Call | None:
    """`jax.nn.softmax(x)` and `exp(x) / exp(x).sum(axis, keepdims=True)`."""
    found = plain_softmax(node)
    if found is None or not (masks := _masks_of(view_of(found.kwargs["x"]))):
        return found

    def run(*arrays: jax.Array, x: jax.Array, axis: Any, where: Any = None) -> jax.Array:
        hidden = jnp.zeros((1,) * x.ndim, bool)
        for array, (view, value) in zip(arrays, masks, strict=True):
            hidden |= arranged(array, view.axes, range(x.ndim)) == value
        is_empty = jnp.all(hidden, axis, keepdims=True)
        return ops.softmax(jnp.where(is_empty, 0, x), axis, where) * (~is_empty).astype(x.dtype)

    return Call(run, [view.node for view, _ in masks], found.kwargs)


def view_of(x: Node | Call) -> View:
    """The argument of a matched function. Under `vmap` it is a transpose that is yet to be made."""
    if isinstance(x, Node):
        return View.of(x)
    source, order = x.args
    return View.of(source).transposed_from(source, order)


def _masks_of(view: View, depth: int = 4) -> list[tuple[View, Any]]:
    """Where the program itself has put -inf into `view`: each array, where it equals its value.

    A row that those hide wholly gives zeros. Any other row of -inf may be of numbers that have
    overflowed, and gives NaN as in JAX.
    """
    bare = view.bare()
    if bare.node.is_argument or not bare.node.active:
        known = constant_value(view.source().node)
        return [(view.source(), -math.inf)] if known is None or -math.inf in known else []
    if not depth:
        return []
    args = [bare.argument(i) for i in range(len(bare.node.args))]
    if bare.node.primitive == "add":
        return [*_masks_of(args[0], depth - 1), *_masks_of(args[1], depth - 1)]
    if bare.node.primitive == "select_n" and args[0].node.type.dtype == bool:
        for i in (1, 2):
            if constant_scalar(args[i].node) == -math.inf:
                return [(args[0].source(), i == 2), *_masks_of(args[3 - i], depth - 1)]
    for i in {"mul": (0, 1), "div": (0,)}.get(bare.node.primitive or "", ()):
        if (constant_scalar(args[1 - i].node) or 0) > 0:
            return _masks_of(args[i], depth - 1)
    return []


def plain_softmax(node: Node) -> Call | None:
    """The call of the op that equals a softmax in plain JAX."""
    if node.primitive not in ("div", "jit", "custom_jvp_call"):
        return None
    depth = {"div": 2, "jit": 3, "custom_jvp_call": 0}[node.primitive]
    found = _replace_reduction(node, jax.nn.softmax, ops.softmax, depth)
    if found or node.primitive != "div" or not (total := nearest_sum(node.args[1], 1)):
        return found
    return replace_function(
        node, _naive_softmax, ops.softmax, x=total[0], axis=total[1]
    ) or replace_function(node, _naive_flat_softmax, ops.softmax, x=total[0], axis=total[1])


def _naive_softmax(x: jax.Array, axis: Any) -> jax.Array:
    return jnp.exp(x) / jnp.exp(x).sum(axis, keepdims=True)


def _naive_flat_softmax(x: jax.Array, axis: Any) -> jax.Array:
    return jnp.exp(x) / jnp.exp(x).sum()


def log_softmax(node: Node) -> Call | None:
    """`jax.nn.log_softmax(x)`."""
    if jax_function(node.equation) != "log_softmax":
        return None
    return _replace_reduction(node, jax.nn.log_softmax, ops.log_softmax, 0)


def logsumexp(node: Node) -> Call | None:
    """`jax.nn.logsumexp(x)`."""
    if node.primitive == "add" and node.args[0].primitive == "log":
        total = nearest_sum(node.args[0], 3)
    else:
        total = nearest_sum(node, 0) if node.primitive == "custom_jvp_call" else None
    if total is None:
        return None
    x, axes = total
    options = {"axis": axes, "keepdims": x.ndim == node.type.ndim}
    found = replace_function(node, _logsumexp, ops.logsumexp, x=x, **options)
    return found or _replace_vmapped(node, _logsumexp, ops.logsumexp, **options)


def _logsumexp(x: jax.Array, axis: Any, keepdims: bool) -> jax.Array:
    return jax.nn.logsumexp(x, axis, keepdims=keepdims)
