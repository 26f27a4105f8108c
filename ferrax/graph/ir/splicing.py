"""Putting the calls that rewrites propose into a jaxpr, at every depth."""

import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend.core import JaxprEqn, Literal

from ferrax.graph.ir import meshes
from ferrax.graph.ir.dataflow import ENTERED, Graph, Node, activity
from ferrax.graph.ir.jaxprs import equations, has_side_effects, needed, scope, with_equations
from ferrax.rules.arrays import with_weak_type
from ferrax.rules.contexts import as_calls, in_rewritten_code
from ferrax.rules.implementations import for_a_scope
from ferrax.rules.selection import current

# Keyed by the original jaxpr. A `jit` inside an eager `grad` would otherwise get a new jaxpr, and
# be compiled again, on every call.
_REWRITTEN: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Proposal(NamedTuple):
    """A replacement for a node, which `fn(*args)` computes.

    Attributes:
        name: The rewrite that proposed it.
        extra_outputs: Nodes that `fn` returns after that one, such as a norm's statistics. They
            come earlier, and the new equations take the place of the first of them.
        keeps_sources: `fn` gives its equations their own names and source lines.
    """

    name: str
    fn: Callable[..., Any]
    args: Sequence[Node]
    extra_outputs: Sequence[Node]
    keeps_sources: bool


class Splice(NamedTuple):
    """A proposal with the equations that it traced to."""

    equations: list[JaxprEqn]
    proposal: Proposal


class Miss(NamedTuple):
    """A pattern that was found but not replaced, and why."""

    rewrite: str
    reason: str

    def scope(self) -> str:
        """As a named scope, which travels with a cached trace."""
        return f"missed={self.rewrite}[{for_a_scope(self.reason)}]"

    @classmethod
    def in_scope(cls, scope: str) -> list["Miss"]:
        return [cls(*found) for found in re.findall(r"missed=(\w+)\[(.*?)\]", scope)]


class Proposals(Protocol):
    @property
    def needs_a_cotangent(self) -> bool:
        """Whether to skip a node whose users pass no gradient back, as a comparison does."""

    def within(self, equation: JaxprEqn) -> "Proposals | None":
        """Those for the bodies of an equation, or None to leave them as they are."""

    def __call__(self, node: Node) -> Iterable[Splice | Miss]:
        """The possible replacements for a node, the best first."""


REWRITE_SCOPE = "rewrite."


def rewrites_in(traced: Any) -> tuple[str, ...]:
    """The names of the rewrites that put equations into a jaxpr, at any depth."""
    scopes = " ".join(map(scope, equations(traced)))
    return tuple(dict.fromkeys(re.findall(rf"{re.escape(REWRITE_SCOPE)}(\w+)", scopes)))


def rewritten(
    traced: Any, active: Sequence[bool], arguments: Sequence[bool], propose: Proposals
) -> Any:
    """A jaxpr with proposals spliced in, wherever its `active` constants and inputs reach.

    Elsewhere a `custom_vjp` would gain nothing, and an outer `jax.jvp` would fail on it.
    `arguments` says which of those the user's function was given.
    """
    with as_calls(True):
        graph = Graph(traced, active)
        for node, flag in zip(graph.inputs[::-1], arguments[::-1], strict=False):
            node.is_argument = flag
        return _rewrite(traced, graph, propose) or traced


def _rewrite_cached(jaxpr: Any, active: Sequence[bool], propose: Proposals) -> Any:
    if not any(active):
        return jaxpr
    memo, key = _REWRITTEN.setdefault(jaxpr, {}), (tuple(active), propose, current.value)
    if key not in memo:
        memo[key] = _rewrite(jaxpr, Graph(jaxpr, active), propose)
    return memo[key] or jaxpr


