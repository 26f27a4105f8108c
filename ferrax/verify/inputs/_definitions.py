"""Which gradient rule an equation uses, and where that rule was written."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import jax
from jax.interpreters import ad

from ferrax._util.internals import DEFJVPS_FILE, EQUINOX_WRAPPERS, place_of, users_function
from ferrax.graph.ir.jaxprs import JAX, CustomRule, bind, custom_rule, equations, frames_of
from ferrax.verify.numerics._float64 import is_inexact


def rule_of(equation: Any) -> CustomRule | None:
    """The `custom_vjp` or `custom_jvp` that an equation calls, or the rule of a new primitive."""
    rule = custom_rule(equation)
    if rule is not None:
        return _unwrapped(rule, equation) if _is_a_wrapper(rule) else rule
    primitive = equation.primitive
    if primitive not in ad.primitive_jvps:
        return None
    rules: list[Any] = [ad.primitive_jvps[primitive]]
    if isinstance(rules[0], functools.partial):  # after `ad.deflinear`, the transpose is the rule
        rules.append(ad.primitive_transposes.get(primitive))
    place = next((place for place in _places(rules) if not place.startswith(JAX)), None)
    if place and any(is_inexact(v.aval.dtype) for v in equation.outvars):
        return CustomRule(primitive.name, place, None)
    return None


def _places(x: Any) -> Iterator[str]:
    """The `file:line` of each function in `x`. `ad.defjvp` keeps the rules in a `partial`."""
    if isinstance(x, functools.partial):
        yield from _places((x.func, *x.args))
    elif isinstance(x, tuple | list):
        for item in x:
            yield from _places(item)
    elif place := place_of(x):
        yield place


def declared_on(fn: Any) -> list[CustomRule]:
    """The rule of a `custom_vjp` or a `custom_jvp`, for when no jaxpr shows it."""
    if not isinstance(fn, jax.custom_vjp | jax.custom_jvp):
        return []
    function = inspect.unwrap(users_function(fn))
    name, backward = getattr(function, "__name__", "?"), place_of(getattr(fn, "bwd", None))
    return [CustomRule(name, place_of(function) or "", backward)]


def _is_a_wrapper(rule: CustomRule) -> bool:
    """Whether Equinox or `jax.custom_gradient` made the rule, around a function of the user's."""
    return EQUINOX_WRAPPERS in rule.defined or rule.defined.startswith(DEFJVPS_FILE)


def _unwrapped(rule: CustomRule, equation: Any) -> CustomRule:
    """The function that a wrapper calls, as the tracebacks of its equations show it."""
    wrapper = rule.defined.rpartition(":")[0]
    for step in equations(equation.params["call_jaxpr"], lambda _: False):
        for called, caller in itertools.pairwise(frames_of(step)):
            if f"{caller.file_name}:{caller.function_start_line}" == rule.defined:
                return _defined_at(called.function_name, called)
    # A body that only returns its input has no equation, but the backward pass has some.
    for step in _backward_equations(equation) if wrapper == DEFJVPS_FILE else ():
        frame = next((f for f in frames_of(step) if not f.file_name.startswith(JAX)), None)
        if frame and frame.file_name != __file__ and "<locals>" in frame.function_name:
            return _defined_at(frame.function_name.rpartition(".<locals>")[0], frame)
    return rule


def _defined_at(qualified_name: str, frame: Any) -> CustomRule:
    place = f"{frame.file_name}:{frame.function_start_line}"
    return CustomRule(qualified_name.rpartition(".")[2], place, None)


def _backward_equations(equation: Any) -> list[Any]:
    def pullback(*args: Any) -> Any:
        ys, pull = jax.vjp(lambda *own: bind(equation, [*args[:count], *own]), *args[count:])
        return pull(ys)

    count = equation.params["num_consts"]
    try:
        return list(equations(jax.make_jaxpr(pullback)(*(v.aval for v in equation.invars))))
    except Exception:  # the check reports the error of a rule that cannot be traced
        return []
