"""The rewrite of two products around a softmax into `dot_product_attention`.

The pattern's axes are the parts of the weights' axes. Each is found again in the queries, the keys
and the values by following the two `dot_general`s, so any `einsum` and any layout is recognised.

The op is told the value that a mask fills with, and gives masked keys the weight that this leaves
them. So nothing is assumed about the size of the scores.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ferrax import ops
from ferrax.graph.ir.constants import constant_value
from ferrax.graph.ir.dataflow import Node
from ferrax.graph.rewrites._patterns import Call, NearMiss, feeds_only
from ferrax.graph.rewrites._scores import Axes, Operand, Part, Scores, axes_of, in_parts, scores_of
from ferrax.graph.rewrites._views import arranged, is_cast, is_float
from ferrax.rules.arrays import accumulator


def attention(node: Node) -> Call | None:
    """`softmax(q @ k) @ v`, with scales, a cap, masks and biases, becomes the attention op."""
    # A product that is summed in float32 and rounded at once is what the op computes.
    is_rounded = is_cast(node) and node.type.dtype.itemsize < node.args[0].type.dtype.itemsize
    second = node.args[0] if is_rounded and feeds_only(node.args[0], node) else node
    if second.primitive != "dot_general" or not all(map(is_float, second.args)):
        return None
    for side in (0, 1):
        if not all(isinstance(size, int) for size in second.args[side].type.shape):
            raise NearMiss
        if scores := scores_of(second.args[side]):
            return _attention(node, second, side, scores)
    return None


def _with_features(node: Node, axes: dict[int, tuple[Part, ...]], stride: int) -> Operand:
    """An operand of a product, given the axes that it shares with the weights. The others are its
    features, which get strides from `stride` up, beyond those of the weights."""
    features = [i for i in range(node.type.ndim) if i not in axes]
    own = axes_of([node.type.shape[i] for i in features])
    for i, axis in zip(features, own, strict=True):
        axes[i] = tuple(Part(part.size, part.stride * stride) for part in axis)
    return Operand(node, tuple(axes[i] for i in range(node.type.ndim)))


def _queries_and_keys(scores: Scores) -> list[Operand]:
    product, axes = scores.product
    contracted, batch = product.equation.params["dimension_numbers"]
    if len(contracted[0]) != 1 or not all(map(is_float, product.args)):
        raise NearMiss("the scores are no product of floats over one axis of features")
    free, found = iter(axes[len(batch[0]) :]), []
    for arg, (inner,), shared in zip(product.args, contracted, batch, strict=True):
        known = dict(zip(shared, axes, strict=False))
        known |= {i: next(free) for i in range(arg.type.ndim) if i != inner and i not in shared}
        found.append(_with_features(arg, known, product.type.size))
    return found[::-1] if set(scores.key) & set(_flat(found[0].axes)) else found


def _flat(axes: Axes) -> list[Part]:
    return [part for axis in axes for part in axis]


def _attention(node: Node, second: Node, side: int, scores: Scores) -> Call:
    weights, parts = second.args[side], _flat(scores.product.axes)
    of_weights = axes_of(weights.type.shape)
    contracted, batch = second.equation.params["dimension_numbers"]
    pairs = zip(
        [*contracted[side], *batch[side]], [*contracted[1 - side], *batch[1 - side]], strict=True
    )
    known = {theirs: of_weights[ours] for ours, theirs in pairs}
    v = _with_features(second.args[1 - side], known, weights.type.size)
    q, k = _queries_and_keys(scores)

    def parts_of(axes: Sequence[Part]) -> list[Part]:
        return [part for part in parts if any(whole.contains(part) for whole in axes)]

    key = parts_of(scores.key)
    summed = parts_of([part for i in contracted[side] for part in of_weights[i]])
    if len(key) != 1 or key != summed or key[0] in _flat(q.axes):
        raise NearMiss("the softmax is not along the one axis of the keys")
    # An axis that only one of the keys and the values has is repeated in the other.
    shared = [
        p for p in parts_of(_flat(q.axes) + _flat(k.axes)) if p in parts_of(_flat(k.axes + v.axes))
    ]
    shared = sorted(set(shared) - {key[0]}, key=lambda p: _flat(q.axes + k.axes).index(p))
    layout = _Layout.of(parts, shared, key[0], q)

    arrays = [each.node for each, _ in (*scores.masks, *scores.biases)]
    outside = [each for each in (*scores.steps, scores.product.node) if not each.is_inlined]
    if not feeds_only(outside[-1], node, [v.node, *arrays]):
        raise NearMiss("the scores or the weights are also used elsewhere")
    dtype = jnp.result_type(*(each.type.dtype for each in (q.node, k.node, v.node, weights, node)))
    precision = _precision(scores.product.node, second)

    free = [axis for i, axis in enumerate(of_weights) if i not in (*contracted[side], *batch[side])]
    features = [
        axis for i, axis in enumerate(v.axes) if i not in (*contracted[1 - side], *batch[1 - side])
    ]
    result = [of_weights[i] for i in batch[side]] + (
        free + features if side == 0 else features + free
    )
    return _call(node, scores, layout, (q, k, v), tuple(result), precision, dtype)


def _precision(*products: Node) -> Any:
    given = {product.equation.params["precision"] for product in products}
    # This one only says that half-precision operands are summed in float32, as they are anyway.
    halves = (lax.DotAlgorithmPreset.BF16_BF16_F32, lax.DotAlgorithmPreset.F16_F16_F32)
    if all(x.type.dtype.itemsize == 2 for product in products for x in product.args):
        given -= {*halves}
    given -= {None}
    if len(given) > 1 or not all(isinstance(each, tuple) and len(each) == 2 for each in given):
        raise NearMiss("the products have different precisions, or name an algorithm")
    return next(iter(given), None)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The role of each of the pattern's axes, and the conversions to the op's layouts."""

    parts: list[Part]
    batch: list[Part]
    key_heads: list[Part]
    groups: list[Part]
    query: list[Part]
    key: Part

    @classmethod
    def of(cls, parts: list[Part], shared: list[Part], key: Part, q: Operand) -> "_Layout":
        """Any axis that the keys lack would do for the queries' positions, and the others are then
        of heads. The likeliest is taken, as a causal mask is found only along the true one."""
        free = [part for part in _flat(q.axes) if part in parts and part not in shared]
        query = sorted(free, key=lambda part: (part.size != key.size, -part.size))[:1]
        has_heads = len(shared) > 1 or _flat(q.axes)[:1] == query
        batch, key_heads = (shared[:-1], shared[-1:]) if has_heads else (shared, [])
        return cls(parts, batch, key_heads, [p for p in free if p not in query], query, key)

    @property
    def heads(self) -> list[Part]:
        return [*self.key_heads, *self.groups]

    def _merged(self, x: Any, axes: Axes, groups: Sequence[Sequence[Part]], is_whole: bool) -> Any:
        """An array with one axis for each group of parts. Unless it `is_whole`, a group that it
        does not vary along has size 1."""
        features = [part for part in _flat(axes) if not any(map(part.contains, self.parts))]
        x, own = in_parts(x, axes, [*self.parts, *features])
        groups = [*groups, *[features] * is_whole]
        x = arranged(x, own, [part for group in groups for part in group])
        sizes = [
            [part.size if is_whole or set(group) & set(own) else 1 for part in group]
            for group in groups
        ]
        x = x.__array_namespace__().broadcast_to(x, [n for group in sizes for n in group])
        return x.reshape([math.prod(group) for group in sizes])

    def sequence(self, x: Array, axes: Axes, *, of_keys: bool) -> Array:
        """Queries, keys or values as `(batch..., length, heads, features)`."""
        rest = [[self.key], self.key_heads] if of_keys else [self.query, self.heads]
        return self._merged(x, axes, [*([part] for part in self.batch), *rest], True)

    def scores(self, x: Any, axes: Axes) -> Any:
        """A mask or a bias as `(batch..., heads, queries, keys)`, with size 1 where it repeats."""
        groups = [*([part] for part in self.batch), self.heads, self.query, [self.key]]
        return self._merged(x, axes, groups, False)

    def result(self, y: Array, axes: Axes, shape: Sequence[int]) -> Array:
        features = [part for part in _flat(axes) if not any(map(part.contains, self.parts))]
        order = [*self.batch, *self.query, *self.heads, *features]
        ordered = sorted(order, key=lambda part: -part.stride)
        wanted = [part for whole in _flat(axes) for part in ordered if whole.contains(part)]
        return arranged(y.reshape([part.size for part in order]), order, wanted).reshape(shape)


