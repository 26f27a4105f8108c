"""The rewrite that keeps a branch that is not selected out of the gradient.

`where` gives the branch that it drops a cotangent of 0. If a function in that branch has an
infinite or NaN slope there, their product is NaN. A zero cotangent alone does not show that the
branch was dropped: in `exp(log(x))` at 0, the same product stands for a slope of 1.

So the selection's own mask is carried back through the branch. Each nonlinear function then gets
`where(mask, x, stop_gradient(x))` for its argument, which has the same value, and lets no
derivative of any order through where the function's result is not used.
"""

import dataclasses
import functools
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util

from ferrax.graph.ir.dataflow import Graph, Node
from ferrax.graph.ir.jaxprs import bind, body, scope
from ferrax.graph.ir.splicing import REWRITE_SCOPE
from ferrax.graph.rewrites._kinds import (
    Kind,
    functions_in,
    is_extreme,
    is_selection,
    kind_of,
    name_of,
)
from ferrax.graph.rewrites._patterns import Call, NearMiss, called_op, declared, with_conventions_of
from ferrax.rules.arrays import vary_with
from ferrax.rules.tangents import with_jvp

# A step that something else also uses is computed twice. This bounds the growth of a long chain.
_MOST_REPEATED = 64

# These have an infinite slope at a finite input. Indexing, `max` and the like are too common to
# mask every function before them, so they mask only these.
_SINGULAR = {
    *("sqrt", "rsqrt", "cbrt", "pow", "div", "reciprocal", "log", "log1p", "log2", "xlogy"),
    *("asin", "acos", "acosh", "atanh", "atan2", "arcsin", "arccos", "arccosh", "arctan2"),
    *("erf_inv", "lgamma", "digamma"),
}


def where(node: Node) -> Call | None:
    """A branch that `where` or `select` drops gives a gradient of exactly 0."""
    return _masking(node, "where", None)


def sqrt(node: Node) -> Call | None:
    """As `where`, but only for a branch with a square root."""
    return _masking(node, "sqrt", "sqrt")


def log(node: Node) -> Call | None:
    """As `where`, but only for a branch with a logarithm."""
    return _masking(node, "log", "log")


def _masking(root: Node, rewrite: str, needed: str | None) -> Call | None:
    if not is_selection(root):
        return None
    region = _region(root)
    if root not in region or (needed and not any(needed in functions_in(node) for node in region)):
        return None
    inputs = list(dict.fromkeys(x for node in region for x in node.args if x not in region))
    steps, same = _inlined(region)
    # XLA may round two copies of a step in two ways, and the derivative of `maximum` tests them for
    # equality. So a step that something else also reads is repeated only for its derivative.
    shared = [node for node in region[:-1] if any(user not in region for user in node.users)]

    def run(*values: Any) -> Array:
        known = dict(zip([*inputs, *shared], values, strict=True))
        originals = {same.get(node, node): known.pop(node) for node in shared}
        branch = _Masked(steps, same.get(root, root), known, REWRITE_SCOPE + rewrite)
        masked, as_written = branch.results(originals)
        return _with_value(masked, as_written) if shared else masked

    return Call(run, [*inputs, *shared], keeps_sources=True)


# `_with_value(x, value)` is `value`, with the derivatives of `x`.
_with_value: Callable[[Array, Array], Array] = with_jvp(
    lambda x, value: value, lambda primals, tangents: (_with_value(*primals), tangents[0])
)


def _region(root: Node) -> list[Node]:
    """The steps from the first nonlinear functions of a selection's branches to it, in order."""
    # For each step, whether a `where` follows. If none does, sums and broadcasts end the region.
    under_where = {root: "select_n" in functions_in(root)}
    pending, taken, repeated = [(-root.position, 0, root)], set[Node](), set[Node]()
    while pending:
        node = heapq.heappop(pending)[2]
        users = [x for x in node.users if x is None or x.active]
        if node is not root and any(x not in taken or x in repeated for x in users):
            if len(repeated) == _MOST_REPEATED:
                continue
            repeated.add(node)
        taken.add(node)
        for arg in filter(kind_of, node.args):
            if under_where[node] or (
                arg.type.size >= node.type.size and name_of(arg) != "reduce_sum"
            ):
                if arg not in under_where:
                    heapq.heappush(pending, (-arg.position, len(under_where), arg))
                is_where = "select_n" in functions_in(arg)
                under_where[arg] = under_where.get(arg, False) or under_where[node] or is_where
    region: dict[Node, None] = {}
    for node in sorted(taken, key=lambda each: each.position):
        functions = functions_in(node, Kind.NONLINEAR)
        needs_mask = functions if under_where[node] else functions & _SINGULAR
        if needs_mask or any(arg in region for arg in node.args):
            region[node] = None
    return list(region)


