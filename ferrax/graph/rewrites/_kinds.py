"""How each step of a graph passes on a mask of the elements that are used."""

import enum
import weakref
from typing import Any

import numpy as np

from ferrax.graph.ir.dataflow import Graph, Node
from ferrax.graph.ir.jaxprs import RULES, body, declared_op, has_side_effects, jax_function
from ferrax.graph.rewrites._patterns import called_op, declared
from ferrax.rules import Op


class Kind(enum.Enum):
    LINEAR = "elementwise, with a constant and finite slope"
    NONLINEAR = "any other elementwise function"
    MOVING = "rearranges, repeats or sums elements, and uses all of them"
    SELECTING = "uses only some elements"
    CALL = "a `jit` of steps of these kinds"


_PRIMITIVES = {
    name: kind
    for kind, names in {
        Kind.LINEAR: "add add_any sub neg convert_element_type copy real imag conj complex "
        "reduce_precision name sharding_constraint",
        Kind.NONLINEAR: "abs acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos "
        "cosh digamma div erf erf_inv erfc exp exp2 expm1 igamma igammac integer_pow lgamma log "
        "log1p log2 logistic mul nextafter polygamma pow regularized_incomplete_beta rem rsqrt sin "
        "sinh sqrt square tan tanh zeta",
        Kind.MOVING: "broadcast_in_dim concatenate pad reduce_sum reshape rev squeeze stack tile "
        "transpose",
        Kind.SELECTING: "clamp dynamic_slice dynamic_update_slice gather max min reduce_max "
        "reduce_min scatter select_n slice",
    }.items()
    for name in names.split()
}
# The results of these are elements of their arguments, or bounds. `ops.max` is a reduction.
_EXTREME_PRIMITIVES = ("max", "min", "clamp", "reduce_max", "reduce_min")
_EXTREME_OPS = ("relu", "relu6", "maximum", "minimum", "clip")
_OPS_WITH_A_MASK = ("softmax", "log_softmax", "logsumexp")

_BODIES: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def name_of(node: Node) -> str:
    """The name of the op, of JAX's function with a custom rule, or else of the primitive."""
    op = declared_op(node.equation)
    name = op.rule.name if op else node.primitive in RULES and jax_function(node.equation)
    return (name or node.equation.primitive.name).lstrip("_")


def kind_of(node: Node) -> Kind | None:
    """The kind of a step that a gradient flows through. A mask stops at a step of no kind."""
    if not (node.active and node.equation) or len(node.outputs) > 1:
        return None
    name = name_of(node)
    if has_side_effects(node.equation):
        return None
    if op := called_op(node):
        selects = name in _EXTREME_OPS or (name in _OPS_WITH_A_MASK and len(node.args) == 2)
        if not ((selects or op.rule.elementwise) and _is_aligned(node, op)):
            return None
        return Kind.SELECTING if selects else Kind.NONLINEAR
    if node.primitive == "jit" and not declared_op(node.equation):
        return None if _steps_within(node) is None else Kind.CALL
    if (inner := body(node.equation)) is not None:
        # A rule of the user's may mix the elements of its cotangent, whatever its body does.
        if not (node.primitive in RULES and jax_function(node.equation) and is_elementwise(inner)):
            return None
        return Kind.SELECTING if name == "relu" else Kind.NONLINEAR
    if name in ("mul", "div") and any(map(_is_ordinary, node.args[name == "div" :])):
        return Kind.LINEAR
    return _PRIMITIVES.get(name)


def is_extreme(node: Node) -> bool:
    """Whether a selection picks by comparing its arguments."""
    return node.primitive in _EXTREME_PRIMITIVES or name_of(node) in _EXTREME_OPS


def _is_aligned(node: Node, op: Op[...]) -> bool:
    """Whether a call's arguments broadcast to its result. `vmap` may have moved their axes."""
    inner = body(node.equation)
    memo = _BODIES.setdefault(inner, {})
    if op not in memo:
        memo[op] = is_elementwise(inner) or declared(node, op) is not None
    return bool(memo[op])


def _is_ordinary(node: Node) -> bool:
    return node.literal is not None and bool(
        np.all(np.isfinite(node.literal) & (node.literal != 0))
    )


def _steps_within(call: Node) -> frozenset[tuple[str, Kind]] | None:
    """The name and kind of each step in a call. None if a mask would stop at one."""
    inner, active = body(call.equation), tuple(arg.active for arg in call.args)
    memo = _BODIES.setdefault(inner, {})
    if active not in memo:
        graph = Graph(inner, active)
        nodes = [node for _, _, made in graph.steps for node in made if node.active]
        is_plain = len(graph.inputs) == len(active) and all(made for _, _, made in graph.steps)
        known = is_plain and graph.outputs[0].equation and all(map(kind_of, nodes))
        memo[active] = frozenset().union(*map(_steps, nodes)) if known else None
    return memo[active]


def _steps(node: Node) -> frozenset[tuple[str, Any]]:
    kind = kind_of(node)
    within = kind is Kind.CALL and _steps_within(node)
    return within or frozenset([(name_of(node), kind)])


def functions_in(node: Node, kind: Kind | None = None) -> set[str]:
    """The names of a step, or of those in its body: all, or those of one kind."""
    return {name for name, other in _steps(node) if kind in (None, other)}


def is_selection(node: Node) -> bool:
    """Whether a step drops elements. JAX's nonlinear functions guard their own branches."""
    is_guarded = jax_function(node.equation) and functions_in(node, Kind.NONLINEAR)
    return bool(functions_in(node, Kind.SELECTING)) and not is_guarded


def is_elementwise(jaxpr: Any) -> bool:
    """Whether each element of the result depends only on the same element of each argument."""
    graph = Graph(jaxpr)
    varying = set(graph.inputs)
    for equation, args, made in graph.steps:
        if varying.isdisjoint(args):
            continue
        varying.update(made)
        name, inner = equation.primitive.name, body(equation)
        if name == "broadcast_in_dim":  # along leading axes, or those of size 1
            axes = range(made[0].type.ndim - args[0].type.ndim, made[0].type.ndim)
            if tuple(equation.params["broadcast_dimensions"]) != tuple(axes):
                return False
        elif not (is_elementwise(inner) if inner is not None else name in _ELEMENTWISE):
            return False
    return True


_ELEMENTWISE = {
    *(name for name, kind in _PRIMITIVES.items() if kind in (Kind.LINEAR, Kind.NONLINEAR)),
    *("select_n", "max", "min", "clamp", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
    *("xor", "is_finite", "sign", "floor", "ceil", "round", "stop_gradient", "shift_left"),
    *("bitcast_convert_type", "pvary", "shift_right_arithmetic"),
}
