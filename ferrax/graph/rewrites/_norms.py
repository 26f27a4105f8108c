"""Rewrites of norms and other statistics, as Flax, Equinox and `jax.numpy` write them."""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from ferrax import ops
from ferrax.graph.ir.constants import constant_scalar
from ferrax.graph.ir.dataflow import Node, inlined
from ferrax.graph.ir.jaxprs import jax_function
from ferrax.graph.rewrites._functions import rescaled
from ferrax.graph.rewrites._patterns import (
    Call,
    NearMiss,
    call,
    feeds_only,
    is_replaceable,
    nearest,
    typed_as,
)
from ferrax.graph.rewrites._views import View, arranged, is_cast, is_float
from ferrax.rules.arrays import vary_with, widen

# The label of the axis along which statistics are stacked, which the pattern does not have.
_STACKED = -1


class _Devices(NamedTuple):
    """The named axes of a `psum`, and what its result is divided by."""

    names: tuple[Any, ...]
    groups: Any
    divisor: float


class _Mean(NamedTuple):
    """The mean of `x` over `axes`.

    Attributes:
        shape: The shape of the terms that are summed, which `x` may have been broadcast to.
        where: A mask of the elements that count, as a view along the axes of `x`.
        ddof: By how much the divisor is less than the count.
        spans: The pattern's axes that the result varies along.
        outer: Further axes of `x`, over which those means are averaged.
        devices: The `psum` that averages them further.
    """

    x: View
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    where: View | None
    ddof: float
    spans: list[Any]
    outer: tuple[int, ...] = ()
    devices: _Devices | None = None

    def is_like(self, other: "_Mean") -> bool:
        """Whether it is the same average, of whatever array."""
        return self._replace(x=other.x) == other

    @property
    def is_local(self) -> bool:
        return not (self.outer or self.devices)


def _sum_of(view: View) -> tuple[Node, tuple[int, ...]] | None:
    if view.node.primitive != "reduce_sum":
        return None
    return view.node.args[0], tuple(map(int, view.node.equation.params["axes"]))


def _mean_of(view: View) -> _Mean | None:
    if found := _pmean_of(view):
        return found
    total, count = view.arguments("div") or (None, None)
    if total is None or count is None or (summed := _sum_of(total)) is None:
        return None
    (terms, axes), n = summed, constant_scalar(count.node)
    x, size = View.of(terms).uncast(), math.prod(terms.type.shape[i] for i in axes)
    if n is not None:
        return _Mean(x, terms.type.shape, axes, None, size - n, total.spans) if n > 0 else None
    # With a mask, it is sum(where(mask, x, 0)) / sum(mask).
    counted, branches = _sum_of(count), x.bare().arguments("select_n")
    if not (counted and len(branches) == 3) or constant_scalar(branches[1].node) != 0:
        return None
    # Under `vmap` the count may lack axes, so its own are found again among those of x.
    (ones, over), shape = counted, terms.type.shape
    if [ones.type.shape[i] for i in over] != [shape[i] for i in axes]:
        return None
    kept = dict(zip(total.axes, (i for i in range(len(shape)) if i not in axes), strict=True))
    summed_axes, others = dict(zip(over, axes, strict=True)), iter(count.axes)
    places = [
        summed_axes[i] if i in over else kept.get(next(others)) for i in range(ones.type.ndim)
    ]
    mask, of_count = _as_mask(branches[0]), _as_mask(View(ones, tuple(places)))
    if mask.node.type.dtype != bool or (mask.node, mask.spans) != (of_count.node, of_count.spans):
        return None
    return _Mean(x.bare().argument(2).uncast(), shape, axes, mask, 0, total.spans)


def _as_mask(view: View) -> View:
    view = view.bare()
    while view.node.primitive == "convert_element_type" and view.node.type.dtype != bool:
        view = view.argument(0).bare()
    return view


def _unstacked(view: View) -> tuple[View, int | None]:
    """The array of which a view is one part, with `_STACKED` for the axis, and the part's index.
    If it is no such part, the view itself."""
    node, axes = view
    if node.primitive == "unstack":
        axis = node.equation.params["axis"]
        whole = View(node.args[0], (*axes[:axis], _STACKED, *axes[axis:]))
        return whole.bare(), node.outputs.index(node)
    if node.primitive == "slice":
        shapes = enumerate(zip(node.type.shape, node.args[0].type.shape, strict=True))
        cut = [axis for axis, (part, whole) in shapes if part != whole]
        if len(cut) == 1 and node.type.shape[axis := cut[0]] == 1:
            whole = View(node.args[0], (*axes[:axis], _STACKED, *axes[axis + 1 :]))
            return whole.bare(), node.equation.params["start_indices"][axis]
    return view, None


