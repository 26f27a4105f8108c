"""The rewrite of two products around a softmax into `dot_product_attention`.

The pattern's axes are those of the weights. Each is found again in the queries, the keys and the
values by following the two `dot_general`s, so any `einsum` and any order of axes is recognised.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ferrax import ops
from ferrax.graph.ir.constants import constant_scalar, constant_value
from ferrax.graph.ir.dataflow import Node
from ferrax.graph.rewrites import _substitutions
from ferrax.graph.rewrites._patterns import Call, NearMiss, arguments_of, feeds_only, nearest
from ferrax.graph.rewrites._views import View, arranged, is_float

# The axis along which queries and keys are multiplied, and the features of the values.
_FEATURES = -1
# A masked score at or below this gets no weight, unless the real scores of its row are as low.
_HIDES = -1e9


@dataclasses.dataclass
class _Scores:
    """scale * product + bias, with `fill` wherever a mask differs from the bool beside it."""

    product: View
    scale: float = 1.0
    masks: list[tuple[View, bool]] = dataclasses.field(default_factory=list)
    fill: float = -math.inf
    biases: list[tuple[View, float]] = dataclasses.field(default_factory=list)


def attention(node: Node) -> Call | None:
    """`softmax(q @ k) @ v`, with scales, masks and biases, becomes `dot_product_attention`."""
    if node.primitive != "dot_general" or not is_float(node):
        return None
    for side in (0, 1):
        lineage = View.of(node.args[side]).lineage()
        if found := next(filter(None, map(_softmax_of, lineage)), None):
            return _attention(node, side, *found)
        if _is_dropout_of_softmax(lineage[-1]):
            raise NearMiss("the weights pass through dropout or another product")
    return None


def _softmax_of(view: View) -> tuple[View, Any, View | None] | None:
    """The scores, the pattern's axis that is normalized, and the mask."""
    node = view.node
    found = arguments_of(node, ops.softmax, _substitutions.softmax)
    if not found or found["axis"] is None or len(axes := np.ravel(found["axis"])) != 1:
        return None
    x, mask = found["x"], found.get("where")
    scores = View(x, view.axes) if isinstance(x, Node) else view.transposed_from(*x.args)
    where = mask and View(mask, view.axes[len(view.axes) - mask.type.ndim :])
    return scores, view.axes[axes[0]], where


def _is_dropout_of_softmax(view: View, depth: int = 3) -> bool:
    if view.node.primitive not in ("mul", "div", "select_n") or not depth:
        return False
    inner = (arg for arg in view.arguments(view.node.primitive) if arg.node.active)
    return any(_softmax_of(arg) or _is_dropout_of_softmax(arg, depth - 1) for arg in inner)


def _scores_of(view: View, where: View | None) -> _Scores | None:
    """Follow the scores back to the product of the queries and the keys."""
    found = _Scores(view.bare(), masks=[(where, True)] if where else [])
    while (name := found.product.node.primitive) != "dot_general":
        args = found.product.arguments(name or "")
        numbers = [constant_scalar(arg.node) for arg in args]
        if name in ("mul", "div") and numbers[1]:
            found.scale *= numbers[1] if name == "mul" else 1 / numbers[1]
            found.product = args[0]
        elif name == "mul" and numbers[0]:
            found.scale, found.product = found.scale * numbers[0], args[1]
        elif name == "select_n" and len(args) == 3 and numbers[1:].count(None) == 1:
            kept = numbers.index(None, 1)
            _add_mask(found, found.product.argument(0), kept == 2, args[3 - kept])
            found.product = args[kept]
        elif name in ("add", "sub") and (sides := [i for i in (0, 1) if _has_product(args[i])]):
            i = sides[0]
            bias = found.product.argument(1 - i).source()
            found.biases.append((bias, found.scale * (-1 if name == "sub" and i == 0 else 1)))
            found.scale, found.product = found.scale * (-1 if name == "sub" and i else 1), args[i]
        elif _has_product(found.product):
            raise NearMiss(f"the scores pass through {_describe(found.product.node)}")
        else:
            return None
    return found


