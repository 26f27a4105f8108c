"""Equations that wait to be run, and running those that are needed, with or without rewrites."""

from collections.abc import Callable, Collection, Iterable, Sequence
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


class Recording:
    """The operations of one call of a function, to be run on the trace that was current then.

    Attributes:
        parent: That trace.
        values: The variables that have their final values, which are arrays of the parent's.
        active: The variables that a gradient flows through.
    """

    def __init__(self, rewrite: Rewrite) -> None:
        self.parent, self.x64 = find_top_trace(()), jax.enable_x64.value
        self.values: dict[Var, Any] = {}
        self.active: set[Var] = set()
        self._rewrite, self._has_rewritten = rewrite, False
        self._is_staged = isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)  # as under `jit`
        self._arguments: set[Var] = set()

        self._equations: list[Any] = []
        self._positions: dict[Var, int] = {}  # of the equation that computes each variable
        self._constants: set[int] = set()  # the equations that ran at once
        self._unshown: list[int] = []  # the debugging equations that wait

        self._primals: dict[Var, Any] = {}  # with no gradient and no rewrites
        self._as_written: dict[Var, Any] = {}  # with no rewrites, of the first `_ran` equations
        self._ran = 0

    def clear(self) -> None:
        """Let go of every array, so that no tracer outlives its trace."""
        for held in (self.values, self._primals, self._as_written, self._equations):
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
        active = activity(equation, [v in self.active for v in inputs])[1]
        self.active.update(v for v, flag in zip(outputs, active, strict=True) if flag)
        if is_pure(equation):
            position = self._append(equation)
            if all(v in self.values and v not in self.active for v in inputs):
                self._constants.add(position)
                evaluate([equation], self.values)
        elif any(active) and equation.primitive.name in ENTERED:
            # A loop or a call that holds a custom rule may also hold something to rewrite.
            self._compute(outputs, [self._append(equation)])
        else:
            self.prepare(inputs)
            evaluate([equation], self.values)

    def show(self, equation: Any) -> None:
        """Record a debugging callback. Under `jit` it runs later in any case. Outside, it runs now
        on primal values, so that it stops no pattern that its arguments lie within."""
        if self._is_staged:
            self._unshown.append(self._append(equation))
        else:
            self.primals(equation.invars)
            evaluate([equation], self._primals)

    def prepare(self, inputs: Sequence[Var]) -> None:
        """Do all that must precede an operation on these variables that cannot wait."""
        self._compute(inputs)
        if not self.active.isdisjoint(inputs):
            self._catch_up()

    def finish(self, results: Sequence[Var]) -> None:
        """Give the results their final values, and keep no others."""
        self._primals.clear()
        self._compute(results, is_last=True)

    def primals(self, wanted: Sequence[Var]) -> list[Any]:
        """The values of variables as the function wrote them, with no gradient."""
        equations = self._leading_to(wanted, (), lambda v: v in self._primals or v in self.values)
        with set_current_trace(self.parent):
            for v in [*wanted, *(v for equation in equations for v in equation.invars)]:
                if v in self.values and v not in self._primals:
                    x = self.values[v]
                    self._primals[v] = jax.lax.stop_gradient(x) if v in self.active else x
            evaluate(equations, self._primals)
        return [self._primals[v] for v in wanted]

    def _append(self, equation: Any) -> int:
        self._positions |= dict.fromkeys(equation.outvars, len(self._equations))
        self._equations.append(equation)
        return len(self._equations) - 1

    def _leading_to(
        self, wanted: Iterable[Var], roots: Collection[int], is_known: Callable[[Var], bool]
    ) -> list[Any]:
        """The equations at `roots`, and all between them or `wanted` and known values, in order."""
        found = set(roots)
        pending = [*wanted, *(v for i in roots for v in self._equations[i].invars)]
        while pending:
            if not is_known(v := pending.pop()) and (i := self._positions[v]) not in found:
                found.add(i)
                pending += self._equations[i].invars
        return [self._equations[i] for i in sorted(found)]

    def _compute(
        self, wanted: Sequence[Var], impure: Sequence[int] = (), is_last: bool = False
    ) -> None:
        """Give `wanted` their final values, and run each side effect that waits."""
        roots, self._unshown = [*self._unshown, *impure], []
        wanted = [v for v in wanted if v not in self.values]
        if not (wanted or roots):
            return

        def is_input(v: Var) -> bool:  # a rewrite may read how a constant was made
            return v in self.values and self._positions.get(v) not in self._constants

        equations = self._leading_to(wanted, roots, is_input)
        with set_current_trace(self.parent), jax.enable_x64(self.x64), equations[0].ctx.manager:
            if self._run_rewritten(equations, wanted, is_last):
                return
            waiting = [equation for equation in equations if not self._has_run(equation)]
            if self._has_rewritten:
                evaluate(waiting, self.values)
            else:
                self._catch_up()
                self.values |= {v: self._as_written[v] for e in waiting for v in e.outvars}

    def _has_run(self, equation: Any) -> bool:
        return bool(equation.outvars) and all(v in self.values for v in equation.outvars)

    def _catch_up(self) -> None:
        """While nothing is rewritten, run all that waits, as written.

        Cotangents are added up in the order of the operations, so that order decides the last bit.
        The results are not final, as a pattern that is not complete yet may cover them.
        """
        if not self._has_rewritten:
            self._as_written |= self.values
            waiting, self._ran = self._equations[self._ran :], len(self._equations)
            with set_current_trace(self.parent), jax.enable_x64(self.x64):
                evaluate([e for e in waiting if not self._has_run(e)], self._as_written)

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
        traced = with_equations(traced, traced.eqns, [atoms[v] for v in wanted])
        arguments = [v in self._arguments for v in inputs]
        new = self._rewrite(traced, [True] * len(inputs), arguments, self._is_staged)
        if new is traced:
            return False
        self._has_rewritten = True
        self._as_written.clear()

        jaxpr, variables = opened(new), {v: x for v, x in atoms.items() if isinstance(x, Var)}
        values = dict(zip(jaxpr.constvars, new.consts, strict=True))
        values |= {x: self.values[v] for x, v in zip(jaxpr.invars, inputs, strict=True)}
        values |= {x: self.values[v] for v, x in variables.items() if v in self.values}
        evaluate(needed(new, values), values, keep=jaxpr.outvars if is_last else None)
        self.values |= {v: values[x] for v, x in variables.items() if x in values}
        self.values |= {v: jnp.asarray(atoms[v].val) for v in wanted if v not in variables}
        return True
