"""Running a function once, with its pure operations held back so that they can be rewritten.

A jaxpr of the whole function would not behave as the function does under `jax.grad`. It would hold
custom rules that run later, and it could neither branch on a value nor keep one. So `_Delaying` is
a transformation of its own, between the function and the trace that differentiates it, its parent.
It treats an operation in one of three ways:

- A pure one that no differentiated value reaches runs on the parent at once. It is also recorded,
  so that a rewrite can read a constant mask.
- A pure one that such a value reaches is recorded, and waits until its result is needed. An output
  with no gradient, such as `y > 0`, is needed as a real array, so that is computed from primal
  values. What the function goes on to compute from it waits again.
- Any other, such as a custom rule of the user's, runs on the parent at once, on real values. The
  operations that those wait for are rewritten and run first.

So only pure operations move in time, which nothing can observe. While no rewrite has fired, the
parent gets the very operations that it would have got, in their order.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var, find_top_trace, new_jaxpr_eqn, set_current_trace

from ferrax.graph.ir.dataflow import ENTERED, activity
from ferrax.graph.ir.jaxprs import evaluate, may_be_jax_rule, needed, opened, with_equations
from ferrax.graph.ir.purity import is_pure, is_standard

# They only show their arguments, so they need not stop a pattern that those lie within.
_DEBUGGING = ("debug_callback", "debug_print")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to do with a function's operations.

    Attributes:
        is_differentiated: Whether an array that the function did not compute may have a gradient.
        rewrite: Takes a jaxpr, which of its inputs have a gradient, which of them are such
            arrays, and whether it will be part of a larger jaxpr. Returns the same jaxpr if it
            changes nothing.
    """

    is_differentiated: Callable[[Any], bool]
    rewrite: Callable[[Any, Sequence[bool], Sequence[bool], bool], Any]


@contextlib.contextmanager
def delaying(plan: Plan, enclosing: Any = None) -> Iterator[Callable[[Sequence[Any]], list[Any]]]:
    """Delay the operations within. Yields a function that gives the real values of the results,
    which must be called last."""
    trace = _Delaying(plan, enclosing)
    try:
        with set_current_trace(trace):
            yield functools.partial(trace.real_values, is_last=True)
    finally:
        trace.close()


class _Delayed(jax.core.Tracer):
    """A value with a gradient that has not been computed yet."""

    __slots__ = ("owner", "variable")

    def __init__(self, owner: "_Delaying", variable: Var) -> None:
        super().__init__(owner, variable.aval)
        self.owner, self.variable = owner, variable

    def to_concrete_value(self) -> Any:
        """JAX calls this for `if x:`, which `jax.grad` allows outside `jit`."""
        if not self.owner.is_valid():
            return None
        (x,) = self.owner.primals([self.variable])
        return x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x