def _pmean_of(view: View) -> _Mean | None:
    """`pmean(mean(x))`, or `pmean(stack(means))[i]` as Flax writes it.

    Under a `vmap` that is part of the function, the named axis has become an axis of x.
    """
    view, index = _unstacked(view)
    total, count = view.arguments("div") or (None, None)
    if total is None or count is None or total.node.primitive not in ("psum", "psum_invariant"):
        return None
    params, (terms,) = total.node.equation.params, total.node.args
    positions = [axis for axis in params["axes"] if isinstance(axis, numbers.Integral)]
    names = tuple(axis for axis in params["axes"] if axis not in positions)
    others, label_of_mapped = iter(total.axes), cast(int, object())
    labels = tuple(
        label_of_mapped if i in positions else next(others) for i in range(terms.type.ndim)
    )
    local = View(terms, labels).bare()
    if index is not None:
        axis = local.node.equation.params["axis"] if local.node.primitive == "stack" else None
        if axis is None or local.axes[axis] != _STACKED or local.node.type.shape[axis] == 1:
            return None
        local = View(local.node.args[index], (*local.axes[:axis], *local.axes[axis + 1 :])).bare()
    mean, divisor = _mean_of(local), constant_scalar(count.node)
    if mean is None or divisor is None or mean.ddof or not mean.is_local:
        return None
    kept = [axis for axis, size in enumerate(mean.shape) if axis not in mean.axes and size != 1]
    outer = tuple(
        axis for axis, label in zip(kept, mean.spans, strict=True) if label == label_of_mapped
    )
    mapped = math.prod(terms.type.shape[i] for i in positions)
    if mapped != math.prod(mean.shape[i] for i in outer) or (not names and divisor != mapped):
        return None
    devices = _Devices(names, params.get("axis_index_groups"), divisor / mapped) if names else None
    mean = mean._replace(
        spans=[label for label in mean.spans if label != label_of_mapped], devices=devices
    )
    if mean.where:  # the means are of different counts
        return mean._replace(outer=outer)
    return mean._replace(axes=tuple(sorted([*mean.axes, *outer])))


def _root_of_square(view: View) -> View | None:
    name, args = view.node.primitive, view.node.args
    is_square = name == "square" or (name == "mul" and args[0] is args[1])
    if is_square or (name == "integer_pow" and view.node.equation.params["y"] == 2):
        return view.argument(0).uncast()
    return None


def _is_whole(mean: _Mean) -> bool:
    """Whether the terms of a mean are a real array as it is, neither transposed nor repeated."""
    node, axes = mean.x
    return is_float(node) and axes == tuple(range(len(axes))) and node.type.shape == mean.shape


class _Spread(NamedTuple):
    """The mean of squares that `mean` describes, about the mean `center` or, with none, about 0."""

    mean: _Mean
    center: View | None


def _spread_of(view: View) -> _Spread | None:
    bounds = view.arguments("max")
    for bound, other in zip(bounds, bounds[::-1], strict=True):
        if constant_scalar(bound.node) == 0:
            view = other
    if terms := view.arguments("sub"):
        return _one_pass_variance(*terms)
    squares = _mean_of(view)
    x = squares and _root_of_square(squares.x.bare())
    if not (squares and x):
        return None
    if (terms := x.bare().arguments("sub")) and (mean := _mean_of(terms[1])):
        kept = [axis for axis in terms[0].spans if axis not in squares.axes]
        centered = x.bare().argument(0).uncast()
        if squares.is_local and mean == squares._replace(x=centered, ddof=0, spans=kept):
            return _Spread(squares._replace(x=mean.x), terms[1])
    return _Spread(squares._replace(x=x), None)


def _one_pass_variance(first: View, second: View) -> _Spread | None:
    """mean(x^2) - mean(x)^2, which cancels if the mean is large."""
    center, squares = _root_of_square(second), _mean_of(first)
    mean = center and _mean_of(center.bare())
    if not (center and mean and squares and mean.is_like(squares)) or mean.ddof:
        return None
    return _Spread(mean, center.bare()) if _root_of_square(squares.x.bare()) == mean.x else None