def _by_position(scores: Scores, layout: _Layout) -> dict[str, Any] | None:
    """The op's options, if the masks are constants that make a causal window."""
    queries, keys = math.prod(part.size for part in layout.query), layout.key.size
    seen = np.ones((), bool)
    for (node, axes), meaning in scores.masks:
        if (value := constant_value(node)) is None:
            return None
        axes = tuple(axis * (size != 1) for axis, size in zip(axes, value.shape, strict=True))
        seen = seen & (layout.scores(value, axes).astype(bool) == meaning)
    if seen.all():
        return {}
    if seen.shape[-2:] != (queries, keys) or queries > keys:
        return None
    behind = int(seen.reshape(-1, keys)[queries - 1].sum()) - 1
    window = np.tri(queries, keys, dtype=bool) & ~np.tri(queries, keys, -behind - 1, dtype=bool)
    if behind < 0 or not np.all(seen == window):
        return None
    return {"is_causal": True, "local_window_size": (behind, 0) if behind < queries - 1 else None}


def _before_repeat(operand: Operand, layout: _Layout) -> tuple[Node, int] | None:
    """Keys or values as they were before `jnp.repeat` gave each query head its own, and the axis
    of their heads."""
    node, axes = operand
    spread = node.args[0] if node.primitive == "reshape" else node
    if spread is node or spread.primitive != "broadcast_in_dim":
        return None
    if (
        node.equation.params["dimensions"]
        or not layout.key_heads
        or (*layout.key_heads,) not in axes
    ):
        return None
    source, axis = spread.args[0].type.shape, axes.index((*layout.key_heads,))
    times = node.type.size // spread.args[0].type.size
    before, heads, after = source[:axis], source[axis : axis + 1], source[axis + 1 :]
    is_repeat = spread.type.shape == (*before, *heads, times, *after)
    others = [i for i in range(spread.type.ndim) if i != axis + 1]
    is_repeat &= list(spread.equation.params["broadcast_dimensions"]) == others
    is_repeat &= node.type.shape == (*before, times * math.prod(heads), *after)
    return (spread.args[0], axis) if is_repeat else None


