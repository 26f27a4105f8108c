"""A jaxpr as a graph of values, and which of them a gradient flows through."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from ferrax.graph.ir.jaxprs import CALLS, declared_op, has_side_effects, opened, scan_layout
from ferrax.graph.ir.purity import is_pure


@dataclasses.dataclass(eq=False)
class Node:
    """One value of a jaxpr, linked to what it is made from and what uses it.

    Attributes:
        equation: The equation that computes it. An input or a literal has none.
        active: Whether a gradient flows through it.
        users: The values computed from it. `None` stands for an output of the jaxpr, or for an
            equation with a side effect.
        outputs: All outputs of its equation, this one included.
        position: The index of its equation, or -1.
        constant: For a constant of the jaxpr, its value, unless that is traced.
        within: What `inlined` found for it.
        is_inlined: Whether `inlined` made it, so that it is no value of the jaxpr itself.
        is_argument: Whether the user's function was given it, and did not compute it.
    """

    var: Any
    equation: Any = None
    args: Sequence["Node"] = ()
    active: bool = False
    users: list["Node | None"] = dataclasses.field(default_factory=list)
    outputs: Sequence["Node"] = ()
    position: int = -1
    constant: Any = None
    within: "Node | None" = None
    is_inlined: bool = False
    is_argument: bool = False

    @property
    def type(self) -> Any:
        return self.var.aval

    @property
    def primitive(self) -> str | None:
        return self.equation and self.equation.primitive.name

    @property
    def source(self) -> "Node":
        """The same value before a cast that changes only whether its type is weak."""
        is_cast = self.primitive == "convert_element_type"
        same = is_cast and self.args[0].type.update(weak_type=False) == self.type
        return self.args[0] if same else self

    @property
    def literal(self) -> Any:
        return self.var.val if isinstance(self.var, Literal) else None


class Graph:
    """The values of one jaxpr as nodes. Nested jaxprs are not expanded."""

    def __init__(self, jaxpr: Any, active: Sequence[bool] = ()) -> None:
        consts, jaxpr = getattr(jaxpr, "consts", ()), opened(jaxpr)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        flags = [*[False] * (len(variables) - len(active)), *active]
        self.inputs = [Node(v, active=flag) for v, flag in zip(variables, flags, strict=True)]
        for node, value in zip(self.inputs, consts, strict=False):
            node.constant = None if isinstance(value, jax.core.Tracer) else value
        known = {node.var: node for node in self.inputs}

        def read(v: Any) -> Node:
            return Node(v) if isinstance(v, Literal) else known[v]

        self.steps: list[tuple[JaxprEqn, list[Node], list[Node]]] = []
        for equation in jaxpr.eqns:
            args = [read(v) for v in equation.invars]
            flags = activity(equation, [arg.active for arg in args])[1]
            sources = [arg.source for arg in args]
            made = [
                Node(v, equation, sources, f) for v, f in zip(equation.outvars, flags, strict=True)
            ]
            for node in made:
                known[node.var], node.outputs, node.position = node, made, len(self.steps)
            self.steps.append((equation, args, made))
            for arg in args:
                arg.users += [None] if has_side_effects(equation) or not made else made
        self.outputs = [read(v) for v in jaxpr.outvars]
        for node in self.outputs:
            node.users.append(None)


def inlined(node: Node) -> Node:
    """For the result of a `jit`, the same value in its body, linked to the call's arguments.

    An op stays whole, and so does a call that is not pure.
    """
    if node.primitive != "jit" or declared_op(node.equation) or not is_pure(node.equation):
        return node
    if node.within is None:
        inner = Graph(node.equation.params["jaxpr"], [arg.active for arg in node.args])
        outer = dict(zip(inner.inputs[::-1], node.args[::-1], strict=False))
        for each in (*inner.inputs, *(x for _, _, made in inner.steps for x in made)):
            each.args = [outer.get(arg, arg) for arg in each.args]
            each.is_inlined = True
        result = inner.outputs[node.outputs.index(node)]
        node.within = inlined(outer.get(result, result))
    return node.within


_ACTIVE_OUTPUTS: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

# The primitives whose bodies are rewritten, with the parameter that holds the body. `while` is left
# out, because reverse mode cannot differentiate it.
ENTERED = {**CALLS, "scan": "jaxpr", "shard_map": "jaxpr", "cond": "branches"}


# JAX passes no gradient through these. A `custom_vjp` that follows one would not be differentiated,
# and so would stay in the jaxpr, where an outer `jax.jvp` fails on it.
_NO_GRADIENT = ("stop_gradient", "sign", "floor", "ceil", "round", "bitcast_convert_type")
# Each output of these carries a gradient only if the input at the same position does.
_ONE_TO_ONE = ("sort", "optimization_barrier")


def _active_outputs(jaxpr: Any, active: Sequence[bool]) -> list[bool]:
    memo, key = _ACTIVE_OUTPUTS.setdefault(jaxpr, {}), tuple(active)
    if key not in memo:
        memo[key] = [node.active for node in Graph(jaxpr, active).outputs]
    return memo[key]


def activity(equation: JaxprEqn, active: list[bool]) -> tuple[list[bool], list[bool]]:
    """Which inputs of an equation's jaxprs carry a gradient, and which of its outputs."""
    name = equation.primitive.name
    if (
        not any(active)
        or name in _NO_GRADIENT
        or (name == "integer_pow" and not equation.params["y"])
    ):
        return active, [False] * len(equation.outvars)
    if name in _ONE_TO_ONE:
        return active, active
    if name == "while":
        tested, fixed = equation.params["cond_nconsts"], equation.params["body_nconsts"]
        outputs = _active_outputs(equation.params["body_jaxpr"], active[tested:])
        return _in_every_step(equation, active, tested + fixed, outputs, len(outputs))
    if name not in ENTERED:
        dtypes = (getattr(v.aval, "dtype", bool) for v in equation.outvars)
        return active, [jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes]
    inner = equation.params[ENTERED[name]]
    if name == "cond":
        branches = (_active_outputs(branch, active[1:]) for branch in inner)
        return active[1:], [any(flags) for flags in zip(*branches, strict=True)]
    outputs = _active_outputs(inner, active)
    if name == "scan":
        first, carries = scan_layout(equation)
        return _in_every_step(equation, active, first, outputs, carries)
    return active, outputs


def _in_every_step(
    loop: JaxprEqn, active: list[bool], first: int, outputs: list[bool], carries: int
) -> tuple[list[bool], list[bool]]:
    """`activity` of a loop, given that of one step. A carry that gets a gradient in one step has it
    in the next, so this repeats until none changes."""
    next_active = [
        flag or (0 <= i - first < carries and outputs[i - first]) for i, flag in enumerate(active)
    ]
    if next_active != active:
        return activity(loop, next_active)
    return active, [*active[first : first + carries], *outputs[carries:]]