def variance(node: Node) -> Call | None:
    """`mean(x**2) - mean(x)**2`, as in Flax's group norm, subtracts the mean before squaring."""
    terms = View.of(node).arguments("sub")
    spread = _one_pass_variance(*terms) if terms else None
    if spread is None or spread.center is None or not _is_whole(spread.mean):
        return None
    mean, like = spread.mean, spread.mean.x.node.type
    order = range(like.ndim)

    def stable(x: Array, where: Array | None) -> Array:
        mask = None if mean.where is None else arranged(where, mean.where.axes, order)  # type: ignore[arg-type]

        def average(values: Array) -> Array:
            local = jnp.mean(values, mean.axes, keepdims=True, where=mask)
            local = jnp.mean(local, mean.outer, keepdims=True) if mean.outer else local
            if mean.devices is None:
                return local
            names, groups, divisor = mean.devices
            if jax.lax.psum(1, names, axis_index_groups=groups) != divisor:  # it is no mean
                raise NearMiss
            return jax.lax.pmean(local, names, axis_index_groups=groups)

        x = widen(x).astype(jnp.promote_types(x.dtype, node.type.dtype))
        # Any center gives the same variance. This one cannot make a finite x overflow.
        center, limits = jax.lax.stop_gradient(average(x)), jnp.finfo(x.dtype)
        deviation = x - jnp.where(jnp.abs(center) < limits.max * limits.eps / 8, center, 0)
        offset = average(deviation)
        result = average(deviation * deviation) - offset * offset
        return _as_node(result, mean, node)

    return call(stable, _as_read_by(node, mean.x.node), mean.where and mean.where.node)


def _as_read_by(statistic: Node, x: Node) -> Node:
    """`x`, or its cast up if the statistic reads only that. The cotangent then meets that of the
    mean, which it may cancel, before it is rounded."""
    cast = nearest(statistic, lambda node: x in node.args, 10)
    if cast is None or not is_cast(cast) or cast.is_inlined:
        return x
    has_other_reader = nearest(statistic, lambda node: x in node.args and node is not cast, 10)
    return x if has_other_reader or cast.type.dtype.itemsize <= x.type.dtype.itemsize else cast


def _as_node(statistic: Array, mean: _Mean, node: Node) -> Array:
    """A statistic in the layout and dtype of the node that it replaces."""
    statistic = statistic.reshape([size for size in statistic.shape if size != 1])
    statistic = arranged(statistic, mean.spans, range(node.type.ndim))
    return vary_with(jnp.broadcast_to(statistic, node.type.shape), [node.type]).astype(
        node.type.dtype
    )


def norm(node: Node) -> Call | None:
    """`jnp.linalg.norm`, `jnp.std` and `sqrt(sum(x**2))` neither overflow nor underflow."""
    if found := rescaled(node):
        return found
    is_call = jax_function(node.equation) in ("norm", "std")
    view = View.of(inlined(node)).bare() if is_call else View.of(node)
    if view.node.primitive != "sqrt" or not is_float(node):
        return None
    (under,) = view.arguments("sqrt")
    options: dict[str, Any]
    if (summed := _sum_of(under)) and (x := _root_of_square(View.of(summed[0]).bare())):
        mean = _Mean(x, summed[0].type.shape, summed[1], None, 0, under.spans)
        op, options = ops.norm, {}
    elif (spread := _spread_of(under)) and spread.center and spread.mean.ddof % 1 == 0:
        mean, op, options = spread.mean, ops.std, {"ddof": int(spread.mean.ddof)}
    else:
        return None
    if mean.where or not mean.is_local or not _is_whole(mean):
        return None

    def run(x: Array) -> Array:
        wide = x.astype(jnp.promote_types(x.dtype, node.type.dtype))
        return _as_node(op(wide, mean.axes, **options), mean, node)

    return call(run, _as_read_by(node, mean.x.node))


def normalization(node: Node) -> Call | None:
    """A layer, RMS or batch norm, with its scale and bias, becomes Ferrax's op."""
    if node.primitive not in ("convert_element_type", "add", "mul", "div") or not is_float(node):
        return None
    if not nearest(node, lambda each: each.primitive in ("rsqrt", "sqrt"), 6):
        return None
    view = View.of(node).bare()
    terms = view.arguments("add")
    if not terms:
        return _normalization(node, view, None)
    found = (_normalization(node, terms[i], view.argument(1 - i).source()) for i in (0, 1))
    return next(filter(None, found), None)