def _unrepeated(k: Operand, v: Operand, layout: _Layout) -> tuple[Operand, Operand, _Layout]:
    """The keys, the values and their layout, with the heads that repeat as a group of queries."""
    found = [each for each in (_before_repeat(x, layout) for x in (k, v)) if each]
    if len(found) < 2 or len({node.type.shape[axis] for node, axis in found}) > 1:
        return k, v, layout
    (heads,), count = layout.key_heads, found[0][0].type.shape[found[0][1]]
    if count == heads.size:
        return k, v, layout
    group = Part(heads.size // count, heads.stride)
    kept = (Part(count, heads.stride * group.size),) * (count > 1)
    k, v = (
        Operand(node, (*x.axes[:axis], kept, *x.axes[axis + 1 :]))
        for x, (node, axis) in zip((k, v), found, strict=True)
    )
    parts = [*(part for part in layout.parts if part != heads), *kept, group]
    changes: dict[str, Any] = {"key_heads": list(kept), "groups": [group, *layout.groups]}
    return k, v, dataclasses.replace(layout, parts=parts, **changes)


def _call(
    node: Node,
    scores: Scores,
    layout: _Layout,
    operands: Sequence[Operand],
    result: Axes,
    precision: Any,
    dtype: Any,
) -> Call:
    options = _by_position(scores, layout)
    masks = scores.masks if options is None else []
    k, v, layout = _unrepeated(operands[1], operands[2], layout)
    given = [operands[0], k, v, *(operand for operand, _ in (*masks, *scores.biases))]
    is_filled = math.isfinite(scores.fill) and options != {}

    def run(*values: Array) -> Array:
        arrays = iter(zip(values, (operand.axes for operand in given), strict=True))
        q, k, v = (layout.sequence(*next(arrays), of_keys=i > 0).astype(dtype) for i in range(3))
        seen = [layout.scores(*next(arrays)).astype(bool) == meaning for _, meaning in masks]
        terms = []
        for _, factor in scores.biases:
            bias = layout.scores(*next(arrays))
            terms.append(factor * bias.astype(jnp.promote_types(bias.dtype, accumulator(dtype))))
            if not is_filled:  # here -inf is a mask. In the sum of the terms it may be an overflow.
                seen.append(bias != -math.copysign(math.inf, factor))
        y = ops.dot_product_attention(
            q,
            k,
            v,
            functools.reduce(jnp.add, terms) if terms else None,
            functools.reduce(jnp.logical_and, seen) if seen else None,
            scale=scores.scale,
            softcap=scores.softcap,
            mask_value=scores.fill if is_filled else None,
            precision=precision,
            dtype=dtype,
            **options or {},
        )
        return layout.result(y, result, node.type.shape).astype(node.type.dtype)

    return Call(run, [operand.node for operand in given])