def _describe(node: Node) -> str:
    return str(node.equation.params.get("name", node.primitive))


def _has_product(view: View, depth: int = 6) -> bool:
    """Whether a product as large as this comes shortly before it."""
    node = view.node
    if node.primitive == "dot_general":
        return True
    args = (View.of(arg).bare() for arg in node.args if depth)
    return any(_has_product(a, depth - 1) for a in args if a.node.type.size == node.type.size)


def _add_mask(found: _Scores, mask: View, seen: bool, fill: View) -> None:
    value = (constant_scalar(fill.node) or 0) * found.scale
    if value > _HIDES and value > 0.5 * float(jnp.finfo(fill.node.type.dtype).min):
        raise NearMiss(f"masked scores become {value:g}, which is too high to hide them")
    if math.isfinite(value) and (found.biases or (found.masks and value != found.fill)):
        raise NearMiss("a mask with a finite fill is followed by a bias or by another mask")
    if found.masks and math.isfinite(found.fill) != math.isfinite(value):
        raise NearMiss("two masks fill the scores with different values")
    found.fill = value
    found.masks += _terms(mask, seen)


def _terms(mask: View, seen: bool) -> list[tuple[View, bool]]:
    """Masks that must all equal `seen`, each as it was before it was broadcast or cast to bool."""
    bare, parts = mask.bare(), []
    name, is_bool = bare.node.primitive, bare.node.type.dtype == bool
    if name == "and" and seen and is_bool:
        parts = [*_terms(bare.argument(0), seen), *_terms(bare.argument(1), seen)]
    elif (name == "ne" and constant_scalar(bare.node.args[1]) == 0) or (
        name == "convert_element_type" and is_bool
    ):
        parts = [(bare.argument(0).source(), seen)]
    usable = parts and not any(view.node.is_inlined for view, _ in parts)
    return parts if usable else [(mask.source(), seen)]


def _operand_axes(product: Node, axes: Sequence[Any]) -> tuple[list[Any], list[Any]] | None:
    """The pattern's axes in both operands of a product, given those of its result."""
    contracted, batch = product.equation.params["dimension_numbers"]
    if len(contracted[0]) != 1:
        return None
    free, found = iter(axes[len(batch[0]) :]), []
    for operand, (inner,), shared in zip(product.args, contracted, batch, strict=True):
        known = {inner: _FEATURES, **dict(zip(shared, axes, strict=False))}
        found.append([known[i] if i in known else next(free) for i in range(operand.type.ndim)])
    return found[0], found[1]


def _attention(node: Node, side: int, scores: View, key: Any, where: View | None) -> Call | None:
    found = _scores_of(scores, where)
    pair = found and _operand_axes(found.product.node, found.product.axes)
    if not (found and pair):
        return None
    product, shape = found.product.node, node.args[side].type.shape
    views = [View(arg, tuple(axes)) for arg, axes in zip(product.args, pair, strict=True)]
    k, q = views if key in views[0].axes else views[::-1]

    contracted, batch = node.equation.params["dimension_numbers"]
    shared = list(batch[side])
    free = [axis for axis in range(len(shape)) if axis not in (key, *shared)]
    values = node.args[1 - side]
    known = dict(zip([*contracted[1 - side], *batch[1 - side]], [key, *shared], strict=False))
    v = View(values, tuple(known.get(i, _FEATURES) for i in range(values.type.ndim)))
    if tuple(contracted[side]) != (key,) or v.axes.count(_FEATURES) != 1 or key in q.axes:
        return None
    if not free or product.type.size != math.prod(shape):
        return None
    if {*k.spans} - {_FEATURES} != {*v.spans} - {_FEATURES}:
        raise NearMiss("the keys and the values have different batch axes")
    if not feeds_only(product, node):
        raise NearMiss("the scores or the weights are also used elsewhere")
    dtype = jnp.result_type(*(each.node.type.dtype for each in (q, k, v)))
    if node.type.dtype.itemsize > dtype.itemsize:
        raise NearMiss("the result has a wider dtype than the queries, keys and values")

    # The queries have one axis of positions, and any other axis that the keys lack is of heads.
    query = max(free, key=lambda axis: (shape[axis] == shape[key], shape[axis]))
    shared.sort(key=lambda axis: q.axes.index(axis) if axis in q.axes else -1)
    has_heads = len(shared) > 1 or (shared and q.spans[:1] == [query])
    layout = _Layout(
        shape,
        batch=shared[:-1] if has_heads else shared,
        key_heads=shared[-1:] if has_heads else [],
        groups=[axis for axis in free if axis != query],
        query=query,
        key=key,
    )
    result = [*batch[side], *([*free, _FEATURES] if side == 0 else [_FEATURES, *free])]
    return _call(node, found, layout, (q, k, v), result, _precision(product, node), dtype)