def _products(view: View, depth: int = 2) -> Iterator[tuple[View, list[View]]]:
    """Each way to read a view as a product of 1 / sqrt(something) and up to `depth` others."""
    bare = view.bare()
    if bare.node.primitive == "rsqrt":
        yield bare.arguments("rsqrt")[0], []
    if bare.node.primitive == "div" and depth:
        for under in bare.arguments("div")[1].arguments("sqrt"):
            is_one = constant_scalar(bare.node.args[0]) == 1
            yield under, [] if is_one else [bare.argument(0)]
    for i in (0, 1) if bare.node.primitive == "mul" and depth else ():
        for under, others in _products(bare.argument(i), depth - 1):
            yield under, [*others, bare.argument(1 - i)]


def _normalization(node: Node, product: View, bias: View | None) -> Call | None:
    for under, factors in _products(product):
        terms = under.arguments("add")
        for spread_view, epsilon_view in zip(terms, terms[::-1], strict=True):
            epsilon, spread = constant_scalar(epsilon_view.node), _spread_of(spread_view)
            if epsilon is None or not (
                0 <= epsilon < math.inf and spread and _fits(spread.mean, node)
            ):
                continue
            for factor in factors:
                if centers := _centers(factor, spread):
                    scale = next((other.source() for other in factors if other is not factor), None)
                    statistics = centers[-1].node, spread_view.node
                    return _as_op(node, spread, scale, bias, epsilon, statistics)
    return None


def _fits(mean: _Mean, node: Node) -> bool:
    """Whether the mean is of an array like `node`, and is broadcast back along its own axes."""
    kept = [axis for axis in mean.x.spans if axis not in mean.axes]
    same = _is_whole(mean) and mean.shape == node.type.shape
    return same and mean.spans == kept and mean.is_local and not mean.ddof


def _centers(factor: View, spread: _Spread) -> list[View]:
    """The terms of `factor`, if it is x less the center that the spread is measured from."""
    x = spread.mean.x
    if factor.uncast() == x:
        return [x] if spread.center is None else []
    terms = factor.bare().arguments("sub")
    if not terms or factor.bare().argument(0).uncast() != x:
        return []
    if spread.center is None:
        return terms if constant_scalar(terms[1].node) == 0 else []
    mean = _mean_of(terms[1])
    return terms if mean and mean.x == x and mean.is_like(spread.mean) else []


def _as_op(
    node: Node,
    spread: _Spread,
    scale: View | None,
    bias: View | None,
    epsilon: float,
    statistics: Sequence[Node],
) -> Call | None:
    mean, rank = spread.mean, node.type.ndim
    views = {"x": mean.x, "scale": scale, "bias": bias, "where": mean.where}
    given = {name: view for name, view in views.items() if view}
    affine = [view for view in (scale, bias) if view]
    count = math.prod(node.type.shape[axis] for axis in mean.axes)
    # A gate or a residual connection is as large as x, and is no part of the norm.
    if any(view.node.type.size == node.type.size > count for view in affine):
        return None
    if (bias and spread.center is None) or not all(is_float(view.node) for view in affine):
        return None
    dtype = jnp.result_type(node.type.dtype, *(v.node.type for v in (mean.x, *affine)))
    feature = mean.spans[0] if len(mean.spans) == 1 else None
    is_batch_norm = spread.center is not None and feature is not None and feature > min(mean.axes)
    is_batch_norm &= all(view.spans in ([], [feature]) for view in affine)

    def operand(name: str, x: Array) -> Array:
        x = arranged(x, given[name].axes, range(rank))
        if is_batch_norm and name in ("scale", "bias"):
            x = jnp.broadcast_to(x.ravel(), [node.type.shape[mean.spans[0]]])
        return x if name == "where" else x.astype(dtype)

    arguments: dict[str, Any] = {
        name: call(operand, name, view.node) for name, view in given.items()
    }
    arguments["epsilon"] = epsilon
    if not is_batch_norm:
        op: Any = ops.layer_norm if spread.center else ops.rms_norm
        return call(jnp.astype, call(op, **arguments, axis=mean.axes), node.type.dtype)

    # The running averages read the statistics before the norm does, so the op takes their place.
    first = min(each.position for each in statistics)
    is_in_time = all(view.node.position < first for view in given.values())
    is_read = not all(feeds_only(each, node) for each in statistics)
    can_return = is_in_time and all(
        is_replaceable(each) and each.type.size * count == node.type.size for each in statistics
    )
    returned = statistics if is_read and can_return else ()

    def run(**arguments: Any) -> list[Array]:
        return typed_as(ops.batch_norm(**arguments, return_statistics=True), [node, *returned])

    return Call(run, kwargs=arguments | {"feature_axis": feature}, extra_outputs=returned)