@dataclasses.dataclass(frozen=True, eq=False)
class _Step:
    """An equation. `source` is the source information of the outermost call around it."""

    node: Node
    args: Sequence[Node]
    source: Any


def _inlined(region: Sequence[Node]) -> tuple[list[_Step], dict[Node, Node]]:
    """The steps of a region, with those in the bodies of its calls, and the node of each call's
    result. That need not be its last step, as JAX leaves unused equations in a body."""
    steps: list[_Step] = []
    same: dict[Node, Node] = {}

    def add(node: Node, source: Any) -> None:
        args = [same.get(arg, arg) for arg in node.args]
        if kind_of(node) is not Kind.CALL:
            steps.append(_Step(node, args, source))
            return
        inner = Graph(body(node.equation), [arg.active for arg in args])
        same.update(zip(inner.inputs, args, strict=True))
        for _, _, made in inner.steps:
            add(made[0], source)
        same[node] = same.get(inner.outputs[0], inner.outputs[0])

    for node in region:
        add(node, node.equation.source_info)
    return steps, same


@dataclasses.dataclass(frozen=True, eq=False)
class _Mask:
    """Where the elements of a value are used. `None` stands for a mask that is true everywhere.

    Attributes:
        select: The `select_n` step that made it, from its own mask `parent`.
    """

    used: Array
    select: _Step | None = None
    parent: "_Mask | None" = None


def _union(masks: Iterable[_Mask | None]) -> _Mask | None:
    """Where any is true. The masks of all the branches of one `select_n` add up to its own."""
    distinct = list(dict.fromkeys(masks))
    if None in distinct:
        return None
    for mask in filter(None, distinct):
        branches = [other for other in distinct if other and other.select is mask.select]
        if mask.select and len(branches) == len(mask.select.args) - 1:
            return _union([mask.parent, *(other for other in distinct if other not in branches)])
    used = [mask.used for mask in distinct if mask]
    return distinct[0] if len(used) == 1 else _Mask(functools.reduce(jnp.logical_or, used))


class _Masked:
    """Runs steps backward for their masks, and then forward with those applied."""

    def __init__(
        self, steps: Sequence[_Step], result: Node, inputs: dict[Node, Any], name: str
    ) -> None:
        self._steps, self._result, self._inputs, self._name = steps, result, inputs, name

    def results(self, originals: dict[Node, Any]) -> tuple[Array, Array]:
        """The result with the masks, and as it was written, with no gradient. The latter takes the
        values of some steps from `originals`."""
        fixed = {node: jax.lax.stop_gradient(x) for node, x in (self._inputs | originals).items()}

        def as_written(step: _Step, args: list[Any]) -> list[Any]:
            results = bind(step.node.equation, args)
            return [fixed.get(node, y) for node, y in zip(step.node.outputs, results, strict=True)]

        values = self._run(fixed, as_written)
        masks = self._masks(values)
        nonlinear = [step for step in self._steps if kind_of(step.node) is Kind.NONLINEAR]
        masked = {step.node: mask for step in nonlinear if (mask := masks.get(step.node))}
        if not masked:  # every element of each nonlinear function is used
            raise NearMiss

        def apply(step: _Step, args: list[Any]) -> list[Any]:
            if step.node not in masked:
                return bind(step.node.equation, args)
            return _apply_masked(step, args, masked, self._name)

        return self._run(self._inputs, apply)[self._result], values[self._result]

    def _run(
        self, inputs: dict[Node, Any], apply: Callable[[_Step, list[Any]], list[Any]]
    ) -> dict[Node, Any]:
        values = dict(inputs)
        for step in self._steps:
            with source_info_util.user_context(
                step.source.traceback, name_stack=step.source.name_stack
            ):
                results = apply(step, _read(values, step))
            values.update(zip(step.node.outputs, results, strict=True))
        return values

    def _masks(self, values: dict[Node, Any]) -> dict[Node, _Mask | None]:
        made = {step.node for step in self._steps}
        parts: dict[Node, list[_Mask | None]] = {self._result: [None]}
        masks = {}
        for step in reversed(self._steps):
            if step.node in parts:
                masks[step.node] = mask = _union(parts[step.node])
                for i, arg in enumerate(step.args):
                    if arg.active and arg in made:
                        part = _mask_of_argument(step, i, mask, _read(values, step))
                        parts.setdefault(arg, []).append(part)
        return masks