class _Delaying(jax.core.Trace):
    """Each array is a variable, and each operation an equation.

    `enclosing` is the trace that this one stands in for, within the body of a `shard_map`.
    """

    def __init__(self, plan: Plan, enclosing: "_Delaying | None") -> None:
        super().__init__()
        self.requires_low = False  # JAX would otherwise strip the rules of its newer primitives
        self._plan, self._enclosing, self._parent = plan, enclosing, find_top_trace(())
        self._is_staged = isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)
        self._x64, self._has_rewritten = jax.enable_x64.value, False

        # The real arrays that the function holds, by id. Holding them too keeps the ids unique.
        self._variables: dict[int, tuple[Any, Var]] = {}
        self._copies: dict[Any, Var] = {}
        self._active: set[Var] = set()
        self._arguments: set[Var] = set()
        self._equations: list[Any] = []
        self._positions: dict[Var, int] = {}  # of the equation that computes each variable
        self._constants: set[int] = set()  # the equations that ran at once
        self._unshown: list[int] = []  # the debugging equations that wait

        self._values: dict[Var, Any] = {}  # final, and as the parent has them
        self._primals: dict[Var, Any] = {}  # with no gradient and no rewrites
        self._as_written: dict[Var, Any] = {}  # with no rewrites, of the first `_ran` equations
        self._ran = 0

    def close(self) -> None:
        self.invalidate()
        for held in (self._variables, self._values, self._primals, self._as_written):
            held.clear()
        self._equations.clear()

    # What JAX calls.

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        if "donated_invars" in params:  # a waiting operation may still need the array
            params = {**params, "donated_invars": (False,) * len(args)}
        is_debugging = primitive.name in _DEBUGGING
        if not (is_standard(primitive) or is_debugging) or jax.enable_x64.value != self._x64:
            return self._at_once(lambda xs: primitive.bind(*xs, **params), args)
        with set_current_trace(self._parent):
            types, effects = primitive.abstract_eval(*map(jax.typeof, args), **params)
            outputs = list(map(Var, types if primitive.multiple_results else [types]))
            inputs, source = list(map(self._variable, args)), source_info_util.current()
            equation = new_jaxpr_eqn(inputs, outputs, primitive, params, effects, source)
            if is_debugging:
                return self._show(equation)
            results = self._record(equation)
        return results if primitive.multiple_results else results[0]

    def process_custom_jvp_call(
        self, primitive: Any, fn: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        def call(xs: Sequence[Any]) -> Any:
            return primitive.bind(*xs, subfuns=(fn, jvp), **params)

        if not may_be_jax_rule(fn, jvp) or self._active.isdisjoint(map(self._variable, args)):
            return self._at_once(call, args)
        with set_current_trace(self._parent):
            traced = jax.make_jaxpr(call)(list(map(jax.typeof, args)))
            (equation,) = traced.eqns
            variables = map(self._variable, [*traced.consts, *args])
            given = dict(
                zip([*opened(traced).constvars, *opened(traced).invars], variables, strict=True)
            )
            inputs = [given[v] for v in equation.invars]
            source = source_info_util.current()
            results = self._record(equation.replace(invars=inputs, source_info=source))
        # Telling whose rule it is may have traced it, and JAX expects only `fn` to have run.
        for store in filter(None, jvp.stores):
            store.reset()
        return results

    def process_custom_vjp_call(self, primitive: Any, *rest: Any, **params: Any) -> Any:
        *passes, args = rest
        return self._at_once(lambda xs: primitive.bind(*xs, subfuns=tuple(passes), **params), args)

    def process_call(self, primitive: Any, fn: Any, args: Any, params: Any, /) -> Any:
        return self._at_once(lambda xs: primitive.bind(*xs, subfuns=(fn,), **params), args)

    def process_shard_map(self, primitive: Any, fn: Any, args: Any, **params: Any) -> Any:
        """JAX calls the body under a trace of its own, so the body gets another of these."""

        def body(*shards: Any) -> Any:
            with delaying(self._plan, self) as real_values:
                inner: Any = find_top_trace(())
                inner._adopt(shards, [self._variable(x) in self._active for x in args])
                results = fn(*shards)
                return results.update(real_values(list(results)))

        values = self.real_values(args)
        with set_current_trace(self._parent):
            self._catch_up()
            results = primitive.bind(*values, subfuns=(body,), **params)
        # The body may close over a differentiated value, so the arguments do not tell.
        self._adopt(list(results), [isinstance(x, jax.core.Tracer) for x in results])
        return results

    def stage_value(self, value: Any) -> Any:
        """JAX calls this for `jnp.asarray` and the like. The result is the same variable."""
        if isinstance(value, _Delayed) and value.owner is self:
            return value
        variable = self._variable(value)
        with set_current_trace(self._parent):
            is_array = isinstance(value, jax.Array) and not isinstance(value, _Delayed)
            staged = self._parent.stage_value(value if is_array else self._values[variable])
        self._variables.setdefault(id(staged), (staged, variable))
        return staged

    def cur_qdd(self, x: Any) -> Any:
        return self._parent.cur_qdd(x)

    # Recording.

    def _variable(self, x: Any) -> Var:
        if isinstance(x, _Delayed) and x.owner is self:
            return x.variable
        if id(x) in self._variables:
            return self._variables[id(x)][1]
        variable = Var(jax.typeof(x))
        if isinstance(x, np.ndarray):  # it may be refilled, so it is copied and known by its bytes
            key = variable.aval, hashlib.blake2b(x.tobytes()).digest()
            variable = self._copies.setdefault(key, variable)
            if variable not in self._values:
                self._values[variable] = x.copy()
            return variable
        if not isinstance(x, jax.Array):
            self._values[variable] = x
            return variable
        self._variables[id(x)] = x, variable
        if self._enclosing and self._enclosing._holds(x):
            (self._values[variable],) = self._enclosing.real_values([x])
            is_active = self._enclosing._variable(x) in self._enclosing._active
        else:
            self._values[variable], is_active = x, self._plan.is_differentiated(x)
            self._arguments.add(variable)
        if is_active:
            self._active.add(variable)
        return variable

    def _holds(self, x: Any) -> bool:
        """Whether `x` is the result or an argument of an operation here."""
        is_own = id(x) in self._variables or (isinstance(x, _Delayed) and x.owner is self)
        return is_own or bool(self._enclosing and self._enclosing._holds(x))

    def _adopt(self, values: Sequence[Any], active: Iterable[bool]) -> None:
        """Give variables to values that the parent has computed."""
        for x, flag in zip(values, active, strict=True):
            if isinstance(x, jax.Array) and id(x) not in self._variables:
                variable = Var(jax.typeof(x))
                self._variables[id(x)], self._values[variable] = (x, variable), x
                if flag and jnp.issubdtype(x.dtype, jnp.inexact):
                    self._active.add(variable)

    def _at_once(self, run: Callable[[Sequence[Any]], Any], args: Sequence[Any]) -> Any:
        is_active = not self._active.isdisjoint(map(self._variable, args))
        values = self.real_values(args)
        with set_current_trace(self._parent):
            if is_active:
                self._catch_up()
            results = run(values)
        flat = jax.tree.leaves(results)
        self._adopt(flat, [is_active] * len(flat))
        return results

    def _append(self, equation: JaxprEqn) -> int:
        self._positions |= dict.fromkeys(equation.outvars, len(self._equations))
        self._equations.append(equation)
        return len(self._equations) - 1

    def _record(self, equation: Any) -> list[Any]:
        """The results of an operation, as the function gets them."""
        inputs, outputs = equation.invars, equation.outvars
        active = activity(equation, [v in self._active for v in inputs])[1]
        if not is_pure(equation):
            # A loop or a call that holds a custom rule may also hold something to rewrite.
            if any(active) and equation.primitive.name in ENTERED:
                self._compute(outputs, [self._append(equation)])
            else:
                self._compute(inputs)
                if any(active):
                    self._catch_up()
                evaluate([equation], self._values)
            results = [self._values[v] for v in outputs]
            self._adopt(results, active)
            return results
        position = self._append(equation)
        self._active.update(v for v, flag in zip(outputs, active, strict=True) if flag)
        if all(v in self._values and v not in self._active for v in inputs):
            self._constants.add(position)
            evaluate([equation], self._values)
        results = []
        for v, flag in zip(outputs, active, strict=True):
            results.append(_Delayed(self, v) if flag else self.primals([v])[0])
            if not flag:
                self._variables.setdefault(id(results[-1]), (results[-1], v))
        return results

    def _show(self, equation: Any) -> list[Any]:
        """Under `jit` a debugging callback runs later in any case. Outside, it runs now."""
        if self._is_staged:
            self._unshown.append(self._append(equation))
        else:
            self.primals(equation.invars)
            evaluate([equation], self._primals)
        return []

    # Computing.

    def real_values(self, xs: Sequence[Any], is_last: bool = False) -> list[Any]:
        """For each of `xs`, the value that the parent must get in its place."""
        variables = [self._variable(x) if self._holds(x) else None for x in xs]
        if is_last:
            self._primals.clear()
        self._compute([v for v in variables if v], is_last=is_last)
        values = (v and self._values[v] for v in variables)
        return [y if isinstance(y, jax.Array) else x for x, y in zip(xs, values, strict=True)]

    def primals(self, wanted: Sequence[Var]) -> list[Any]:
        """The values of variables as the function wrote them, with no gradient."""
        equations = self._leading_to(wanted, (), lambda v: v in self._primals or v in self._values)
        with set_current_trace(self._parent):
            for v in [*wanted, *(v for equation in equations for v in equation.invars)]:
                if v in self._values and v not in self._primals:
                    x = self._values[v]
                    self._primals[v] = jax.lax.stop_gradient(x) if v in self._active else x
            evaluate(equations, self._primals)
        return [self._primals[v] for v in wanted]

    def _leading_to(
        self, wanted: Iterable[Var], roots: Collection[int], is_known: Callable[[Var], bool]
    ) -> list[JaxprEqn]:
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
        wanted = [v for v in wanted if v not in self._values]
        if not (wanted or roots):
            return

        def is_input(v: Var) -> bool:  # a rewrite may read how a constant was made
            return v in self._values and self._positions.get(v) not in self._constants

        equations = self._leading_to(wanted, roots, is_input)
        with set_current_trace(self._parent), jax.enable_x64(self._x64), equations[0].ctx.manager:
            if not self._run_rewritten(equations, wanted, is_last):
                self._run_as_written([e for e in equations if not self._has_run(e)])

    def _has_run(self, equation: JaxprEqn) -> bool:
        return bool(equation.outvars) and all(v in self._values for v in equation.outvars)

    def _catch_up(self) -> None:
        """While nothing is rewritten, run all that waits, as written.

        Cotangents are added up in the order of the operations, so that order decides the last bit.
        The results are not final, as a pattern that is not complete yet may cover them.
        """
        if not self._has_rewritten:
            self._as_written |= self._values
            waiting, self._ran = self._equations[self._ran :], len(self._equations)
            evaluate([e for e in waiting if not self._has_run(e)], self._as_written)

    def _run_as_written(self, equations: Sequence[JaxprEqn]) -> None:
        if self._has_rewritten:
            evaluate(equations, self._values)
        else:
            self._catch_up()
            self._values |= {v: self._as_written[v] for e in equations for v in e.outvars}

    def _run_rewritten(self, equations: list[Any], wanted: list[Var], is_last: bool) -> bool:
        """Whether any rewrite fires. If so, the equations are run with it."""
        made = [v for equation in equations for v in equation.outvars]
        given = dict.fromkeys(v for equation in equations for v in equation.invars).keys() - made
        inputs = [v for v in given if v in self._active]

        # Patterns are traced functions, so they match only what tracing has simplified alike.
        def replay(*xs: Any) -> list[Any]:
            values = {v: self._values[v] for v in given} | dict(zip(inputs, xs, strict=True))
            evaluate(equations, values)
            return [values[v] for v in made]

        traced = jax.make_jaxpr(replay)(*(v.aval for v in inputs))
        atoms = dict(zip(made, opened(traced).outvars, strict=True))
        traced = with_equations(traced, traced.eqns, [atoms[v] for v in wanted])
        arguments = [v in self._arguments for v in inputs]
        new = self._plan.rewrite(traced, [True] * len(inputs), arguments, self._is_staged)
        if new is traced:
            return False
        self._has_rewritten = True
        self._as_written.clear()

        jaxpr = opened(new)
        values = dict(zip(jaxpr.constvars, new.consts, strict=True))
        values |= {a: self._values[v] for a, v in zip(jaxpr.invars, inputs, strict=True)}
        variables = {v: atom for v, atom in atoms.items() if isinstance(atom, Var)}
        values |= {atom: self._values[v] for v, atom in variables.items() if v in self._values}
        evaluate(needed(new, values), values, keep=jaxpr.outvars if is_last else None)
        self._values |= {v: values[atom] for v, atom in variables.items() if atom in values}
        self._values |= {v: jnp.asarray(atoms[v].val) for v in wanted if v not in variables}
        return True