def _precision(*products: Node) -> Any:
    given = {product.equation.params["precision"] for product in products}
    # This one only says that half-precision operands are summed in float32, as they are anyway.
    halves = (lax.DotAlgorithmPreset.BF16_BF16_F32, lax.DotAlgorithmPreset.F16_F16_F32)
    if all(x.type.dtype.itemsize == 2 for product in products for x in product.args):
        given -= {*halves}
    if len(given := given - {None}) > 1:
        raise NearMiss("the two products have different precisions")
    return next(iter(given), None)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The role of each of the pattern's axes, and the conversions to the op's layouts."""

    shape: tuple[int, ...]
    batch: list[int]
    key_heads: list[int]
    groups: list[int]
    query: int
    key: int

    @property
    def heads(self) -> list[int]:
        return [*self.key_heads, *self.groups]

    def sequence(self, x: Array, axes: Sequence[Any], *, of_keys: bool) -> Array:
        """Queries, keys or values as `(batch..., length, heads, features)`."""
        rest = [self.key, *self.key_heads] if of_keys else [self.query, *self.heads]
        x = arranged(x, axes, [*self.batch, *rest, _FEATURES])
        return x.reshape(*x.shape[: len(self.batch) + 1], -1, x.shape[-1])

    def scores(self, x: Any, axes: Sequence[Any]) -> Any:
        """A mask or a bias as `(batch..., heads, queries, keys)`, with size 1 where it repeats."""
        x, count = (
            arranged(x, axes, [*self.batch, *self.heads, self.query, self.key]),
            len(self.batch),
        )
        if math.prod(x.shape[count:-2]) > 1:
            heads = [self.shape[axis] for axis in self.heads]
            x = x.__array_namespace__().broadcast_to(x, (*x.shape[:count], *heads, *x.shape[-2:]))
        return x.reshape(*x.shape[:count], -1, *x.shape[-2:])

    def result(self, y: Array, axes: Sequence[Any]) -> Array:
        order = [*self.batch, self.query, *self.heads]
        y = y.reshape(*(self.shape[axis] for axis in order), y.shape[-1])
        return arranged(y, [*order, _FEATURES], axes)


def _by_position(scores: _Scores, layout: _Layout) -> dict[str, Any] | None:
    """The op's options, if the masks and biases are constants that make a causal window."""
    queries, keys = layout.shape[layout.query], layout.shape[layout.key]
    seen = np.ones((), bool)
    for view, meaning in (*scores.masks, *scores.biases):
        if (value := constant_value(view.node)) is None:
            return None
        value = layout.scores(value, view.axes)
        if isinstance(meaning, bool):
            seen = seen & (value.astype(bool) == meaning)
        elif np.all((value == 0) | (value.astype(np.float32) * meaning <= _HIDES)):
            seen = seen & (value == 0)
        else:
            return None
    if seen.all():
        return {}
    if seen.shape[-2:] != (queries, keys) or queries > keys:
        return None
    behind = int(seen.reshape(-1, keys)[queries - 1].sum()) - 1
    window = np.tri(queries, keys, dtype=bool) & ~np.tri(queries, keys, -behind - 1, dtype=bool)
    if behind < 0 or not np.all(seen == window):
        return None
    return {"is_causal": True, "local_window_size": (behind, 0) if behind < queries - 1 else None}


