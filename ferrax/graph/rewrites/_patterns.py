"""Recognising what a node computes.

A pattern is an ordinary JAX function. It is traced at the types of the node, and the two graphs are
compared, so no rewrite depends on which primitives one version of JAX uses for `jax.nn.softmax`.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ferrax.graph.ir.dataflow import Graph, Node
from ferrax.graph.ir.jaxprs import bind, body, builtin_op, equations, jax_function, scope
from ferrax.graph.ir.splicing import REWRITE_SCOPE
from ferrax.rules import Op
from ferrax.rules.contexts import in_rewritten_code


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that is yet to be traced. Each argument is a node, another call or a plain value.

    Attributes:
        extra_outputs: Earlier nodes, which `fn` returns after its result.
        keeps_sources: `fn` gives its equations their own names and source lines.
    """

    fn: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extra_outputs: Sequence[Node] = ()
    keeps_sources: bool = False

    def nodes(self) -> Iterator[Node]:
        for arg in (*self.args, *self.kwargs.values()):
            if isinstance(arg, Call):
                yield from arg.nodes()
            elif isinstance(arg, Node):
                yield arg

    def as_function(self) -> tuple[list[Node], Callable[..., Any]]:
        """The nodes that it reads, and the call as a function of their values.

        What has no gradient and lies inside a `jit`, such as a mask, is computed again outside.
        """
        inputs: dict[Node, None] = {}
        repeated: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if not (node.is_inlined and node.equation) or node.active:
                inputs[node] = None
            elif node not in repeated:
                for arg in node.args:
                    visit(arg)
                repeated[node] = None

        for node in self.nodes():
            visit(node)

        def run(*arrays: Any) -> Any:
            values = dict(zip(inputs, arrays, strict=True))
            for node in repeated:
                results = bind(node.equation, [values[arg] for arg in node.args])
                values[node] = results[node.outputs.index(node)]
            return self.run(values)

        return list(inputs), run

    def run(self, values: Mapping[Node, Any]) -> Any:
        def value(arg: Any) -> Any:
            if isinstance(arg, Call):
                return arg.run(values)
            return values[arg] if isinstance(arg, Node) else arg

        return self.fn(*map(value, self.args), **{k: value(v) for k, v in self.kwargs.items()})


class NearMiss(Exception):
    """Raised by a rewrite that found its pattern but cannot replace it. `explain` shows the
    reason, if it is given one."""


def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call:
    return Call(fn, args, kwargs)


def match(node: Node, fn: Callable[..., Any], /, **arguments: Any) -> dict[str, Any] | None:
    """Test whether `node` is `fn(**arguments)`, or the first of its results.

    An array argument is given as its type, and matches any node of that shape and dtype. Returns
    the arguments with each type replaced by the node that it matched, or None.
    """
    types = {k: v for k, v in arguments.items() if isinstance(v, jax.core.ShapedArray)}
    options = tuple((k, v) for k, v in arguments.items() if k not in types)
    try:
        with node.equation.ctx.manager:
            traced = jax.make_jaxpr(_apply, static_argnums=(0, 1))(fn, options, types)
    except (
        TypeError,
        ValueError,
        IndexError,
    ):  # `fn` does not take these types, so `node` cannot be a call of it
        return None
    pattern = Graph(traced)
    if traced.consts:
        return None
    bindings: dict[Node, Node] = {}
    if not _matches(pattern.outputs[0], node, bindings) or len(bindings) != len(types):
        return None
    return arguments | {
        k: bindings[argument] for k, argument in zip(sorted(types), pattern.inputs, strict=True)
    }


def _apply(fn: Callable[..., Any], options: Any, arrays: dict[str, Any]) -> Any:
    return fn(**arrays, **dict(options))


def _matches(pattern: Node, node: Node, bindings: dict[Node, Node]) -> bool:
    if _shape_and_dtype(pattern) != _shape_and_dtype(node):
        return False
    if (fill := _fill_value(pattern)) is not None:
        return (other := _fill_value(node)) is not None and np.array_equal(fill, other, True)
    if pattern.equation is None:
        return bindings.setdefault(pattern, node) is node
    if pattern.primitive != node.primitive or len(pattern.args) != len(node.args):
        return False
    if pattern.outputs.index(pattern) != node.outputs.index(node):
        return False
    if not _same_parameters(pattern.equation, node.equation):
        return False
    return all(_matches(a, b, bindings) for a, b in zip(pattern.args, node.args, strict=True))


def _fill_value(node: Node) -> Any:
    """The literal that `node` repeats, if any. `vmap` broadcasts one in several steps."""
    source = node
    while source.primitive == "broadcast_in_dim":
        source = source.args[0]
    return source.literal if source is node or np.ndim(source.literal) == 0 else None


def _shape_and_dtype(node: Node) -> tuple[Any, Any]:
    return getattr(node.type, "shape", None), getattr(node.type, "dtype", None)


