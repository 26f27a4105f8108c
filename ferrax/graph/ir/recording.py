"""Equations that wait to be run, and running those that are needed, with or without rewrites."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var, find_top_trace, set_current_trace

from ferrax.graph.ir.dataflow import ENTERED, activity
from ferrax.graph.ir.jaxprs import evaluate, needed, opened, with_equations
from ferrax.graph.ir.purity import is_pure

# Takes a jaxpr, which of its inputs have a gradient, which of them the user's function was given,
# and whether it will be part of a larger jaxpr. Returns the same jaxpr if it changes nothing.
Rewrite = Callable[[Any, Sequence[bool], Sequence[bool], bool], Any]

# How many steps a pattern may reach back into what has been computed, as to read a constant mask.
# A limit keeps the work linear in the length of the function.
_REACH = 32


def _is_product_with_a_mask(equation: Any) -> bool:
    """XLA makes `x * mask` a selection, which drops a NaN, if it compiles the product together with
    the cast of the mask. So this call must stay whole when operations are run one by one."""
    is_product = equation.primitive.name == "jit" and equation.params["name"] == "multiply"
    return is_product and any(v.aval.dtype == bool for v in equation.invars)


@functools.cache
def _not_inlined() -> Any:
    """The `inline` parameter of a plain `jit`, whose type depends on the version of JAX."""
    return jax.make_jaxpr(jax.jit(jax.lax.neg))(0.0).eqns[0].params["inline"]


class Recording:
    """The operations of one call of a function, to be run on the trace that was current then.

    Attributes:
        parent: That trace.
        values: The variables that have their final values, which are arrays of the parent's.
        active: The variables that a gradient flows through.
        is_staged: Whether the parent builds a jaxpr, as under `jit`.
    """

    def __init__(self, rewrite: Rewrite) -> None:
        self.parent, self.x64 = find_top_trace(()), jax.enable_x64.value
        self.values: dict[Var, Any] = {}
        self.active: set[Var] = set()
        self._rewrite, self._has_rewritten = rewrite, False
        self.is_staged = isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)
        self._arguments: set[Var] = set()

        self._equations: list[Any] = []
        self._positions: dict[Var, int] = {}  # of the equation that computes each variable
        self._asked_for: set[Var] = set()
        self._as_written: dict[Var, Any] = {}  # with no rewrites, of the first `_ran` equations
        self._ran = 0

    def clear(self) -> None:
        """Let go of every array, so that no tracer outlives its trace."""
        for held in (self.values, self._as_written, self._equations):
            held.clear()

    def add_input(self, value: Any, is_active: bool = False, is_argument: bool = False) -> Var:
        """A variable for a value that no equation here computes."""
        variable = Var(jax.typeof(value))
        self.values[variable] = value
        self.active.update([variable] * is_active)
        self._arguments.update([variable] * is_argument)
        return variable

    def add(self, equation: Any) -> None:
        """Record an equation. It waits if it is pure, unless its inputs are known constants."""
        inputs, outputs = equation.invars, equation.outvars
        if not self.is_staged and _is_product_with_a_mask(equation):
            equation = equation.replace(params=equation.params | {"inline": _not_inlined()})
        active = activity(equation, [v in self.active for v in inputs])[1]
        self.active.update(v for v, flag in zip(outputs, active, strict=True) if flag)
        if is_pure(equation):
            self._append(equation)
            if all(v in self.values and v not in self.active for v in inputs):
                evaluate([equation], self.values)
        elif any(active) and equation.primitive.name in ENTERED:
            # A loop or a call that holds a custom rule may also hold something to rewrite.
            self._append(equation)
            self.compute(outputs)
            for v in outputs:  # so that it is never traced again
                del self._positions[v]
        else:
            self.prepare(inputs)
            evaluate([equation], self.values)

    def prepare(self, inputs: Sequence[Var]) -> None:
        """Do all that must precede an operation on these variables that cannot wait."""
        self.compute(inputs)
        if not self.active.isdisjoint(inputs):
            self._catch_up()

    def compute(self, wanted: Sequence[Var], is_last: bool = False) -> None:
        """Give variables their final values. If this `is_last`, keep no others."""
        self._asked_for.update(wanted)
        wanted = [v for v in wanted if v not in self.values]
        if not (waiting := self._leading_to(wanted, 0)):
            return
        with set_current_trace(self.parent), jax.enable_x64(self.x64), waiting[0].ctx.manager:
            if self._run_rewritten(self._leading_to(wanted, _REACH), wanted, is_last):
                return
            if self._has_rewritten:
                evaluate(waiting, self.values)
            else:
                self._catch_up()
                self.values |= {v: self._as_written[v] for e in waiting for v in e.outvars}

    def _append(self, equation: Any) -> None:
        self._positions |= dict.fromkeys(equation.outvars, len(self._equations))
        self._equations.append(equation)

    def _leading_to(self, wanted: Sequence[Var], reach: int) -> list[Any]:
        """The equations that `wanted` wait for, and those up to `reach` steps before, in order."""
        found: set[int] = set()
        pending = list(wanted)
        for _ in range(reach + 1):
            known: list[Var] = []
            while pending:
                position = self._positions.get(pending.pop())
                if position is not None and position not in found:
                    found.add(position)
                    for v in self._equations[position].invars:
                        (known if v in self.values else pending).append(v)
            pending = known
        return [self._equations[position] for position in sorted(found)]

    def _catch_up(self) -> None:
        """While nothing is rewritten, run all that waits, as written.

        Cotangents are added up in the order of the operations, so that order decides the last bit.
        The results are not final, as a pattern that is not complete yet may cover them.
        """
        if not self._has_rewritten:
            self._as_written |= self.values
            waiting, self._ran = self._equations[self._ran :], len(self._equations)
            with set_current_trace(self.parent), jax.enable_x64(self.x64):
                evaluate(
                    [e for e in waiting if not self.values.keys() >= set(e.outvars)],
                    self._as_written,
                )

    def _run_rewritten(self, equations: list[Any], wanted: list[Var], is_last: bool) -> bool:
        """Whether any rewrite fires. If so, the equations are run with it."""
        made = [v for equation in equations for v in equation.outvars]
        given = {v for equation in equations for v in equation.invars}.difference(made)
        inputs = list(given & self.active)

        # Patterns are traced functions, so they match only what tracing has simplified alike.
        def replay(*xs: Any) -> list[Any]:
            values = {v: self.values[v] for v in given} | dict(zip(inputs, xs, strict=True))
            evaluate(equations, values)
            return [values[v] for v in made]

        traced = jax.make_jaxpr(replay)(*(v.aval for v in inputs))
        atoms = dict(zip(made, opened(traced).outvars, strict=True))
        traced = with_equations(
            traced, traced.eqns, [atoms[v] for v in made if v in self._asked_for]
        )
        arguments = [v in self._arguments for v in inputs]
        new = self._rewrite(traced, [True] * len(inputs), arguments, self.is_staged)
        if new is traced:
            return False
        self._has_rewritten = True
        self._as_written.clear()

        jaxpr, variables = opened(new), {v: x for v, x in atoms.items() if isinstance(x, Var)}
        values = dict(zip(jaxpr.constvars, new.consts, strict=True))
        values |= {x: self.values[v] for x, v in zip(jaxpr.invars, inputs, strict=True)}
        values |= {x: self.values[v] for v, x in variables.items() if v in self.values}
        evaluate(needed(new, values), values, keep=jaxpr.outvars if is_last else None)
        self.values |= {
            v: values[x] for v, x in variables.items() if x in values and v not in self.values
        }
        self.values |= {v: jnp.asarray(atoms[v].val) for v in wanted if v not in variables}
        return True
