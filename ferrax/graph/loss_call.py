"""Finding the calls of built-in losses that a user's loss is computed from, and their arguments.

`fit` weighs a batch by what its mean loss was divided by, and those arguments give that.
"""

import graphlib
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Var

from ferrax._util.nodes import is_key
from ferrax.graph.ir.dataflow import Graph, Node
from ferrax.graph.ir.jaxprs import CALLS, RULES, bind, body, builtin_op, scan_layout
from ferrax.graph.ir.purity import is_pure
from ferrax.graph.rewrites._patterns import called_op, declared, match
from ferrax.graph.rewrites.rewriter import Rewriter
from ferrax.rules.contexts import as_calls

_WEIGHTS = ("weights", "class_weights", "mass")


class LossCall(NamedTuple):
    """A call of a loss whose mean does not count every entry alike.

    Attributes:
        shape: The shape of the unreduced loss.
        mass: The class weight of each entry, where `nll` has already looked that up.
    """

    shape: tuple[int, ...]
    labels: Any = None
    ignore_index: int | None = None
    weights: Any = None
    class_weights: Any = None
    mass: Any = None


def loss_calls(
    fn: Callable[[Any, Any], Any], data: Any, predictions: Any = None
) -> list[LossCall | None]:
    """Such calls that `fn(data, predictions)` depends on, one for each different divisor.

    None stands for a call whose divisor is not computed from `data` alone, or changes in a loop.
    """
    traced = _traced(fn, data, predictions)
    inputs = [Node(v) for v in traced.jaxpr.invars]
    known = dict(zip(inputs, jax.tree.leaves(data), strict=False))
    rows = {x.type.shape[:1] for x in known} - {()}
    inside: dict[Node, list[Node]] = {}
    waiting, seen = _inlined(traced, inputs, inside)[:1], set()
    calls: dict[Any, LossCall | None] = {}
    fixed: list[LossCall | None] = []  # these divide by the same number for each row
    numbers: dict[Any, int] = {}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if not (arguments := _arguments(node)):
            waiting += [*node.args, *inside.get(node, ())]
            continue
        nodes = _divisor_nodes(arguments)
        call = _call(node, arguments, nodes, known)
        if not call and node.type.shape in rows:  # a mean for each row, so the rows are right
            continue
        if call and all(_ancestors(x).keys().isdisjoint(inputs) for x in nodes.values()):
            fixed.append(call)
        else:
            formulas = [(name, _value_number(x, numbers)) for name, x in nodes.items()]
            calls.setdefault((arguments.get("ignore_index"), *formulas), call)
    return list(calls.values()) or fixed[:1]


def _traced(fn: Callable[..., Any], *args: Any) -> Any:
    """The jaxpr of `fn(*args)`, in which each op is one equation."""
    return jax.make_jaxpr(lambda *args: Rewriter.of(False).run(fn, args, []))(*args)


def _inlined(jaxpr: Any, args: Sequence[Node | None], inside: dict[Node, list[Node]]) -> list[Node]:
    """The outputs of a jaxpr on these last arguments, with all calls but those of ops inlined.

    For the result of a branch, a loop or a custom rule, `inside` gets the results of its bodies.
    """
    graph = Graph(jaxpr)
    same = {x: arg for x, arg in zip(graph.inputs[::-1], args[::-1], strict=False) if arg}
    for equation, _, made in graph.steps:
        name, given = equation.primitive.name, [same.get(x, x) for m in made[:1] for x in m.args]
        for node in made:
            node.args = given
        if builtin_op(equation):
            continue
        if name in CALLS:
            same.update(zip(made, _inlined(body(equation), given, inside), strict=True))
            continue
        is_direct = name in ("cond", *RULES)
        count = len(given) if is_direct else scan_layout(equation)[0] if name == "scan" else 0
        unchanged = [x if i < count else None for i, x in enumerate(given)]
        for inner in jax.tree.leaves(list(equation.params.values())):
            if isinstance(inner, Jaxpr | ClosedJaxpr):
                results = _inlined(inner, unchanged[name == "cond" :], inside)
                for i, node in enumerate(made):
                    inside.setdefault(node, []).extend(results[i : i + 1] if is_direct else results)
    return [same.get(x, x) for x in graph.outputs]


def _arguments(node: Node) -> dict[str, Any] | None:
    """The arguments by name, if `node` is a weighted mean loss or one that ignores a label."""
    op = called_op(node)
    if op is None or "reduction" not in inspect.signature(op).parameters:
        return None
    with as_calls(True):
        arguments = declared(node, op) or _under_vmap(node, op) or {}
    is_uneven = any(arguments.get(name) is not None for name in ("ignore_index", *_WEIGHTS))
    return arguments if is_uneven and arguments.get("reduction") == "mean" else None


