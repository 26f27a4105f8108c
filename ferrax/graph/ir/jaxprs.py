"""Reading and rebuilding jaxprs and their equations, on every supported version of JAX."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax
import jax
import optax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters import partial_eval

import ferrax
from ferrax.rules import Op
from ferrax.rules.decorator import lookup
from ferrax.rules.kernel_call import KERNEL_CALL

_FERRAX = ferrax.__path__[0] + os.sep
_JAX = jax.__path__[0] + os.sep
_LIBRARIES = (_FERRAX, _JAX, flax.__path__[0] + os.sep, optax.__path__[0] + os.sep)
source_info_util.register_exclusion(_FERRAX)  # so that traces point at the line that called an op

# Primitives that compute exactly what their body does, with the parameter that holds the body.
CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
RULES = ("custom_vjp_call", "custom_jvp_call")


@dataclasses.dataclass(frozen=True)
class CustomRule:
    """Which `custom_vjp` or `custom_jvp` an equation calls.

    Attributes:
        name: The function's name, or the label of a declared op.
        defined: The `file:line` of the function.
        backward: The `file:line` of its backward pass, if JAX records it.
    """

    name: str
    defined: str
    backward: str | None


def custom_rule(equation: JaxprEqn) -> CustomRule | None:
    if equation.primitive.name not in RULES:
        return None
    source = opened(equation.params["call_jaxpr"]).debug_info.func_src_info or "?"
    name, _, defined = source.partition(" at ")
    backward = getattr(getattr(equation.params.get("bwd"), "debug_info", None), "func_src_info", "")
    return CustomRule(name, defined, (backward or "").partition(" at ")[2] or None)


def equations(
    jaxpr: Any, enter: Callable[[JaxprEqn], bool] = lambda equation: True
) -> Iterator[Any]:
    """Every equation, with those nested in the ones that `enter` accepts."""
    for equation in opened(jaxpr).eqns:
        yield equation
        if enter(equation):
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner, enter)


def declared_op(equation: JaxprEqn) -> Op[...] | None:
    """The Ferrax op that an equation calls, as a custom rule or as the `jit` of `as_calls`."""
    rule = custom_rule(equation)
    name = rule.name if rule else equation.params.get("name")
    return lookup(name) if rule or equation.primitive.name == "jit" else None


def jax_function(equation: JaxprEqn) -> str | None:
    """The name of the function that an equation calls, if it is JAX's own, as `log_softmax` is."""
    inner = body(equation)
    source = inner and opened(inner).debug_info.func_src_info
    name, found, _ = (source or "").partition(f" at {_JAX}")
    return name if found else None


def body(equation: JaxprEqn) -> Any:
    """The jaxpr of a call or a custom rule. Other equations have none."""
    name = equation.primitive.name
    if name == KERNEL_CALL:
        return equation.params["portable"]
    return equation.params.get("call_jaxpr" if name in RULES else CALLS.get(name, ""))


def scope(equation: JaxprEqn) -> str:
    """Its named scopes and transformations, such as `transpose(jvp(name))`, within its jaxpr."""
    return str(equation.source_info.name_stack)


def without_dead_code(traced: Any) -> Any:
    """A jaxpr without the unused equations that XLA would drop, such as the data's gradient."""
    live, _ = partial_eval.dce_jaxpr(opened(traced), [True] * len(traced.out_avals), True)
    return live


def donated_inputs(jaxpr: Any) -> list[bool]:
    """For each input, whether it goes straight to a `jit` that donates it."""
    jaxpr = opened(jaxpr)
    donated = {
        id(variable)
        for equation in jaxpr.eqns
        for variable, flag in zip(
            equation.invars, equation.params.get("donated_invars", ()), strict=False
        )
        if flag
    }
    return [id(variable) in donated for variable in jaxpr.invars]


def with_equations(jaxpr: Any, new: Sequence[JaxprEqn]) -> Any:
    changed = opened(jaxpr).replace(eqns=new)
    return ClosedJaxpr(changed, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else changed


def scan_layout(equation: JaxprEqn) -> tuple[int, int]:
    """How many constants and carries a scan has. Its parameters differ between JAX versions."""
    inner = opened(equation.params["jaxpr"])

    def unstacked(outer: Sequence[Any], within: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, within, strict=True))

    carries = unstacked(equation.outvars, inner.outvars)
    return unstacked(equation.invars, inner.invars) - carries, carries


def location(equation: JaxprEqn) -> str | None:
    """The `file:line` of the innermost call from outside JAX, Flax, optax and Ferrax."""
    traceback: Any = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if not frame.file_name.startswith(_LIBRARIES) and "contextlib" not in frame.file_name:
            return f"{frame.file_name}:{frame.line_num}"
    return None


def literals(equation: JaxprEqn) -> list[Any]:
    return [v.val for v in equation.invars if isinstance(v, Literal)]


def bind(equation: JaxprEqn, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation's primitive to other arguments, and maybe other parameters."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*args, **primitive.get_bind_params({**equation.params, **changes}))
    return list(result) if primitive.multiple_results else [result]


def opened(jaxpr: Any) -> Any:
    """A jaxpr without its constants.

    From jax 0.12 on, `ClosedJaxpr` and `Jaxpr` are one class.
    """
    return getattr(jaxpr, "jaxpr", jaxpr)
