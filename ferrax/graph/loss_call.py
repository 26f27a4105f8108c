"""Finding the call of a built-in loss that a user's function returns, and its arguments.

`fit` weighs a batch by what its mean loss was divided by, and those arguments give that.
"""

import graphlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ferrax.graph.ir.dataflow import Graph, Node, inlined
from ferrax.graph.ir.jaxprs import bind
from ferrax.graph.ir.purity import is_pure
from ferrax.graph.rewrites._patterns import called_op, declared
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


def loss_call(fn: Callable[[Any, Any], Any], data: Any, predictions: Any = None) -> LossCall | None:
    """The one such call through which `fn(data, predictions)` depends on its arguments.

    So it is found in `2 * cross_entropy(...) + penalty`, but not in a sum of two losses. Its
    labels and weights must be computed from `data` alone.
    """
    graph = _graph(fn, data, predictions)
    given = graph.inputs[-len(jax.tree.leaves((data, predictions))) :]
    node = inlined(graph.outputs[0])
    while not (arguments := _arguments(node)):
        paths = {x for x in node.args if not _ancestors(x).keys().isdisjoint(given)}
        if len(paths) != 1 or (node := inlined(paths.pop())).type.shape:
            return None
    known = dict(zip(given, jax.tree.leaves(data), strict=False))
    if mass := arguments.get("mass"):
        # `nll` scales its class weights by a power of two that differs from batch to batch.
        known |= {x: np.ones((), x.type.dtype) for x in _ancestors(mass) if _is_power_of_two(x)}
    used = [name for name in ("labels", *_WEIGHTS) if isinstance(arguments.get(name), Node)]
    arrays = {name: _value(arguments[name], known) for name in used}
    if any(x is None for x in arrays.values()):
        return None
    shape = _called(node, arguments | {"reduction": "none"}).type.shape
    return LossCall(shape, ignore_index=arguments.get("ignore_index"), **arrays)


def _graph(fn: Callable[..., Any], *args: Any) -> Graph:
    """The graph of `fn(*args)`, in which each op is one node."""
    return Graph(jax.make_jaxpr(lambda *args: Rewriter.of(False).run(fn, args, []))(*args))


def _arguments(node: Node) -> dict[str, Any] | None:
    """The arguments by name, if `node` is a weighted mean loss or one that ignores a label."""
    op = called_op(node)
    with as_calls(True):
        arguments = (op and declared(node, op)) or {}
    is_uneven = any(arguments.get(name) is not None for name in ("ignore_index", *_WEIGHTS))
    return arguments if is_uneven and arguments.get("reduction") == "mean" else None


def _called(node: Node, arguments: Mapping[str, Any]) -> Node:
    """The node of another call of the op that `node` calls."""
    op: Any = called_op(node)
    nodes = {name: x for name, x in arguments.items() if isinstance(x, Node)}
    types = {name: x.aval for name, x in zip(nodes, node.equation.invars, strict=True)}
    return _graph(lambda arrays: op(**{**arguments, **arrays}), types).outputs[0]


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
            values[x] = known.get(x, x.constant if x.literal is None else x.literal)
        if not (is_pure(x.equation) if x.equation else values[x] is not None):
            return None
    for x in graphlib.TopologicalSorter(ancestors).static_order():
        if x not in values:
            values.update(
                zip(x.outputs, bind(x.equation, [values[a] for a in x.args]), strict=True)
            )
    return values[node]
