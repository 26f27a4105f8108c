"""Putting the calls that rewrites propose into a jaxpr, at every depth."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend.core import JaxprEqn, Literal

from ferrax.graph.ir.dataflow import ENTERED, Graph, Node, activity
from ferrax.graph.ir.jaxprs import equations, with_equations
from ferrax.rules.contexts import as_calls
from ferrax.rules.selection import current

# Keyed by the original jaxpr. A `jit` inside an eager `grad` would otherwise get a new jaxpr, and
# be compiled again, on every call.
_MEMO: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Proposal(NamedTuple):
    """`fn(*args)` computes a node, and then the nodes `also`, all of one earlier equation."""

    name: str
    fn: Callable[..., Any]
    args: Sequence[Node]
    also: Sequence[Node]


class Proposals(Protocol):
    @property
    def enters_checkpoints(self) -> bool: ...

    def __call__(self, node: Node) -> Iterable[Proposal]:
        """What could replace a node, the best first."""


REWRITE_SCOPE = "rewrite."


def rewritten(traced: Any, active: Sequence[bool], propose: Proposals) -> Any:
    """A jaxpr with proposals spliced in, wherever its `active` constants and inputs reach.

    Elsewhere a `custom_vjp` would gain nothing, and an outer `jax.jvp` could not pass it.
    """
    with as_calls(True):
        return _rewrite(traced, active, propose) or traced


def _rewritten(jaxpr: Any, active: Sequence[bool], propose: Proposals) -> Any:
    if not any(active):
        return jaxpr
    memo, key = _MEMO.setdefault(jaxpr, {}), (tuple(active), propose, current.value)
    if key not in memo:
        memo[key] = _rewrite(jaxpr, active, propose)
    return memo[key] or jaxpr


def _rewrite(jaxpr: Any, active: Sequence[bool], propose: Proposals) -> Any:
    graph = Graph(jaxpr, active)
    live, changed = set(graph.outputs), False
    kept: list[JaxprEqn] = []
    waiting: dict[Node, tuple[list[JaxprEqn], Proposal]] = {}
    # From the outputs back, so that a large pattern is found before its parts are replaced.
    for equation, args, made in reversed(graph.steps):
        splice = waiting.pop(made[0], None) if made else None
        if not (splice or equation.effects) and live.isdisjoint(made):
            continue
        if not splice and len(made) == 1 and made[0].active and not equation.effects:
            splice = next(filter(None, (_spliced(made[0], p) for p in propose(made[0]))), None)
            if splice and splice[1].also:  # their users may come before this equation
                waiting[splice[1].also[0].outputs[0]] = splice
                continue
        new = splice[0] if splice else [_entered(equation, args, propose)]
        changed |= new != [equation]
        kept.extend(reversed(new))
        live.update(splice[1].args if splice else args)
    return with_equations(jaxpr, kept[::-1]) if changed else None


def _entered(equation: JaxprEqn, args: Sequence[Node], propose: Proposals) -> JaxprEqn:
    name = ENTERED.get(equation.primitive.name)
    if name is None or (equation.primitive.name == "remat2" and not propose.enters_checkpoints):
        return equation
    old, active = equation.params[name], activity(equation, [arg.active for arg in args])[0]
    if name == "branches":
        new = tuple(_rewritten(branch, active, propose) for branch in old)
    elif equation.primitive.name == "shard_map" and any(active):
        new = _as_if_inside(equation, lambda: _rewritten(old, active, propose))
    else:
        new = _rewritten(old, active, propose)
    return equation if new == old else equation.replace(params={**equation.params, name: new})


def _as_if_inside(equation: JaxprEqn, fn: Callable[[], Any]) -> Any:
    """Call `fn` as the body of this `shard_map`. Only there does tracing see what varies."""
    params, results = equation.params, []
    mapped = jax.shard_map(
        lambda: results.append(fn()),
        mesh=params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=params.get("newly_manual_axes") or params["manual_axes"],
        check_vma=params["check_vma"],
    )
    with equation.ctx.manager:
        jax.make_jaxpr(mapped)()
    return results[0]


def _spliced(node: Node, proposal: Proposal) -> tuple[list[JaxprEqn], Proposal] | None:
    """The equations of a proposal, in the place of `node`. None if they do not fit it."""
    name, fn, args, also = proposal
    try:
        with node.equation.ctx.manager:
            traced = jax.make_jaxpr(lambda *xs: fn(*xs))(*(arg.type for arg in args))
    except Exception:  # an op that refuses these types or shardings: the original stands
        return None
    inner, steps = traced.jaxpr, list(equations(traced, lambda _: False))
    if traced.consts or not steps or inner.outvars[0] not in steps[-1].outvars:
        return None
    pairs = list(zip([*inner.outvars, *inner.invars], [node, *also, *args], strict=True))
    if any(v.aval.update(weak_type=False) != n.type.update(weak_type=False) for v, n in pairs):
        return None
    names = {v: each.var for v, each in pairs}

    def renamed(variables: Sequence[Any]) -> list[Any]:
        return [v if isinstance(v, Literal) else names.get(v, v) for v in variables]

    source = node.equation.source_info
    source = source.replace(name_stack=source.name_stack.extend(REWRITE_SCOPE + name))
    new = [
        e.replace(invars=renamed(e.invars), outvars=renamed(e.outvars), source_info=source)
        for e in steps
    ]
    return new, proposal
