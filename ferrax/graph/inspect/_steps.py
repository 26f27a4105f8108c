"""A program as one list of steps, each with its module, its pass and its cost."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp

from ferrax.graph.inspect._program import Program
from ferrax.graph.ir.interpreter import Interpreter
from ferrax.graph.ir.jaxprs import (
    CALLS,
    body,
    custom_rule,
    declared_op,
    equations,
    jax_function,
    opened,
    scope,
    without_dead_code,
)
from ferrax.graph.ir.splicing import REWRITE_SCOPE, Miss, rewrites_in
from ferrax.rules.implementations import Choice

Phase = Literal["forward", "backward", "update"]

# These primitives move or convert data, and do no arithmetic.
_DATA_MOVEMENT = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice"),
    *("dynamic_update_slice", "gather", "iota", "pad", "pvary", "reshape", "reshard", "rev"),
    *("slice", "split", "squeeze", "stack", "stop_gradient", "transpose", "unstack"),
    *("bitcast_convert_type", "optimization_barrier", "platform_index", "reduce_precision"),
}


@dataclasses.dataclass(eq=False)
class Step:
    """One op or primitive.

    Attributes:
        module: The path of the module that called it, or `None` outside all modules.
        rule: The label of the hand-written rule that gives its gradient, if there is one.
        rewrite: The rewrite that put it there, if one did.
        saved_bytes: For a backward step, the forward pass's arrays that it is the first to read.
    """

    name: str
    module: str | None
    phase: Phase
    rule: str | None
    rewrite: str | None
    flops: int
    saved_bytes: int = 0
    _sources: Sequence["Step"] = dataclasses.field(default=(), repr=False)
    _choice: Choice | None = dataclasses.field(default=None, repr=False)
    _misses: Sequence[Miss] = dataclasses.field(default=(), repr=False)

    @property
    def implementation(self) -> str | None:
        """For an op that has several implementations, the one that this call got."""
        return self._choice.name if self._choice else None

    @property
    def is_plumbing(self) -> bool:
        """Whether it only moves or converts data."""
        return self.name in _DATA_MOVEMENT


@dataclasses.dataclass(eq=False)
class _Value:
    """An array's size and the step that computed it. The program's inputs have no step."""

    step: Step | None = None
    bytes: int = 0


def steps_of(program: Program) -> list[Step]:
    recorder = _StepRecorder(program)
    live = without_dead_code(program.jaxpr)
    recorder.run(
        live,
        *(_Value() for _ in program.jaxpr.in_avals),
        consts=[_Value() for _ in program.jaxpr.consts],
    )
    return recorder.steps


class _StepRecorder(Interpreter):
    """Lists a jaxpr's steps. Without a program it lists primitives only, to count FLOPs."""

    def __init__(self, program: Program | None) -> None:
        self.steps: list[Step] = []
        self._program = program
        self._scope = ""
        self._repeats = 1
        self._after_backward = False
        self._saved: set[_Value] = set()

    def literal(self, literal: Any) -> _Value:
        return _Value()

    def constant(self, value: Any) -> _Value:
        return _Value()

    def equation(self, equation: Any, args: list[_Value]) -> list[_Value]:
        outer = self._scope, self._repeats
        self._scope += "/" + scope(equation)
        try:
            producers = self._inside(equation, args)
        finally:
            self._scope, self._repeats = outer
        # A call returns the arrays of its body. A loop makes new ones, by stacking its steps'.
        if equation.primitive.name in CALLS and all(isinstance(m, _Value) for m in producers):
            return producers
        steps = [m.step if isinstance(m, _Value) else m for m in producers]
        return [_Value(s, _bytes(v.aval)) for s, v in zip(steps, equation.outvars, strict=True)]

    def _inside(self, equation: Any, args: list[_Value]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        is_one_step = self._program and (
            declared_op(equation)
            or custom_rule(equation)
            or (jax_function(equation) and not rewrites_in(body(equation)))
        )
        if not is_one_step and body(equation) is not None:
            return self.run(body(equation), *args)
        if name in ("scan", "shard_map"):
            self._repeats *= params["length"] if name == "scan" else params["mesh"].size
            outputs = self.run(params["jaxpr"], *args)
            if name == "shard_map":
                return outputs
            # If the body returns one of its inputs, the loop itself makes the stacked array.
            return [self._record(equation, [], "stack") if y in args else y for y in outputs]
        if name == "while":
            return self.run(params["body_jaxpr"], *args[params["cond_nconsts"] :])
        if name == "cond":
            return self.run(max(params["branches"], key=_flops_within), *args[1:])
        return [self._record(equation, args)] * len(equation.outvars)

    def _record(self, equation: Any, args: list[_Value], name: str | None = None) -> Step:
        op, custom = declared_op(equation), custom_rule(equation)
        flops = 0 if name else self._repeats * _flops(equation)
        name = name or (op.rule.name if op else custom.name if custom else jax_function(equation))
        rule = custom.name if custom and not jax_function(equation) else None
        if op:  # a private op is a part of other ops, and no table of rules lists it
            rule = None if op.rule.name.startswith("_") else op.rule.label
        backward = "transpose(" in self._scope
        self._after_backward |= backward
        is_update = self._after_backward and "jvp(" not in self._scope
        rewrites = re.findall(rf"{re.escape(REWRITE_SCOPE)}(\w+)", self._scope)
        step = Step(
            (name or equation.primitive.name).strip("_"),
            self._program.module_at(self._scope) if self._program else None,
            "backward" if backward else "update" if is_update else "forward",
            rule,
            rewrites[-1] if rewrites else None,
            flops,
            _sources=[arg.step for arg in args if arg.step],
            _choice=_choice(equation, self._scope) if op and op.rule.implementations else None,
            _misses=Miss.in_scope(self._scope),
        )
        for arg in args if backward else ():
            if arg.step and arg.step.phase == "forward" and arg not in self._saved:
                self._saved.add(arg)
                step.saved_bytes += arg.bytes
        self.steps.append(step)
        return step


def _choice(equation: Any, outer_scope: str) -> Choice | None:
    """The implementation that an op's call got, read from a named scope inside or around it."""
    inner = equations(body(equation), lambda _: False)
    return next(filter(None, map(Choice.in_scope, [*map(scope, inner), outer_scope])), None)


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def _flops_within(jaxpr: Any) -> int:
    recorder = _StepRecorder(None)
    recorder.run(jaxpr, *(_Value() for _ in opened(jaxpr).invars))
    return sum(step.flops for step in recorder.steps)


def _flops(equation: Any) -> int:
    """Two for each product in a contraction, and one for each element of other arithmetic."""
    name, params = equation.primitive.name, equation.params
    if body(equation) is not None:
        return _flops_within(body(equation))
    types = [v.aval for v in (*equation.outvars, *equation.invars) if hasattr(v.aval, "dtype")]
    if name in _DATA_MOVEMENT or not types or not jnp.issubdtype(types[0].dtype, jnp.inexact):
        return 0
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * types[0].size * math.prod(types[1].shape[i] for i in contracted)
    if name == "conv_general_dilated":
        features = types[2].shape[params["dimension_numbers"].rhs_spec[0]]
        return (
            2
            * types[0].size
            * types[2].size
            // max(features * math.prod(params["lhs_dilation"]), 1)
        )
    return max(x.size for x in types)