def _rewrite(jaxpr: Any, graph: Graph, propose: Proposals) -> Any:
    live, with_cotangent, changed = set(graph.outputs), set(graph.outputs), False
    kept: list[JaxprEqn] = []
    deferred: dict[int, Splice] = {}
    replaced: set[int] = set()
    # Walk backwards, so that a large pattern is found before its parts are replaced.
    for position, (equation, args, made) in reversed(list(enumerate(graph.steps))):
        splice, has_effects = deferred.pop(position, None), has_side_effects(equation)
        if not splice and (position in replaced or (live.isdisjoint(made) and not has_effects)):
            continue
        flows = any(node.active and node in with_cotangent for node in made)
        is_wanted = flows or not propose.needs_a_cotangent
        misses: list[Miss] = []
        if not splice and is_wanted and len(made) == 1 and made[0].active and not has_effects:
            for found in propose(made[0]):
                if isinstance(found, Miss):
                    misses.append(found)
                elif replaced.isdisjoint(_positions(found.proposal)):
                    splice = found
                    break
            if splice and splice.proposal.extra_outputs:  # their users may come before this node
                deferred[min(_positions(splice.proposal))] = splice
                replaced.update(_positions(splice.proposal))
                continue
        new = splice.equations if splice else [_with_bodies_rewritten(equation, args, propose)]
        for miss in misses:
            new = [each.replace(source_info=_within(each, miss.scope())) for each in new]
        changed |= new != [equation]
        kept.extend(reversed(new))
        live.update(splice.proposal.args if splice else args)
        if flows:
            with_cotangent.update(splice.proposal.args if splice else args)
    return with_equations(jaxpr, kept[::-1]) if changed else None


def _within(equation: JaxprEqn, scope: str) -> Any:
    """The source information of an equation, in one more named scope."""
    source = equation.source_info
    return source.replace(name_stack=source.name_stack.extend(scope))


def _positions(proposal: Proposal) -> list[int]:
    return [node.position for node in proposal.extra_outputs]


def _with_bodies_rewritten(equation: JaxprEqn, args: Sequence[Node], outer: Proposals) -> JaxprEqn:
    name = ENTERED.get(equation.primitive.name)
    if name is None or not (propose := outer.within(equation)):
        return equation
    old, active = equation.params[name], activity(equation, [arg.active for arg in args])[0]
    if name == "branches":
        new = tuple(_rewrite_cached(branch, active, propose) for branch in old)
    elif equation.primitive.name == "shard_map" and any(active):
        new = meshes.inside(equation, lambda: _rewrite_cached(old, active, propose))
    else:
        new = _rewrite_cached(old, active, propose)
    return equation if new == old else equation.replace(params={**equation.params, name: new})


def _typed_as(x: jax.Array, like: Any) -> jax.Array:
    """`x` with the weak type of `like`, and with its mesh if a sharding constraint gave it one."""
    mesh = like.sharding.mesh
    if mesh.are_all_axes_auto and jax.typeof(x).sharding.mesh.empty:
        anywhere = jax.NamedSharding(mesh, jax.P(*[jax.P.UNCONSTRAINED] * x.ndim))
        x = jax.lax.with_sharding_constraint(x, anywhere)
    return with_weak_type(x, like.weak_type)


def spliced(node: Node, proposal: Proposal) -> Splice | None:
    """The equations that replace `node`, or None if they cannot stand in its place: they need a
    value that comes later or a constant array, or they give a result another sharding."""
    name, fn, args, extra_outputs, keeps_sources = proposal
    first = min((extra.position for extra in extra_outputs), default=node.position)
    if any(arg.position >= first or arg.is_inlined for arg in args):
        return None

    def run(*xs: Any) -> list[Any]:
        first, *others = jax.tree.leaves(fn(*xs))
        return [_typed_as(first, node.type), *others]

    with node.equation.ctx.manager, in_rewritten_code(True):
        traced = jax.make_jaxpr(run)(*(arg.type for arg in args))
    inner, steps = traced.jaxpr, needed(traced)
    pairs = list(zip([*inner.outvars, *inner.invars], [node, *extra_outputs, *args], strict=True))
    for v, each in pairs:
        if (v.aval.shape, v.aval.dtype) != (each.type.shape, each.type.dtype):
            raise TypeError(f"It gives {v.aval} in place of {each.type}.")
    made = {id(v) for step in steps for v in step.outvars}
    if not made.issuperset(map(id, inner.outvars)):
        raise ValueError("It computes nothing.")
    if traced.consts:  # as within `jax.ensure_compile_time_eval`
        return None
    if any(v.aval.update(weak_type=False) != n.type.update(weak_type=False) for v, n in pairs):
        return None
    names = {v: each.var for v, each in pairs}

    def renamed(variables: Sequence[Any]) -> list[Any]:
        return [v if isinstance(v, Literal) else names.get(v, v) for v in variables]

    source = _within(node.equation, REWRITE_SCOPE + name)
    new = [e.replace(invars=renamed(e.invars), outvars=renamed(e.outvars)) for e in steps]
    return Splice(new if keeps_sources else [e.replace(source_info=source) for e in new], proposal)
