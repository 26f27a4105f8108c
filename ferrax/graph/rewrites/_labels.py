"""Reading labels out of the ways in which a program picks a class from each row of a table."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import GatherScatterMode

from ferrax.graph.ir.constants import constant_scalar, constant_value
from ferrax.graph.ir.dataflow import Node, inlined
from ferrax.graph.rewrites._patterns import Call, call
from ferrax.graph.rewrites._views import View, arranged, is_float

_NO_CLASS = -1


@dataclasses.dataclass(frozen=True)
class Labels:
    """The labels of a table's rows, flattened.

    Attributes:
        values: A class for each row, or a weight for each row and class.
        ignore_index: The label of the rows that give 0.
        in_range: For an index that JAX clamps, and then gives no gradient: where it does neither.
        is_class: For an index that JAX takes NaN for: where it does not.
    """

    values: Call
    ignore_index: int | None = None
    in_range: Call | None = None
    is_class: Call | None = None


def gathered(node: Node) -> Labels | None:
    """The labels of a `gather`, if it takes one class from each row of its table, in order."""
    (table, indices), params = node.args, node.equation.params
    if not all(isinstance(size, int) for size in table.type.shape):
        return None
    (*rows, classes), grid = table.type.shape, indices.type.shape[:-1]
    numbers, columns = params["dimension_numbers"], _columns(indices)
    if columns is None or set(params["slice_sizes"]) != {1} or math.prod(grid) != math.prod(rows):
        return None
    given = dict(zip(map(int, numbers.start_index_map), columns, strict=True))
    batching = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    for axis, wanted in enumerate(np.indices(rows)):
        index: Any = np.indices(grid)[batching[axis]][..., None] if axis in batching else 0
        index = constant_value(given[axis]) if axis in given else index
        if index is None or not np.all(index == wanted.reshape(*grid, 1)):
            return None
    if (labels := given.get(len(rows))) is None:
        return None

    known, last = constant_value(labels), min(classes - 1, jnp.iinfo(labels.type.dtype).max)
    flat, fill = call(jnp.ravel, labels), params["fill_value"]
    if known is not None and np.all((known >= 0) & (known <= last)):
        return Labels(flat)
    clamped = call(jnp.clip, flat, 0, last)
    is_kept = call(jnp.equal, flat, clamped)
    if params["mode"] == GatherScatterMode.FILL_OR_DROP:
        marked = call(lambda kept, x: jnp.where(kept, x.astype(int), _NO_CLASS), is_kept, flat)
        is_nan = fill is None or math.isnan(fill)
        return Labels(marked, _NO_CLASS, is_class=is_kept) if is_nan else None
    return Labels(clamped, in_range=is_kept if params["mode"] != GatherScatterMode.CLIP else None)


def _columns(indices: Node) -> list[Node] | None:
    """The index along each axis that a gather is given one for."""
    if indices.type.shape[-1] == 1:
        return [indices]
    is_joined = indices.primitive == "concatenate" and len(indices.args) == indices.type.shape[-1]
    if is_joined and indices.equation.params["dimension"] == indices.type.ndim - 1:
        return list(indices.args)
    return None


def weighted_sums(node: Node) -> Iterator[tuple[Node, View, bool]]:
    """Each way to read `node` as sum(weights * table) along the last axis: the table, the weights,
    and whether the rows are summed too."""
    if node.primitive == "dot_general":
        a, b = node.args
        rows, last = tuple(range(a.type.ndim - 1)), (a.type.ndim - 1,)
        numbers = node.equation.params["dimension_numbers"]
        if a.type.shape == b.type.shape and numbers == ((last, last), (rows, rows)):
            yield from ((a, View.of(b), False), (b, View.of(a), False))
    if node.primitive != "reduce_sum":
        return
    terms = inlined(View.of(node.args[0]).uncast().node)
    is_by_row = tuple(node.equation.params["axes"]) == (terms.type.ndim - 1,)
    if not (is_by_row or node.type.size == 1):
        return
    view, args = View.of(terms), terms.args
    pairs = ((0, 1), (1, 0)) if terms.primitive == "mul" else ()
    if terms.primitive == "select_n" and args[0].type.dtype == bool:
        pairs = ((2, 0),) if constant_scalar(args[1]) == 0 else ()  # type: ignore[assignment]
    for table, weights in pairs:
        if args[table].type.shape == terms.type.shape:
            yield args[table], view.argument(weights), not is_by_row


def weighted(weights: View, table: Node) -> Labels:
    """The labels that weights stand for: the classes if they are one-hot, or else themselves."""
    shape, order = table.type.shape, range(table.type.ndim)
    classes = _classes_of_one_hot(weights, shape)
    view = classes or weights.source()

    def dense(x: Array) -> Array:
        x = jnp.broadcast_to(arranged(x, view.axes, order), shape).reshape(-1, shape[-1])
        return x if is_float(view.node) else x.astype(table.type.dtype)

    def sparse(x: Array) -> Array:
        x = jnp.broadcast_to(arranged(x, view.axes, order[:-1]), shape[:-1]).ravel().astype(int)
        return jnp.where((x >= 0) & (x < shape[-1]), x, _NO_CLASS)  # its row is all zeros

    return Labels(call(sparse, view.node), _NO_CLASS) if classes else Labels(call(dense, view.node))


def _classes_of_one_hot(weights: View, shape: tuple[int, ...]) -> View | None:
    """The integers, if the weights are `integers[..., None] == arange(classes)`."""
    view, last = weights.bare(), len(shape) - 1
    if view.node.primitive == "convert_element_type" and view.node.args[0].type.dtype == bool:
        view = view.argument(0).bare()
    sides = view.arguments("eq")
    for labels, classes in zip(sides, sides[::-1], strict=True):
        is_integer = jnp.issubdtype(labels.node.type.dtype, jnp.integer)
        if is_integer and last not in labels.spans and last in classes.spans:
            value: Any = constant_value(classes.node)
            is_along = value is not None and value.size == value.shape[classes.axes.index(last)]
            if is_along and np.array_equal(np.ravel(value), np.arange(shape[-1])):
                return labels
    return None