def _before_repeat(view: View, layout: _Layout) -> View:
    """Keys or values as they were before `jnp.repeat` gave each query head its own."""
    node, axes = view
    spread = node.args[0] if node.primitive == "reshape" else node
    if spread is node or spread.primitive != "broadcast_in_dim" or not layout.key_heads:
        return view
    source, axis = spread.args[0].type.shape, axes.index(layout.key_heads[0])
    times = node.type.size // spread.args[0].type.size
    before, heads, after = source[:axis], source[axis : axis + 1], source[axis + 1 :]
    is_repeat = spread.type.shape == (*before, *heads, times, *after)
    is_repeat &= axis + 1 not in spread.equation.params["broadcast_dimensions"]
    is_repeat &= node.type.shape == (*before, times * math.prod(heads), *after)
    return View(spread.args[0], axes) if is_repeat else view


def _without_features(view: View) -> list[int]:
    return [n for n, axis in zip(view.node.type.shape, view.axes, strict=True) if axis != _FEATURES]


def _may_reach(bias: View, size: float) -> bool:
    """Whether a bias is made from a constant of this size, as one that masks padding is."""

    def is_as_large(node: Node) -> bool:
        value = constant_value(node) if node.equation is None and is_float(node) else None
        return value is not None and bool(np.any(np.abs(value.astype(float)) >= size))

    return nearest(bias.node, is_as_large, 5) is not None


def _call(
    node: Node,
    scores: _Scores,
    layout: _Layout,
    operands: Sequence[View],
    result: Sequence[Any],
    precision: Any,
    dtype: Any,
) -> Call:
    options = _by_position(scores, layout)
    masks, biases = (scores.masks, scores.biases) if options is None else ([], [])
    if any(view.node.type.dtype.itemsize > dtype.itemsize for view, _ in biases):
        raise NearMiss("the bias has a wider dtype than the queries, keys and values")
    # Where such a bias hides all that the mask leaves, JAX gives weight to the masked keys.
    if math.isfinite(scores.fill) and any(
        _may_reach(view, abs(scores.fill / factor) / 2) for view, factor in biases
    ):
        raise NearMiss("a bias can put the scores as low as the fill of a mask")
    unrepeated = [_before_repeat(view, layout) for view in operands[1:]]
    if len({math.prod(_without_features(view)) for view in unrepeated}) == 1:
        operands = [operands[0], *unrepeated]
    views = [*operands, *(view for view, _ in (*masks, *biases))]

    def run(*values: Array) -> Array:
        arrays = iter(zip(values, (view.axes for view in views), strict=True))
        q, k, v = (layout.sequence(*next(arrays), of_keys=i > 0) for i in range(3))
        mask = bias = None
        for _, seen in masks:
            term = layout.scores(*next(arrays)).astype(bool) == seen
            mask = term if mask is None else mask & term
        for _, factor in biases:
            term = factor * layout.scores(*next(arrays))
            bias = term if bias is None else bias + term
        if mask is not None and math.isfinite(scores.fill):
            # A query that sees nothing has equal scores, so it takes the mean of all the values.
            seeing = jnp.any(mask, -1, keepdims=True)
            q, mask = jnp.where(seeing.swapaxes(-2, -3), q, 0), mask | ~seeing
            bias = None if bias is None else jnp.where(seeing, bias, 0)
        y = ops.dot_product_attention(
            q, k, v, bias, mask, scale=scores.scale, precision=precision, **options or {}
        )
        return layout.result(y, result).astype(node.type.dtype)

    return Call(run, [view.node for view in views])
