"""Evaluating a jaxpr one equation at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params

from ferrax.graph.ir.jaxprs import CALLS, bind, opened

_CONTROL_FLOW = ("scan", "while", "cond")


class Interpreter:
    """Evaluates a jaxpr, inside calls and control flow too. Subclasses change some equations."""

    def run(self, jaxpr: Any, *args: Any, consts: Sequence[Any] | None = None) -> list[Any]:
        if consts is None:
            consts = [self.constant(c) for c in getattr(jaxpr, "consts", ())]
        jaxpr = opened(jaxpr)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(v: Any) -> Any:
            return self.literal(v) if isinstance(v, Literal) else env[v]

        for equation in jaxpr.eqns:
            outputs = self.equation(equation, [read(v) for v in equation.invars])
            env.update(zip(equation.outvars, outputs, strict=True))
        return [read(v) for v in jaxpr.outvars]

    def equation(self, equation: JaxprEqn, args: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in CALLS:
            return self.run(equation.params[CALLS[name]], *args)
        if name in _CONTROL_FLOW:
            return bind(equation, args, **self.retraced(equation.params))
        return bind(equation, args)

    def literal(self, literal: Any) -> Any:
        return self.constant(np.asarray(literal.val, literal.aval.dtype))

    def constant(self, value: Any) -> Any:
        return value

    def input_type(self, aval: Any) -> Any:
        """The type that a value of type `aval` has under this interpreter."""
        return aval

    def retraced(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters that hold jaxprs, with each jaxpr traced again by this interpreter."""
        return {k: self._retrace(v) for k, v in params.items() if list(jaxprs_in_params({k: v}))}

    def _retrace(self, param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(self._retrace, param))
        types = [self.input_type(v.aval) for v in opened(param).invars]
        traced = jax.make_jaxpr(lambda *args: self.run(param, *args))(*types)
        return traced if isinstance(param, ClosedJaxpr) else traced.jaxpr
