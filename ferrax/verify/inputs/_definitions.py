"""Which gradient rule an equation uses, and where that rule was written."""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.interpreters import ad

from ferrax._util.internals import EQUINOX_WRAPPERS, place_of
from ferrax.graph.ir.jaxprs import CustomRule, custom_rule, equations
from ferrax.verify.numerics._float64 import is_inexact

JAX = os.path.dirname(jax.__file__) + os.sep


def rule_of(equation: Any) -> CustomRule | None:
    """The `custom_vjp` or `custom_jvp` that an equation calls, or the rule of a new primitive."""
    rule = custom_rule(equation)
    if rule is not None:
        return _unwrapped(rule, equation) if EQUINOX_WRAPPERS in rule.defined else rule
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


def _unwrapped(rule: CustomRule, equation: Any) -> CustomRule:
    """The function that Equinox's wrapper calls, as the tracebacks of its body show it."""
    for step in equations(equation.params["call_jaxpr"], lambda _: False):
        traceback = step.source_info.traceback
        for called, caller in itertools.pairwise(traceback.frames if traceback else ()):
            is_wrapper = caller.function_name.endswith(rule.name)
            if is_wrapper and caller.file_name.endswith(EQUINOX_WRAPPERS):
                name = called.function_name.rpartition(".")[2]
                return CustomRule(name, f"{called.file_name}:{called.function_start_line}", None)
    return rule