def _read(values: dict[Node, Any], step: _Step) -> list[Any]:
    return [values.get(arg, arg.literal) for arg in step.args]


def _mask_of_argument(step: _Step, i: int, mask: _Mask | None, args: list[Any]) -> _Mask | None:
    """Where a step uses its argument `i`, given where its result is used."""
    node, kind, name = step.node, kind_of(step.node), name_of(step.node)
    shape, x = node.args[i].type.shape, args[i]
    if kind is not Kind.SELECTING and mask is None:
        return None
    if kind in (Kind.LINEAR, Kind.NONLINEAR):
        assert mask is not None
        return mask if shape == node.type.shape else _Mask(_any_to(mask.used, shape))

    used = mask.used if mask else jnp.ones(node.type.shape, bool)
    if name == "select_n":
        chosen = jnp.broadcast_to(args[0] == args[0].dtype.type(i - 1), shape)
        return _Mask(used & chosen, step, mask)
    if is_extreme(node):
        # A tie and a NaN count as used.
        (y,) = bind(node.equation, args)
        if axes := node.equation.params.get("axes"):
            y, used = jnp.expand_dims(y, axes), jnp.expand_dims(used, axes)
        x = jax.lax.broadcast_to_rank(jnp.asarray(x).astype(y.dtype), y.ndim)
        return _Mask(_any_to(used & ((x == y) | jnp.isnan(x) | jnp.isnan(y)), shape))
    if name.endswith(("softmax", "logsumexp")):  # whose arguments are `where` and `x`
        return _Mask(jnp.broadcast_to(args[0].astype(bool), shape))

    def of_argument(x: Array) -> Array:
        return bind(node.equation, [*args[:i], x, *args[i + 1 :]])[0]

    cotangent = vary_with(used.astype(node.type.dtype), [node.type])
    return _Mask(jax.vjp(of_argument, x)[1](cotangent)[0] != 0)


def _any_to(used: Array, shape: tuple[int, ...]) -> Array:
    """The mask of an argument of this shape that was broadcast to the shape of `used`."""
    padded = (1,) * (used.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != used.shape[axis]]
    return jnp.any(used, axes).reshape(shape) if axes else used.reshape(shape)


def _apply_masked(step: _Step, args: list[Any], masked: dict[Node, _Mask], name: str) -> list[Any]:
    node, mask = step.node, masked[step.node]
    # An argument that is broadcast must be masked before its gradient is summed. A custom rule
    # cannot be given other shapes, unless it is an op that a rewrite put in, which is called again.
    op = called_op(node) if REWRITE_SCOPE in scope(node.equation) else None
    arguments = op and len(args) > 1 and declared(node, op)
    may_broadcast = arguments or body(node.equation) is None
    for i, arg in enumerate(step.args):
        if arg.active and masked.get(arg) is not mask:  # if it is, its own arguments are masked
            x = jnp.broadcast_to(args[i], node.type.shape) if may_broadcast else args[i]
            with jax.named_scope(name):
                args[i] = jax.lax.select(_any_to(mask.used, x.shape), x, jax.lax.stop_gradient(x))
    if op and arguments:
        arrays = dict(zip(sorted(op.rule.operands), args, strict=True))
        return [with_conventions_of(node, op)(**arguments | arrays)]
    return bind(node.equation, args)