def _same_parameters(a: Any, b: Any) -> bool:
    if body(a) is None:
        return bool(a.params == b.params)
    if body(a) is body(b):
        return True
    # Equal bodies are not enough, as a user's function may have the same body and another gradient
    # rule. So both must also be the same Ferrax op or the same JAX function.
    if op := builtin_op(a):
        return op is builtin_op(b) and str(body(a)) == str(body(b))
    if not jax_function(a) or jax_function(a) != jax_function(b):
        return False
    ours, theirs = Graph(body(a)), Graph(body(b))
    bindings = dict(zip(ours.inputs, theirs.inputs, strict=False))
    if len(ours.inputs) != len(theirs.inputs) or len(theirs.outputs) != 1:
        return False
    return _matches(ours.outputs[0], theirs.outputs[0], bindings)


def called_op(node: Node) -> Op[...] | None:
    """The built-in op that `node` calls. A derivative of one has its name, but not its rule."""
    op = builtin_op(node.equation) if node.primitive == "jit" else None
    steps = equations(body(node.equation), lambda _: False) if op else ()
    return op if any(step.primitive.name == "custom_vjp_call" for step in steps) else None


def declared(node: Node, op: Op[...]) -> dict[str, Any] | None:
    """If `node` is a call of this Ferrax op, its arguments by name."""
    if node.primitive != "jit" or builtin_op(node.equation) is not op:
        return None
    for names, options in list(op._traced.get(tuple(arg.type.shape for arg in node.args), ())):
        types = {name: arg.type for name, arg in zip(names, node.args, strict=True)}
        if found := with_conventions_of(node, match)(node, op, **types, **dict(options)):
            return found
    return None


def with_conventions_of(node: Node, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with ops that keep Ferrax's conventions if `node` is an op that the user called.

    In place of plain JAX they give NaN where JAX does. See `in_rewritten_code`.
    """
    is_own = called_op(node) and REWRITE_SCOPE not in scope(node.equation)

    def run(*args: Any, **kwargs: Any) -> Any:
        with in_rewritten_code(not is_own):
            return fn(*args, **kwargs)

    return run


def arguments_of(
    node: Node, op: Op[...], find_plain: Callable[[Node], Call | None]
) -> dict[str, Any] | None:
    """The arguments of `op`, whether `node` calls it or is the same function in plain JAX."""
    if node.equation is None:
        return None
    plain = find_plain(node)
    return dict(plain.kwargs) if plain else declared(node, op)


def operands(node: Node, primitive: str, op: Op[...]) -> Sequence[Node] | None:
    """The arguments of an elementwise function, whether it was written with JAX or with Ferrax."""
    if node.primitive == primitive and all(v is None for v in node.equation.params.values()):
        return node.args
    found = declared(node, op)
    return [found[name] for name in op.rule.operands] if found else None


def is_one(node: Node) -> bool:
    while node.primitive in ("broadcast_in_dim", "convert_element_type", "pvary"):
        node = node.args[0]
    return node.literal is not None and np.ndim(node.literal) == 0 and bool(node.literal == 1)


def nearest(node: Node, wanted: Callable[[Node], bool], depth: int) -> Node | None:
    """The closest `wanted` node among `node` and its ancestors, up to `depth` steps back."""
    level = [node]
    for _ in range(depth + 1):
        if found := next(filter(wanted, level), None):
            return found
        level = list(dict.fromkeys(arg for each in level for arg in each.args))
    return None


def nearest_sum(node: Node, depth: int) -> tuple[Any, tuple[int, ...]] | None:
    """The operand type and the axes of the closest sum, which may be inside a JAX function."""

    def sums(each: Node) -> list[Any]:
        if each.equation and jax_function(each.equation):
            return [e for e in equations(body(each.equation)) if e.primitive.name == "reduce_sum"]
        return [each.equation] if each.primitive == "reduce_sum" else []

    # In half precision there are casts around the sum.
    found = nearest(node, lambda each: bool(sums(each)), depth + (node.type.dtype.itemsize < 4))
    if found is None:
        return None
    equation = sums(found)[0]
    return equation.invars[0].aval.update(dtype=node.type.dtype), tuple(
        map(int, equation.params["axes"])
    )


def feeds_only(source: Node, node: Node, kept: Collection[Node] = ()) -> bool:
    """Whether `source` affects the outputs and side effects only through `node`, and does not
    affect the nodes that its replacement has `kept` as arguments."""
    pending: list[Node | None] = [source]
    seen = {node}
    while pending:
        if (each := pending.pop()) is None or each in kept:
            return False
        if each not in seen:
            seen.add(each)
            pending += each.users
    return True


def is_replaceable(node: Node) -> bool:
    """Whether a value that is rounded in another way may take the place of `node`.

    A maximum has the very bits of an argument, and its derivative tests which.
    """
    if node.is_inlined or len(node.outputs) != 1:
        return False
    picks = node.primitive in ("max", "min")
    return not picks or all(feeds_only(arg, node) for arg in node.args if arg.active)


def typed_as(arrays: Iterable[Any], nodes: Sequence[Node]) -> list[Any]:
    """As many of the arrays as there are nodes, each in the shape and the dtype of its node."""
    pairs = zip(arrays, nodes, strict=False)
    return [x.reshape(node.type.shape).astype(node.type.dtype) for x, node in pairs]