def _under_vmap(node: Node, op: Any) -> dict[str, Any] | None:
    """As `declared`, for a mean under `vmap`. A mapped argument is a node of unknown value."""
    for shapes, uses in list(op._traced.items()):
        if len(shapes) != len(node.args) or node.type.ndim != 1:
            continue
        choices = [_mapped_axes(x, shape) for x, shape in zip(node.args, shapes, strict=True)]
        for axes, (names, options) in itertools.product(itertools.product(*choices), list(uses)):

            def mapped(axes: Any = axes, options: Any = options, **arrays: Any) -> Any:
                in_axes = dict(zip(sorted(arrays), axes, strict=True))
                return jax.vmap(lambda one: op(**one, **dict(options)), (in_axes,))(arrays)

            if match(node, mapped, **{k: x.type for k, x in zip(names, node.args, strict=True)}):
                return dict(options) | {
                    name: x if x.type.shape == shape else _unknown(shape, x.type.dtype)
                    for name, x, shape in zip(names, node.args, shapes, strict=True)
                }
    return None


def _mapped_axes(node: Node, shape: tuple[int, ...]) -> list[int | None]:
    """The axes of a node without which it has this shape, or None alone if it has it already."""
    whole = node.type.shape
    found = [i for i in range(len(whole)) if whole[:i] + whole[i + 1 :] == shape]
    return [None] if whole == shape else [*found]


def _unknown(shape: tuple[int, ...], dtype: Any) -> Node:
    return Node(Var(jax.core.ShapedArray(shape, dtype)))


def _divisor_nodes(arguments: Mapping[str, Any]) -> dict[str, Node]:
    """The arrays that a call's divisor is computed from."""
    reads_labels = any(arguments.get(x) is not None for x in ("ignore_index", "class_weights"))
    nodes = {name: arguments.get(name) for name in ("labels",) * reads_labels + _WEIGHTS}
    nodes["weights"] = nodes["weights"] and _unnormalized(nodes["weights"])
    return {name: x for name, x in nodes.items() if isinstance(x, Node)}


def _unnormalized(weights: Node) -> Node:
    """`w` for `w / w.sum()`. Such a factor cancels in the mean, and hides how much a batch has."""
    if weights.primitive in ("mul", "div") and weights.type.size != 1:
        for w, factor in [weights.args, weights.args[::-1]][: 1 + (weights.primitive == "mul")]:
            is_scale = "div" in (weights.primitive, factor.primitive) or factor.literal
            if factor.type.size == 1 and is_scale:
                return _unnormalized(w)
    return weights


def _call(
    node: Node, arguments: Mapping[str, Any], nodes: Mapping[str, Node], known: Mapping[Node, Any]
) -> LossCall | None:
    if mass := nodes.get("mass"):
        # `nll` scales its class weights by a power of two that differs from batch to batch.
        units = filter(_is_power_of_two, _ancestors(mass))
        known = {**known, **{x: np.ones((), x.type.dtype) for x in units}}
    arrays = {name: _value(x, known) for name, x in nodes.items()}
    if any(x is None for x in arrays.values()):
        return None
    shape = _called(node, {**arguments, "reduction": "none"}).type.shape
    return LossCall(shape, ignore_index=arguments.get("ignore_index"), **arrays)


def _value_number(node: Node, numbers: dict[Any, int]) -> int:
    """A number that nodes share if they are computed in the same way, as two `labels[1:]` are."""
    found: dict[Node, int] = {}
    for x in graphlib.TopologicalSorter(_ancestors(node)).static_order():
        key: Any = x
        if x.equation:
            args = [found[arg] for arg in x.args]
            key = x.primitive, str(x.equation.params), x.outputs.index(x), *args
        elif (value := _constant(x)) is not None and not is_key(value):
            key = x.type.shape, x.type.dtype, np.asarray(value).tobytes()
        found[x] = numbers.setdefault(key, len(numbers))
    return found[node]


def _constant(node: Node) -> Any:
    return node.constant if node.literal is None else node.literal


def _called(node: Node, arguments: Mapping[str, Any]) -> Node:
    """The node of another call of the op that `node` calls."""
    op: Any = called_op(node)
    nodes = {name: x for name, x in arguments.items() if isinstance(x, Node)}
    types = {name: x.type for name, x in nodes.items()}
    return Graph(_traced(lambda arrays: op(**{**arguments, **arrays}), types)).outputs[0]


def _is_power_of_two(node: Node) -> bool:
    """Whether it is a float that is built from its bits, as a loss's scale for its weights is."""
    return node.primitive == "bitcast_convert_type" and node.type.dtype.kind == "f"


def _ancestors(node: Node) -> dict[Node, Any]:
    """The node and all that it is computed from, each with its arguments."""
    found, waiting = {}, [node]
    while waiting:
        if (each := waiting.pop()) not in found:
            found[each] = each.args
            waiting += each.args
    return found


def _value(node: Node, known: Mapping[Node, Any]) -> Any:
    """The value of a node, or None if it needs an input that is neither known nor a constant."""
    ancestors, values = _ancestors(node), {}
    for x in ancestors:
        if x.equation is None or x in known:
            values[x] = known.get(x, _constant(x))
        if not (is_pure(x.equation) if x.equation else values[x] is not None):
            return None
    for x in graphlib.TopologicalSorter(ancestors).static_order():
        if x not in values:
            values.update(
                zip(x.outputs, bind(x.equation, [values[a] for a in x.args]), strict=True)
            )
    return values[node]
