"""Finding the custom rules in a function, and building a reference that does not use them."""

import itertools
import os
from collections.abc import Collection, Iterator
from typing import Any

import jax

from ferrax import rules
from ferrax._util import internals
from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import JAX, CustomRule, bind, equations, frames_of, scope
from ferrax.verify.inputs._definitions import rule_of
from ferrax.verify.numerics._anchoring import is_installed, stops
from ferrax.verify.numerics._traced import FlatFunction, TracedFunction, pullback_of

_RULES = os.path.dirname(rules.__file__) + os.sep


def is_declared(rule: CustomRule) -> bool:
    """Whether a rule belongs to an op that was declared with `ferrax.rule`."""
    return rule.defined.startswith(_RULES) and "." in rule.name and "<" not in rule.name


def is_ferrax(rule: CustomRule) -> bool:
    return is_declared(rule) and rule.name.startswith("ferrax.")


def is_from_a_library(rule: CustomRule) -> bool:
    return is_ferrax(rule) or (not is_declared(rule) and _is_installed(rule.defined))


def _is_installed(path: str) -> bool:
    return is_installed(path) or path.startswith(_RULES)


def _is_internal_wrapper(rule: CustomRule) -> bool:
    """Whether a rule is one of the `custom_jvp` wrappers that `ferrax.rules` puts around others."""
    return rule.defined.startswith(_RULES) and not is_declared(rule)


def is_transparent(equation: Any) -> bool:
    """Whether to look inside an equation: it is not a rule, or only adds forward mode to one."""
    rule = rule_of(equation)
    return rule is None or rule.defined.startswith(_RULES + "_forward_mode")


def has_surrogate(rule: CustomRule) -> bool:
    """Whether a rule is declared to give a gradient other than the derivative."""
    op = rules.registry().get(rule.name) if is_declared(rule) else None
    return op is not None and op.rule.surrogate is not None


def outer_rules(jaxpr: Any) -> list[CustomRule]:
    """The rules that differentiating `jaxpr` uses directly, without those nested in them."""
    found = (rule_of(e) for e in equations(jaxpr, is_transparent) if not is_transparent(e))
    return [rule for rule in dict.fromkeys(found) if rule and not _is_internal_wrapper(rule)]


def all_rules(jaxpr: Any) -> list[CustomRule]:
    """Every rule in `jaxpr` except JAX's own, including those nested in other rules."""
    found = map(rule_of, equations(jaxpr))
    return [rule for rule in found if rule and not rule.defined.startswith(JAX)]


def rules_to_test(jaxpr: Any) -> list[CustomRule]:
    """The user's rules if there are any, or else Ferrax's, or else JAX's."""
    found = [rule for rule in outer_rules(jaxpr) if not has_surrogate(rule)]
    not_jax = [rule for rule in found if not rule.defined.startswith(JAX)]
    users = [r for r in not_jax if not is_ferrax(r)]
    return users or not_jax or found


def is_one_call(jaxpr: Any) -> bool:
    """Whether the function does nothing but call one rule."""
    steps = [e for e in equations(jaxpr, is_transparent) if e.primitive.name != "jit"]
    return len(steps) == 1 and rule_of(steps[0]) is not None


def stopped_gradients(jaxpr: Any) -> list[str]:
    """The `file:line` of each `stop_gradient` that is outside rules and libraries."""
    return [place for place in stops(jaxpr, is_transparent) if not _is_installed(place)]


def applied_rules(jaxpr: Any) -> Iterator[str]:
    """Where a `jax.grad` inside the function has applied a rule of the user's.

    Such a rule is no longer in the jaxpr, and shows only in the tracebacks of its equations.
    """
    can_tell = applied_rules_show.holds()
    if not any("jvp(" in scope(equation) for equation in equations(jaxpr, is_transparent)):
        return
    if not can_tell:
        yield "(or may have)"
    for frame in _callers_of_rules(jaxpr):
        if frame is None or not _is_installed(frame.file_name):
            yield f"at {frame.file_name}:{frame.line_num}" if frame else "under jit"


def _callers_of_rules(jaxpr: Any) -> Iterator[Any]:
    """For each equation that a rule has made, the nearest frame outside JAX, or `None`."""
    for equation in filter(is_transparent, equations(jaxpr, is_transparent)):
        frames = frames_of(equation)
        within_jax = list(itertools.takewhile(lambda f: f.file_name.startswith(JAX), frames))
        outside = frames[len(within_jax) :]  # a traceback ends at the nearest jit
        is_jvp_rule = internals.JVP_RULE_CALLER in (frame.function_name for frame in outside[1:2])
        is_vjp_rule = internals.VJP_CALLER in (frame.function_name for frame in within_jax)
        if is_vjp_rule or (is_jvp_rule and "jvp(" in scope(equation)):
            yield outside[0] if outside else None


@internals.guard("jax", "the checker cannot tell whether an inner jax.grad has applied a rule")
def applied_rules_show() -> bool:
    def shows(fn: Any) -> bool:
        jaxpr = jax.make_jaxpr(jax.grad(lambda x: fn(x)))(1.0)
        has_scope = any("jvp(" in scope(equation) for equation in equations(jaxpr))
        return has_scope and bool(list(_callers_of_rules(jaxpr)))

    forward, reverse = jax.custom_jvp(lambda x: x), jax.custom_vjp(lambda x: x)
    forward.defjvp(lambda xs, tangents: (xs[0], jax.lax.neg(tangents[0])))
    reverse.defvjp(lambda x: (x, None), lambda _, g: (jax.lax.neg(g),))
    return shows(forward) and shows(reverse) and not shows(jax.lax.sin)


class _WithoutRules(Interpreter):
    def __init__(self, targets: Collection[CustomRule]) -> None:
        self.targets, self.inside = targets, False

    def equation(self, equation: Any, args: list[Any]) -> list[Any]:
        rule = rule_of(equation)
        if rule is None or "call_jaxpr" not in equation.params:  # a primitive has no body
            return super().equation(equation, args)
        # The body of a target may call further rules. Those could be wrong too, so they are also
        # replaced by their bodies.
        trusted = rule.defined.startswith(JAX) or _is_internal_wrapper(rule) or has_surrogate(rule)
        if rule in self.targets or is_transparent(equation) or (self.inside and not trusted):
            before, self.inside = self.inside, self.inside or rule in self.targets
            outputs = self.run(equation.params["call_jaxpr"], *args)
            self.inside = before
            return outputs
        return bind(equation, args)


def without_rules(traced: TracedFunction, targets: Collection[CustomRule]) -> FlatFunction:
    """The function with each rule in `targets` replaced by its body."""
    return lambda xs, rest: _WithoutRules(targets).run(traced.forward, *xs, *rest)


def autodiff_reference(traced: TracedFunction, targets: Collection[CustomRule]) -> Any:
    """The jaxpr of the pullback in which JAX differentiates the targets' bodies, if it can."""
    plain = without_rules(traced, targets)
    if set(targets) & set(outer_rules(jax.make_jaxpr(plain)(traced.types, traced.rest_types))):
        return None  # a rule could not be removed, as under shard_map, and would agree with itself
    try:
        return traced.trace(pullback_of(plain))
    # Callbacks and while loops cannot be differentiated, and each raises its own type of error.
    except Exception:
        return None
