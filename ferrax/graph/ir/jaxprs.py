"""Reading and rebuilding jaxprs and their equations, on every supported version of JAX."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import flax
import jax
import optax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters import partial_eval

import ferrax
from ferrax._util import internals
from ferrax._util.internals import DEFJVPS_FILE, RULE_FILES
from ferrax.graph.ir import meshes
from ferrax.rules import Op
from ferrax.rules.decorator import lookup
from ferrax.rules.kernel_call import KERNEL_CALL
from ferrax.rules.tangents import WHOLE_CALL

_FERRAX = ferrax.__path__[0] + os.sep
JAX = jax.__path__[0] + os.sep
_LIBRARIES = (_FERRAX, JAX, flax.__path__[0] + os.sep, optax.__path__[0] + os.sep)
_PATTERN_FILES = (*internals.PATTERN_FILES, os.path.join(_FERRAX, "nn", "normalization.py"))
source_info_util.register_exclusion(_FERRAX)  # so that traces point at the line that called an op

# Primitives that compute exactly what their body does, with the parameter that holds the body.
CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr", WHOLE_CALL: "jaxpr"}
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
    name, defined = _source(equation.params["call_jaxpr"])
    return CustomRule(name, defined, _source(equation.params.get("bwd"))[1] or None)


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


def builtin_op(equation: JaxprEqn) -> Op[...] | None:
    """As `declared_op`, but not for an op that the user declared."""
    op = declared_op(equation)
    is_ours = op and op.rule.package == "ferrax" and _source(body(equation))[1].startswith(_FERRAX)
    return op if is_ours else None


def jax_function(equation: JaxprEqn) -> str | None:
    """The name of the function that an equation calls, if it is JAX's own, as `log_softmax` is.

    For a custom rule the rule must be JAX's own too, or one of optax's losses. The name of a `jit`
    is only a hint: it also labels the function's derivative, and its form under `vmap`.
    """
    if (inner := body(equation)) is None:
        return None
    name, place = _source(inner)
    if equation.primitive.name not in RULES:
        return internals.PUBLIC_NAMES.get(name, name) if place.startswith(JAX) else None
    rule = equation.params.get("jvp_jaxpr_fun")
    if rule is None or not may_be_jax_rule(inner, rule):
        return None
    if not _source(rule)[1].startswith(DEFJVPS_FILE):
        return name
    # `defjvps` hides whose formulas it was given, but the tracebacks of their equations show it.
    arguments = len(equation.invars) - equation.params["num_consts"]
    tangents = meshes.beside(equation, lambda: internals.tangent_jaxpr(rule, arguments))
    for step in opened(tangents).eqns:
        for inside, outside in itertools.pairwise(frame.file_name for frame in frames_of(step)):
            if outside == DEFJVPS_FILE and inside.startswith(RULE_FILES):
                return name
            if not inside.startswith(JAX):
                break
    return None


def may_be_jax_rule(function: Any, rule: Any) -> bool:
    """Whether both halves of a `custom_jvp` are defined where those of `jax_function` are."""
    if not internals.source_files.holds():
        return False
    of_function, of_rule = _source(function)[1], _source(rule)[1]
    return of_function.startswith(RULE_FILES) and of_rule.startswith((*RULE_FILES, DEFJVPS_FILE))


def _source(function: Any) -> tuple[str, str]:
    """The name and the `file:line` of the function that a jaxpr or a pass was made from."""
    return internals.origin(opened(function))


def has_side_effects(equation: JaxprEqn) -> bool:
    """JAX also lists the use of a named axis as an effect, which it is not."""
    return not all(map(internals.is_named_axis_effect, equation.effects))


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


def used_inputs(traced: Any) -> list[bool]:
    """For each input, whether an output depends on it."""
    return partial_eval.dce_jaxpr(opened(traced), [True] * len(traced.out_avals))[1]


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


def with_equations(
    jaxpr: Any, new: Sequence[JaxprEqn], outputs: Sequence[Any] | None = None
) -> Any:
    changed = opened(jaxpr).replace(eqns=new)
    if outputs is not None:
        changed = internals.with_outputs(changed, outputs)
    return ClosedJaxpr(changed, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else changed


def needed(jaxpr: Any, known: Collection[Any] = ()) -> list[JaxprEqn]:
    """The equations that have a side effect, or lead to an output from the `known` variables."""
    live, kept = set(map(id, opened(jaxpr).outvars)), []
    for equation in reversed(opened(jaxpr).eqns):
        is_read = any(id(v) in live and v not in known for v in equation.outvars)
        if is_read or has_side_effects(equation):
            live.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


def evaluate(
    steps: Sequence[JaxprEqn], values: dict[Any, Any], keep: Sequence[Any] | None = None
) -> None:
    """Run equations under their own names and source lines, and add their results to `values`.

    Given the variables to `keep`, each other one is freed after its last use.
    """
    last_use = {} if keep is None else {id(v): step for step in steps for v in step.invars}
    for v in keep or ():
        last_use.pop(id(v), None)
    for step in steps:
        args = [v.val if isinstance(v, Literal) else values[v] for v in step.invars]
        source = step.source_info
        with source_info_util.user_context(source.traceback, name_stack=source.name_stack):
            values.update(zip(step.outvars, bind(step, args), strict=True))
        for v in step.invars:
            if last_use.get(id(v)) is step and not isinstance(v, Literal):
                values.pop(v, None)


def scan_layout(equation: JaxprEqn) -> tuple[int, int]:
    """How many constants and carries a scan has. Its parameters differ between JAX versions."""
    inner = opened(equation.params["jaxpr"])

    def unstacked(outer: Sequence[Any], within: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, within, strict=True))

    carries = unstacked(equation.outvars, inner.outvars)
    return unstacked(equation.invars, inner.invars) - carries, carries


def frames_of(equation: JaxprEqn) -> Sequence[Any]:
    """Its traceback, from the innermost call outwards. It may have none."""
    return getattr(equation.source_info.traceback, "frames", ())


def location(equation: JaxprEqn) -> str | None:
    """The `file:line` of the innermost call from outside JAX, Flax, optax and Ferrax."""
    for frame in frames_of(equation):
        if not frame.file_name.startswith(_LIBRARIES) and "contextlib" not in frame.file_name:
            return f"{frame.file_name}:{frame.line_num}"
    return None


def is_within_a_pattern(equation: JaxprEqn) -> bool:
    """Whether it is a step of a library's softmax or batch norm."""
    for frame in frames_of(equation):
        if frame.file_name in _PATTERN_FILES:
            return True
        if not frame.file_name.startswith((JAX, os.path.dirname(__file__))):
            break
    return False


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
