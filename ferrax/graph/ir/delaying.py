"""Running a function once, with its pure operations held back so that they can be rewritten.

A jaxpr of the whole function would not behave as the function does under `jax.grad`. It would hold
custom rules that run later, and it could neither branch on a value nor keep one. So `_Delaying` is
a transformation of its own, between the function and the trace that differentiates it, its parent.
It treats an operation in one of three ways:

- A pure one that no differentiated value reaches runs on the parent at once. It is also recorded,
  so that a rewrite can read a constant mask.
- A pure one that such a value reaches is recorded, and waits until its result is needed. An output
  with no gradient, such as `y > 0`, is needed at once: under `jax.grad` it is a real array.
- Any other, such as a custom rule of the user's, runs on the parent at once, on real values. The
  operations that those wait for are rewritten and run first.

So only pure operations move in time, which nothing can observe, and each value that the function
can look at is final. While no rewrite has fired, the parent gets the very operations that it would
have got, in their order.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Var, new_jaxpr_eqn, set_current_trace
from jax.interpreters import ad

from ferrax._util.internals import forget_calls, guard
from ferrax.graph.ir.jaxprs import is_within_a_pattern, may_be_jax_rule, opened, without_dead_code
from ferrax.graph.ir.purity import is_standard
from ferrax.graph.ir.recording import Recording, Rewrite


@contextlib.contextmanager
def delaying(
    is_differentiated: Callable[[Any], bool], rewrite: Rewrite
) -> Iterator[Callable[[Sequence[Any]], list[Any]]]:
    """Delay the operations within, and `rewrite` what depends on an array that `is_differentiated`.

    Yields the function that gives the real values of the results, which must be called last.
    """
    if not delaying_is_transparent.holds():
        yield list
        return
    with _Delaying(is_differentiated, rewrite).as_current() as trace:
        yield trace.results


@guard("jax", "fx.grad applies no rewrites, and plain JAX code keeps JAX's own gradients")
def delaying_is_transparent() -> bool:
    """Whether JAX differentiates the same program with `_Delaying` as without, if nothing is
    rewritten. It exports `Trace`, but does not promise how it calls one."""
    with_a_rule = jax.custom_vjp(lambda x: x)
    with_a_rule.defvjp(lambda x: (x, None), lambda _, g: (jax.lax.cos(g),))

    def plain(x: jax.Array) -> jax.Array:
        y = jax.nn.relu(jax.lax.sin(x))
        return jax.lax.exp(with_a_rule(jnp.asarray(y)))

    def delayed(x: jax.Array) -> jax.Array:
        with _Delaying(lambda y: y is x, lambda traced, *_: traced).as_current() as trace:
            return trace.results([plain(x)])[0]

    ours, theirs = (
        jax.make_jaxpr(jax.value_and_grad(fn))(np.float32(1)) for fn in (delayed, plain)
    )
    return str(without_dead_code(ours)) == str(without_dead_code(theirs))


class _Delayed(jax.core.Tracer):
    """A value that has not been computed yet.

    `jax.closure_convert` makes an argument of a tracer only if it holds a `JVPTracer`, as `marker`.
    """

    __slots__ = ("marker", "owner", "variable")

    def __init__(self, owner: "_Delaying", variable: Var) -> None:
        super().__init__(owner, variable.aval)
        self.marker, self.owner, self.variable = owner.marker, owner, variable

    def to_concrete_value(self) -> Any:
        """JAX calls this for `if x:`, which `jax.grad` allows outside `jit`."""
        recording = self.owner.recording
        if recording.is_staged or not self.owner.is_valid():
            return None
        recording.compute([self.variable])
        x = recording.values[self.variable]
        return x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        has_gradient = self.variable in self.owner.recording.active
        value = None if has_gradient else self.to_concrete_value()
        if value is None:
            return super().__array__(*args, **kwargs)  # which raises JAX's error
        return value.__array__(*args, **kwargs)


class _Delaying(jax.core.Trace):
    """Makes each array a variable of a `Recording`, and each operation an equation.

    `enclosing` is the trace that this one stands in for, within the body of a `shard_map`.
    """

    def __init__(
        self,
        is_differentiated: Callable[[Any], bool],
        rewrite: Rewrite,
        enclosing: "_Delaying | None" = None,
    ) -> None:
        super().__init__()
        self.requires_low = False  # or JAX would strip the rules from its newer primitives
        self.recording = Recording(rewrite)
        self.marker = ad.JVPTracer(self, np.float32(0), np.float32(0))
        self._is_differentiated, self._rewrite = is_differentiated, rewrite
        self._enclosing = enclosing
        # The real arrays that the function holds, by id. Holding them too keeps the ids unique.
        self._variables: dict[int, tuple[Any, Var]] = {}
        self._copies: dict[Any, Var] = {}

    @contextlib.contextmanager
    def as_current(self) -> Iterator["_Delaying"]:
        try:
            with set_current_trace(self):
                yield self
        finally:
            self.invalidate()
            self.recording.clear()
            self._variables.clear()

    def results(self, xs: Sequence[Any]) -> list[Any]:
        """The values that the parent gets for what the function returns."""
        return self._real_values(xs, functools.partial(self.recording.compute, is_last=True))

    # JAX calls these.

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        if "donated_invars" in params:  # a waiting operation may still need the array
            params = {**params, "donated_invars": (False,) * len(args)}
        if not is_standard(primitive) or jax.enable_x64.value != self.recording.x64:
            return self._at_once(lambda xs: primitive.bind(*xs, **params), args)
        with set_current_trace(self.recording.parent):
            types, effects = primitive.abstract_eval(*map(jax.typeof, args), **params)
            outputs = list(map(Var, types if primitive.multiple_results else [types]))
            inputs, source = list(map(self._variable, args)), source_info_util.current()
            equation = new_jaxpr_eqn(inputs, outputs, primitive, params, effects, source)
            results = self._record(equation)
        return results if primitive.multiple_results else results[0]

    def process_custom_jvp_call(
        self, primitive: Any, fn: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        """One of JAX's own rules, such as that of `relu`, is recorded as any equation is."""

        def call(xs: Sequence[Any]) -> Any:
            return primitive.bind(*xs, subfuns=(fn, jvp), **params)

        if not (may_be_jax_rule(fn, jvp) and any(map(self._is_active, args))):
            return self._at_once(call, args)
        with set_current_trace(self.recording.parent):
            traced = jax.make_jaxpr(call)(list(map(jax.typeof, args)))
            jaxpr, (equation,) = opened(traced), traced.eqns
            given = dict(
                zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *args], strict=True)
            )
            inputs = [self._variable(given[v]) for v in equation.invars]
            source = source_info_util.current()
            results = self._record(equation.replace(invars=inputs, source_info=source))
        # Telling whose rule it is may have traced it, and JAX expects only `fn` to have run.
        forget_calls(jvp)
        return results

    def process_custom_vjp_call(self, primitive: Any, *rest: Any, **params: Any) -> Any:
        *passes, args = rest
        return self._at_once(lambda xs: primitive.bind(*xs, subfuns=tuple(passes), **params), args)

    def process_call(self, primitive: Any, fn: Any, args: Any, params: Any, /) -> Any:
        return self._at_once(lambda xs: primitive.bind(*xs, subfuns=(fn,), **params), args)

    def process_shard_map(self, primitive: Any, fn: Any, args: Any, **params: Any) -> Any:
        """JAX calls the body under a trace of its own, so the body gets another of these."""

        def body(*shards: Any) -> Any:
            with _Delaying(self._is_differentiated, self._rewrite, self).as_current() as inner:
                for shard, whole in zip(shards, args, strict=True):
                    inner._adopt(shard, self._is_active(whole))
                results = fn(*shards)
                return results.update(inner.results(list(results)))

        values = self._real_values(args, self.recording.prepare)
        with set_current_trace(self.recording.parent):
            results = primitive.bind(*values, subfuns=(body,), **params)
        for x in results:  # the body may close over a differentiated value
            self._adopt(x, isinstance(x, jax.core.Tracer))
        return results

    def stage_value(self, value: Any) -> Any:
        """For `jnp.asarray` and the like. The result is the same variable."""
        if isinstance(value, _Delayed) and value.owner is self:
            return value
        variable, parent = self._variable(value), self.recording.parent
        is_real = isinstance(value, jax.Array) and not isinstance(value, _Delayed)
        with set_current_trace(parent):
            staged = parent.stage_value(value if is_real else self.recording.values[variable])
        self._variables.setdefault(id(staged), (staged, variable))
        return staged

    def cur_qdd(self, x: Any) -> Any:
        return self.recording.parent.cur_qdd(x)

    # From arrays to variables, and back.

    def _variable(self, x: Any) -> Var:
        if isinstance(x, _Delayed) and x.owner is self:
            return x.variable
        if isinstance(x, np.ndarray):  # it may be refilled, so it is copied and known by its bytes
            key = jax.typeof(x), hashlib.blake2b(x.tobytes()).digest()
            if key not in self._copies:
                self._copies[key] = self.recording.add_input(x.copy())
            return self._copies[key]
        if not isinstance(x, jax.Array):
            return self.recording.add_input(x)
        if id(x) not in self._variables:
            if (outer := self._enclosing) and outer._holds(x):
                (value,) = outer._real_values([x], outer.recording.prepare)
                variable = self.recording.add_input(value, outer._is_active(x))
            else:
                variable = self.recording.add_input(x, self._is_differentiated(x), is_argument=True)
            self._variables[id(x)] = x, variable
        return self._variables[id(x)][1]

    def _is_active(self, x: Any) -> bool:
        return isinstance(x, jax.Array) and self._variable(x) in self.recording.active

    def _holds(self, x: Any) -> bool:
        """Whether `x` is the result or an argument of an operation here."""
        is_own = id(x) in self._variables or (isinstance(x, _Delayed) and x.owner is self)
        return is_own or bool(self._enclosing and self._enclosing._holds(x))

    def _adopt(self, x: Any, is_active: bool) -> None:
        """Give a variable to a value that the parent has computed."""
        if isinstance(x, jax.Array) and id(x) not in self._variables:
            is_active &= jnp.issubdtype(x.dtype, jnp.inexact)
            self._variables[id(x)] = x, self.recording.add_input(x, is_active)

    def _real_values(self, xs: Sequence[Any], compute: Callable[[list[Var]], None]) -> list[Any]:
        """For each of `xs`, the value that the parent must get in its place."""
        variables = [self._variable(x) if self._holds(x) else None for x in xs]
        compute([v for v in variables if v])
        values = (v and self.recording.values[v] for v in variables)
        return [y if isinstance(y, jax.Array) else x for x, y in zip(xs, values, strict=True)]

    def _at_once(self, run: Callable[[Sequence[Any]], Any], args: Sequence[Any]) -> Any:
        is_active = any(map(self._is_active, args))
        values = self._real_values(args, self.recording.prepare)
        with set_current_trace(self.recording.parent):
            results = run(values)
        for x in jax.tree.leaves(results):
            self._adopt(x, is_active)
        return results

    def _record(self, equation: Any) -> list[Any]:
        """The results of an operation, as the function gets them."""
        recording = self.recording
        recording.add(equation)
        waiting = [v for v in equation.outvars if v not in recording.values]
        # Computing a batch norm's running averages now would compute its statistics twice. So they
        # wait although they have no gradient, and so does what is made of them.
        has_waited = any(
            v not in recording.values and v not in recording.active for v in equation.invars
        )
        if not (
            recording.active.issuperset(waiting) or has_waited or is_within_a_pattern(equation)
        ):
            recording.compute(waiting)
        results = []
        for v in equation.outvars:
            if v in recording.values:
                results.append(x := recording.values[v])
                self._variables.setdefault(id(x), (x, v))
            else:
                results.append(_Delayed(self, v))
        return results
