"""Following the weights of attention back through their softmax to the product of q and k.

Models merge and split axes on the way, as to group heads. So an axis is tracked as a list of
`Part`s of the weights' axes, and the finest parts that any step needs become the pattern's axes.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ferrax.graph.ir.constants import constant_scalar, constant_value
from ferrax.graph.ir.dataflow import Node, inlined
from ferrax.graph.ir.jaxprs import body, equations
from ferrax.graph.rewrites import _softmaxes
from ferrax.graph.rewrites._patterns import NearMiss, called_op
from ferrax.graph.rewrites._views import ANNOTATIONS, View, is_cast, is_float, is_reshape
from ferrax.kernels.portable.softcap import LARGEST_CAP, SMALLEST_CAP


class Part(NamedTuple):
    """A factor of an axis of the weights. `stride` is its step in the flattened weights."""

    size: int
    stride: int

    def contains(self, other: "Part") -> bool:
        return self.stride <= other.stride < self.stride * self.size


# For each axis of an array, its parts, the slowest first. An axis of size 1 has none.
Axes = tuple[tuple[Part, ...], ...]


def axes_of(shape: Sequence[int]) -> Axes:
    """The axes of the weights themselves."""
    return tuple((Part(n, math.prod(shape[i + 1 :])),) * (n != 1) for i, n in enumerate(shape))


def _reshaped(axes: Axes, shape: Sequence[int]) -> Axes | None:
    """The same parts in another shape, or None if an axis would end within a part unevenly."""
    pending, result = [part for axis in axes for part in axis][::-1], []
    for size in shape:
        parts = []
        while size > 1:
            part = pending.pop()
            taken = min(size, part.size)
            if size % taken or part.size % taken:
                return None
            if (rest := part.size // taken) > 1:
                pending.append(Part(rest, part.stride))
            parts.append(Part(taken, part.stride * rest))
            size //= taken
        result.append(tuple(parts))
    return tuple(result)


class Operand(NamedTuple):
    """A node that is the weights, the scores, or broadcast against them."""

    node: Node
    axes: Axes

    @classmethod
    def of(cls, view: View, axes: Axes) -> "Operand":
        """A view along the axes of a step whose own are `axes`."""
        sizes = zip(view.axes, view.node.type.shape, strict=True)
        return cls(view.node, tuple(() if i is None or n == 1 else axes[i] for i, n in sizes))

    def before(self) -> "Operand | None":
        """The same elements one step earlier, if that step only moves, casts or names them."""
        node, axes = self
        name = node.primitive
        if name == "jit" and (inner := inlined(node)) is not node:
            return Operand(inner, axes)
        if is_cast(node) or name in (*ANNOTATIONS, "pvary"):
            return Operand(node.args[0], axes)
        if name == "transpose":
            order = node.equation.params["permutation"]
            return Operand(node.args[0], tuple(axes[order.index(i)] for i in range(len(order))))
        if name == "select_n" and (which := constant_scalar(node.args[0])) is not None:
            return Operand(node.args[1 + int(which)], axes)
        moved = _reshaped(axes, node.args[0].type.shape) if is_reshape(node) else None
        return None if moved is None else Operand(node.args[0], moved)


@dataclasses.dataclass
class Scores:
    """softmax(where(masks, scale * product + biases, fill)) along `key`.

    With a `softcap`, softcap * tanh(scale * product / softcap) stands for scale * product.

    Attributes:
        steps: The nodes from the weights back to the product.
        masks: Each with the value that it has where a key is seen.
        biases: Each with its factor.
    """

    product: Operand
    key: tuple[Part, ...] = ()
    steps: list[Node] = dataclasses.field(default_factory=list)
    scale: float = 1.0
    softcap: float | None = None
    masks: list[tuple[Operand, bool]] = dataclasses.field(default_factory=list)
    fill: float = -math.inf
    biases: list[tuple[Operand, float]] = dataclasses.field(default_factory=list)

    def go_to(self, operand: Operand) -> None:
        self.steps.append(self.product.node)
        self.product = operand


def scores_of(weights: Node) -> Scores | None:
    """How `weights` are made, if they are a softmax of a product. Raises if they nearly are."""
    if not _follows_a_product(weights, needs_softmax=True):
        return None
    found = Scores(Operand(weights, axes_of(weights.type.shape)))
    while not _through_softmax(found):
        if (before := found.product.before()) is None:
            raise NearMiss(f"the weights pass through {_describe(found.product.node)}")
        found.go_to(before)
    while found.product.node.primitive != "dot_general":
        before = found.product.before() or _through_cap(found) or _through_arithmetic(found)
        if before is None:
            raise NearMiss(f"the scores pass through {_describe(found.product.node)}")
        found.go_to(before)
    scales = found.scale, found.scale / (found.softcap or 1)
    if not all(map(_is_float32, (*scales, *(factor for _, factor in found.biases)))):
        raise NearMiss("the scale is 0 or out of range")
    return found


def _is_float32(number: float) -> bool:
    return float(np.finfo(np.float32).tiny) <= abs(number) <= float(np.finfo(np.float32).max)


def _describe(node: Node) -> str:
    if op := called_op(node):
        return f"Ferrax's {op.rule.name}, beside which ops.dot_product_attention is the way"
    if node.primitive in ("mul", "div", "select_n"):
        return "dropout or another product"
    return str(node.equation.params.get("name", node.primitive)) if node.equation else "a call"


def _follows_a_product(node: Node, needs_softmax: bool = False, depth: int = 24) -> bool:
    """Whether a product of the same size leads to `node`, maybe through something like a softmax.

    This only chooses which operand to follow, and whether a miss is worth reporting.
    """
    level, seen = [(node, not needs_softmax)], set()
    for _ in range(depth):
        earlier = []
        for each, has_softmax in level:
            each = inlined(each)
            if (each, has_softmax) in seen or each.type.size != node.type.size or not each.active:
                continue
            seen.add((each, has_softmax))
            if each.primitive != "dot_general":
                earlier += [(arg, has_softmax or _is_like_softmax(each)) for arg in each.args]
            elif has_softmax:
                return True
        level = earlier
    return False


def _is_like_softmax(node: Node) -> bool:
    if node.equation and (inner := body(node.equation)) is not None:
        return {"exp", "reduce_max"} <= {step.primitive.name for step in equations(inner)}
    return node.primitive == "exp"


def _through_softmax(found: Scores) -> bool:
    """If the present step is a softmax, go to its argument."""
    node, axes = found.product
    softmax = node.equation and _softmaxes.plain_softmax(node)
    if not softmax:
        return False
    over = [int(axis) for axis in np.ravel(softmax.kwargs["axis"])]
    found.key = tuple(part for axis in over for part in axes[axis])
    if (where := softmax.kwargs.get("where")) is not None:
        view = View(where, tuple(range(node.type.ndim - where.type.ndim, node.type.ndim)))
        found.masks += [(Operand.of(term, axes), seen) for term, seen in _terms(view, True)]
    scores = _softmaxes.view_of(softmax.kwargs["x"])
    found.go_to(Operand.of(scores if where is not None else _unshifted(scores, over), axes))
    return True


def _unshifted(view: View, over: Sequence[int]) -> View:
    """x, if `view` is x less its maximum over those axes, which changes no softmax."""
    if view.node.primitive != "sub":
        return view
    x, peak = view.argument(0), view.argument(1).bare()
    if peak.node.primitive == "stop_gradient":
        peak = peak.argument(0).bare()
    if peak.node.primitive != "reduce_max" or peak.node.args[0] is not x.node:
        return view
    reduced = [x.axes[axis] for axis in peak.node.equation.params["axes"]]
    is_along = peak.spans == [axis for axis in x.spans if axis not in over]
    return x if is_along and sorted(reduced) == sorted(over) else view  # type: ignore[type-var]


def _through_cap(found: Scores) -> Operand | None:
    """If the present step is a tanh, enter it as the soft cap and return the scores before.

    As tanh is odd, a * tanh(x) is |a| * tanh(a * x / |a|). So the scale that has been gathered so
    far gives the cap, and stays a factor of the scale.
    """
    node, axes = found.product
    if node.primitive != "tanh" or not is_float(node):
        return None
    if found.softcap is not None:
        raise NearMiss("the scores are capped twice")
    if not SMALLEST_CAP <= abs(found.scale) <= LARGEST_CAP:
        raise NearMiss("the cap is out of range")
    found.softcap = abs(found.scale)
    return Operand(node.args[0], axes)


def _through_arithmetic(found: Scores) -> Operand | None:
    """If the present step is a scale, a bias or a mask, enter it and return the scores before."""
    node, axes = found.product
    name, view = node.primitive, View.of(node)
    if name not in ("mul", "div", "neg", "add", "sub", "select_n") or not is_float(node):
        return None
    sides = [i for i, arg in enumerate(node.args) if arg.type.shape == node.type.shape]
    sides = [i for i in sides if _follows_a_product(node.args[i])]
    if not sides:
        return None
    i = sides[0]
    if name == "neg":
        found.scale *= -1
    elif name in ("mul", "div"):
        number = constant_scalar(node.args[1 - i])
        if not number or (name == "div" and i == 1):
            raise NearMiss("the scores are scaled by an array that is not a constant")
        found.scale *= number if name == "mul" else 1 / number
    elif found.softcap is not None:
        raise NearMiss("a mask or a bias comes before the cap")
    elif name == "select_n":
        fill = constant_scalar(node.args[3 - i]) if len(node.args) == 3 else None
        if fill is None or node.args[0].type.dtype != bool:
            raise NearMiss("masked scores are filled with an array that is not a constant")
        terms = [(Operand.of(term, axes), seen) for term, seen in _terms(view.argument(0), i == 2)]
        _add_masks(found, terms, fill)
    else:
        factor = -found.scale if name == "sub" and i == 0 else found.scale
        _add_bias(found, Operand.of(view.argument(1 - i).source(), axes), factor)
        found.scale *= -1 if name == "sub" and i == 1 else 1
    return Operand(node.args[i], axes)


def _add_masks(found: Scores, masks: list[tuple[Operand, bool]], fill: float) -> None:
    value = fill * found.scale
    largest = float(jnp.finfo(jnp.promote_types(found.product.node.type.dtype, jnp.float32)).max)
    if math.isfinite(fill) and abs(value) > largest:
        raise NearMiss("the fill of a mask overflows when it is scaled")
    if not value < math.inf:
        raise NearMiss(f"masked scores become {value}")
    if math.isfinite(value) and found.biases:
        raise NearMiss("a bias is added after a mask with a finite fill")
    if found.masks and value != found.fill:
        raise NearMiss("two masks fill the scores with different values")
    found.fill = value
    found.masks += masks


def _add_bias(found: Scores, bias: Operand, factor: float) -> None:
    """A constant of 0 and -inf is a mask, and may turn out to be causal."""
    value = constant_value(bias.node)
    is_mask = value is not None and np.all((value == 0) | (value == -math.copysign(np.inf, factor)))
    if is_mask and found.fill == -math.inf:
        found.masks.append((bias, False))
    elif abs(factor) > (2.0**64 if bias.node.type.dtype == np.float16 else 1):
        # In float32, a score and the bias could each overflow where their sum does not.
        raise NearMiss("a bias is scaled up after it is added")
    else:
        found.biases.append((bias, factor))


def _terms(mask: View, seen: bool) -> list[tuple[View, bool]]:
    """Masks that must all equal `seen`, each as it was before it was broadcast or cast to bool."""
    bare = mask.bare()
    name, is_bool = bare.node.primitive, bare.node.type.dtype == bool
    if is_bool and name == ("and" if seen else "or"):
        return [*_terms(bare.argument(0), seen), *_terms(bare.argument(1), seen)]
    is_truth = name == "ne" and constant_scalar(bare.node.args[1]) == 0
    if is_bool and (is_truth or name == "convert_element_type") and not bare.node.args[0].active:
        return [(bare.argument(0).source(), seen)]
    return [(mask.lineage(is_exact=True)[-1], seen)]


def in_parts(x: Any, axes: Axes, parts: Sequence[Part]) -> tuple[Any, list[Part]]:
    """An array with an axis for each of `parts` that its own consist of, and those parts."""
    ordered = sorted(parts, key=lambda part: -part.stride)
    own = [part for axis in axes for whole in axis for part in ordered if whole.contains(part)]
    return x.reshape([part.size for part in own]), own
