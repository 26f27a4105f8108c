"""Following a value back through casts and changes of layout, without losing track of its axes.

Libraries write the same norm or attention with different reshapes and transposes, and `vmap` adds
more. So a large pattern is matched on views, and not on the exact graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ferrax.graph.ir.constants import constant_scalar
from ferrax.graph.ir.dataflow import Node, inlined

# These return their argument, and only tell `jax.checkpoint` or the compiler something about it.
ANNOTATIONS = ("name", "sharding_constraint", "copy")


class View(NamedTuple):
    """A node, with the axis of the pattern that each of its own axes lies along.

    An axis of size 1 may have `None`.
    """

    node: Node
    axes: tuple[int | None, ...]

    @classmethod
    def of(cls, node: Node) -> "View":
        return cls(node, tuple(range(node.type.ndim)))

    @property
    def spans(self) -> list[Any]:
        """The pattern's axes that it varies along, in its own order."""
        return [
            axis for axis, size in zip(self.axes, self.node.type.shape, strict=True) if size != 1
        ]

    def argument(self, i: int) -> "View":
        """An argument of an elementwise primitive, which is a scalar or has the same rank."""
        arg = self.node.args[i]
        return View(arg, self.axes if arg.type.ndim else ())

    def arguments(self, primitive: str) -> list["View"]:
        """The bare arguments if this is that elementwise primitive, and otherwise none."""
        if self.node.primitive != primitive:
            return []
        return [self.argument(i).bare() for i in range(len(self.node.args))]

    def lineage(self, *, is_exact: bool = False) -> list["View"]:
        """This view and each earlier one of the same elements, even inside a `jit`.

        Unless it `is_exact`, it goes past roundings, names and sharding constraints too. Leaving
        those out of a pattern only widens it.
        """
        views = [self]
        while before := views[-1]._before(is_exact):
            views.append(before)
        return views

    def bare(self) -> "View":
        """The step that computes these elements, for matching."""
        return self.lineage()[-1]

    def source(self) -> "View":
        """The first value that has these elements with the same digits, and can be an argument."""
        views = self.lineage(is_exact=True)
        return next((view for view in reversed(views) if not view.node.is_inlined), self)

    def uncast(self) -> "View":
        """The same array before any casts to a wider float."""
        before = is_cast(self.node) and self._before(is_exact=True)
        return before.uncast() if before else self

    def transposed_from(self, source: Node, order: Sequence[int]) -> "View":
        """The view of `source`, where this is `source.transpose(order)`."""
        return View(source, tuple(self.axes[order.index(i)] for i in range(len(order))))

    def _before(self, is_exact: bool) -> "View | None":
        node, axes = self
        if node.primitive == "jit" and (inner := inlined(node)) is not node:
            return View(inner, axes)
        if not node.args:
            return None
        name, params, source = node.primitive, node.equation.params, node.args[0]
        if is_cast(node):
            keeps_digits = node.type.dtype == jnp.promote_types(node.type.dtype, source.type.dtype)
            return View(source, axes) if keeps_digits or not is_exact else None
        if name == "pvary" or (name in ANNOTATIONS and not is_exact):
            return View(source, axes)
        if name == "broadcast_in_dim":
            return View(source, tuple(axes[i] for i in params["broadcast_dimensions"]))
        if name == "transpose":
            return self.transposed_from(source, params["permutation"])
        if is_reshape(node) and _long(source) == _long(node):
            spans = iter(self.spans)
            return View(source, tuple(None if n == 1 else next(spans) for n in source.type.shape))
        if name == "select_n" and (which := constant_scalar(source)) is not None:
            return self.argument(1 + int(which))
        return None


def _long(node: Node) -> list[int]:
    return [size for size in node.type.shape if size != 1]


def is_float(node: Node) -> bool:
    """Whether it has 16 bits or more. A cast to fewer quantizes, so it must not be skipped."""
    return jnp.issubdtype(node.type.dtype, jnp.floating) and node.type.dtype.itemsize > 1


def is_cast(node: Node) -> bool:
    """Whether it is a cast that a pattern may span. The ops compute in float32, so that excludes
    one to or from float64."""
    if node.primitive != "convert_element_type" or not (is_float(node) and is_float(node.args[0])):
        return False
    return (node.type.dtype.itemsize > 4) == (node.args[0].type.dtype.itemsize > 4)


def is_reshape(node: Node) -> bool:
    """Whether a step gives the elements of its argument another shape, in the same order."""
    if node.primitive not in ("reshape", "squeeze", "broadcast_in_dim"):
        return False
    params = node.equation.params
    order = list(params.get("broadcast_dimensions", ()))
    is_transposed = order != sorted(order) or (node.primitive == "reshape" and params["dimensions"])
    return node.args[0].type.size == node.type.size and not is_transposed


def arranged(x: Array, axes: Sequence[Any], order: Sequence[Any]) -> Array:
    """An array whose axes lie along `axes`, with one axis for each of `order`, in that order.

    The axes that it lacks get size 1. Those that `order` lacks must have size 1.
    """
    sizes = {axis: size for axis, size in zip(axes, x.shape, strict=True) if size != 1}
    kept = list(sizes)
    permutation = [kept.index(axis) for axis in order if axis in sizes]
    if permutation != sorted(permutation):
        x = x.reshape(list(sizes.values())).transpose(permutation)
    return x.reshape([sizes.get(axis, 1) for axis in order])
